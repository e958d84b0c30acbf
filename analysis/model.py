"""What the stages hand on: a Delay says who was late, and a Stall adds why."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from .arrays import Spans
from .job import Job, Rank

Dominant = Literal["compute", "transport", "recovery"]


class Phase(enum.Enum):
    COMPUTE = enum.auto()  # one rank was late while waiting for nobody
    TRANSFER = enum.auto()  # everybody had arrived, and still it took long
    HANG = enum.auto()  # an operation failed, or has not returned


@dataclass(frozen=True, eq=False)
class Suspect:
    """A rank that may have started a delay."""

    rank: Rank
    spans: Spans  # when it did the work that ran long, or took part in the transfer that did
    calm: Spans  # the same kind of work at its usual speed, nearby: what its sensors are compared with
    late: bool = False  # the others were waiting for it, and it for nobody
    # Its lead thread's CPU time within `spans`, and what that work usually takes. None if not measured.
    cpu_ns: int | None = None
    usual_cpu_ns: int | None = None
    on_gpu: bool = False
    on_errand: bool = False  # it did work that the others do not have
    idle_before_ns: int = 0  # the length of its last spell with nothing to do
    woke_ns: int | None = None  # when that ended; None if the delay began with it


OWN_CODE = "its own code"
"""In place of an operation, for a rank that waited by other means, such as a socket or a lock."""


class Waiter(NamedTuple):
    rank: Rank
    op: str
    waited_ns: int  # beyond its usual wait


@dataclass(frozen=True, eq=False)
class Delay:
    job: Job
    phase: Phase
    start_ns: int
    end_ns: int
    onset_ns: int  # whatever caused it had begun by then
    excess_ns: int  # how much longer than usual the suspects' work or transfer took
    suspects: tuple[Suspect, ...]
    work_ratio: float = 1.0  # the size of the work, against the usual size
    failed_ns: int | None = None  # when the first operation failed or timed out
    timed_out: bool = False
    ongoing: bool = False  # the job had not gone on when the recording ended
    circular: bool = False  # each rank waits for one that is itself waiting


class Cost(NamedTuple):
    """What a stretch of time cost the job as a whole."""

    lost_ns: int
    waiters: tuple[Waiter, ...]


class Run(Protocol):
    """A job, as one way of watching it sees it."""

    job: Job
    step_ns: int  # what a step or token usually takes
    gap_ns: int  # delays that are no further apart may be one stall
    floor_ns: int  # smaller losses are noise

    def delays(self) -> Iterable[Delay]: ...

    def cost(self, start_ns: int, end_ns: int, origin: Rank | None) -> Cost: ...


@dataclass(frozen=True, eq=False)
class Stall:
    job: Job
    start_ns: int
    end_ns: int
    lost_ns: int
    origin: Rank | None
    cause: str
    power: bool
    dominant: Dominant
    evidence: tuple[str, ...]
    ruled_out: tuple[str, ...]
    unchecked: tuple[str, ...]
    next_step: str
    waiters: tuple[Waiter, ...] = ()
    transition_ns: int | None = None  # how long the physical event lasted, where it has an end
    recovery_ns: int = 0
    split_ns: dict[str, int] = field(default_factory=dict)  # the origin's excess, by what it was doing
    ongoing: bool = False


@dataclass(frozen=True, eq=False)
class Finding:
    """Something that slows a run from start to end."""

    job: Job
    kind: str
    origin: Rank | None
    evidence: tuple[str, ...]
    next_step: str
    title: str | None = None  # where the kind's own name would mislead
