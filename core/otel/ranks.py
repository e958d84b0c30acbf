"""One process's events as spans. The events are untrusted: no value in them may raise, or make memory grow."""

from dataclasses import replace
from itertools import islice

from stallscope.tracer.events import EVENT, Op, Type

from ..notes import GroupNote, LabelNote, Note, ProcessNote
from .marks import MARK_TYPES, Event, Marks
from .scopes import Scope, Series
from .spans import WINDOW_NS, Attributes, Shape, Span, Value, span_id, window_place
from .times import TimeMap, steady_offset

UNFINISHED_AFTER_NS = 10_000_000_000
_MAX_PENDING = 4096
_MAX_KINDS = 1024

# Each of these has a beginning and an end that share an id. The values keep their keys and span ids apart.
_OPERATION, _DEVICE, _GC, _STAGE, _LOAD = 0, 1 << 32, 2 << 32, 3 << 32, 4 << 32
_UNFINISHED = 8 << 32
_BEGINNINGS = {Type.DEVICE_BEGIN: _DEVICE, Type.GC_BEGIN: _GC, Type.STAGE_BEGIN: _STAGE, Type.LOAD_BEGIN: _LOAD}
_ENDINGS = {
    Type.DEVICE_END: _DEVICE,
    Type.GC_END: _GC,
    Type.STAGE_END: _STAGE,
    Type.LOAD_END: _LOAD,
    Type.FAILED: _OPERATION,
    Type.TIMED_OUT: _OPERATION,
}
_NUMBER_KEYS = {
    _OPERATION: "stallscope.sequence",
    _DEVICE: "stallscope.sequence",
    _GC: "stallscope.gc.generation",
    _STAGE: "stallscope.micro_batch",
    _LOAD: "stallscope.sequence",
}
_OP_NAMES = {op.value: op.name.lower() for op in Op if op is not Op.NONE}
# Looking up an enum's member would take a tenth of the time that an event has.
_CALL, _ISSUE, _WAIT, _DONE = map(int, (Type.CALL, Type.ISSUE, Type.WAIT, Type.DONE))

_Pending = tuple[int, int | None, Scope | None, tuple[int, ...]]
"""When it started, since when its thread has been blocked on it, the mark that it started in, and its event."""


class RankSpans:
    def __init__(self, identity: str, time_map: TimeMap, all_operations: bool, spans: list[Span]) -> None:
        """`identity` tells this process from all others in the cluster. Finished spans are appended to `spans`."""
        self._job = identity  # until it joins a group
        self._attributes: Attributes = {}
        self._name = "process"
        self._salt = span_id(identity)
        self._time_map = time_map
        self._clock_error_ns: int | None = None
        self._all_operations = all_operations
        self._spans = spans
        self._notes: dict[int, GroupNote | LabelNote] = {}
        self._marks = Marks(self._salt, all_steps=all_operations)
        self._pending: dict[int, _Pending] = {}
        self._reported: set[int] = set()  # of the pending
        self._series: dict[tuple[int, ...], Series] = {}
        self._kinds: dict[tuple[int, ...], tuple[Series, Shape]] = {}
        self._window: Scope | None = None
        self._window_end_ns = 0

    def add_notes(self, notes: list[Note]) -> None:
        for note in notes:
            if isinstance(note, ProcessNote):
                self._attributes = {**self._attributes, "process.pid": note.pid}
            elif isinstance(note, GroupNote | LabelNote) and self._notes.get(note.id) != note:
                self._notes[note.id] = note
                if isinstance(note, GroupNote):
                    self._job, self._name = note.job, f"rank {note.rank}"
                    self._attributes = {**self._attributes, "stallscope.job": note.job, "stallscope.rank": note.rank}
                self._kinds.clear()
                self._series = {key: series for key, series in self._series.items() if key[1] != note.id}

    def add_events(self, packed: bytes) -> int:
        """Returns how many of them made no sense."""
        pending, marks, finish = self._pending, self._marks, self._finish
        offset_ns, from_boot_ns, until_boot_ns, invalid = 0, 0, -1, 0
        for event in EVENT.iter_unpack(packed):
            boot_ns, _, _, event_id, _, _, _, thread, _, event_type, _, _ = event
            if not from_boot_ns <= boot_ns <= until_boot_ns:
                try:
                    offset_ns, until_boot_ns, self._clock_error_ns = steady_offset(self._time_map, boot_ns)
                except ValueError:
                    invalid += 1
                    continue
                from_boot_ns = boot_ns
            unix_ns = boot_ns + offset_ns
            if event_type == _CALL:
                pending[event_id] = unix_ns, unix_ns, marks.by_thread.get(thread, marks.elsewhere), event
            elif event_type == _DONE:
                if begun := pending.pop(event_id, None):
                    finish(_OPERATION, begun, event, unix_ns)
            elif event_type == _ISSUE:
                pending[event_id] = unix_ns, None, marks.by_thread.get(thread, marks.elsewhere), event
            elif event_type == _WAIT:
                issued = pending.get(event_id) or (unix_ns, None, marks.by_thread.get(thread, marks.elsewhere), event)
                pending[event_id] = issued[0], unix_ns, issued[2], event
            else:
                invalid += not self._add_other(Event._make(event), unix_ns)
        for key in list(islice(pending, max(len(pending) - _MAX_PENDING, 0))):
            self._let_go(key, None)
        return invalid

    def advance(self, boot_ns: int, unix_ns: int) -> None:
        """Every event up to this moment has been added."""
        self._reported &= self._pending.keys()
        for key, (start_ns, blocked_ns, _, _) in list(self._pending.items()):
            if blocked_ns is None and unix_ns - start_ns > UNFINISHED_AFTER_NS:
                self._let_go(key, unix_ns)
            elif blocked_ns is not None and unix_ns - blocked_ns > UNFINISHED_AFTER_NS:
                self._report_unfinished(key, unix_ns)
        self._spans += self._marks.close_ended(boot_ns)
        if unix_ns >= self._window_end_ns:
            self._close_window()

    def finish(self, unix_ns: int | None) -> None:
        """No more events will come."""
        for key in list(self._pending):
            self._let_go(key, unix_ns)
        self._spans += self._marks.close_all()
        self._close_window()

    def _add_other(self, event: Event, unix_ns: int) -> bool:
        if event.type in MARK_TYPES:
            self._marks.add(event, unix_ns, self._job, self._scope_attributes())
        elif event.type in _BEGINNINGS:
            scope = self._marks.by_thread.get(event.thread, self._marks.elsewhere)
            if event.type == Type.DEVICE_BEGIN:
                issued = self._pending.get(event.id)
                scope = issued[2] if issued else self._marks.around(unix_ns)
            self._pending[_BEGINNINGS[Type(event.type)] | event.id] = unix_ns, unix_ns, scope, event
        elif event.type in _ENDINGS:
            family = _ENDINGS[Type(event.type)]
            if begun := self._pending.pop(family | event.id, None):
                if family == _OPERATION:
                    self._keep_whole(family, begun, event, unix_ns, Type(event.type).name.lower())
                else:
                    self._finish(family, begun, begun[3], unix_ns)
        else:
            return event.type in (Type.DEVICE_WAIT, Type.EXIT)
        return True

    def _finish(self, family: int, begun: _Pending, event: tuple[int, ...], end_ns: int) -> None:
        start_ns, blocked_ns, scope, _ = begun
        _, _, size, event_id, seq, peer, _, thread, note, _, op, _ = event
        if end_ns < start_ns:
            end_ns = start_ns
        if scope is None or scope.closed:
            scope = self._window
            if scope is None or not 0 < self._window_end_ns - end_ns <= 2 * WINDOW_NS:
                scope = self._open_window(start_ns, end_ns)
            if start_ns < scope.start_ns:
                scope.start_ns = start_ns
        if end_ns > scope.end_ns:
            scope.end_ns = end_ns
        key = family, note, op, peer, size, thread
        series, shape = self._kinds.get(key) or self._learn_kind(key)
        span = shape, scope.inside, self._salt ^ family ^ event_id, start_ns, end_ns, seq
        if self._all_operations or not scope.absorb(
            series,
            span,
            end_ns - blocked_ns if blocked_ns and blocked_ns < end_ns else 0,
            size if size > 0 and family <= _DEVICE else 0,
        ):
            self._spans.append(span)

    def _keep_whole(self, family: int, begun: _Pending, event: Event, end_ns: int, error: str | None) -> None:
        """For what failed with `error`, or else has not ended."""
        start_ns, _, scope, _ = begun
        end_ns = max(start_ns, end_ns)
        key = family, event.note, event.op, event.peer, event.size, event.thread
        _, shape = self._kinds.get(key) or self._learn_kind(key)
        if error:
            shape = replace(shape, attributes={**shape.attributes, "error.type": error}, failed=True)
        else:
            shape, family = replace(shape, name=f"{shape.name} (unfinished)"), family | _UNFINISHED
        # Ranks notice these at different times, so they go by their start, which they share.
        place = scope.inside if scope else window_place(start_ns)
        self._spans.append((shape, place, self._salt ^ family ^ event.id, start_ns, end_ns, event.seq))
        if scope:
            scope.end_ns = max(scope.end_ns, end_ns)

    def _report_unfinished(self, key: int, unix_ns: int | None) -> None:
        if key not in self._reported:
            self._reported.add(key)
            begun = self._pending[key]
            self._keep_whole(key >> 32 << 32, begun, Event._make(begun[3]), unix_ns or begun[0], None)

    def _let_go(self, key: int, unix_ns: int | None) -> None:
        start_ns, blocked_ns, _, event = begun = self._pending[key]
        if blocked_ns is None:
            # Nobody need wait for an issued operation. Its own id stays free, in case somebody still does.
            self._finish(_OPERATION, begun, Event._make(event)._replace(id=key | _UNFINISHED), start_ns)
        else:
            self._report_unfinished(key, unix_ns)
        del self._pending[key]
        self._reported.discard(key)

    def _open_window(self, start_ns: int, end_ns: int) -> Scope:
        self._close_window()
        self._window_end_ns = (end_ns // WINDOW_NS + 1) * WINDOW_NS
        own_id = span_id(self._salt, "window", end_ns)
        self._window = Scope(self._name, self._scope_attributes(), window_place(end_ns), own_id, start_ns, end_ns)
        return self._window

    def _scope_attributes(self) -> dict[str, Value | None]:
        return {**self._attributes, "stallscope.clock_error_ns": self._clock_error_ns}

    def _close_window(self) -> None:
        if self._window:
            self._spans += self._window.close()
            self._window = None

    def _learn_kind(self, key: tuple[int, int, int, int, int, int]) -> tuple[Series, Shape]:
        family, note, op, peer, size, thread = key
        if len(self._kinds) >= _MAX_KINDS:
            self._kinds.clear()
            if len(self._series) >= _MAX_KINDS:
                self._series.clear()
        if (series := self._series.get(key[:4])) is None:
            series = self._series[key[:4]] = Series(*self._describe(family, self._notes.get(note), op, peer))
        size_key = "stallscope.queue_depth" if family == _STAGE else "stallscope.bytes"
        attributes = {**series.attributes, "thread.id": thread, size_key: size if size >= 0 and family != _GC else None}
        self._kinds[key] = series, Shape(series.name, attributes, _NUMBER_KEYS[family])
        return self._kinds[key]

    def _describe(self, family: int, note: Note | None, op: int, peer: int) -> tuple[str, Attributes]:
        attributes = {key: self._attributes.get(key) for key in ("process.pid", "stallscope.rank")}
        if family == _GC:
            return "gc", attributes
        if family == _LOAD:
            return "data loader", attributes
        if family == _STAGE:
            return note.text if isinstance(note, LabelNote) else "stage", attributes | {"stallscope.stage": peer}
        if isinstance(note, GroupNote):
            attributes["stallscope.rank"] = note.rank
            attributes["stallscope.group"] = note.name
            attributes["stallscope.peer.rank"] = note.ranks[peer] if 0 <= peer < len(note.ranks) else None
        return _OP_NAMES.get(op, "operation") + (" on GPU" if family == _DEVICE else ""), attributes
