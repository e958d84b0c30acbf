"""One followed process: its ring, its samples, and whether it is at work."""

import socket
import struct
from array import array
from contextlib import suppress
from typing import Literal

from stallscope.core.notes import GroupNote, LimitNote, Note, ProcessNote, decode_notes
from stallscope.core.records import KEYFRAME_NS, PROCESS
from stallscope.tracer.events import EVENT, EVENT_FIELDS, NOT_KNOWN, Type
from stallscope.tracer.ring import RingReader

from .node import Node
from .process import Process, Reading, process_cpu_ns

How = Literal["traced", "attached", "client"]

LINGER_NS = 3_000_000_000
"""A job stays active this long after its last work."""
PATIENCE_NS = 30_000_000_000
"""And this long if it is then inside an operation or a mark, or busy. Beyond it, a receive is a server at rest."""
HALT_PATIENCE_NS = 600_000_000_000
"""And this long if it is stopped or frozen. Beyond it, somebody has parked the job."""

_MAX_NOTE_BYTES = 1 << 20
_NEVER_NS = -(1 << 62)


def _offset(field: str) -> int:
    names, codes = zip(*EVENT_FIELDS, strict=True)
    return struct.calcsize("<" + "".join(codes[: names.index(field)]))


def _meaning(kind: int) -> int:
    """Turns a column of event types into text that `bytes` methods can count, with no loop in Python."""
    if kind in (Type.CALL, Type.WAIT):
        return ord("(")
    if kind in (Type.DONE, Type.FAILED, Type.TIMED_OUT):
        return ord(")")
    if kind in (Type.REQUEST_BEGIN, Type.STEP_BEGIN, Type.STAGE_BEGIN, Type.LOAD_BEGIN):
        return ord("[")
    if kind in (Type.REQUEST_END, Type.STEP_END, Type.STAGE_END, Type.LOAD_END):
        return ord("]")
    return ord("g" if kind in (Type.GC_BEGIN, Type.GC_END) else ".")


_MEANINGS = bytes(map(_meaning, range(256)))
_TYPE_AT, _THREAD_AT = _offset("type"), _offset("thread")
_TIME = struct.Struct(f"<q{EVENT.size - 8}x")
_THREAD = struct.Struct("<I")


class Followed:
    """Other parts may read the public attributes and call `cpu_ns`. The rest belongs to the jobs part."""

    def __init__(self, node: Node, source: str, pid: int, process: Process | None, how: How, rule: str | None) -> None:
        self.source, self.pid, self.process = source, pid, process
        self.comm = process.comm if process else ""
        self.uid: int | None = None  # of the caller that handed over the ring
        self.ranked = False
        self.events = self.lost = 0
        self._node = node
        self._ring: RingReader | None = None
        self._connection: socket.socket | None = None
        self._note_bytes = self._open_operations = self._open_marks = 0
        self._reading: Reading | None = None
        self._stored_boot_ns = self._halted_boot_ns = _NEVER_NS
        # Sampled fast from the start, so that the first operation has samples before it.
        self._worked_boot_ns = self._drained_boot_ns = node.clock.boot_ns()
        self.describe(how, rule)

    def describe(self, how: How, rule: str | None) -> None:
        self.how, self.rule = how, rule
        self._node.spool.add_notes(self.source, [ProcessNote(self.pid, self.comm, how, rule)])

    def cpu_ns(self) -> int:
        return process_cpu_ns(self.pid) if self.process else NOT_KNOWN

    def adopt(self, ring: RingReader, connection: socket.socket, uid: int) -> None:
        """The connection is kept because its end tells the job to look for the next agent."""
        self._ring, self._connection, self.uid = ring, connection, uid
        if self.process is None and not self._hung_up():
            text = (
                "the agent cannot see this process in /proc (another PID namespace, or hidepid), so it has no samples"
            )
            self._node.spool.add_notes(self.source, [LimitNote(text)])

    def drain(self, boot_ns: int) -> None:
        if self._ring is None:
            return
        since_boot_ns, self._drained_boot_ns = self._drained_boot_ns, boot_ns
        packed, lost = self._ring.drain()
        if lines := self._ring.new_notes():
            self._take_notes(lines)
        if lost:
            self.lost += lost
            self._open_operations = self._open_marks = 0
            self._node.spool.losses.add(self.source, lost, since_boot_ns)
            self._node.fault(f"events of process {self.pid} were lost: its ring overflowed, or is corrupt")
        if packed:
            self._take_events(packed, boot_ns)
        if packed or lost:
            self._node.spool.when_accounted_for(self.source, self._ring.receipt())

    def sample(self, boot_ns: int, *, fast: bool) -> bool:
        """Record the process's state, and say whether it is still there."""
        if self.process is None:
            return not self._hung_up()
        if (reading := self.process.read(boot_ns)) is None:
            return False
        if fast or reading != self._reading or boot_ns - self._stored_boot_ns >= KEYFRAME_NS // 2:
            self._node.spool.add(PROCESS, boot_ns, self.source, *reading)
            self._stored_boot_ns = boot_ns
        if reading.state not in b"TtF":
            if self._halted_boot_ns != _NEVER_NS:
                self._halted_boot_ns, self._worked_boot_ns = _NEVER_NS, boot_ns
        elif self._halted_boot_ns == _NEVER_NS:
            self._halted_boot_ns = boot_ns
        self._reading = reading
        return True

    def gone(self) -> bool:
        return self.cpu_ns() == NOT_KNOWN if self.process else self._hung_up()

    def at_work(self, boot_ns: int) -> bool:
        quiet_ns = boot_ns - self._worked_boot_ns
        if quiet_ns < LINGER_NS or boot_ns - self._halted_boot_ns < HALT_PATIENCE_NS:
            return True
        busy = self._ring is not None and self._reading is not None and self._reading.state in b"RD"
        return quiet_ns < PATIENCE_NS and (busy or self._open_operations + self._open_marks > 0)

    def release_ring(self, boot_ns: int) -> None:
        self.drain(boot_ns)
        if self._ring and self._connection:
            self._ring.close()
            self._connection.close()
        self._ring = self._connection = None

    def _hung_up(self) -> bool:
        with suppress(BlockingIOError):
            try:
                return self._connection is None or not self._connection.recv(4096)
            except ConnectionError:
                return True
        return False

    def _take_events(self, packed: bytes, boot_ns: int) -> None:
        times_ns = array("q", (at_ns for (at_ns,) in _TIME.iter_unpack(packed)))
        self._node.spool.add_events(self.source, packed, min(times_ns), max(times_ns))
        self.events += len(times_ns)
        meanings = packed[_TYPE_AT :: EVENT.size].translate(_MEANINGS)
        count = meanings.count
        # A server at rest still collects garbage.
        if count(b"g") < len(meanings):
            self._worked_boot_ns = boot_ns
        last = meanings.rfind(b"(")
        # One wait may end several operations, so endings can outnumber the rest.
        surely_open = int(last > meanings.rfind(b")"))
        self._open_operations = max(surely_open, self._open_operations + count(b"(") - count(b")"))
        self._open_marks = max(0, self._open_marks + count(b"[") - count(b"]"))
        if self.process and last >= 0:
            self.process.threads.lead_by(_THREAD.unpack_from(packed, last * EVENT.size + _THREAD_AT)[0], boot_ns)

    def _take_notes(self, lines: bytes) -> None:
        room_bytes = max(0, _MAX_NOTE_BYTES - self._note_bytes)
        self._note_bytes += len(lines)
        notes = [note for line in lines[:room_bytes].splitlines() if line for note in _valid_notes(line)]
        self._node.spool.add_notes(self.source, notes)
        self.ranked = self.ranked or any(isinstance(note, GroupNote) for note in notes)
        if (refused := lines.count(b"\n") - len(notes)) > 0:
            self._node.spool.losses.add("notes", refused)
            self._node.fault(f"process {self.pid} wrote notes that are malformed, or more than 1 MiB of them")


def _valid_notes(line: bytes) -> list[Note]:
    try:
        return [note for note in decode_notes(line) if not isinstance(note, ProcessNote)]
    except ValueError:
        return []
