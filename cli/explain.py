"""`stallscope explain`."""

import json
import os
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stallscope.core.errors import InputError
from stallscope.core.text import printable

from .options import json_option, state_dir_option
from .times import Moment

if TYPE_CHECKING:
    from stallscope.analysis.explanation import Explanation


@click.command("explain")
@click.argument("paths", nargs=-1, type=click.Path(readable=False, path_type=Path))
@click.option("--since", "since_ns", type=Moment(), help="Such as 10m or 21:04.  [default: all of PATHS, or 10m]")
@click.option("--until", "until_ns", type=Moment(), help="Likewise.")
@json_option
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write a page with the timeline.")
@state_dir_option
def command(
    paths: tuple[Path, ...],
    since_ns: int | None,
    until_ns: int | None,
    as_json: bool,
    html: Path | None,
    state_dir: Path,
) -> None:
    """Name the node and the cause of each pause.

    Each of PATHS is a recording, an agent's state folder, or another tool's traces. With none, a recording is first
    collected from the cluster.
    """
    if since_ns and until_ns and since_ns > until_ns:
        raise InputError("--since is later than --until")
    explanation = explain_and_warn(paths, state_dir, since_ns, until_ns, reach_s=600)

    from stallscope.analysis import as_json as json_form
    from stallscope.analysis.as_text import as_text

    if html:
        from stallscope.analysis.page import as_html

        try:
            html.write_text(as_html(explanation), encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write {html}: {error.strerror}") from error
    click.echo(json.dumps(json_form.as_json(explanation)) if as_json else as_text(explanation))


def explain_and_warn(
    paths: tuple[Path, ...], state_dir: Path, since_ns: int | None, until_ns: int | None = None, *, reach_s: int
) -> "Explanation":
    """With no `paths`, a recording is collected from the cluster: its last `reach_s`, unless `since_ns` is given."""
    # NumPy's matrix threads are of no use here, and spin as they start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from stallscope.analysis.explanation import BASELINE_NS, explain
    from stallscope.analysis.reader import ALL_TIME

    with tempfile.TemporaryDirectory(prefix="stallscope-") as scratch:
        missed: list[str] = []
        if not paths:
            since_ns = since_ns or (until_ns or time.time_ns()) - reach_s * 10**9
            paths, missed = _gather(state_dir, Path(scratch), since_ns - BASELINE_NS)
        explanation = explain(paths, (since_ns or ALL_TIME[0], until_ns or ALL_TIME[1]))
    explanation.recording.warnings += missed
    for warning in explanation.recording.warnings:
        click.echo(f"warning: {printable(warning)}", err=True)
    return explanation


def _gather(state_dir: Path, out: Path, since_ns: int) -> tuple[tuple[Path], list[str]]:
    """Where the cluster's records are, and which nodes are missing from them."""
    from stallscope.core.control.collect import collect

    try:
        collection = collect(state_dir, out, max(time.time_ns() - since_ns, 0) / 1e9)
    except InputError:
        # An agent that `run` started has gone again with its job, and left its spool.
        if (state_dir / "spool").is_dir():
            return (state_dir,), []
        raise
    return (out,), [f"{name} was not collected: {reason}" for name, reason in collection.unreachable.items()]
