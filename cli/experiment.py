"""`stallscope experiment`."""

import random
import signal
import sys
from pathlib import Path

import click

from stallscope.core.errors import InputError
from stallscope.core.text import printable
from stallscope.lab.experiments.trials import MAX_TRIALS, PARALLELISMS, TRANSITIONS, Parallelism

from .extras import require_extra
from .options import json_option, state_dir_option

_LAB_TRIALS = 6


@click.command("experiment")
@click.argument("file", required=False, type=click.Path(path_type=Path))
@click.option("--lab", is_flag=True, help="Run on this machine alone, with emulated nodes.")
@click.option(
    "--transition",
    "transitions",
    multiple=True,
    type=click.Choice(TRANSITIONS, case_sensitive=False),
    help="May be repeated.  [default: the file's, or all four]",
)
@click.option(
    "--trials", type=click.IntRange(1, MAX_TRIALS), help=f"Of each transition.  [default: the file's, or {_LAB_TRIALS}]"
)
@click.option("--parallelism", type=click.Choice(PARALLELISMS), help="In the lab.  [default: both]")
@click.option("--seed", type=click.IntRange(0, 2**53), help="Of the trials' order.  [default: a random one]")
@click.option(
    "-o",
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="A new or empty folder for the report and the recording.  [default: stallscope-experiment-DATE-TIME]",
)
@click.option("--yes", "-y", is_flag=True, help="Carry out the file's plan without asking.")
@click.option("--key-file", type=click.Path(path_type=Path), help="Unless you are root or the agent's own user.")
@state_dir_option
@json_option
def command(
    file: Path | None,
    lab: bool,
    transitions: tuple[str, ...],
    trials: int | None,
    parallelism: Parallelism | None,
    seed: int | None,
    out: Path | None,
    yes: bool,
    key_file: Path | None,
    state_dir: Path,
    as_json: bool,
) -> None:
    """Prove a cause by causing it: in the lab, or on your own servers as the TOML file FILE describes.

    Each trial makes one transition on one node, and passes if the analysis, which is not told, finds it there. Exits
    with 1 if more than one trial in twenty fails, or a sham passes.
    """
    if lab == bool(file):
        raise InputError("give either --lab, or a TOML file that describes your own servers (see docs/experiments.md)")
    if file and parallelism:
        raise InputError("--parallelism is for --lab: your own engine is split as it is")
    if lab:
        require_extra("lab", "experiment --lab")
    import msgspec

    from stallscope.lab.errors import LabError
    from stallscope.lab.experiments.as_text import as_text
    from stallscope.lab.experiments.experiment import PAGE, Experiment

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    experiment = Experiment(out, random.randrange(1_000_000) if seed is None else seed, _say)
    transitions = tuple(dict.fromkeys(transitions))
    try:
        if file:
            from stallscope.core.control.power import PowerClient
            from stallscope.lab.experiments.own_file import read_file
            from stallscope.lab.experiments.own_servers import run_on_own_servers

            wanted = read_file(file, transitions, trials)
            with PowerClient(state_dir, key_file) as power:
                run_on_own_servers(experiment, wanted, power, state_dir, (lambda: None) if yes else _ask)
        else:
            from stallscope.lab.experiments.in_lab import run_in_lab

            kinds = (parallelism,) if parallelism else PARALLELISMS
            run_in_lab(experiment, transitions or TRANSITIONS, kinds, trials or _LAB_TRIALS)
        report = experiment.finish()
    except LabError as error:
        _say(f"stallscope: {error}")
        sys.exit(1)
    if as_json:
        click.echo(msgspec.json.encode(report))
    else:
        click.echo(f"\n{as_text(report)}\n\nThe report: {click.format_filename(experiment.out / PAGE)}")
    sys.exit(0 if report.ok else 1)


def _say(line: str) -> None:
    click.echo(printable(line), err=True)


def _ask() -> None:
    # click.confirm would write to standard output, which is the JSON's.
    click.echo("Go ahead? [y/N] ", err=True, nl=False)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InputError("nothing was changed. Answer y, or give --yes, to carry out the plan")
