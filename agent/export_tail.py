"""Follows one tier of the spool as it grows, and turns it into spans."""

import os
from collections import Counter, deque
from typing import NamedTuple

from stallscope.core.errors import InputError
from stallscope.core.otel.builder import BATCH_SPANS, SETTLE_NS, SpanBuilder
from stallscope.core.otel.spans import WINDOW_NS, Span
from stallscope.core.records import Tier
from stallscope.core.segments import HEAD, NOTES, Block, decode_head, scan

from .export_times import ExportTimes
from .node import Node

_READ_BYTES = 128 << 10
_WAIT_FOR_NOTES_NS = 1_000_000_000  # ranks agree on the job's id, which is part of trace ids, after they have begun


class Cursor(NamedTuple):
    """Spans have come out for everything before this. At offset 0 there is nothing earlier to remember."""

    segment: int
    offset: int = 0
    advanced_boot_ns: int = 0


class Tail:
    def __init__(
        self, node: Node, tier: Tier, cursor: Cursor | None, exits: dict[str, int], lost: Counter[str]
    ) -> None:
        """Without a cursor it starts at what this run of the agent writes. It counts in `lost` what it cannot read."""
        self._node, self._tier, self._exits, self._lost = node, tier, exits, lost
        upcoming = max(self._segments(), default=0) + 1
        self.cursor = cursor if cursor and cursor.segment <= upcoming else Cursor(upcoming)
        self.caught_up = False
        self._segment, self._offset, self._fetched = self.cursor.segment, 0, 0
        self._fd: int | None = None
        self._names: dict[int, str] = {}
        self._blocks: deque[tuple[Block, int]] = deque()  # fetched, each with the offset of its end
        self._builder: SpanBuilder | None = None
        self._boot_id: str | None = None
        self._spans: list[Span] = []

    def recover(self) -> None:
        """Read up to the cursor again without a word, to know the requests, steps and sums that were open there."""
        goal, counted = self.cursor, self._lost.copy()
        if not goal.offset or goal.segment not in self._segments():
            return
        self._segment = max((number for number in self._segments() if number < goal.segment), default=goal.segment)
        while (self._segment, self._offset) < goal[:2] and self._step(None):
            self._take()
        if self._builder:
            self._builder.advance(goal.advanced_boot_ns)
        self._take()
        self._lost.subtract(self._lost - counted)

    def read(self, *, last: bool = False) -> list[Span]:
        """The next spans, with `cursor` moved past them. The `last` time, nothing is held back for later records."""
        now_boot_ns = self._node.clock.boot_ns()
        if self.caught_up and self._blocks:
            self._fetch()  # for the notes that those blocks were waiting for
        self.caught_up = False
        while len(self._spans) + len(self._builder.spans if self._builder else ()) < BATCH_SPANS:
            if not self._step(None if last else now_boot_ns):
                self.caught_up = True
                break
        if self._builder and self.caught_up:
            if self._boot_id != self._node.clock.boot_id:
                self._finish_boot()
                self._move_to(self._segment + 1)
            else:
                self._builder.advance(now_boot_ns + (WINDOW_NS if last else -SETTLE_NS - _WAIT_FOR_NOTES_NS))
        self.cursor = Cursor(self._segment, self._offset, self._builder.advanced_boot_ns if self._builder else 0)
        return self._take()

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _step(self, now_boot_ns: int | None) -> bool:
        """Take one block, or get nearer to one. False if there is none, or the next is too fresh."""
        if not self._blocks:
            return self._fetch() or self._next_segment()
        block, end = self._blocks[0]
        if now_boot_ns and 0 <= now_boot_ns - block.last_boot_ns < _WAIT_FOR_NOTES_NS:
            return False
        self._blocks.popleft()
        self._offset = end
        if self._builder and block.kind > NOTES:
            self._builder.add(block, self._names)
        return True

    def _fetch(self) -> bool:
        if self._fd is None:
            try:
                self._fd = os.open(self._node.spool.folder / self._segments()[self._segment], os.O_RDONLY)
            except (KeyError, FileNotFoundError):
                return False
        try:
            blocks = list(scan(data := os.pread(self._fd, _READ_BYTES, self._fetched)))
            if not blocks and len(data) == _READ_BYTES:
                blocks = list(scan(os.pread(self._fd, os.fstat(self._fd).st_size, self._fetched)))
            self._queue(blocks)
        except InputError:  # damaged, or a newer stallscope has written it
            self._lost["segments"] += 1
            self._fetched = os.fstat(self._fd).st_size
            return False
        return bool(blocks)

    def _queue(self, blocks: list[Block]) -> None:
        start = self._fetched
        for block in blocks:
            if start + block.end - len(block.raw) > self._fetched:
                self._lost["blocks"] += 1
            self._fetched = start + block.end
            self._blocks.append((block, self._fetched))
            if block.kind == HEAD:
                self._begin_segment(block)
            elif self._builder and block.kind <= NOTES:
                self._builder.describe(block, self._names)

    def _begin_segment(self, block: Block) -> None:
        head = decode_head(block)
        if head.boot_id != self._boot_id:
            self._finish_boot()
            self._boot_id = head.boot_id
            self._builder = SpanBuilder(
                head,
                ExportTimes(self._node, head.boot_id),
                all_operations=self._node.config.otlp_all_operations,
                exits=self._exits,
                unreadable=self._lost,
            )

    def _next_segment(self) -> bool:
        numbers = self._segments()
        following = next((number for number in numbers if number > self._segment), None)
        if following is None:
            return False
        # The last blocks may have come just before the next segment did.
        if not self._fetch():
            if following == min(numbers):  # the spool has evicted all before it
                self._lost["segments"] += following - self._segment - (self._fd is not None)
            self._move_to(following)
        return True

    def _move_to(self, segment: int) -> None:
        self.close()
        self._segment, self._offset, self._fetched, self._names = segment, 0, 0, {}

    def _finish_boot(self) -> None:
        if self._builder:
            self._builder.finish()
            self._spans += self._builder.take()
        self._builder = self._boot_id = None

    def _take(self) -> list[Span]:
        spans, self._spans = self._spans, []
        return spans + self._builder.take() if self._builder else spans

    def _segments(self) -> dict[int, str]:
        return self._node.spool.segment_names(self._tier)
