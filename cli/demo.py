"""`stallscope demo`."""

import sys
from pathlib import Path

import click

from .extras import require_extra


@click.command("demo")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="stallscope-demo",
    show_default=True,
    help="For the recording and the page. An earlier demo there is replaced.",
)
@click.option("--tiny", is_flag=True, help="Use a tiny random model, which needs no download and writes no words.")
def command(out: Path, tiny: bool) -> None:
    """Run three nodes on this machine, disturb them, and explain the pauses.

    A real language model is split over the nodes. One clocks down, one sleeps, and one collects garbage. Exits with 1
    unless the explanation, which sees only the recording, names all three.
    """
    require_extra("lab", "demo")  # only the ranks' processes would find out
    from stallscope.lab.demo import run_demo
    from stallscope.lab.errors import LabError

    try:
        sys.exit(0 if run_demo(out, tiny) else 1)
    except LabError as error:
        click.echo(f"\nstallscope: {error}", err=True)
        sys.exit(1)
