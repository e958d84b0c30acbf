"""Cluster time for the records being exported: the live map for fresh ones, and for a backlog what it was then."""

import contextlib
import math
import struct
from pathlib import Path

from stallscope.core.clockmap import ClockMap
from stallscope.core.errors import InputError
from stallscope.core.otel.times import TimeMap, recorded_times
from stallscope.core.records import WALL, Tier
from stallscope.core.segments import HEAD, decode_head, decode_rows, scan

from .node import Node

_LIVE_NS = 10_000_000_000
_STEP_NS = 1_000_000  # the agent stores a row at once when the offset moves this far
_OPENING_BYTES = 64 << 10


class ExportTimes:
    """The time map of one boot. It holds the rows of one host segment, and moves only forwards through them."""

    def __init__(self, node: Node, boot_id: str) -> None:
        self._node, self._boot_id = node, boot_id
        self._stored: TimeMap | None = None
        self._stored_until_ns: float = -1
        self._live_offset_ns = self._stepped_ns = 0

    def __call__(self, boot_ns: int) -> tuple[int, int | None]:
        """Raises ValueError for a boot whose host segments are gone."""
        this_boot = self._boot_id == self._node.clock.boot_id
        live_from_ns = self._live_from_ns() if this_boot else math.inf
        if boot_ns < live_from_ns:
            if boot_ns > self._stored_until_ns:
                self._load(boot_ns, live_from_ns + _LIVE_NS / 2)
            if self._stored:
                return self._stored(boot_ns)
            if not this_boot:
                raise ValueError("nothing ties this boot's clock to cluster time")
        return self._live(boot_ns)

    def _live(self, boot_ns: int) -> tuple[int, int | None]:
        if self._node.to_cluster_time:
            return self._node.to_cluster_time(boot_ns)
        now_boot_ns, wall_unix_ns, _ = self._node.read_clocks()
        return boot_ns + wall_unix_ns - now_boot_ns, None

    def _live_from_ns(self) -> int:
        """The live map is one line. It says nothing of the time before its last step, as after a paused VM."""
        now_ns = self._node.clock.boot_ns()
        offset_ns = self._live(now_ns)[0] - now_ns
        if abs(offset_ns - self._live_offset_ns) > _STEP_NS:
            self._node.record_wall()
            self._node.spool.flush()
            self._stepped_ns, self._stored_until_ns = now_ns, -1
        self._live_offset_ns = offset_ns
        return max(self._stepped_ns, now_ns - _LIVE_NS)

    def _load(self, boot_ns: int, stored_until_ns: float) -> None:
        chosen: Path | None = None
        following: list[tuple[int, int]] = []
        for name in self._node.spool.segment_names(Tier.HOST).values():
            path = self._node.spool.folder / name
            if opening := self._offsets(path, _OPENING_BYTES)[:1]:
                if chosen and opening[0][0] > boot_ns:
                    following, stored_until_ns = opening, opening[0][0]
                    break
                chosen = path
        self._stored_until_ns = stored_until_ns
        knots: list[tuple[int, int]] = []
        for at_ns, offset_ns in sorted(dict(self._offsets(chosen) + following).items()) if chosen else ():
            if knots and abs(offset_ns - knots[-1][1]) > _STEP_NS and at_ns - 1 > knots[-1][0]:
                knots.append((at_ns - 1, knots[-1][1]))
            knots.append((at_ns, offset_ns))
        if knots:
            times_ns, offsets_ns = map(list, zip(*knots, strict=True))
            self._stored = recorded_times(ClockMap(times_ns, offsets_ns, [None] * len(knots)))

    def _offsets(self, path: Path, max_bytes: int = -1) -> list[tuple[int, int]]:
        """Boot times and their offsets to cluster time; none from another boot's segment, or one evicted meanwhile."""
        offsets: list[tuple[int, int]] = []
        with contextlib.suppress(FileNotFoundError, InputError, struct.error), path.open("rb") as file:
            for block in scan(file.read(max_bytes)):
                if block.kind == HEAD and decode_head(block).boot_id != self._boot_id:
                    break
                if block.kind == WALL.kind:
                    offsets += [(at_ns, unix_ns - at_ns) for at_ns, _, unix_ns in decode_rows(WALL, block, {})]
                    if max_bytes > 0:
                        break
        return offsets
