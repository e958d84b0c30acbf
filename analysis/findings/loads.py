"""How much of a run's ordinary time each rank spends on its own work."""

from dataclasses import dataclass

import numpy as np

from ..arrays import Array, Spans, groups, weighted_median
from ..baseline import MIN_REPEATS
from ..delays import TracedRun
from ..job import Rank, is_message, is_send
from ..model import Stall
from ..outside import OutsideRun
from ..timeline import Timeline

_WINDOWS, _WINDOW_TURNS = 8, 1024
_LEAST_SAMPLES = 80


@dataclass(frozen=True, eq=False)
class Load:
    rank: Rank
    share: float  # of the time, spent working or sleeping in its own code
    working: Spans  # a sample of that time
    cpu_share: float | None = None  # of the work, spent on a CPU
    queued_share: float = 0.0  # of the time, spent waiting for a CPU; not part of `share`
    # The collectives in the sample, and the work that usually comes before each.
    matches: Array | None = None
    work_ns: Array | None = None
    # Seen from outside: the standard error of `share`, and the GPUs that may be the rank's.
    error: float = 0.0
    gpus: frozenset[str] | None = None

    @property
    def asleep_share(self) -> float:
        return 0.0 if self.cpu_share is None else self.share * (1 - self.cpu_share)

    @property
    def loading_share(self) -> float:
        """Of the time, spent inside a DataLoader."""
        return self.share * self.rank.loading.overlap_ns(self.working) / max(self.working.total_ns, 1)

    def ratio_to(self, other: "Load") -> float:
        """How many times longer this rank takes than one that has the same work."""
        total = self.share / max(other.share, 1e-9)
        if self.matches is None or other.matches is None or self.work_ns is None or other.work_ns is None:
            return total
        _, own, theirs = np.intersect1d(self.matches, other.matches, return_indices=True)
        if len(own) * 2 < len(self.matches):
            return total
        own_ns, their_ns = self.work_ns[own] + 1, other.work_ns[theirs] + 1
        shared = weighted_median(own_ns / their_ns, np.minimum(own_ns, their_ns))
        # Rank 0 also samples, logs and serves, so only the work that both do can be held against it.
        return shared if self.rank.number == 0 else max(shared, total)


def traced_loads(run: TracedRun, stalls: list[Stall]) -> list[Load]:
    timelines = list(run.timelines.values())
    if not timelines:
        return []
    # The same few windows on every rank, spread over the run.
    busiest = max(timelines, key=len)
    firsts = np.linspace(0, len(busiest), _WINDOWS + 1).astype(int)
    lasts = np.minimum(firsts[:-1] + max(_WINDOW_TURNS, 4 * busiest.step_turns), firsts[1:]) - 1
    windows = Spans.of(busiest.previous("end_ns", firsts[:-1]), busiest.end_ns[lasts.clip(0)])
    unusual = Spans.union([run.idle, Spans.of([s.start_ns for s in stalls], [s.end_ns for s in stalls])])
    return [load for timeline in timelines if (load := _traced_load(timeline, windows, unusual))]


def _traced_load(timeline: Timeline, windows: Spans, unusual: Spans) -> Load | None:
    parts = [timeline.turns(*window) for window in zip(windows.start_ns, windows.end_ns, strict=True)]
    parts = [slice(max(part.start, timeline.step_turns + 1), part.stop) for part in parts]
    if not parts:
        return None
    turns = np.unique(np.concatenate([np.arange(part.start, part.stop) for part in parts]))
    turns = turns[unusual.covered_ns(timeline.previous("end_ns", turns), timeline.end_ns[turns]) == 0]
    repeats = np.bincount(timeline.kind[turns])[timeline.kind[turns]]
    if len(turns) < MIN_REPEATS * timeline.step_turns or np.mean(repeats >= MIN_REPEATS) < 0.7:
        return None
    elapsed_ns = float((timeline.end_ns[turns] - timeline.previous("end_ns", turns)).sum())
    kind, op = timeline.kind[turns], timeline.column("op", turns)
    wall_ns, cpu_ns = timeline.compute_ns[turns], timeline.cpu_ns(turns)
    work_ns, cpu_share, queued_share = _typical(wall_ns, kind), None, 0.0
    if not np.isnan(cpu_ns).any():
        cpu_ns = np.minimum(_typical(cpu_ns, kind), work_ns)
        # A sleep before a receive paces the job, or polls.
        off_ns = (work_ns - cpu_ns) * (is_send(op) | ~is_message(op))
        queued_ns = min(_queued_share(timeline.rank, windows) * elapsed_ns, off_ns.sum())
        work_ns = cpu_ns + off_ns * (1 - queued_ns / max(off_ns.sum(), 1))
        cpu_share, queued_share = float(cpu_ns.sum() / max(work_ns.sum(), 1)), queued_ns / max(elapsed_ns, 1)
    shared = ~is_message(op)
    return Load(
        timeline.rank,
        float(work_ns.sum() / max(elapsed_ns, 1)),
        Spans.of(*timeline.compute(turns)),
        cpu_share,
        float(queued_share),
        *((timeline.column("match", turns)[shared], work_ns[shared]) if shared.mean() > 0.9 else (None, None)),
    )


def _typical(values: Array, kind: Array) -> Array:
    """Each value replaced by the median of its kind."""
    typical = np.empty(len(values))
    for rows in filter(len, groups(kind)):
        typical[rows] = np.partition(values[rows], len(rows) // 2)[len(rows) // 2]
    return typical


def _queued_share(rank: Rank, windows: Spans) -> float:
    if rank.source is None:
        return 0.0
    time_ns, queued_ns = rank.source.samples["time_ns"], rank.source.samples["lead_runqueue_ns"]
    within = windows.covered_ns(time_ns[:-1], time_ns[1:]) > 0
    return float(np.diff(queued_ns)[within].sum() / max(np.diff(time_ns)[within].sum(), 1))


def outside_loads(run: OutsideRun) -> list[Load]:
    """Without the ranks that were seen too briefly for their share to mean anything."""
    return [
        Load(
            share.rank,
            share.computing,
            share.rank.source.in_states("R") if share.rank.source else Spans.of([], []),
            error=0.5 / share.samples**0.5,
            gpus=share.gpus,
        )
        for share in run.shares
        if share.samples >= _LEAST_SAMPLES
    ]
