"""DiLoCo under `stallscope train`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ..training.algorithm import Progress, Setup
from .settings import Settings
from .trainer import DiLoCo


class _Run:
    def __init__(self, setup: Setup, settings: Settings, saved: dict[str, Any] | None) -> None:
        self._setup = setup
        self._batches: int = saved["batches"] if saved else 0
        self.diloco = DiLoCo(
            setup.task.model,
            setup.optimizer,
            setup.peers,
            setup.rank,
            policy=settings,
            total_steps=setup.steps * setup.world_size,
            saved=saved,
            outer_lr=settings.outer_lr,
            outer_momentum=settings.outer_momentum,
            momentum_steps=settings.momentum_steps,
            advice=settings.advice and setup.advisor,
            patience_s=settings.patience_s,
            start_s=settings.start_s,
        )
        # One that lost its checkpoint does not read its first batches again.
        self._batches = max(self._batches, self.diloco.merged[setup.rank])
        self._joined_late = sum(self.diloco.merged) > (saved["all_steps"] if saved else 0)

    def advance(self) -> Progress:
        setup, diloco = self._setup, self.diloco
        losses, merge = [], None
        # A learner that got newer weights on joining first reports how far they are, which sets its rate.
        joined_late, self._joined_late = self._joined_late, False
        while not (merge or diloco.done or joined_late):
            loss = setup.task.loss(setup.rank, setup.world_size, self._batches)
            loss.backward()
            self._batches += 1
            losses.append(loss.item())
            merge = diloco.step(losses[-1])
        note = "caught up"
        if merge:
            steps = " ".join(
                str(merge.steps.get(r, 0)) if r in merge.learners else "-" for r in range(setup.world_size)
            )
            note = f"merged {steps} steps: {merge.reason}"
        mean_loss = sum(losses) / len(losses) if losses else float("nan")
        return Progress(diloco.round, sum(diloco.merged) // setup.world_size, mean_loss, note)

    def state_dict(self) -> dict[str, Any]:
        return self.diloco.state_dict() | {"batches": self._batches, "all_steps": sum(self.diloco.merged)}


@contextlib.contextmanager
def start(setup: Setup, settings: Settings, saved: dict[str, Any] | None) -> Iterator[_Run]:
    run = _Run(setup, settings, saved)
    with run.diloco:
        yield run
