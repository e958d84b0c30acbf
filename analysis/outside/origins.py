"""Where the time went in a stretch that took too long: to which rank, or onto which connection."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..arrays import MS, Spans
from ..job import Rank
from ..model import Suspect
from .engines import Engine, Side
from .gpus import own_gpus
from .turns import SAMPLE_NS, Turns

_MOST = 0.6
_HEAVY_CPU_NS = 250 * MS


class Blame(NamedTuple):
    """Each is the time beyond what the same progress usually takes."""

    rank: Rank
    working_ns: float
    held_back_ns: float  # stopped, or waiting for a CPU
    cpu_ns: float

    @property
    def weight_ns(self) -> float:
        """Whose turn it was is inferred, and the scheduler's counters are not."""
        return self.working_ns + self.held_back_ns + self.cpu_ns


@dataclass(frozen=True, eq=False)
class Stretch:
    engine: Engine
    turns: Turns
    steps: Spans  # one by one, since causes tell one long transfer from many that are a little slow
    expected_ns: int
    calm: Spans  # ordinary steps nearby

    @property
    def start_ns(self) -> int:
        return int(self.steps.start_ns[0])

    @property
    def end_ns(self) -> int:
        return int(self.steps.end_ns[-1])

    @property
    def excess_ns(self) -> int:
        return self.end_ns - self.start_ns - self.expected_ns

    @cached_property
    def blames(self) -> list[Blame]:
        """The heaviest first."""
        ranks = (rank for rank in self.engine.job.ranks if rank.lived(self.start_ns, self.end_ns))
        return sorted(map(self._blame, ranks), key=lambda blame: -blame.weight_ns)

    @cached_property
    def slow_side(self) -> Side | None:
        """The connection that took the time, if one did."""
        waits_ns = {side: self._beyond_usual_ns(spans) for side, spans in self.turns.in_flight.items()}
        if not waits_ns:
            return None
        side = max(waits_ns, key=waits_ns.__getitem__)
        on_wire_ns = self._beyond_usual_ns(Spans.union(map(self._nearby, self.turns.in_flight.values())))
        computing_ns = max(min(blame.working_ns, blame.weight_ns / 2) for blame in self.blames)
        return side if on_wire_ns > max(self.excess_ns / 3, computing_ns) else None

    @property
    def shared(self) -> bool:
        """Whether several ranks took longer alike, as they do when the context grows."""
        first, second, *_ = [*self.blames, None]
        return (
            first is not None and second is not None and not self.held_back and second.weight_ns > first.weight_ns / 2
        )

    @property
    def held_back(self) -> bool:
        """Whether most of the time went to ranks that were not let run."""
        return sum(blame.held_back_ns for blame in self.blames) > _MOST * self.excess_ns

    def late_ranks(self, least_ns: int, idle_before_ns: int) -> list[tuple[Suspect, int]]:
        """Each with its part of the excess. There is one, unless several were held back in their turns."""
        first, *others = self.blames
        held_ns = {blame.rank: int(min(blame.held_back_ns, blame.working_ns)) for blame in others}
        if self.work_ratio >= 3 or first.held_back_ns > _MOST * self.excess_ns:
            held_ns = {}
        elif self.held_back:
            # Each part is net of the usual already, so no calm time is given to take that off again.
            held_ns[first.rank] = int(first.held_back_ns)
            scale = min(self.excess_ns / max(sum(held_ns.values()), 1), 1)
            return [
                (Suspect(rank, self.steps, Spans.of([], []), late=True), int(own_ns * scale))
                for rank, own_ns in held_ns.items()
                if own_ns * scale >= least_ns
            ]
        suspect = self.suspect(first.rank, late=True, idle_before_ns=idle_before_ns)
        return [(suspect, self.excess_ns - sum(held_ns.values()))]

    @cached_property
    def work_ratio(self) -> float:
        """How much more than usual the ranks had to tell each other, where that can be why it took longer."""
        # A long prompt on a busy machine is held back as well, but only because it has so much to compute.
        if self.held_back and sum(blame.cpu_ns for blame in self.blames) < max(self.excess_ns / 10, _HEAVY_CPU_NS):
            return 1.0
        ratios = {side: self._traffic_ratio(side) for side in self.engine.sides}
        # On a throttled link, one large message takes long as well, but no more bytes pass in a second than usual.
        if self.slow_side and ratios[self.slow_side] * self.expected_ns < self.end_ns - self.start_ns:
            return 1.0
        # A prompt is read in long steps. If the time went to many that were a little slow, the bytes did not cause it.
        took_ns = self.steps.end_ns - self.steps.start_ns
        in_long_steps = took_ns[took_ns > 3 * self.expected_ns / len(took_ns)].sum() >= self.excess_ns / 2
        marked = self.engine.job.prompt_ratio(self.start_ns, self.end_ns)
        return max([marked, *ratios.values()]) if in_long_steps else marked

    def suspect(self, rank: Rank, *, late: bool, idle_before_ns: int) -> Suspect:
        spans = self.steps
        if not rank.source:
            return Suspect(rank, spans, self.calm, late)
        usual_cpu_ns = self._usual_ns(rank, "lead_cpu_ns")
        if self.turns[rank].spins:
            usual_cpu_ns *= self._calm_share(self.turns[rank].working)
        on_gpu = bool(own_gpus(self.engine.job, self.turns, rank, self.calm))
        cpu_ns = int(self._rise(rank, "lead_cpu_ns", spans))
        return Suspect(rank, spans, self.calm, late, cpu_ns, int(usual_cpu_ns), on_gpu, idle_before_ns=idle_before_ns)

    def _blame(self, rank: Rank) -> Blame:
        turn = self.turns[rank]
        halted_ns = float(rank.halts.covered_ns(self.start_ns, self.end_ns))
        if not rank.source:
            return Blame(rank, self._beyond_usual_ns(turn.working), halted_ns, 0)
        spans = self.steps
        # The kernel books a wait when it ends, which may be a sample later.
        booked = Spans.of([self.start_ns], [self.end_ns + SAMPLE_NS])
        queued_ns, throttled_ns = (
            self._rise(rank, counter, booked) - self._usual_ns(rank, counter, spinning=turn.spins)
            for counter in ("lead_runqueue_ns", "throttled_ns")
        )
        cpu_ns = 0 if turn.spins else self._rise(rank, "lead_cpu_ns", spans) - self._usual_ns(rank, "lead_cpu_ns")
        held_back_ns = min(halted_ns + max(queued_ns, throttled_ns, 0), self.excess_ns)
        return Blame(rank, self._beyond_usual_ns(turn.working), held_back_ns, max(cpu_ns, 0))

    def _traffic_ratio(self, side: Side) -> float:
        sent = side.end.departures
        during = sent.between(self.start_ns, self.end_ns)["size"].sum()
        near = sent.between(int(self.calm.start_ns[0]), int(self.calm.end_ns[-1])) if self.calm else sent.take(slice(0))
        sizes = near["size"][self.calm.covered_ns(near["time_ns"] - 1, near["time_ns"]) > 0]
        if len(sizes) < 4:
            return 1.0
        per_ns = np.minimum(sizes, 4 * np.median(sizes)).sum() / self.calm.total_ns
        return float(during / max(per_ns * self.expected_ns, np.median(sizes)))

    def _beyond_usual_ns(self, spans: Spans) -> float:
        return max(float(spans.covered_ns(self.start_ns, self.end_ns)) - self._calm_share(spans) * self.expected_ns, 0)

    def _calm_share(self, spans: Spans) -> float:
        return spans.overlap_ns(self.calm) / max(self.calm.total_ns, 1)

    def _nearby(self, spans: Spans) -> Spans:
        edges_ns = [self.start_ns, self.end_ns, *self.calm.start_ns[:1], *self.calm.end_ns[-1:]]
        return spans.touching(min(edges_ns), max(edges_ns))

    def _usual_ns(self, rank: Rank, counter: str, *, spinning: bool = False) -> float:
        """A rank that spins runs up its counters for as long as it waits, too."""
        time_ns = self.end_ns - self.start_ns if spinning else self.expected_ns
        return self._rise(rank, counter, self.calm) / max(self.calm.total_ns, 1) * time_ns

    @staticmethod
    def _rise(rank: Rank, counter: str, spans: Spans) -> float:
        if not (rank.source and spans):
            return 0.0
        samples = rank.source.samples.between(int(spans.start_ns[0]), int(spans.end_ns[-1]), bracket=True)
        origin_ns = samples["time_ns"][0]
        at_start, at_end = (
            np.interp(edge_ns - origin_ns, samples["time_ns"] - origin_ns, samples[counter])
            for edge_ns in (spans.start_ns, spans.end_ns)
        )
        return float((at_end - at_start).sum())
