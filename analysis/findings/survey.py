"""A run as a whole: the facts that several findings look at, each worked out once."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..delays import TracedRun
from ..job import Rank
from ..model import Run, Stall
from ..outside import OutsideRun
from ..stages import pipeline_stages
from .loads import Load, outside_loads, traced_loads
from .paths import Path, job_paths

COORDINATOR_SHARE = 0.08
_SLOWER_TRACED = 1.25
_SLOWER_OUTSIDE = 1.8  # shares are sampled there
_LEAST_SHARE = 0.1  # of the run's time, that the difference must take


class Lag(NamedTuple):
    """A rank, against a typical one of those that it is compared with."""

    load: Load
    typical: Load
    ratio: float

    @property
    def extra_share(self) -> float:
        return self.load.share * (1 - 1 / max(self.ratio, 1))


@dataclass(frozen=True, eq=False)
class Survey:
    run: Run
    stalls: list[Stall]

    @cached_property
    def loads(self) -> list[Load]:
        if isinstance(self.run, TracedRun):
            return traced_loads(self.run, self.stalls)
        loads = outside_loads(self.run) if isinstance(self.run, OutsideRun) else []
        # A rank that hardly computes may only hand the work out, and is no measure for the others.
        return [load for load in loads if load.share >= COORDINATOR_SHARE]

    @cached_property
    def stage_of(self) -> dict[Rank, int]:
        if isinstance(self.run, TracedRun):
            return pipeline_stages(self.run.job)
        # Seen from outside, ranks that take turns are a pipeline. Their shares add up to about the whole time, and a
        # little more since hand-overs overlap. Of ranks that work at once, the slowest alone takes about all of it.
        shares = [load.share for load in self.loads]
        take_turns = sum(shares) - 1 <= min(max(1 - max(shares, default=0), 0.1), 0.35)
        return {load.rank: load.rank.number or 0 for load in self.loads if take_turns}

    @cached_property
    def stages(self) -> dict[int | None, list[Load]]:
        """The ranks that have the same work, lightest first. None stands for those outside any pipeline."""
        stages: dict[int | None, list[Load]] = defaultdict(list)
        for load in sorted(self.loads, key=lambda load: load.share):
            stages[self.stage_of.get(load.rank)].append(load)
        return stages

    def lag_among_replicas(self, load: Load) -> Lag | None:
        others = [each for each in self.stages[self.stage_of.get(load.rank)] if each.rank.number != load.rank.number]
        return Lag(load, typical(others), load.ratio_to(typical(others))) if others else None

    def lag_among_stages(self, load: Load) -> Lag | None:
        own = self.stage_of.get(load.rank)
        others = [typical(loads) for stage, loads in self.stages.items() if stage not in (own, None)]
        if own is None or not others:
            return None
        # Ends with only an embedding are light by design, so the measure is the heavier middle.
        others.sort(key=lambda each: each.share)
        other = others[len(others) // 2]
        return Lag(load, other, load.share / max(other.share, 1e-9))

    def matters(self, lag: Lag) -> bool:
        slower = _SLOWER_TRACED if isinstance(self.run, TracedRun) else _SLOWER_OUTSIDE
        by_chance = 3 * math.hypot(lag.load.error, lag.typical.error)
        return lag.ratio >= slower and lag.extra_share >= max(_LEAST_SHARE, by_chance)

    @cached_property
    def paths(self) -> list[Path]:
        return job_paths(self.run.job)


def typical(lightest_first: list[Load]) -> Load:
    """Of two, the lighter: a rank can be slowed, but hardly sped up."""
    return lightest_first[(len(lightest_first) - 1) // 2]


def where(rank: Rank) -> str:
    return rank.node.name if rank.node and rank.node.recorded else rank.title
