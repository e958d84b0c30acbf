"""What a run's stalls add up to: time, tokens and energy, by cause and node."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stallscope.core.signals import Signal

from .arrays import SECOND, Spans
from .bubbles import Bubble, StageTime, find_bubbles, stage_times
from .delays import TracedRun
from .job import Job
from .model import Run, Stall
from .power_events import Coincidence, coincidences
from .recording import Node
from .replay import saved_ns
from .series import Series


class Loss(NamedTuple):
    cause: str
    node: Node | None
    power: bool
    stalls: int
    lost_ns: int
    lost_joules: float | None  # drawn by the job's nodes in the lost time, as far as they measure it


@dataclass(frozen=True, eq=False)
class Summary:
    job: Job
    busy_ns: int  # while the job had work
    lost_ns: int
    tokens: int | None
    losses: list[Loss]  # the largest first
    saved_ns: dict[str, int]  # by cause: how much sooner the run would have ended without it
    power_events: list[Coincidence]
    stages: list[StageTime]
    bubbles: dict[Stall, list[Bubble]]

    @property
    def only_hung(self) -> bool:
        """Then there is nothing to add up."""
        return bool(self.bubbles) and all(stall.ongoing for stall in self.bubbles)

    def tokens_per_s(self, spared_ns: int = 0) -> float | None:
        """Had the run been that much shorter."""
        return None if self.tokens is None else self.tokens * SECOND / max(self.busy_ns - spared_ns, 1)

    def lost_tokens_per_s(self, lost_ns: int) -> float | None:
        without, actual = self.tokens_per_s(lost_ns), self.tokens_per_s()
        return None if without is None or actual is None else without - actual


def summarize(run: Run, stalls: list[Stall]) -> Summary:
    busy = _busy(run, stalls)
    by_cause: dict[str, list[Stall]] = defaultdict(list)
    by_place: dict[tuple[str, Node | None], list[Stall]] = defaultdict(list)
    for stall in stalls:
        by_cause[stall.cause].append(stall)
        by_place[stall.cause, stall.origin.node if stall.origin else None].append(stall)
    losses = [
        Loss(cause, node, own[0].power, len(own), sum(stall.lost_ns for stall in own), _joules(run.job, own))
        for (cause, node), own in by_place.items()
    ]
    bubbles, stages = {}, []
    if isinstance(run, TracedRun):
        bubbles = find_bubbles(run, stalls)
        stages = stage_times(run, [bubble for own in bubbles.values() for bubble in own])
    return Summary(
        run.job,
        busy.total_ns,
        total_lost_ns(stalls),
        _tokens(run.job),
        sorted(losses, key=lambda loss: -loss.lost_ns),
        {cause: min(saved_ns(run, own), busy.total_ns) for cause, own in by_cause.items()},
        coincidences(run, stalls, busy),
        stages,
        bubbles,
    )


def total_lost_ns(stalls: list[Stall]) -> int:
    """Of one job. Stalls that overlap cannot together have cost more than the time that they took."""
    together = Spans.of([stall.start_ns for stall in stalls], [stall.end_ns + 1 for stall in stalls])
    places = np.searchsorted(together.end_ns, [stall.end_ns for stall in stalls])
    sums_ns, most_ns = np.zeros(len(together), np.int64), together.end_ns - together.start_ns
    for place, stall in zip(places, stalls, strict=True):
        sums_ns[place] += stall.lost_ns
        most_ns[place] = max(most_ns[place], stall.lost_ns)
    return int(np.minimum(sums_ns, most_ns).sum())


def _busy(run: Run, stalls: list[Stall]) -> Spans:
    parts = [Spans.of([stall.start_ns for stall in stalls], [stall.end_ns for stall in stalls])]
    if run.job.serving is not None and len(run.job.requests):
        parts.append(run.job.serving)
    elif isinstance(run, TracedRun) and run.timelines:
        first_ns = min(timeline.column("begin_ns", slice(1))[0] for timeline in run.timelines.values())
        last_ns = max(timeline.end_ns[-1] for timeline in run.timelines.values())
        parts.append(Spans.of(np.append(first_ns, run.idle.end_ns), np.append(run.idle.start_ns, last_ns)))
    else:
        # From outside, the job had work while its connections moved.
        for times_ns in (rank.source.connections["time_ns"] for rank in run.job.ranks if rank.source):
            close = np.diff(times_ns) <= max(4 * run.step_ns, SECOND // 4)
            parts.append(Spans.of(times_ns[:-1][close], times_ns[1:][close]))
    return Spans.union(parts)


def _tokens(job: Job) -> int | None:
    """Those that came out, or else those of the marked steps. Several ranks may mark the same ones."""
    for marks in ([rank.tokens for rank in job.ranks], [rank.steps for rank in job.ranks]):
        by_number: dict[int | None, int] = defaultdict(int)
        for rank, table in zip(job.ranks, marks, strict=True):
            by_number[rank.number] += int(table["size"].clip(0).sum())
        if most := max(by_number.values(), default=0):
            return most
    return None


def _joules(job: Job, stalls: list[Stall]) -> float | None:
    # Guests of one host share its meters.
    meters: dict[Series, bool] = {}
    for node in {rank.node for rank in job.ranks if rank.node}:
        packages = (s for name, s in node.signal(Signal.CPU_ENERGY).items() if "/" not in name and name != "psys")
        counted = node.signal(Signal.GPU_ENERGY)
        meters |= dict.fromkeys([*packages, *counted.values()], True)
        meters |= {series: False for name, series in node.signal(Signal.GPU_POWER).items() if name not in counted}
    parts = [_watts(meter, counts, s) * s.lost_ns / SECOND for meter, counts in meters.items() for s in stalls]
    return None if np.isnan(parts).all() else float(np.nansum(parts))


def _watts(meter: Series, counts_joules: bool, stall: Stall) -> float:
    if counts_joules:
        return meter.rate_per_s(stall.start_ns, stall.end_ns)
    return float(meter.lowest_means(Spans.of([stall.start_ns], [stall.end_ns + 1]))[0])
