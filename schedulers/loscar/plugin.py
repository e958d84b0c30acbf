"""LOSCAR-SGD in `stallscope train`."""

import contextlib
import statistics
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from ..training.algorithm import Progress, Setup
from .worker import Loscar


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    density: float = 0.3
    local_steps: int = 3
    merge: Literal["corrected", "overwrite", "blocking"] = "corrected"


class _Run:
    def __init__(self, setup: Setup, settings: Settings, saved: dict[str, Any] | None) -> None:
        saved = saved or {"round": 0, "batches": 0, "all_steps": 0}
        self._setup, self._batches, self._all_steps = setup, saved["batches"], saved["all_steps"]
        self.loscar = Loscar(
            setup.task.model,
            setup.optimizer,
            **msgspec.structs.asdict(settings),
            seed=setup.seed,
            first_round=saved["round"],
            advisor=setup.advisor,
        )

    def advance(self) -> Progress:
        setup, before, losses = self._setup, self.loscar.round, []
        while self.loscar.round == before:
            setup.optimizer.zero_grad()
            loss = setup.task.loss(setup.rank, setup.world_size, self._batches)
            loss.backward()
            setup.optimizer.step()
            losses.append(loss.item())
            self._batches += 1
        done = self.loscar.last_round
        assert done is not None
        self._all_steps += sum(done.steps)
        note = f"steps by rank {' '.join(map(str, done.steps))}"
        return Progress(done.number, self._all_steps // setup.world_size, statistics.fmean(losses), note)

    def state_dict(self) -> dict[str, Any]:
        return {"round": self.loscar.round, "batches": self._batches, "all_steps": self._all_steps}


@contextlib.contextmanager
def start(setup: Setup, settings: Settings, saved: dict[str, Any] | None) -> Iterator[_Run]:
    run = _Run(setup, settings, saved)
    with run.loscar:
        yield run
