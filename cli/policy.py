"""`stallscope policy`: what each node should hold while a job is active."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stallscope.core.errors import InputError
from stallscope.core.text import printable

from .explain import explain_and_warn
from .options import json_option, state_dir_option
from .policy_options import Held, Length, Size, model_size, per_node_option
from .times import Moment

if TYPE_CHECKING:
    from stallscope.analysis.explanation import Explanation
    from stallscope.core.control.power_messages import Change

    from .policy_nodes import Outcome

_paths_argument = click.argument("paths", nargs=-1, type=click.Path(readable=False, path_type=Path))
_since_option = click.option("--since", "since_ns", type=Moment(), help="Such as 3h.  [default: all of PATHS, or 1h]")
_node_option = click.option(
    "--node", "nodes", metavar="NAME", multiple=True, help="Only this node. Repeat it for each."
)
_key_option = click.option("--key-file", type=Path, help="The cluster's key. Root and the agent's own user need none.")


@click.group("policy")
def command() -> None:
    """Show, apply or release each node's power policy."""


@command.command()
@_paths_argument
@_since_option
@click.option("--model", type=Path, metavar="FILE", help="For a layer split: the model's GGUF file.")
@click.option("--context", type=click.IntRange(1, 1 << 24), default=4096, show_default=True, help="Tokens of KV cache.")
@click.option("--layers", type=click.IntRange(1, 1024), metavar="N", help="Instead of --model: its number of layers,")
@click.option(
    "--model-gib",
    "model_bytes",
    type=Size(),
    metavar="GIB",
    help="and the memory that they all need, with their cache.",
)
@per_node_option("--memory", Size(), help="GiB for the model.  [default: 90% of the node's]")
@per_node_option("--current-split", help="Each node's layers now.  [default: even]")
@json_option
@state_dir_option
def show(
    paths: tuple[Path, ...],
    since_ns: int | None,
    model: Path | None,
    context: int,
    layers: int | None,
    model_bytes: float | None,
    memory: dict[str, float],
    current_split: dict[str, float],
    as_json: bool,
    state_dir: Path,
) -> None:
    """Recommend each node's policy, with its reason, gain and cost. It changes nothing.

    PATHS are as for `explain`. With none, a recording is first collected from the cluster.
    """
    from stallscope.analysis.policy import Hardware, forms, make_plan

    from .policy_nodes import describe_nodes

    size = model_size(model, context, layers, model_bytes)
    explanation = _explain(paths, since_ns, state_dir)
    reports = describe_nodes(state_dir, explanation.recording.nodes)
    installed = {name: report.memory_bytes for name, report in reports.items()}
    plan = make_plan(explanation, Hardware(size, memory, installed, current_split))
    click.echo(json.dumps(forms.as_json(plan, reports)) if as_json else forms.as_text(plan, reports))


@command.command()
@_paths_argument
@_since_option
@click.option(
    "--hold", "holds", type=Held(), multiple=True, help="Hold this, with no evidence asked. Repeat it for each."
)
@click.option("--linger", "linger_s", type=Length(), help="How long sleep stays refused after work.  [default: 15m]")
@_node_option
@_key_option
@json_option
@state_dir_option
def apply(
    paths: tuple[Path, ...],
    since_ns: int | None,
    holds: tuple["Change", ...],
    linger_s: float | None,
    nodes: tuple[str, ...],
    key_file: Path | None,
    as_json: bool,
    state_dir: Path,
) -> None:
    """Have the agents hold what `show` recommends, while a job is active. It adds to what they hold already.

    Exits with 1 if a node refuses or cannot be reached.
    """
    from stallscope.core.control.power import PowerClient

    from .policy_nodes import add_to_policies, choose_nodes

    if holds and (paths or since_ns):
        raise InputError("--hold takes no recording; apply the two one after the other")
    with PowerClient(state_dir, key_file) as client:
        wanted = {name: list(holds) for name in choose_nodes(client, nodes)}
        if not holds:
            from stallscope.analysis.policy import make_plan

            recommended = make_plan(_explain(paths, since_ns, state_dir)).changes()
            wanted |= {name: changes for name, changes in recommended.items() if not nodes or name in nodes}
        _finish(add_to_policies(client, wanted, linger_s, explicit=bool(holds)), as_json)


@command.command()
@_node_option
@_key_option
@json_option
@state_dir_option
def release(nodes: tuple[str, ...], key_file: Path | None, as_json: bool, state_dir: Path) -> None:
    """End the policies, and put every setting back. Exits with 1 if a node cannot be reached."""
    from stallscope.core.control.power import PowerClient

    from .policy_nodes import choose_nodes, release_policies

    with PowerClient(state_dir, key_file) as client:
        _finish(release_policies(client, choose_nodes(client, nodes)), as_json)


def _explain(paths: tuple[Path, ...], since_ns: int | None, state_dir: Path) -> "Explanation":
    explanation = explain_and_warn(paths, state_dir, since_ns, reach_s=3600)
    if not explanation.runs:
        click.echo("warning: no job was recorded, so there is no evidence; see `run` and `attach`", err=True)
    return explanation


def _finish(outcomes: list["Outcome"], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps({"format": 1, "nodes": [vars(outcome) for outcome in outcomes]}))
    else:
        for line in (line for outcome in outcomes for line in outcome.lines()):
            click.echo(printable(line))
    sys.exit(0 if all(outcome.ok for outcome in outcomes) else 1)
