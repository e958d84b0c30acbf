"""Finds where a traced job's own time ran long, and what that cost the job."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from .arrays import MS, SECOND, Array, Spans
from .episodes import find_episodes
from .errands import expose_errands
from .hangs import find_hangs
from .job import Job, Rank, op_name
from .model import Cost, Delay, Phase, Suspect, Waiter
from .timeline import Timeline, build_timeline, idle_spans

_SMALLEST_LOSS_NS = 50 * MS
_NEARBY_NS = 15 * SECOND
_WAKING_NS = SECOND
_MAX_CALM_TURNS = 4000

_Piece = tuple[Timeline, Array]


class TracedRun:
    """A job whose operations have been matched."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.timelines = {rank: timeline for rank in job.ranks if (timeline := build_timeline(job, rank))}
        expose_errands(list(self.timelines.values()))
        self.idle = idle_spans(list(self.timelines.values()))
        self.step_ns = int(np.median([timeline.step_ns for timeline in self.timelines.values()] or [0]))
        # Without marks, a whole epoch repeats just as a token does. Pauses that are epochs apart are not one stall.
        turn_ns = np.median([t.step_ns / t.step_turns for t in self.timelines.values()] or [0])
        self.gap_ns = min(2 * self.step_ns, max(int(8 * turn_ns), 600 * MS))
        self._computes: list[_Piece] = []
        self._transfers: list[_Piece] = []
        floors_ns = []
        for timeline in self.timelines.values():
            pace_ns = timeline.step_ns / timeline.step_turns
            start_ns, end_ns = timeline.transfer()
            computes = find_episodes(timeline.compute_ns, timeline.usual_compute_ns, pace_ns)
            transfers = find_episodes(end_ns - start_ns, timeline.usual_transfer_ns, pace_ns)
            self._computes += [(timeline, turns) for turns in computes.pieces]
            self._transfers += [(timeline, turns) for turns in transfers.pieces]
            floors_ns.append(min(computes.floor_ns, transfers.floor_ns))
        self.floor_ns = max(int(min(floors_ns, default=0)), _SMALLEST_LOSS_NS)
        self._hangs = list(find_hangs(job, self.timelines))
        windows = [_window(timeline.compute(turns)) for timeline, turns in self._computes]
        windows += [_window(timeline.transfer(turns)) for timeline, turns in self._transfers]
        windows += [(hang.start_ns, hang.end_ns) for hang, _ in self._hangs]
        self.disturbed = Spans.of([start for start, _ in windows], [end + self._settling_ns for _, end in windows])

    def delays(self) -> Iterator[Delay]:
        for timeline, turns in self._computes:
            yield self._compute_delay(timeline, turns)
        # One slow transfer shows on every rank that took part in it.
        windows = [_window(timeline.transfer(turns)) for timeline, turns in self._transfers]
        together = Spans.of([start_ns for start_ns, _ in windows], [end_ns for _, end_ns in windows])
        clusters: list[list[_Piece]] = [[] for _ in range(len(together))]
        for piece, (_, end_ns) in zip(self._transfers, windows, strict=True):
            clusters[np.searchsorted(together.end_ns, end_ns)].append(piece)
        yield from map(self._transfer_delay, clusters)
        yield from (hang for hang, _ in self._hangs)

    def cost(self, start_ns: int, end_ns: int, origin: Rank | None) -> Cost:
        """How far the job fell behind its usual pace. A rank with slack can be late for free."""
        slowed = self._slowdown(start_ns, end_ns, origin)
        for hang, stuck in self._hangs:
            if hang.start_ns < end_ns and hang.end_ns > start_ns:
                # A rank's long wait may have ended well, just before the group broke.
                waiters = {waiter.rank: waiter for waiter in (*slowed.waiters, *stuck) if not _is(waiter.rank, origin)}
                return Cost(end_ns - start_ns, tuple(sorted(waiters.values(), key=lambda w: w.rank.number or 0)))
        return slowed

    def _slowdown(self, start_ns: int, end_ns: int, origin: Rank | None) -> Cost:
        lags_ns, found = [], []
        for rank, timeline in self.timelines.items():
            turns = timeline.turns(start_ns, end_ns + self._settling_ns)
            # A rank that joins later was not there to fall behind.
            if turns.start >= turns.stop or timeline.previous("begin_ns", turns)[0] > end_ns:
                continue
            turn_ns, wait_ns = self._excess(timeline, turns)
            lags_ns.append(turn_ns.sum())
            wait_ns = wait_ns * (timeline.column("begin_ns", turns) < end_ns)
            if not _is(rank, origin) and wait_ns.sum() > 0:
                op = int(np.argmax(np.bincount(timeline.column("op", turns), wait_ns)))
                found.append(Waiter(rank, op_name(op), min(int(wait_ns.sum()), end_ns - start_ns)))
        lost_ns = int(np.median(lags_ns or [0]))
        return Cost(lost_ns, tuple(w for w in found if w.waited_ns * 5 >= min(lost_ns, end_ns - start_ns)))

    def calm(self, timeline: Timeline, turns: slice = slice(None)) -> Array:
        """Which of the turns no delay and no idle time touched."""
        return np.asarray(self._unusual.covered_ns(timeline.previous("end_ns", turns), timeline.end_ns[turns]) == 0)

    @cached_property
    def _unusual(self) -> Spans:
        return Spans.union([self.disturbed, self.idle])

    @property
    def _settling_ns(self) -> int:
        # After a delay, queued work gives some of the time back.
        return min(self.step_ns, 300 * MS)

    def _excess(self, timeline: Timeline, turns: slice) -> tuple[Array, Array]:
        """By how much each whole turn, and its wait, outlasted those of its kind in the calm time nearby."""
        nearby = self._nearby(timeline, turns.start, turns.stop)
        calm, kind = self.calm(timeline, nearby), timeline.kind[nearby]
        within = slice(turns.start - nearby.start, turns.stop - nearby.start)
        wait_ns = timeline.end_ns[nearby] - timeline.column("begin_ns", nearby)
        counts = np.bincount(kind, calm)
        usual_wait_ns = (np.bincount(kind, wait_ns * calm) / np.maximum(counts, 1))[kind[within]]
        # The calm turns' compute may differ from the whole run's, and their waits go with it.
        drift_ns = (timeline.compute_ns[nearby] - timeline.usual_compute_ns[nearby]) * calm
        usual_ns = (
            timeline.usual_compute_ns[turns] + (np.bincount(kind, drift_ns) / np.maximum(counts, 1))[kind[within]]
        )
        waited_ns = wait_ns[within] - usual_wait_ns
        return timeline.compute_ns[turns] - usual_ns + waited_ns, waited_ns

    def _nearby(self, timeline: Timeline, first: int, stop: int) -> slice:
        reach_ns = max(_NEARBY_NS, 10 * self.step_ns)
        turns = timeline.turns(int(timeline.end_ns[first]) - reach_ns, int(timeline.end_ns[stop - 1]) + reach_ns)
        return slice(max(turns.start, first - _MAX_CALM_TURNS), min(turns.stop, stop + _MAX_CALM_TURNS))

    def _calm_turns(self, timeline: Timeline, first: int, stop: int) -> Array:
        nearby = self._nearby(timeline, first, stop)
        return np.arange(nearby.start, nearby.stop)[self.calm(timeline, nearby)]

    def _compute_delay(self, timeline: Timeline, turns: Array) -> Delay:
        start_ns, end_ns = timeline.compute(turns)
        usual_ns = timeline.usual_compute_ns[turns]
        cpu_ns, usual_cpu_ns = timeline.cpu_ns(turns), timeline.usual_cpu_ns[timeline.kind[turns]]
        usual_cpu_ns = np.minimum(np.where(np.isnan(usual_cpu_ns), cpu_ns, usual_cpu_ns), usual_ns)
        measured = not np.isnan(cpu_ns[np.argmax(end_ns - start_ns)])
        calm = self._calm_turns(timeline, turns[0], turns[-1] + 1)
        rested_ns, woke_ns = self._last_rest(timeline, int(turns[0]), int(start_ns[0]))
        suspect = Suspect(
            timeline.rank,
            Spans.of(start_ns, end_ns),
            Spans.of(*timeline.compute(calm)),
            late=True,
            cpu_ns=int(np.nansum(cpu_ns)) if measured else None,
            usual_cpu_ns=int(np.nansum(usual_cpu_ns)) if measured else None,
            on_gpu=bool(timeline.column("on_gpu", turns).any()),
            on_errand=bool(np.isin(turns, timeline.errands).all()),
            idle_before_ns=rested_ns,
            woke_ns=woke_ns,
        )
        excess_ns = timeline.compute_ns[turns] - usual_ns
        return Delay(
            self.job,
            Phase.COMPUTE,
            *_window((start_ns, end_ns)),
            onset_ns=_onset_ns(end_ns, excess_ns),
            excess_ns=int(excess_ns.sum(dtype=np.float64)),
            suspects=(suspect,),
            work_ratio=self._work_ratio(timeline, turns, excess_ns),
        )

    def _last_rest(self, timeline: Timeline, turn: int, start_ns: int) -> tuple[int, int]:
        """The length and the end of the longest recent rest. A prompt often stands between that and the first step."""
        # Waiting for the others leaves a processor as idle as having no request does.
        wait = Spans.of(timeline.previous("begin_ns", slice(turn, turn + 1)), [start_ns])
        rests = Spans.union([wait, self.idle.touching(start_ns - _WAKING_NS, start_ns)])
        if not rests:
            return 0, start_ns
        longest = int(np.argmax(rests.end_ns - rests.start_ns))
        return int(rests.end_ns[longest] - rests.start_ns[longest]), int(rests.end_ns[longest])

    def _transfer_delay(self, pieces: list[_Piece]) -> Delay:
        merged: dict[Timeline, list[Array]] = {}
        for timeline, turns in pieces:
            merged.setdefault(timeline, []).append(turns)
        slow = {timeline: np.concatenate(parts) for timeline, parts in merged.items()}
        excesses_ns = {
            t: np.diff(t.transfer(turns), axis=0)[0] - t.usual_transfer_ns[turns] for t, turns in slow.items()
        }
        worst = max(slow, key=lambda timeline: excesses_ns[timeline].sum())
        spans = Spans.union(Spans.of(*timeline.transfer(turns)) for timeline, turns in slow.items())
        start_ns, end_ns = int(spans.start_ns[0]), int(spans.end_ns[-1])
        # The rank at the other end may have got through its own part at once.
        involved = {
            number for timeline, turns in slow.items() for number in timeline.rank.partners(timeline.rows[turns])
        }
        suspects = []
        for rank in self.job.ranks:
            if any(number in involved for _, number in rank.groups) and rank.lived(start_ns, end_ns):
                calm = Spans.of([], [])
                if (own := self.timelines.get(rank)) and (within := own.turns(start_ns, end_ns)).start < within.stop:
                    calm_turns = self._calm_turns(own, within.start, within.stop)
                    calm = Spans.of(own.previous("end_ns", calm_turns), own.end_ns[calm_turns])
                suspects.append(Suspect(rank, spans, calm))
        return Delay(
            self.job,
            Phase.TRANSFER,
            start_ns,
            end_ns,
            onset_ns=_onset_ns(worst.end_ns[slow[worst]], excesses_ns[worst]),
            # Along a pipeline, the slow transfers of different ranks follow each other.
            excess_ns=min(int(sum(excess_ns.sum() for excess_ns in excesses_ns.values())), spans.total_ns),
            suspects=tuple(suspects),
            work_ratio=self._work_ratio(worst, slow[worst], excesses_ns[worst]),
        )

    def _work_ratio(self, timeline: Timeline, turns: Array, excess_ns: Array) -> float:
        """From the operations' sizes, or else from the prompt of the request that was waiting for its first token."""
        ratio = timeline.work_ratio[turns]
        if excess_ns[ratio > 1].sum() * 2 >= excess_ns.sum():
            return float(ratio.max())
        return self.job.prompt_ratio(*_window(timeline.compute(turns)))


def _is(rank: Rank, origin: Rank | None) -> bool:
    """Also in a later process, after a restart."""
    return origin is not None and rank.number == origin.number


def _window(intervals: tuple[Array, Array]) -> tuple[int, int]:
    return int(intervals[0].min()), int(intervals[1].max())


def _onset_ns(end_ns: Array, excess_ns: Array) -> int:
    """The latest moment by which a quarter of the excess can have built up."""
    accrued_ns = np.cumsum(excess_ns, dtype=np.float64)
    turn = int(np.argmax(accrued_ns >= accrued_ns[-1] / 4))
    return int(end_ns[turn]) - int(accrued_ns[turn] - accrued_ns[-1] / 4)
