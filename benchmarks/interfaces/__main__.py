"""python -m benchmarks.interfaces --help"""

import tempfile
from pathlib import Path

import click

from . import commands
from .runs import recorded_run

_PARTS = ("quick", "runs", "schedulers", "calls")


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(_PARTS))
@click.option("--minutes", type=float, multiple=True, default=(1, 10), show_default=True, help="The runs' lengths.")
@click.option(
    "--keep", type=click.Path(path_type=Path), default=".cache/bench", show_default=True, help="For the runs."
)
def main(parts: tuple[str, ...], minutes: tuple[float, ...], keep: Path) -> None:
    """Time the commands and the public Python calls. Runs are recorded first, unless they have been kept."""
    parts = parts or _PARTS
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if "quick" in parts:
            commands.quick_ones(scratch)
        for length in minutes if "runs" in parts else ():
            run = recorded_run(keep.absolute(), length)
            click.echo(f"\n{length:g} min of three nodes")
            commands.on_a_run(run, scratch)
        if "schedulers" in parts:
            commands.schedulers(scratch)
    if "calls" in parts:
        from . import calls

        calls.marks_and_advice()
        calls.training_steps()


main()
