"""A rank's time as turns: it computes, waits for the others to arrive, and then the transfer happens.

Compute and transfer are the rank's own time. Waiting for others is theirs, so excess in own time marks an origin.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stallscope.core.records import Incident
from stallscope.tracer.events import CPU_ERROR_NS

from . import baseline
from .arrays import MS, Array, Spans, codes, groups, mix, runs
from .job import NEVER, Job, Outcome, Rank, is_message

_SETTLED_TURNS = 16


@dataclass(eq=False)
class Timeline:
    """One row a turn, in the order of their ends. Durations are floats; times stay in the rank's operations."""

    rank: Rank
    rows: Array  # of the operation that ends each turn
    before: Array  # of the one that its thread waited for last
    work_ratio: Array  # 1, except where the work is far larger than the run otherwise has it
    step_turns: int
    kind: Array = field(init=False)  # turns of one kind do the same work
    idle: Array = field(init=False)  # the compute is time between requests
    under_way: Array = field(init=False)  # it is neither that, nor start-up, nor what follows a failure
    compute_ns: Array = field(init=False)
    usual_compute_ns: Array = field(init=False)
    usual_transfer_ns: Array = field(init=False)
    usual_cpu_ns: Array = field(init=False)  # by kind; NaN where not measured
    errands: Array = field(default_factory=lambda: np.empty(0, int))  # see errands.py

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, name: str, turns: Array | slice = slice(None)) -> Array:
        return np.asarray(self.rank.operations[name][self.rows[turns]])

    def previous(self, name: str, turns: Array | slice = slice(None)) -> Array:
        return np.asarray(self.rank.operations[name][self.before[turns]])

    @cached_property
    def end_ns(self) -> Array:
        return self.column("end_ns")

    def compute(self, turns: Array | slice = slice(None)) -> tuple[Array, Array]:
        begin_ns = self.column("begin_ns", turns)
        return np.minimum(self.previous("end_ns", turns), begin_ns), begin_ns

    def transfer(self, turns: Array | slice = slice(None)) -> tuple[Array, Array]:
        end_ns = self.end_ns[turns]
        return np.clip(self.column("ready_ns", turns), self.column("begin_ns", turns), end_ns), end_ns

    def cpu_ns(self, turns: Array | slice = slice(None)) -> Array:
        """The thread's CPU time in each turn's compute, or NaN."""
        from_ns, to_ns = self.previous("end_cpu_ns", turns), self.column("begin_cpu_ns", turns)
        # Between its readings the tracer takes the thread to be running, so the count can step back a little.
        known = (from_ns >= 0) & (to_ns >= np.maximum(from_ns - CPU_ERROR_NS, 0)) & ~self.column("on_gpu", turns)
        return np.where(known, np.maximum(to_ns - from_ns, 0), np.nan)

    def turns(self, start_ns: int, end_ns: int) -> slice:
        """Those that reach into the window."""
        first, last = np.searchsorted(self.end_ns, [start_ns, end_ns], side="right")
        return slice(int(first), min(int(last) + 1, len(self)))

    @cached_property
    def step_ns(self) -> int:
        ends_ns = self.end_ns[:: self.step_turns]
        return int(np.median(np.diff(ends_ns[-4096:]))) if len(ends_ns) > 1 else 0


class _Work(NamedTuple):
    """What each turn's operation is, which says what the turn may be compared with."""

    earlier: Array  # the turn before it on its thread
    shape: Array  # the same group, operation and peer
    sized_shape: Array  # and about the same size
    size_ratio: Array  # against the usual size of its shape
    world: Array
    done: Array


def build_timeline(job: Job, rank: Rank) -> Timeline | None:
    operations = rank.operations
    rows = np.flatnonzero((operations["begin_ns"] != NEVER) & (operations["end_ns"] != NEVER)).astype(np.int32)
    if len(rows) < 2:
        return None
    rows = rows[np.argsort(operations["end_ns"][rows], kind="stable")]
    work, work_ratio = _classify(rank, rows)
    step_turns = _step_turns(job, rank, baseline.period(work.sized_shape), operations["end_ns"][rows])
    timeline = Timeline(rank, rows, rows[work.earlier], work_ratio, step_turns)
    _learn_compute(job, timeline, work)
    _learn_transfer(job, timeline, work)
    return timeline


def _classify(rank: Rank, rows: Array) -> tuple[_Work, Array]:
    operations = rank.operations
    earlier = _earlier_on_thread(operations["thread"][rows])
    # A rebuilt group does the same work under the same name.
    _, names = np.unique([group.name for group, _ in rank.groups], return_inverse=True)
    _, worlds = np.unique([group.world for group, _ in rank.groups], return_inverse=True)
    op, group = operations["op"][rows], operations["group"][rows]
    shape, _ = codes(mix(names[group], op, np.where(is_message(op), operations["peer"][rows], 0)))
    ratio, oversize = baseline.work_ratios(shape, operations["size"][rows])
    # Steps of a fifth in size. Oversize work is held against the usual size, since it has no baseline of its own.
    sized_shape, _ = codes(mix(shape, np.where(oversize, 0, np.rint(4 * np.log2(ratio))).astype(np.int16)))
    done = operations["outcome"][rows] == Outcome.DONE
    work_ratio = np.where(oversize, ratio, np.float32(1))
    work = _Work(earlier, shape, sized_shape, ratio, worlds.astype(np.uint16)[group], done)
    return work, np.maximum(work_ratio, work_ratio[earlier])


def _learn_compute(job: Job, timeline: Timeline, work: _Work) -> None:
    earlier = work.earlier
    timeline.kind, _ = codes(mix(work.sized_shape[earlier], work.sized_shape))
    timeline.compute_ns = _lengths_ns(*timeline.compute()).astype(np.float32)
    cpu_ns = timeline.cpu_ns()
    timeline.idle = _between_requests(job, timeline, cpu_ns, work.size_ratio)
    timeline.kind = baseline.split_rhythms(timeline.kind, timeline.compute_ns, timeline.end_ns)

    # Neither a failed operation nor what follows it is ordinary work, and a new group begins by warming up.
    ordinary = work.done[earlier] & (work.world == work.world[earlier]) & (earlier != np.arange(len(earlier)))
    ordinary &= ~timeline.idle
    if (source := timeline.rank.source) and (dropped := source.node.spans(Incident.DROPPED, source.name)):
        # Operations that were not recorded would look like one long stretch of compute.
        ordinary &= dropped.covered_ns(*timeline.compute()) == 0
    timeline.under_way = ordinary & ~_starting(timeline.kind, work.world)
    teaches = ordinary & (timeline.work_ratio == 1)
    by_kind = groups(timeline.kind)
    timeline.usual_cpu_ns = _usual_by_kind(by_kind, cpu_ns, teaches & ~np.isnan(cpu_ns))
    usual_ns = _usual_by_kind(by_kind, timeline.compute_ns, teaches)[timeline.kind]
    family, _ = codes(mix(work.shape[earlier], work.shape))
    _bound_rare_sizes(usual_ns, timeline.compute_ns, family, np.maximum(work.size_ratio, work.size_ratio[earlier]))
    usual_ns[~ordinary | _warming_up(family, work.world, timeline.step_turns, timeline.compute_ns, usual_ns)] = np.nan
    timeline.usual_compute_ns = _or_all_but_halts(usual_ns, timeline.compute, timeline)


def _learn_transfer(job: Job, timeline: Timeline, work: _Work) -> None:
    actual_ns = _lengths_ns(*timeline.transfer())
    teaches = work.done & (timeline.work_ratio == 1)
    usual_ns = _usual_by_kind(groups(work.sized_shape), actual_ns, teaches)[work.sized_shape]
    _bound_rare_sizes(usual_ns, actual_ns, work.shape, work.size_ratio)
    usual_ns[_warming_up(work.shape, work.world, timeline.step_turns, actual_ns, usual_ns)] = np.nan
    if job.serving is not None:
        usual_ns[job.serving.covered_ns(*timeline.transfer()) * 2 < actual_ns] = np.nan
    usual_ns = _or_all_but_halts(usual_ns, timeline.transfer, timeline)
    timeline.usual_transfer_ns = np.where(work.done, usual_ns, actual_ns.astype(np.float32))


def _lengths_ns(start_ns: Array, end_ns: Array) -> Array:
    return end_ns - start_ns


def _step_turns(job: Job, rank: Rank, period: int, end_ns: Array) -> int:
    """Requests that are all alike, as `probe`'s are, repeat more exactly than their tokens do. Only marks tell."""
    marks_ns = rank.steps["start_ns"] if len(rank.steps) else max((r.tokens["time_ns"] for r in job.ranks), key=len)
    marked = int(np.median(np.diff(np.searchsorted(end_ns, marks_ns)))) if len(marks_ns) > 1 else 0
    return marked if 0 < marked * baseline.MIN_REPEATS <= period else period


def _earlier_on_thread(thread: Array) -> Array:
    """For each turn, the one before it on the same thread; a thread's first turn points at itself."""
    earlier = np.maximum(np.arange(len(thread), dtype=np.int32) - 1, 0)
    if thread.min() != thread.max():
        for turns in groups(codes(thread)[0]):
            earlier[turns] = np.concatenate([turns[:1], turns[:-1]])
    return earlier


def _usual_by_kind(by_kind: list[Array], values: Array, teaches: Array) -> Array:
    samples = (values[turns[teaches[turns]]] for turns in by_kind)
    return np.array([baseline.usual(s) if len(s) >= baseline.MIN_REPEATS else np.nan for s in samples], np.float32)


def _bound_rare_sizes(usual_ns: Array, actual_ns: Array, family: Array, size_ratio: Array) -> None:
    """Work of a size too rare for a baseline is ordinary up to what other sizes take, scaled up generously."""
    rare = np.isnan(usual_ns)
    for own in groups(family) if rare.any() else ():
        if len(own) >= baseline.MIN_REPEATS and len(turns := own[rare[own]]):
            sample = own[:4096]
            scaled_ns = np.median(actual_ns[sample] / size_ratio[sample]) * size_ratio[turns]
            least_ns = np.fmax.reduce(usual_ns[own], initial=np.median(actual_ns[sample]))
            usual_ns[turns] = np.minimum(actual_ns[turns], 1.5 * np.maximum(scaled_ns, least_ns) + 10 * MS)


def _warming_up(family: Array, world: Array, step_turns: int, actual_ns: Array, usual_ns: Array) -> Array:
    """The first time that any work is done it may load, compile or connect."""
    first, firsts = np.zeros(len(world), bool), np.zeros(int(family.max()) + 1, np.int32)
    firsts[family[::-1]] = np.arange(len(family), dtype=np.int32)[::-1]  # of repeated places, the last write stays
    first[firsts] = True
    for turn in _world_starts(world):
        # What repeats may be a whole epoch, so the first ends early if the usual pace has set in.
        step = slice(turn, turn + step_turns + 1)
        starts, lasts = runs(np.flatnonzero(actual_ns[step] <= 1.5 * usual_ns[step] + MS))
        first[turn : turn + min(starts[lasts - starts >= _SETTLED_TURNS] + _SETTLED_TURNS, default=step_turns + 1)] = (
            True
        )
    return first


def _world_starts(world: Array) -> list[int]:
    return [0, *(np.flatnonzero(np.diff(world)) + 1)]


def _starting(kind: Array, world: Array) -> Array:
    """Each group's turns up to its first of the commonest kind."""
    starting, common = np.zeros(len(kind), bool), kind == np.argmax(np.bincount(kind))
    firsts = _world_starts(world)
    for first, stop in zip(firsts, [*firsts[1:], len(kind)], strict=True):
        starting[first : first + int(np.argmax(common[first:stop])) + 1] = True
    return starting


def _or_all_but_halts(usual_ns: Array, part: Callable[[Array], tuple[Array, Array]], timeline: Timeline) -> Array:
    """Where nothing is known of the work, only the time for which the rank was plainly halted counts as excess."""
    turns = np.flatnonzero(np.isnan(usual_ns))
    (start_ns, end_ns), rank = part(turns), timeline.rank
    # Loading a model makes garbage, and collecting it is part of starting.
    halted_ns = np.where(timeline.under_way[turns], *(s.covered_ns(start_ns, end_ns) for s in (rank.halts, rank.stops)))
    if (idle := timeline.idle[turns]).any():
        # A halt between requests costs nothing, unless work was waiting for it to end. Nor does a disk.
        busy = Spans.union([rank.halts, *([rank.source.on_disk] if rank.source else [])])
        held_up = busy.covered_ns(end_ns - 100 * MS, end_ns) > 0
        halted_ns = np.where(idle, busy.covered_ns(start_ns, end_ns) * held_up, halted_ns)
    usual_ns[turns] = end_ns - start_ns - halted_ns
    return usual_ns


def _between_requests(job: Job, timeline: Timeline, cpu_ns: Array, size_ratio: Array) -> Array:
    compute_ns = timeline.compute_ns
    if job.serving is not None:
        return np.asarray(compute_ns - job.serving.covered_ns(*timeline.compute()) > compute_ns / 2 + MS)
    # Without marks: the rank sleeps, either just before a prompt or at a place where it often does.
    asleep = (compute_ns > 20 * MS) & ~(cpu_ns > compute_ns / 2)
    idle = np.zeros(len(timeline), bool)
    if not asleep.any():
        return idle
    sleeps = np.flatnonzero(asleep)
    asleep[sleeps] = timeline.rank.loading.covered_ns(*timeline.compute(sleeps)) < compute_ns[sleeps] / 2
    prompts, _ = runs(np.flatnonzero(size_ratio >= 2))
    if len(prompts) < len(timeline) / 8 and _rarer_than_steps(prompts):
        for lead in range(4):
            idle[prompts[prompts >= lead] - lead] = True
    counts = np.bincount(timeline.kind)
    sleeps = np.bincount(timeline.kind[asleep], minlength=len(counts))
    for kind in np.flatnonzero((sleeps >= 2) & (sleeps >= 0.3 * counts)):
        turns = timeline.kind == kind
        low_ns, middle_ns, high_ns = np.quantile(compute_ns[turns], [0.2, 0.5, 0.8])
        # A steady sleep is work done elsewhere, as on a GPU.
        if high_ns > 1.5 * low_ns and (counts[kind] * 4 <= counts.max() or middle_ns > 200 * MS):
            idle |= turns
    return np.asarray(idle & asleep)


def _rarer_than_steps(prompts: Array) -> bool:
    """Large operations that come every few turns are part of each step, as a gradient's buckets are."""
    return len(prompts) < 2 or bool(np.median(np.diff(prompts)) >= 12)


def idle_spans(timelines: list[Timeline]) -> Spans:
    return Spans.union(Spans.of(*timeline.compute(np.flatnonzero(timeline.idle))) for timeline in timelines)
