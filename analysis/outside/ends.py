"""The ends of TCP connections, and which of them belong together."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..arrays import MS, SECOND, Array, Table, groups
from ..recording import Source

_OVERLAP_SLACK_NS = 30 * SECOND  # the two agents find a connection at different moments


@dataclass(frozen=True, eq=False)
class End:
    """One process's records of one connection."""

    source: Source
    rows: Table

    @property
    def local(self) -> str:
        return str(self.rows["local"][0])

    @property
    def remote(self) -> str:
        return str(self.rows["remote"][0])

    @property
    def accepted(self) -> bool:
        return bool(self.rows["accepted"][0])

    @property
    def counted(self) -> bool:
        """Whether it has byte counts and times, and not only queues."""
        return bool(self.rows["acked_bytes"][0] >= 0)

    @cached_property
    def written_bytes(self) -> Array:
        # The side that dialled counts its SYN as a byte.
        return np.asarray(self.rows["acked_bytes"] + self.rows["send_queue_bytes"] - (not self.accepted))

    @cached_property
    def sent_ns(self) -> Array:
        """At each record, when data last went out. The kernel keeps that to its tick, of 1 to 10 ms."""
        return self._before("since_sent_ms")

    @cached_property
    def heard_ns(self) -> Array:
        return self._before("since_received_ms")

    @cached_property
    def arrivals(self) -> Table:
        """When bytes came in, and how many since the arrival before."""
        return self._moves(self.rows["received_bytes"], self.heard_ns)

    @cached_property
    def departures(self) -> Table:
        return self._moves(self.written_bytes, self.sent_ns)

    def _before(self, column: str) -> Array:
        return np.asarray(self.rows["time_ns"] - self.rows[column].astype(np.int64) * MS)

    def _moves(self, total_bytes: Array, time_ns: Array) -> Table:
        size = np.diff(total_bytes, prepend=0) * self.counted
        return Table(time_ns=time_ns, size=size).take(size > 0)


def ends_of(source: Source) -> Iterator[End]:
    table = source.connections
    numbers: dict[tuple[str, str], int] = {}
    code = [numbers.setdefault(pair, len(numbers)) for pair in zip(table["local"], table["remote"], strict=True)]
    for rows in groups(np.array(code)) if code else []:
        # A counter that falls belongs to a new connection between the same ports.
        for part in np.split(rows, np.flatnonzero(np.diff(table["received_bytes"][rows]) < 0) + 1):
            yield End(source, table.take(part))


def pair_up(ends: list[End]) -> dict[End, End]:
    """Each end's other end, where that was recorded too."""
    others: dict[End, End] = {}
    for as_dialled, as_accepted in _LIKENESSES:
        waiting: dict[Hashable, list[End]] = defaultdict(list)
        for end in ends:
            waiting[as_accepted(end)].append(end)
        # An engine that has closed its listening socket leaves two ends that both look dialled.
        for end in (end for end in ends if not end.accepted and end not in others):
            candidates = (each for each in waiting.get(as_dialled(end), ()) if each not in others and each is not end)
            if other := next((each for each in candidates if _at_one_time(end, each)), None):
                others[end], others[other] = other, end
    return others


def port_of(endpoint: str) -> str:
    return endpoint.rpartition(":")[2]


def _at_one_time(one: End, other: End) -> bool:
    times_ns = one.rows["time_ns"], other.rows["time_ns"]
    return bool(max(each[0] for each in times_ns) <= min(each[-1] for each in times_ns) + _OVERLAP_SLACK_NS)


# The same addresses; else the dialler's, as when the server is in a container; else the ports, as when the dialler is.
_LIKENESSES: tuple[tuple[Callable[[End], Hashable], Callable[[End], Hashable]], ...] = (
    (lambda end: (end.local, end.remote), lambda end: (end.remote, end.local)),
    (lambda end: end.local, lambda end: end.remote),
    (lambda end: (port_of(end.local), port_of(end.remote)), lambda end: (port_of(end.remote), port_of(end.local))),
)
