"""`stallscope attach`."""

import json
from pathlib import Path
from typing import Any

import click

from stallscope.core.containers import container_id
from stallscope.core.errors import InputError
from stallscope.tracer.channel import ask

from .options import json_option, state_dir_option


@click.command("attach")
@click.option("--pid", type=click.IntRange(min=1), metavar="PID", help="A process, with everything that it starts.")
@click.option("--unit", metavar="NAME", help="A systemd unit.")
@click.option("--port", type=click.IntRange(1, 65535), metavar="PORT", help="Whatever listens on this TCP port.")
@click.option("--container", metavar="NAME", help="A Docker, Podman, LXC or systemd-nspawn container's name or id.")
@click.option("--remove", is_flag=True, help="Stop following it.")
@state_dir_option
@json_option
def command(remove: bool, state_dir: Path, as_json: bool, **choices: Any) -> None:
    """Have the local agent follow an engine that is already running. Do so on every node that has a part of it.

    A unit, port or container is followed through its restarts, until the agent stops.
    """
    rule = {kind: value for kind, value in choices.items() if value is not None}
    if len(rule) != 1:
        raise InputError("attach takes exactly one of --pid, --unit, --port and --container")
    request = {"request": "attach", "remove": remove, **rule}
    try:
        answer = ask(state_dir, request, timeout_s=20)
        # The agent's user is seldom allowed to ask Docker for a name, and this one may be.
        if "error" in answer and "container" in rule and (identity := container_id(rule["container"])):
            rule["container"] = identity[:12]
            answer = ask(state_dir, request | rule, timeout_s=20)
    except OSError as error:
        raise InputError(f"no agent answers in {state_dir}; `stallscope agent` starts one") from error
    if "error" in answer:
        raise InputError(answer["error"])
    if as_json:
        click.echo(json.dumps(answer))
        return
    processes = ", ".join(f"{each['comm']!r} ({each['pid']})" for each in answer["processes"])
    click.echo(f"{'No longer following' if remove else 'Following'} {answer['rule']}: {processes or 'all idle so far'}")
    [(kind, value)] = rule.items()
    if not remove and kind != "pid":
        click.echo("To keep that when the agent restarts, add to its config:\n")
        click.echo(f"[[attach]]\n{kind} = {json.dumps(value, ensure_ascii=False)}")
