"""What a run would have taken without some of its stalls, by replaying who waited for whom.

Around each stall, the origin's work and the slow transfers get their usual times back, and every operation ends as
early as its counterparts then allow. So a stall that hid behind another, or fell into a stage's slack, saves nothing.
"""

import numpy as np

from .arrays import Array, Spans, Table, codes
from .delays import TracedRun
from .job import Outcome
from .model import OWN_CODE, Run, Stall
from .timeline import Timeline

_MAX_TURNS = 20_000
"""Of a longer stretch, this many turns are replayed and stand for the rest."""
_SETTLING_STEPS = 3


def saved_ns(run: Run, stalls: list[Stall]) -> int:
    """How much sooner the run would have ended without these."""
    if not isinstance(run, TracedRun):
        return sum(stall.lost_ns for stall in stalls)
    # Where operations failed or never returned, there are no dependencies to follow: all of the outage is saved.
    outages = [stall for stall in stalls if stall.ongoing or stall.dominant == "recovery" or _broke(run, stall)]
    delays = [stall for stall in stalls if stall not in outages]
    windows = Spans.of([s.start_ns for s in delays], [s.end_ns + _SETTLING_STEPS * run.step_ns for s in delays])
    total_ns = Spans.of([s.end_ns - s.lost_ns for s in outages], [s.end_ns for s in outages]).total_ns
    for start_ns, end_ns in zip(windows.start_ns.tolist(), windows.end_ns.tolist(), strict=True):
        total_ns += _replay(run, [stall for stall in delays if start_ns <= stall.start_ns < end_ns], start_ns, end_ns)
    return total_ns


def _broke(run: TracedRun, stall: Stall) -> bool:
    return any(
        (t.column("outcome", t.turns(stall.start_ns, stall.end_ns)) > Outcome.DONE).any()
        for t in run.timelines.values()
    )


def _replay(run: TracedRun, stalls: list[Stall], start_ns: int, end_ns: int) -> int:
    in_transfer = [stall for stall in stalls if not _computed(run, stall)]
    spared = {
        t: _spared_ns(t, turns, stalls, in_transfer)
        for t in run.timelines.values()
        if _any(turns := t.turns(start_ns, end_ns))
    }
    if not spared:
        return 0
    count = sum(len(compute_ns) for compute_ns, _ in spared.values())
    if count <= _MAX_TURNS:
        return _gain_ns(spared, start_ns, end_ns)
    # From the start, so that a lone pause, which comes first, is in the part that is replayed.
    part = {t: (c[: (n := len(c) * _MAX_TURNS // count + 1)], w[:n]) for t, (c, w) in spared.items()}
    whole_ns, part_ns = (max(float(c.sum() + w.sum()) for c, w in each.values()) for each in (spared, part))
    until_ns = min(int(t.end_ns[t.turns(start_ns, end_ns).start + len(c) - 1]) for t, (c, _) in part.items())
    return int(_gain_ns(part, start_ns, until_ns) * whole_ns / max(part_ns, 1))


def _computed(run: TracedRun, stall: Stall) -> bool:
    """Whether the origin's own work accounts for the loss. A rank that stops inside an operation slows a transfer."""
    if stall.origin is None or (timeline := run.timelines.get(stall.origin)) is None:
        return False
    turns = timeline.turns(stall.start_ns, stall.end_ns)
    return bool((timeline.compute_ns[turns] - timeline.usual_compute_ns[turns]).sum() >= 0.9 * stall.lost_ns)


def _any(turns: slice) -> bool:
    return bool(turns.start < turns.stop)


def _spared_ns(timeline: Timeline, turns: slice, stalls: list[Stall], in_transfer: list[Stall]) -> tuple[Array, Array]:
    """By how much each turn's compute, and its transfer, would have been shorter."""

    def excess_ns(intervals: tuple[Array, Array], usual_ns: Array, chosen: list[Stall]) -> Array:
        during = Spans.of([stall.start_ns for stall in chosen], [stall.end_ns for stall in chosen])
        start_ns, end_ns = intervals
        return np.asarray((end_ns - start_ns - usual_ns[turns]) * (during.covered_ns(start_ns, end_ns + 1) > 0))

    own = [
        stall
        for stall in stalls
        if stall.origin in (None, timeline.rank)
        or any(w.rank is timeline.rank and w.op == OWN_CODE for w in stall.waiters)
    ]
    return (
        excess_ns(timeline.compute(turns), timeline.usual_compute_ns, own),
        excess_ns(timeline.transfer(turns), timeline.usual_transfer_ns, in_transfer),
    )


def _gain_ns(spared: dict[Timeline, tuple[Array, Array]], start_ns: int, end_ns: int) -> int:
    events = Table.concatenate([_events(i, t, *spared[t], start_ns, end_ns) for i, t in enumerate(spared)])
    matches, count = codes(events["match"])
    events["match"] = matches
    events = events.sorted_by("time_ns")
    ready_ns = [-np.inf] * count
    # How much earlier each rank is for having waited less; its own shortened work is already in the events' times.
    ahead_ns = [0.0] * len(spared)
    columns = (events[name].tolist() for name in ("ends", "rank", "match", "from_ns", "transfer_ns", "to_ns"))
    for ends, rank, match, from_ns, transfer_ns, to_ns in zip(*columns, strict=True):
        at_ns = from_ns - ahead_ns[rank]
        if ends:
            ahead_ns[rank] = to_ns - max(at_ns, ready_ns[match]) - transfer_ns
        elif at_ns > ready_ns[match]:
            ready_ns[match] = at_ns
    gains_ns = [
        ahead + float(compute_ns.sum()) for ahead, (compute_ns, _) in zip(ahead_ns, spared.values(), strict=True)
    ]
    return max(int(np.median(gains_ns)), 0)


def _events(index: int, timeline: Timeline, compute_ns: Array, wire_ns: Array, start_ns: int, end_ns: int) -> Table:
    """The rank's issues and the ends of its waits. Times count from `start_ns`, less the work spared so far."""
    first = timeline.turns(start_ns, end_ns).start
    turns = slice(first, first + len(compute_ns))
    operations = timeline.rank.operations
    begin_ns, finish_ns = timeline.column("begin_ns", turns) - start_ns, timeline.end_ns[turns] - start_ns
    # From the first operation that a turn waits for, which may have been issued long before.
    rows = slice(
        int(timeline.rows[turns].min()), int(np.searchsorted(operations["issue_ns"], start_ns + finish_ns[-1], "right"))
    )
    issue_ns = operations["issue_ns"][rows] - start_ns
    spared_ns = np.cumsum(compute_ns, dtype=np.float64)
    edges_ns = np.maximum.accumulate(np.stack([timeline.compute(turns)[0] - start_ns, begin_ns], axis=1).ravel())
    by_issue_ns = np.interp(issue_ns, edges_ns, np.stack([spared_ns - compute_ns, spared_ns], axis=1).ravel())
    transfer_ns = np.maximum(np.diff(timeline.transfer(turns), axis=0)[0] - wire_ns, 0)
    nothing = np.zeros(len(issue_ns))
    return Table(
        # At the same moment, an issue comes before others' ends, and after the rank's own.
        time_ns=np.concatenate([2 * issue_ns + 2 * np.isin(issue_ns, finish_ns), 2 * finish_ns + 1]),
        ends=np.arange(len(issue_ns) + len(finish_ns)) >= len(issue_ns),
        rank=np.full(len(issue_ns) + len(finish_ns), index),
        match=np.concatenate([operations["match"][rows], timeline.column("match", turns)]),
        from_ns=np.concatenate([issue_ns - by_issue_ns, begin_ns - spared_ns]),
        transfer_ns=np.concatenate([nothing, transfer_ns]),
        to_ns=np.concatenate([nothing, finish_ns - spared_ns]),
    )
