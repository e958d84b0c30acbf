"""`stallscope train`."""

import dataclasses
import math
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from .options import json_option, state_dir_option

if TYPE_CHECKING:
    from stallscope.schedulers.training.algorithm import Progress

_LINE_EVERY_S = 1.0


@click.command("train")
@click.argument("config_file", metavar="CONFIG", type=click.Path(path_type=Path))
@click.option("--rank", type=int, help="This node's place in `peers`.  [default: the one with this machine's address]")
@state_dir_option
@json_option
def command(config_file: Path, rank: int | None, state_dir: Path, as_json: bool) -> None:
    """Train with DiLoCo, LOSCAR-SGD or gradient coding. Run it on every node, with the same CONFIG.

    Running it again resumes from the latest checkpoint. The least that CONFIG, a TOML file, holds is
    data = "input.txt", and for several nodes peers = ["office", "attic"].
    """
    from stallscope.schedulers.training.config import load_config

    config = load_config(config_file)
    from stallscope.schedulers.training.run import train

    # gloo and the user's task may print, and standard output is for the result.
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)
        try:
            result = train(config, rank, state_dir, _Lines(config.steps))
        except KeyboardInterrupt:
            click.echo("\nstallscope: interrupted. Run it again to resume from the last checkpoint", err=True)
            raise SystemExit(130) from None
        except (OSError, FloatingPointError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "gloo" not in str(error).lower():
                raise
            cause = str(error).partition("\n")[0]
            click.echo(
                f"stallscope: training stopped: {cause}. Run it again to resume from the last checkpoint", err=True
            )
            raise SystemExit(1) from error
        line = f"validation loss {result.validation_loss:.4f} after {result.steps} steps; the model is {result.model}"
        click.echo(msgspec.json.encode(dataclasses.asdict(result)).decode() if as_json else line, file=output)
    if not math.isfinite(result.validation_loss):
        click.echo("stallscope: the training diverged; lower optimizer.lr, and set another `out`", err=True)
        raise SystemExit(1)


class _Lines:
    """Prints the first and the last round, and of those between at most one a second."""

    def __init__(self, steps: int) -> None:
        self._steps, self._printed_s = steps, -math.inf
        self._first: tuple[int, float] | None = None

    def __call__(self, progress: "Progress") -> None:
        now_s = time.monotonic()
        parts = [f"round {progress.round}", f"step {progress.steps}/{self._steps}"]
        if not math.isnan(progress.loss):
            parts.append(f"loss {progress.loss:.4f}")
            first_steps, first_s = self._first = self._first or (progress.steps, now_s)
            if first_steps < progress.steps < self._steps:
                parts.append(
                    f"{(self._steps - progress.steps) * (now_s - first_s) / (progress.steps - first_steps):.0f} s left"
                )
        if now_s >= self._printed_s + _LINE_EVERY_S or progress.steps >= self._steps:
            self._printed_s = now_s
            click.echo("  ".join([*parts, progress.note]).rstrip(), err=True)
