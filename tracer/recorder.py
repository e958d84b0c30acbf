"""A process's one ring, and how events and notes get into it."""

from __future__ import annotations

import atexit
import contextlib
import gc
import itertools
import os
import struct
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from time import CLOCK_BOOTTIME, clock_gettime_ns, pthread_getcpuclockid, thread_time_ns
from typing import Any

from .channel import default_state_dir
from .events import CPU_ERROR_NS, EVENT, NOT_KNOWN, Type
from .garbage import collection_callbacks
from .link import Link
from .ring import RingWriter

MAX_TEXT = 256
_MAX_NOTE_ID = 0xFFFF


class Subject:
    """The fields that the events of one operation or mark have in common."""

    __slots__ = ("id", "note", "op", "peer", "seq", "size", "tag")

    def __init__(self, id: int, size: int, seq: int = 0, peer: int = NOT_KNOWN, tag: int = 0, note: int = 0) -> None:
        self.id, self.size, self.seq = id, size, seq
        self.peer, self.tag, self.note = peer, tag, note
        self.op = 0


class Thread:
    """The thread that made this, for another to write events in its name while it is blocked."""

    def __init__(self) -> None:
        self.id = threading.get_native_id()
        self.cpu_clock = pthread_getcpuclockid(threading.get_ident())


class _ThreadState:
    __slots__ = ("id", "off_cpu_ns", "read_again_boot_ns")

    def __init__(self) -> None:
        self.id = threading.get_native_id()
        self.off_cpu_ns = self.read_again_boot_ns = 0


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.state = _ThreadState()


def _field_writer() -> tuple[Callable[[int, int, int, int, int, int, int, int], None], Callable[[Any], None]]:
    """A function that writes an event of the calling thread, and one that gives it its ring, or takes that away.

    Every operation comes here at least twice, just after a context switch, when each bytecode costs tens of
    nanoseconds. Hence a closure, with nothing in it that it can do without.
    """
    slots: Iterable[tuple[int, int]] = ()
    events: Any = None
    threads, pack = _PerThread(), EVENT.pack_into

    def write(kind: int, size: int, id: int, seq: int, peer: int, tag: int, note: int, op: int) -> None:
        thread = threads.state
        boot_ns = clock_gettime_ns(CLOCK_BOOTTIME)
        if boot_ns > thread.read_again_boot_ns:
            thread.off_cpu_ns = boot_ns - thread_time_ns()
            thread.read_again_boot_ns = boot_ns + CPU_ERROR_NS
        # Unlike after a call of `next`, the interpreter lets no other thread or signal in after a `for`.
        for lap, at in slots:
            try:
                return pack(
                    events, at, boot_ns, boot_ns - thread.off_cpu_ns, size, id, seq, peer, tag, thread.id,
                    note, kind, op, lap,
                )  # fmt: skip
            except struct.error:  # the slot stays empty, and is counted as lost
                break
        return None

    def use(ring: RingWriter | None) -> None:
        nonlocal slots, events, threads
        events, slots = (ring.events, ring.slots) if ring else (None, ())
        threads = _PerThread()

    return write, use


class Recorder:
    """Writes nothing, and holds nothing, until it is started. A forked child begins stopped."""

    def __init__(self) -> None:
        self.ids: Iterator[int] = itertools.chain.from_iterable(itertools.repeat(range(1, 1 << 32)))
        self.write_fields, self._use = _field_writer()
        self.request_numbers, self.step_numbers = itertools.count(), itertools.count()
        self._reset()
        os.register_at_fork(after_in_child=self._leave_to_parent)

    def _reset(self) -> None:
        self.ring: RingWriter | None = None
        self.next_look_s = 0.0  # when marks may next look for an agent, on the monotonic clock
        self._link: Link | None = None
        self._use(None)
        self._gc_callbacks: list[Callable[..., Any]] = []
        self._starting = threading.RLock()
        self._note_ids = itertools.count(1)
        self._labels: dict[str, int] = {}
        self._limits: set[str] = set()

    def start(self, state_dir: str | None = None, how: str = "traced") -> None:
        """Make the ring, once, and offer it to the agent from now on. Where that fails, stay stopped."""
        with self._starting, contextlib.suppress(OSError, ImportError):
            if self.ring is None:
                self.ring = ring = RingWriter()
                self._use(ring)
                self._gc_callbacks = collection_callbacks(ring, self.ids)
                gc.callbacks.extend(self._gc_callbacks)
                if how != "client":  # nobody waits for a client
                    atexit.register(self._note_exit)
                self._link = Link(os.path.abspath(state_dir or default_state_dir()), how, ring.fd)

    def write(self, kind: int, of: Subject) -> None:
        """An event of the calling thread, now."""
        self.write_fields(kind, of.size, of.id, of.seq, of.peer, of.tag, of.note, of.op)

    def write_for(self, thread: Thread, kind: int, of: Subject) -> None:
        self.write_at(clock_gettime_ns(CLOCK_BOOTTIME), clock_gettime_ns(thread.cpu_clock), thread.id, kind, of)

    def write_at(self, boot_ns: int, cpu_ns: int, thread: int, kind: int, of: Subject) -> None:
        if ring := self.ring:
            fields = (boot_ns, cpu_ns, of.size, of.id, of.seq, of.peer, of.tag, thread, of.note, kind, of.op)
            with contextlib.suppress(struct.error):
                for lap, at in ring.slots:
                    EVENT.pack_into(ring.events, at, *fields, lap)
                    return

    def note(self, kind: str, **fields: Any) -> int:
        """Add a note that events can refer to. Gives its id, or 0 once those are used up."""
        note_id = next(self._note_ids)
        if self.ring is None or note_id > _MAX_NOTE_ID:
            return 0
        self.ring.add_note(note=kind, id=note_id, **fields)
        return note_id

    def label(self, text: str) -> int:
        note_id = self._labels.get(text)
        if note_id is None:
            note_id = self.note("label", text=text[:MAX_TEXT].encode(errors="replace").decode())
            if note_id:
                self._labels[text] = note_id
        return note_id

    def limit(self, text: str) -> None:
        """Tell the user, once, of something that cannot be seen in this process."""
        if self.ring is not None and text not in self._limits:
            self._limits.add(text)
            self.ring.add_note(note="limit", text=text[:MAX_TEXT])

    def _note_exit(self) -> None:
        """With torch loaded, a process takes a second or more to go. By then its peers have failed, or gone too."""
        error = getattr(sys, "last_value", None)  # set by the interpreter as it prints the traceback
        label = 0 if error is None else self.label(type(error).__name__)
        self.write(Type.EXIT, Subject(next(self.ids), NOT_KNOWN, note=label))

    def _leave_to_parent(self) -> None:
        atexit.unregister(self._note_exit)
        gc.callbacks[:] = [callback for callback in gc.callbacks if callback not in self._gc_callbacks]
        if self._link:
            self._link.close_in_child()
        if self.ring:
            with contextlib.suppress(OSError):
                os.close(self.ring.fd)
        self._reset()


def process_recorder() -> Recorder:
    """Kept on `sys`, because a job can hold this package twice: imported by name, and loaded by path."""
    recorder: Recorder = vars(sys).get("_stallscope_recorder") or vars(sys).setdefault(
        "_stallscope_recorder", Recorder()
    )
    return recorder
