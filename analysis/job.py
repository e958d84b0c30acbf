"""A job's ranks and their operations, whichever tool recorded them."""

import enum
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stallscope.core.records import Incident
from stallscope.tracer.events import Op

from .arrays import MS, Array, Spans, Table
from .recording import Node, Source

NEVER = -1
"""In a time column: it did not happen. In a CPU time, size or row column: not known."""


class Outcome(enum.IntEnum):
    OPEN = 0
    DONE = 1
    FAILED = 2
    TIMED_OUT = 3


OPERATION_COLUMNS = {
    "issue_ns": np.int64,
    "begin_ns": np.int64,  # when a thread began to wait for it, or NEVER
    "end_ns": np.int64,  # when that wait ended, or NEVER
    "begin_cpu_ns": np.int64,  # the thread's CPU clock at those two moments
    "end_cpu_ns": np.int64,
    "size": np.int64,  # bytes
    "seq": np.uint32,
    "peer": np.int32,  # rank within the group
    "tag": np.int32,
    "thread": np.uint32,
    "group": np.uint16,  # index into Rank.groups
    "op": np.uint8,
    "outcome": np.uint8,
    "on_gpu": np.bool_,  # the times are the GPU stream's, not the thread's
}
MARK_COLUMNS = ("start_ns", "end_ns", "first_token_ns", "size", "tokens", "seq", "peer", "note")


def no_marks() -> Table:
    return Table(**{name: np.empty(0, np.int64) for name in MARK_COLUMNS})


def op_name(op: int) -> str:
    return Op(op).name.lower()


def is_message(op: Array) -> Array:
    return np.asarray(op <= Op.IRECV)


def is_send(op: Array) -> Array:
    return np.asarray((op == Op.SEND) | (op == Op.ISEND))


class Group(NamedTuple):
    world: str  # one building of the default group
    name: str
    ranks: tuple[int, ...]


class Ending(NamedTuple):
    """An interpreter's own decision to end, which may come seconds before its process has gone."""

    time_ns: int
    exception: str | None  # the class of the one that nothing caught

    @property
    def interrupted(self) -> bool:
        return self.exception == "KeyboardInterrupt"


@dataclass(eq=False)
class Rank:
    """One process of a job. A restarted rank is a second Rank with the same number."""

    number: int | None
    node: Node | None
    source: Source | None = None
    groups: list[tuple[Group, int]] = field(default_factory=list)  # each with this process's global rank at the time
    # OPERATION_COLUMNS, in the order of issue. Matching adds `match`, `ready_ns`, `blocker` and `complete`.
    operations: Table = field(
        default_factory=lambda: Table(**{name: np.empty(0, kind) for name, kind in OPERATION_COLUMNS.items()})
    )
    collections: Spans = field(default_factory=lambda: Spans.of([], []))  # of garbage
    loading: Spans = field(default_factory=lambda: Spans.of([], []))  # inside a DataLoader
    ending: Ending | None = None
    # MARK_COLUMNS, from the events that begin and end each mark. `end_ns` is NEVER while it is open.
    requests: Table = field(default_factory=no_marks)
    steps: Table = field(default_factory=no_marks)
    stages: Table = field(default_factory=no_marks)
    tokens: Table = field(
        default_factory=lambda: Table(**{n: np.empty(0, np.int64) for n in ("time_ns", "size", "id")})
    )

    @property
    def title(self) -> str:
        return "its process" if self.number is None else f"rank {self.number}"

    @cached_property
    def last_seen_ns(self) -> int:
        """The last moment at which it is known to have existed."""
        if self.source and self.source.exit_ns is not None:
            return self.source.exit_ns
        columns = [self.operations[name] for name in ("issue_ns", "begin_ns", "end_ns")]
        last_ns = max(int(column.max(initial=0)) for column in columns)
        if self.source and self.node:
            # Its exit would have been recorded, had the agent that followed it been running.
            last_ns = int(self.source.samples["time_ns"].max(initial=last_ns))
            if self.node.happenings(Incident.AGENT_START, last_ns + 1):
                return last_ns
        return max(last_ns, self.node.end_ns if self.node else 0)

    def lived(self, start_ns: int, end_ns: int) -> bool:
        """Whether it may have been part of the job at some moment of the interval."""
        issues_ns, exit_ns = self.operations["issue_ns"], self.source.exit_ns if self.source else None
        born_ns = min([*issues_ns[:1], *(self.source.samples["time_ns"][:1] if self.source else [])], default=0)
        # A power cut leaves no record of an exit.
        rebooted = self.source and self.node and self.node.happenings(Incident.REBOOT, self.last_seen_ns, start_ns)
        return born_ns <= end_ns and (exit_ns is None or exit_ns >= start_ns) and not rebooted

    def partners(self, rows: Array) -> set[int]:
        """The global ranks that take part in these operations, this one included."""
        operations = self.operations.take(rows)
        peers = np.where(is_message(operations["op"]), operations["peer"], NEVER)
        found: set[int] = set()
        for index, peer in set(zip(operations["group"].tolist(), peers.tolist(), strict=True)):
            group, own = self.groups[index]
            found.update(group.ranks if peer < 0 else (own, group.ranks[peer]))
        return found

    @cached_property
    def halts(self) -> Spans:
        """When it could not work, whatever it was about to do."""
        long = self.collections.end_ns - self.collections.start_ns >= 50 * MS
        return Spans.union([self.stops, Spans(self.collections.start_ns[long], self.collections.end_ns[long])])

    @cached_property
    def stops(self) -> Spans:
        """The halts that came from outside its process."""
        parts = [self.node.asleep, self.node.paused] if self.node else []
        return Spans.union(parts + ([self.source.stopped] if self.source else []))


@dataclass(eq=False)
class Job:
    id: str
    ranks: list[Rank]

    @cached_property
    def requests(self) -> Table:
        """The requests that any rank marked, in order; an open one ends with the recording."""
        requests = Table.concatenate([no_marks(), *(rank.requests.take(slice(None)) for rank in self.ranks)])
        requests["end_ns"] = np.where(requests["end_ns"] == NEVER, self.last_seen_ns, requests["end_ns"])
        return requests.sorted_by("start_ns")

    @cached_property
    def serving(self) -> Spans | None:
        """When a request was in progress, or None if the job marks none."""
        return Spans.of(self.requests["start_ns"], self.requests["end_ns"]) if len(self.requests) else None

    def prompt_ratio(self, start_ns: int, end_ns: int) -> float:
        """The longest prompt being read for most of the interval, against the run's ordinary prompts."""
        requests = self.requests.take(self.requests["size"] > 0)
        read_ns = np.where(requests["first_token_ns"] == NEVER, requests["end_ns"], requests["first_token_ns"])
        reading = np.minimum(read_ns, end_ns) - np.maximum(requests["start_ns"], start_ns) >= (end_ns - start_ns) / 2
        if not reading.any():
            return 1.0
        return float(requests["size"][reading].max() / np.quantile(requests["size"], 0.5, method="lower"))

    @property
    def ended(self) -> bool:
        return all(rank.source and rank.source.exit_ns is not None for rank in self.ranks)

    @cached_property
    def last_seen_ns(self) -> int:
        return max(rank.last_seen_ns for rank in self.ranks)
