"""The shared memory between a job and its agent: a header, a ring of events, and an append-only area of notes.

The writer never looks at the reader, and overwrites the oldest event when the ring is full. An event's `position`
is the lap in which it was written, from 1, which tells the reader what is finished and how much it has missed.
"""

from __future__ import annotations

import bisect
import contextlib
import fcntl
import functools
import itertools
import json
import mmap
import os
import struct
import threading
from collections.abc import Callable
from typing import Any

from .events import EVENT

SLOTS = 1 << 17
"""6.5 MiB: two seconds at 20,000 asynchronous operations a second."""
NOTES_BYTES = 4 << 20  # takes memory only where it is written

_MAGIC = b"STALLRG1"
_HEADER = struct.Struct("<8sQ")  # magic, slots
_CURSOR = struct.Struct("<Q")  # follows the header: how far the agent has stored, for the agent that comes after it
EVENTS_AT = mmap.PAGESIZE
_MIN_SLOTS = 64
_WORDS = EVENT.size // 4

# Python builds for old C libraries (conda's, uv's) lack these names, and os.memfd_create too.
_MFD_CLOEXEC_ALLOW_SEALING = 1 | 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_SEAL_SIZE = 2 | 4


class RingWriter:
    """To write an event, take a lap and an offset from `slots`, and pack it into `events` with the lap last."""

    def __init__(self, slots: int = SLOTS) -> None:
        import ctypes

        self.fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"stallscope", _MFD_CLOEXEC_ALLOW_SEALING)
        if self.fd < 0:
            raise OSError(ctypes.get_errno(), "memfd_create failed")
        ring_bytes = slots * EVENT.size
        try:
            os.ftruncate(self.fd, EVENTS_AT + ring_bytes + NOTES_BYTES)
            fcntl.fcntl(self.fd, _F_ADD_SEALS, _SEAL_SIZE)
            os.pwrite(self.fd, _HEADER.pack(_MAGIC, slots), 0)
            # All pages at once, which is far cheaper than a fault in every fortieth operation of the first lap.
            self.events = mmap.mmap(self.fd, ring_bytes, mmap.MAP_SHARED | mmap.MAP_POPULATE, offset=EVENTS_AT)
        except OSError:
            os.close(self.fd)
            raise
        # Made of C iterators only, so that `next` is atomic among threads without a lock.
        laps = map(itertools.repeat, itertools.count(1), itertools.repeat(slots))
        offsets = itertools.repeat(range(0, ring_bytes, EVENT.size))
        self.slots = zip(itertools.chain.from_iterable(laps), itertools.chain.from_iterable(offsets), strict=False)
        self._notes_at = EVENTS_AT + ring_bytes
        self._notes_end = self._notes_at + NOTES_BYTES
        self._notes_lock = threading.RLock()

    def add_note(self, **fields: Any) -> None:
        """Append one of `core.notes`. It is dropped if the area is full."""
        line = json.dumps(fields, separators=(",", ":")).encode() + b"\n"
        with self._notes_lock:
            if self._notes_at + len(line) <= self._notes_end:
                self._notes_at += len(line)
                os.pwrite(self.fd, line, self._notes_at - len(line))


class RingReader:
    """Reads another process's ring, trusting none of it. It copies and does not map, so the ring adds no memory here.

    It keeps a duplicate of `fd`; the caller closes its own. Raises ValueError unless that is a sealed, sane ring.
    """

    def __init__(self, fd: int) -> None:
        try:
            sealed = fcntl.fcntl(fd, _F_GET_SEALS) & _SEAL_SIZE == _SEAL_SIZE
            magic, self._slots = _HEADER.unpack(os.pread(fd, _HEADER.size, 0))
            self._cursor: int = _CURSOR.unpack(os.pread(fd, _CURSOR.size, _HEADER.size))[0]
        except (OSError, struct.error) as error:
            raise ValueError(f"not a ring: {error}") from error
        if not sealed:
            raise ValueError("the ring's size is not sealed")
        if magic != _MAGIC:
            raise ValueError("not a ring of this version of stallscope")
        self._notes_at: int = EVENTS_AT + self._slots * EVENT.size
        self._notes_end = self._notes_at + NOTES_BYTES
        if not _MIN_SLOTS <= self._slots <= SLOTS or os.fstat(fd).st_size != self._notes_end:
            raise ValueError("the ring's header does not match its size")
        if self._cursor >= self._slots << 32:
            raise ValueError("the ring's cursor is out of range")
        self._fd = os.dup(fd)
        self._saved_cursor = self._cursor
        self._saving = threading.Lock()
        self._closed = False
        self._hole: int | None = None

    def drain(self) -> tuple[bytes, int]:
        """The events finished since the last call, at most a ring's worth, and how many were lost before them."""
        batches = []
        lost, room, window = 0, self._slots, _MIN_SLOTS
        while room > 0:
            laps_done, slot = divmod(self._cursor, self._slots)
            lap = laps_done + 1
            laps = self._laps(slot, min(window, room))
            if finished := len(laps) if laps.count(lap) == len(laps) else _run_length(laps, lap):
                # Copied again: in the first copy, a position may be newer than the fields before it.
                batch = self._read(slot, finished)
                if self._laps(slot, 1) == [lap]:  # else the writer came round meanwhile, and passed this slot first
                    batches.append(batch)
                    self._cursor += finished
                room -= finished
                window = min(window * 4, 4096)
            elif skipped := self._overwritten() if laps[0] > lap else self._abandoned(slot, lap):
                self._cursor += skipped
                lost += skipped
                room -= self._slots // 16  # bounds the work that a ring full of nonsense can cause
            else:
                break
        return b"".join(batches), lost

    def receipt(self) -> Callable[[], None]:
        """For any thread to call once all that has been drained so far is stored. A later reader begins there."""
        return functools.partial(self._save_cursor, self._cursor)

    def new_notes(self) -> bytes:
        """The whole lines of JSON that this reader has not returned yet."""
        if os.pread(self._fd, 1, self._notes_at) in (b"", b"\0"):
            return b""
        written = bytearray()
        while chunk := os.pread(self._fd, 1 << 14, self._notes_at + len(written)):
            text, end, _ = chunk.partition(b"\0")
            written += text
            if end:
                break
        lines = bytes(written[: written.rfind(b"\n") + 1])
        self._notes_at += len(lines) if end else len(written)  # a full area will never finish its last line
        return lines

    def close(self) -> None:
        """A later reader begins after all that has been drained."""
        self._save_cursor(self._cursor)
        with self._saving:
            self._closed = True
            os.close(self._fd)

    def _read(self, slot: int, count: int) -> bytes:
        return os.pread(self._fd, min(count, self._slots - slot) * EVENT.size, EVENTS_AT + slot * EVENT.size)

    def _laps(self, slot: int, count: int) -> list[int]:
        return memoryview(self._read(slot, count)).cast("I")[_WORDS - 1 :: _WORDS].tolist()

    def _overwritten(self) -> int:
        """How many events to skip once the writer has passed the cursor, leaving it some room to go on."""
        newest_lap = self._laps(0, 1)[0]
        head = bisect.bisect(range(self._slots), False, key=lambda slot: self._laps(slot, 1)[0] < newest_lap)
        oldest: int = (newest_lap - 2) * self._slots + head + self._slots // 16
        return max(oldest - self._cursor, 1)

    def _abandoned(self, slot: int, lap: int) -> int:
        """1 for a slot that was taken and never filled, because its writer failed between the two."""
        following = self._laps(slot + 1, 8) if slot + 1 < self._slots else [later - 1 for later in self._laps(0, 8)]
        if lap not in following:
            return 0
        # A thread that only lost the interpreter's lock for a moment gets until the next drain.
        seen_before, self._hole = self._hole == self._cursor, self._cursor
        return int(seen_before)

    def _save_cursor(self, cursor: int) -> None:
        with self._saving, contextlib.suppress(OSError):  # the job may have handed over a read-only descriptor
            if not self._closed and cursor != self._saved_cursor:
                self._saved_cursor = cursor
                os.pwrite(self._fd, _CURSOR.pack(cursor), _HEADER.size)


def _run_length(laps: list[int], lap: int) -> int:
    return len(list(itertools.takewhile(lap.__eq__, laps)))
