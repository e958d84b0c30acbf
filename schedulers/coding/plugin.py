"""Gradient coding in `stallscope train`."""

import contextlib
import copy
import math
import statistics
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from torch import Tensor, nn

from ..training.algorithm import Progress, Setup
from .job import GradientCoding

ONLY_FIRST_RANK_SAVES = True


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    scheme: Literal["pipelined-cr", "pipelined-fr", "dgd", "gc-cr", "gc-fr", "is-sgd", "is-gc"] = "pipelined-cr"
    stragglers: int = 1
    balance: bool = True
    round_steps: Annotated[int, msgspec.Meta(ge=1)] = 10


class _Run:
    def __init__(self, setup: Setup, settings: Settings, saved: dict[str, Any] | None) -> None:
        self._setup, self._round_steps = setup, settings.round_steps
        self._steps: int = saved["steps"] if saved else 0
        self._round: int = saved["round"] if saved else 0
        self.coding = GradientCoding(
            setup.task.model,
            self._loss,
            scheme=settings.scheme,
            stragglers=settings.stragglers,
            balance=settings.balance,
            first_step=self._steps,
            advisor=setup.advisor,
        )

    def advance(self) -> Progress:
        return self._follow() if self._setup.rank else self._lead()

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps, "round": self._round}

    def _loss(self, model: nn.Module, partition: int, step: int) -> Tensor:
        task = copy.copy(self._setup.task)
        task.model = model
        return task.loss(partition, self._setup.world_size, step)

    def _lead(self) -> Progress:
        losses, used = [], [0] * self._setup.world_size
        for step in self.coding.steps(min(self._steps + self._round_steps, self._setup.steps)):
            self._setup.optimizer.step()
            losses.append(step.loss)
            for rank in step.ranks:
                used[rank] += 1
        self._steps, self._round = self._steps + len(losses), self._round + 1
        note = f"messages by rank {' '.join(map(str, used))}"
        return Progress(self._round, self._steps, statistics.fmean(losses), note)

    def _follow(self) -> Progress:
        """Only rank 0 ends the run, so this reports its end no sooner."""
        losses = []
        for step, loss in self.coding.work():
            losses.append(loss)
            if self._round < (step + 1) // self._round_steps and step + 1 < self._setup.steps:
                self._round = (step + 1) // self._round_steps
                return Progress(self._round, step + 1, statistics.fmean(losses))
        last_round = math.ceil(self._setup.steps / self._round_steps)
        return Progress(last_round, self._setup.steps, statistics.fmean(losses) if losses else math.nan)


@contextlib.contextmanager
def start(setup: Setup, settings: Settings, saved: dict[str, Any] | None) -> Iterator[_Run]:
    run = _Run(setup, settings, saved)
    with run.coding:
        yield run
