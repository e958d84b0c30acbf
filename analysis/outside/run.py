"""An engine's delays, what they cost, and how its ranks share a token's time."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..arrays import MS, SECOND, Spans
from ..job import Rank
from ..model import Cost, Delay, Phase, Suspect, Waiter
from .engines import Engine
from .episodes import episodes, held_up_steps, slow_steps
from .gpus import own_gpus
from .origins import Stretch
from .steps import Gauge, Steps, find_steps, traffic
from .turns import SAMPLE_NS, Turns

_LEAST_LOSS_NS = 200 * MS
_CALM_STEPS = 200
_ORDINARY_PROMPTS = 3
_WARM_UP_NS = 2 * SECOND
_LIMITS = {
    Gauge.TRAFFIC: "pauses were read from the traffic between the ranks; `stallscope probe` times every token",
    Gauge.ANSWERS: "pauses were read from the traffic to the clients",
    Gauge.REQUESTS: "only whole requests were timed, so a pause is placed no better than within its request",
    Gauge.CPU: "only CPU time shows progress, so only a rank that is stopped or kept from the CPU can be found",
}


class Share(NamedTuple):
    """Fractions of an ordinary token's time, which add up to 1."""

    rank: Rank
    computing: float
    on_wire: float  # what it had sent was on its way
    waiting: float
    samples: float  # how many they rest on
    gpus: frozenset[str]  # that it may compute on


class OutsideRun:
    def __init__(self, engine: Engine) -> None:
        self.job = engine.job
        self._engine, self._turns = engine, Turns(engine)
        self._on_wire = Spans.union(self._turns.in_flight.values())
        self._steps = [
            steps.paced_without(held_up_steps(steps, self._on_wire)) for steps in find_steps(engine, self._turns)
        ]
        self._slow = {steps: slow_steps(steps) for steps in self._steps}
        self._held_up = {steps: held_up_steps(steps, self._on_wire) for steps in self._steps}
        self._calm_rows = {
            steps: np.flatnonzero(~(slow | self._held_up[steps] | steps.table["opening"] | steps.table["unfinished"]))
            for steps, slow in self._slow.items()
        }
        self.step_ns = self._steps[0].step_ns if self._steps else 0
        self.gap_ns = 2 * self.step_ns
        self.floor_ns = max(_LEAST_LOSS_NS, 2 * self.step_ns)

    def delays(self) -> Iterator[Delay]:
        exits = list(self._exits)
        yield from exits
        broken = Spans.of([delay.start_ns for delay in exits], [delay.end_ns for delay in exits])
        holders = [self._on_wire, *(self._turns[rank].working for rank in self.job.ranks)]
        for steps, slow in self._slow.items():
            for first, last in episodes(steps, slow, self._held_up[steps], holders):
                for delay in self._delays(steps, first, last):
                    if broken.covered_ns(delay.start_ns, delay.end_ns) < (delay.end_ns - delay.start_ns) / 2:
                        yield delay

    def cost(self, start_ns: int, end_ns: int, origin: Rank | None) -> Cost:
        lost_ns = sum(delay.excess_ns for delay in self._exits if start_ns <= delay.start_ns and delay.end_ns <= end_ns)
        if not lost_ns:
            for steps in self._steps:
                rows = slice(*np.searchsorted(steps.table["time_ns"], [start_ns, end_ns], side="right"))
                lost_ns += int(steps.excess_ns[rows].sum())
        waiters: dict[int | None, Waiter] = {}
        for rank in self.job.ranks:
            # A restarted rank is there twice, and the first of them is the one that was left waiting.
            if origin and rank.number != origin.number and rank.lived(start_ns, end_ns):
                waiters.setdefault(rank.number, Waiter(rank, "recv", lost_ns))
        return Cost(lost_ns, tuple(waiters.values()))

    @cached_property
    def shares(self) -> list[Share]:
        calm = Spans.union(self._calm(steps) for steps in self._steps if steps.gauge is not Gauge.CPU)
        shares = []
        for rank in self.job.ranks:
            time_ns = rank.source.samples["time_ns"] if rank.source else np.array([0, self.job.last_seen_ns])
            own = Spans.common([calm, Spans.of(time_ns[:1], time_ns[-1:])]) if calm else calm
            if own:
                computing = self._turns[rank].working.overlap_ns(own) / own.total_ns
                on_wire = min(self._turns.on_wire(rank).overlap_ns(own) / own.total_ns, 1 - computing)
                gpus = own_gpus(self.job, self._turns, rank, own)
                shares.append(Share(rank, computing, on_wire, 1 - computing - on_wire, own.total_ns / SAMPLE_NS, gpus))
        return shares

    def dialled_as(self, rank: Rank) -> str | None:
        """The address at which the front calls it, which a rank in a container does not know itself."""
        sides = (side for side in self._engine.sides if side.rank in self._engine.front and side.peer is rank)
        return next((side.end.remote for side in sides if not side.end.accepted), None)

    @property
    def resolution_ns(self) -> int:
        """How well a pause is placed in time."""
        return max(self.step_ns, SAMPLE_NS)

    @property
    def limits(self) -> list[str]:
        """What could not be seen, worded for the user."""
        gauges = [steps.gauge for steps in self._steps]
        limits = [_LIMITS[gauge] for gauge in gauges[:1] if gauge in _LIMITS]
        if not gauges:
            limits.append("it did too little work to be timed")
        elif all(steps.requests is None for steps in self._steps):
            limits.append("no requests were seen, so a rank that sleeps in mid-token looks like an engine at rest")
        if gauges and len(self.job.ranks) > 1 and not len(traffic(self._engine)):
            limits.append("TCP counters show none of the ranks' tokens (RDMA, shared memory), so waits are not seen")
        return limits + self._engine.limits

    def _delays(self, steps: Steps, first: int, last: int) -> Iterator[Delay]:
        table, rows = steps.table, slice(first, last + 1)
        start_ns, end_ns, excess_ns = int(table["start_ns"][first]), int(table["time_ns"][last]), steps.excess_ns[rows]
        if excess_ns.sum() < self.floor_ns / 2:
            return
        calm = self._calm(steps, near=first)
        edges_ns = np.unique([start_ns, *table["time_ns"][rows]])
        expected_ns = end_ns - start_ns - int(excess_ns.sum())
        stretch = Stretch(self._engine, self._turns, Spans(edges_ns[:-1], edges_ns[1:]), expected_ns, calm)
        if not stretch.blames or self._ordinary(stretch, steps, rows):
            return
        idle_ns = start_ns - int(table["time_ns"][first - 1]) if first else 0
        ongoing = bool(table["unfinished"][last]) and end_ns >= self.job.last_seen_ns - SECOND
        if side := stretch.slow_side:
            # Of two ends that nothing else tells apart, a hub whose other links are well is the less likely.
            ends = sorted([side.rank, side.peer], key=lambda rank: rank in self._engine.front)
            parts = [([stretch.suspect(rank, late=False, idle_before_ns=idle_ns) for rank in ends], stretch.excess_ns)]
        else:
            parts = [([suspect], part_ns) for suspect, part_ns in stretch.late_ranks(self.floor_ns // 2, idle_ns)]
        phase = Phase.HANG if ongoing else Phase.TRANSFER if side else Phase.COMPUTE
        # The noise of the steps before it may have drawn the start forward.
        onset = first + int(np.argmax(np.cumsum(excess_ns) >= excess_ns.sum() / 5))
        onset_ns = int(table["start_ns"][onset] + table["expected_ns"][onset]) + self.resolution_ns
        times_ns = start_ns, end_ns, onset_ns
        for suspects, part_ns in parts:
            yield Delay(self.job, phase, *times_ns, part_ns, tuple(suspects), stretch.work_ratio, ongoing=ongoing)

    def _ordinary(self, stretch: Stretch, steps: Steps, rows: slice) -> bool:
        """Whether it took longer only because there was more to do, within the limits of everyday use."""
        if (stretch.held_back or stretch.slow_side) and stretch.work_ratio < 3:
            return False
        if steps.gauge is Gauge.CPU:
            return True
        opens = steps.table["opening"][rows]
        if stretch.work_ratio >= 3:
            warming_up = rows.start == 0 and opens[0]
            return stretch.excess_ns < max(_ORDINARY_PROMPTS * steps.prompt_ns, _WARM_UP_NS * warming_up, 250 * MS)
        return stretch.shared

    def _calm(self, steps: Steps, near: int | None = None) -> Spans:
        """The ordinary steps: all of them, or those nearest to a row."""
        rows = self._calm_rows[steps]
        if near is not None:
            at = int(np.searchsorted(rows, near))
            rows = rows[max(at - _CALM_STEPS, 0) : at + _CALM_STEPS]
        return Spans.of(steps.table["start_ns"][rows], steps.table["time_ns"][rows])

    @cached_property
    def _exits(self) -> list[Delay]:
        """A rank that ends in mid-work stalls the job until it is back. Those that follow it out are its victims."""
        delays: list[Delay] = []
        ended = [(rank.source.exit_ns, rank) for rank in self.job.ranks if rank.source and rank.source.exit_ns]
        for exit_ns, rank in sorted(ended, key=lambda entry: entry[0] + SAMPLE_NS * (entry[1] in self._engine.front)):
            if (not delays or exit_ns > delays[-1].end_ns) and (delay := self._exit(rank, exit_ns)):
                delays.append(delay)
        return delays

    def _exit(self, rank: Rank, exit_ns: int) -> Delay | None:
        def at_work(steps: Steps) -> bool:
            """A step that was under way counts too: a prompt is one long step."""
            later = steps.table["time_ns"] >= exit_ns - 2 * self.resolution_ns
            return bool((steps.table["start_ns"][later] <= exit_ns).any())

        steps = next(filter(at_work, self._steps), None)
        if steps is None or steps.gauge is Gauge.CPU:
            return None
        successors = (each.source for each in self.job.ranks if each.number == rank.number and each.source)
        back_ns = [int(each.samples["time_ns"][0]) for each in successors if each.samples["time_ns"][0] >= exit_ns]
        survived = any(each.last_seen_ns > exit_ns + SECOND for each in self._engine.front)
        # Without requests to go by, ranks that all leave for good have simply finished.
        if steps.requests is None and not (back_ns or survived):
            return None
        if not any(side.rank is rank for side in self._engine.sides) and rank not in self._engine.front:
            return None
        nodes_end_ns = max(each.node.end_ns for each in self.job.ranks if each.node)
        start_ns, end_ns = exit_ns - SAMPLE_NS, max(min(back_ns, default=nodes_end_ns), exit_ns)
        # Exits are noticed once a sample, so of workers that ended within one, any may have been the first.
        together = [
            each
            for each in self.job.ranks
            if each is not rank and each not in self._engine.front and each.source and each.source.exit_ns
            if abs(each.source.exit_ns - exit_ns) < SAMPLE_NS
        ]
        spans, none = Spans.of([start_ns], [end_ns]), Spans.of([], [])
        return Delay(
            self.job,
            Phase.HANG,
            start_ns,
            end_ns,
            exit_ns,
            end_ns - start_ns,
            tuple(Suspect(each, spans, none, late=True) for each in (rank, *together)),
            failed_ns=exit_ns,
            ongoing=not back_ns,
        )
