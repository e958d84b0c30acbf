"""Operations that failed or never returned, and the ranks that they were waiting for."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stallscope.core.signals import Signal
from stallscope.tracer.events import Op

from .arrays import MS, SECOND, Spans
from .job import NEVER, Job, Outcome, Rank, is_message, op_name
from .model import Delay, Phase, Suspect, Waiter
from .timeline import Timeline

_SHORTEST_NS = 500 * MS
_TOGETHER_NS = 200 * MS  # processes that are killed together are gone within this


class _Stuck(NamedTuple):
    rank: Rank
    row: int
    begin_ns: int
    end_ns: int
    outcome: Outcome

    def column(self, name: str) -> int:
        return int(self.rank.operations[name][self.row])


def find_hangs(job: Job, timelines: dict[Rank, Timeline]) -> Iterator[tuple[Delay, tuple[Waiter, ...]]]:
    stuck = [found for rank in job.ranks for found in _stuck_waits(rank, timelines.get(rank))]
    # A hang lasts until the job does something again, so retries and a rebuilt group belong to it.
    outages = Spans.of(
        [s.begin_ns for s in stuck], [_resumed_ns(job, s) or max(s.end_ns, s.rank.last_seen_ns) for s in stuck]
    )
    for start_ns, end_ns in zip(outages.start_ns.tolist(), outages.end_ns.tolist(), strict=True):
        within = sorted((s for s in stuck if start_ns <= s.begin_ns <= end_ns), key=lambda s: s.begin_ns)
        if _interrupted(job, start_ns):
            continue
        first_by_rank = {s.rank: s for s in reversed(within)}
        if any(
            s.outcome != Outcome.OPEN or _overdue(job, s, timelines.get(s.rank)) or _deserted(job, s) for s in within
        ):
            yield _hang(job, first_by_rank, timelines, start_ns, end_ns)


def _stuck_waits(rank: Rank, timeline: Timeline | None) -> Iterator[_Stuck]:
    operations = rank.operations
    for row in np.flatnonzero((operations["outcome"] != Outcome.DONE) & (operations["begin_ns"] != NEVER)).tolist():
        outcome, begin_ns = Outcome(operations["outcome"][row]), int(operations["begin_ns"][row])
        if outcome != Outcome.OPEN:
            yield _Stuck(rank, row, begin_ns, int(operations["end_ns"][row]), outcome)
        # If the job went on, either the ending was among dropped records, or this is a thread that listens for orders.
        elif not timeline or timeline.column("begin_ns", slice(-1, None))[0] <= begin_ns:
            yield _Stuck(rank, row, begin_ns, max(rank.last_seen_ns, begin_ns + 1), outcome)


def _resumed_ns(job: Job, stuck: _Stuck) -> int | None:
    if stuck.outcome == Outcome.OPEN and stuck.end_ns >= job.last_seen_ns:
        return None
    ends_ns = []
    for operations in (rank.operations for rank in job.ranks):
        later = operations.take(slice(int(np.searchsorted(operations["issue_ns"], stuck.end_ns)), None))
        if (done := later["outcome"] == Outcome.DONE).any():
            ends_ns.append(int(later["end_ns"][np.argmax(done)]))
    return min(ends_ns, default=None)


def _overdue(job: Job, stuck: _Stuck, timeline: Timeline | None) -> bool:
    """Whether an open wait is longer than such waits get. A server's ranks wait for the next request for hours."""
    waited_ns = stuck.end_ns - stuck.begin_ns
    if timeline is None or waited_ns < max(_SHORTEST_NS, 3 * timeline.step_ns):
        return False
    if job.serving is not None:
        return bool(job.serving.covered_ns(stuck.begin_ns, stuck.end_ns) >= _SHORTEST_NS)
    same = timeline.column("op") == stuck.column("op")
    same &= timeline.column("peer") == stuck.column("peer")
    same &= timeline.previous("op") == timeline.column("op", slice(-1, None))
    # A request is handed round from one rank, at a point of the pattern that ordinary steps do not pass.
    handed_round = stuck.column("op") in (Op.BROADCAST, Op.SCATTER, Op.RECV, Op.IRECV)
    return not (handed_round and not stuck.column("complete") and same.sum() * timeline.step_turns * 4 <= len(timeline))


def _deserted(job: Job, stuck: _Stuck) -> bool:
    """When one rank dies, a launcher ends the rest before their operations can fail."""
    if not stuck.rank.source or stuck.rank.source.exit_ns is None or stuck.column("op") <= Op.IRECV:
        return False
    for source in (rank.source for rank in _awaited(stuck, job.ranks, stuck.end_ns) if rank.source):
        if (exit_ns := source.exit_ns) and stuck.begin_ns - _SHORTEST_NS < exit_ns < stuck.end_ns:
            kills = source.node.signal(Signal.OOM_KILLS).values()
            if exit_ns < stuck.end_ns - _TOGETHER_NS or any(
                s.increase(exit_ns - SECOND, exit_ns + SECOND) > 0 for s in kills
            ):
                return True
    return False


def _interrupted(job: Job, start_ns: int) -> bool:
    """Whether it began with Ctrl-C. One that was already there, and made the user press it, is a hang."""
    endings = (rank.ending for rank in job.ranks if rank.ending and rank.ending.interrupted)
    return any(abs(ending.time_ns - start_ns) < _SHORTEST_NS for ending in endings)


def _hang(
    job: Job, stuck: dict[Rank, _Stuck], timelines: dict[Rank, Timeline], start_ns: int, end_ns: int
) -> tuple[Delay, tuple[Waiter, ...]]:
    failed_ns = min((s.end_ns for s in stuck.values() if s.outcome != Outcome.OPEN), default=None)
    until_ns = end_ns if failed_ns is None else failed_ns
    present = [rank for rank in job.ranks if rank.lived(start_ns - _SHORTEST_NS, until_ns)]
    blocked = {rank for rank, s in stuck.items() if s.begin_ns < until_ns}
    awaited = {rank for s in stuck.values() if s.rank in blocked for rank in _awaited(s, present, until_ns)}
    # The walk back ends at those that are awaited and wait for nobody.
    late = awaited - blocked
    # In a pipeline, some ranks begin to wait a step before the job as a whole has stopped.
    stopped_ns = max([start_ns, *(_last_done_ns(timelines.get(rank), until_ns) for rank in blocked)])
    spans = Spans.of([stopped_ns], [max(until_ns, stopped_ns + 1)])
    suspects = tuple(Suspect(rank, spans, _before(timelines.get(rank), start_ns), rank in late) for rank in present)
    delay = Delay(
        job,
        Phase.HANG,
        stopped_ns,
        max(end_ns, stopped_ns + 1),
        onset_ns=stopped_ns + min((until_ns - stopped_ns) // 4, _SHORTEST_NS),
        excess_ns=max(end_ns - stopped_ns, 1),
        suspects=suspects,
        failed_ns=failed_ns,
        timed_out=any(s.outcome == Outcome.TIMED_OUT for s in stuck.values()),
        ongoing=all(_resumed_ns(job, s) is None for s in stuck.values()),
        circular=not late and (_mismatched(stuck) or _all_behind_each_other(stuck, present, until_ns)),
    )
    waiters = (Waiter(s.rank, op_name(s.column("op")), s.end_ns - s.begin_ns) for s in stuck.values())
    return delay, tuple(sorted(waiters, key=lambda waiter: waiter.rank.number or 0))


def _awaited(stuck: _Stuck, present: list[Rank], until_ns: int) -> set[Rank]:
    """The ranks that had not issued their side of it in time."""
    partners = stuck.rank.partners(np.array([stuck.row]))
    absent = set()
    for rank in present:
        if rank is not stuck.rank and any(number in partners for _, number in rank.groups):
            issued_ns = rank.operations["issue_ns"][rank.operations["match"] == stuck.column("match")]
            if not (issued_ns < until_ns).any():
                absent.add(rank)
    return absent


def _mismatched(stuck: dict[Rank, _Stuck]) -> bool:
    """Whether ranks made different calls in one place. DDP issues several, and waits only for the last."""
    calls: set[tuple[int, int]] = set()
    for operations in (rank.operations for rank in stuck):
        rows = (operations["outcome"] != Outcome.DONE) & ~is_message(operations["op"])
        calls.update(zip(operations["match"][rows].tolist(), operations["op"][rows].tolist(), strict=True))
    return len(calls) > len({match for match, _ in calls})


def _all_behind_each_other(stuck: dict[Rank, _Stuck], present: list[Rank], until_ns: int) -> bool:
    """Whether there is a cycle of ranks, each waiting for the next to issue something."""
    waits = {rank: _awaited(s, present, until_ns) for rank, s in stuck.items()}
    while free := [rank for rank, others in waits.items() if not others & waits.keys()]:
        for rank in free:
            del waits[rank]
    return bool(waits)


def _last_done_ns(timeline: Timeline | None, until_ns: int) -> int:
    if timeline is None:
        return 0
    turns = slice(0, int(np.searchsorted(timeline.end_ns, until_ns)))
    return int(timeline.end_ns[turns][timeline.column("outcome", turns) == Outcome.DONE].max(initial=0))


def _before(timeline: Timeline | None, start_ns: int) -> Spans:
    if timeline is None:
        return Spans.of([], [])
    stop = int(np.searchsorted(timeline.end_ns, start_ns))
    turns = slice(max(stop - 2000, 0), stop)
    return Spans.of(timeline.previous("end_ns", turns), timeline.end_ns[turns])
