"""`stallscope run`: trace a command, unchanged."""

import contextlib
import os
import shlex
import shutil
import time
from pathlib import Path
from typing import Any

import click

from stallscope.core.errors import InputError
from stallscope.tracer.channel import STATE_DIR_VARIABLE, ask, default_state_dir
from stallscope.tracer.launch import container_flags, traced_environment

from .options import state_dir_option
from .run_agent import agent_for_run
from .run_child import Child, exit_like

_CONTAINER_TOOLS = ("docker", "podman", "nerdctl")
_PATIENCE_S = 3.0


@click.command("run", context_settings={"allow_interspersed_args": False})
@state_dir_option
@click.argument("arguments", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(state_dir: Path, arguments: tuple[str, ...]) -> None:
    """Trace a command, unchanged, and exit as it did. Where no agent runs, one is started for as long as it takes.

    Every torch.distributed operation of its Python processes is recorded. Other processes are followed from outside.
    """
    if not shutil.which(arguments[0]):
        raise InputError(f"{arguments[0]!r} is not a command that can be run")
    state_dir = state_dir.absolute()
    # Not the folder as a PATH, which holds earlier runs too, and only this node's part of this one.
    explain = ["stallscope", "explain", "--since", time.strftime("%Y-%m-%dT%H:%M:%S")]
    if STATE_DIR_VARIABLE in os.environ or state_dir != Path(default_state_dir()):
        explain += ["--state-dir", str(state_dir)]
    # A container's processes are not below the command, so there is no use in counting them.
    container = any(Path(word).name in _CONTAINER_TOOLS for word in arguments[:2])
    with agent_for_run(state_dir):
        if container and not any(STATE_DIR_VARIABLE in word for word in arguments):
            _warn_of_no_workers("a container's workers are out of its sight", state_dir)
        with Child(arguments, traced_environment(state_dir, os.environ)) as child:
            too_brief = _ask(state_dir, "attach", pid=child.pid) == {} and child.has_ended()
            status = child.wait()
        recorded = _ask(state_dir, "flush") is not None
        seen = _ask(state_dir, "followed", pid=child.pid) if recorded else None
    if not recorded:
        _tell("warning: the agent does not answer, so the recording may lack the end of this run")
    elif not container and (too_brief or (seen and seen["ranks"] + seen["connected"] == 0)):
        _warn_of_no_workers("no process used torch.distributed or the network", state_dir)
    _tell(f"recorded in {state_dir}. To explain its pauses: {shlex.join(explain)}")
    exit_like(status)


def _ask(state_dir: Path, request: str, **fields: Any) -> dict[str, Any] | None:
    """Empty if the agent refuses, and None if it is gone or stuck. Neither may disturb the command."""
    try:
        answer = ask(state_dir, {"request": request, **fields}, _PATIENCE_S)
    except (OSError, ValueError):
        return None
    return {} if "error" in answer else answer


def _warn_of_no_workers(reason: str, state_dir: Path) -> None:
    flags = " \\\n    ".join(map(shlex.quote, container_flags(state_dir)))
    _tell(
        f"warning: run saw no workers: {reason}.\n"
        "  Python's -I and -E, sudo, and scripts that overwrite PYTHONPATH all keep the tracer out.\n"
        "  To follow a container from outside: stallscope attach --container NAME\n"
        f"  To trace torch inside it, give these to `docker run`:\n    {flags}"
    )


def _tell(message: str) -> None:
    with contextlib.suppress(OSError):  # the command's exit status matters more than a closed pipe
        os.write(2, os.fsencode(f"stallscope: {message}\n"))
