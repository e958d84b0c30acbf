"""Reads segments into a Recording, keeping whatever is whole."""

import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from stallscope.core import records, segments
from stallscope.core.clockmap import ClockMap, RawClock, build_clock_maps
from stallscope.core.errors import InputError
from stallscope.core.notes import GroupNote, LabelNote, LimitNote, Note, ProcessNote, decode_notes
from stallscope.core.records import CONNECTION, EVENT, EXCHANGE, INCIDENT, PROCESS, SAMPLE, WALL, Incident, Layout
from stallscope.core.segments import Block

from .arrays import Array, Table, codes, groups, mix
from .recording import Happening, Node, Recording, Source
from .series import Series

ALL_TIME = (0, 1 << 62)
MAX_RECORDS = 80_000_000  # in one window; explaining as many events takes about 7 GiB
MAX_CLOCK_RECORDS = 40_000_000  # these are read whatever the window
MAX_SEGMENT_BYTES = 256 << 20
_CLOCK_LAYOUTS = (EXCHANGE, WALL, INCIDENT)
_EVENT_BATCH_BYTES = 4 << 20  # stays in the processor's cache while it is picked apart


@cache
def dtype_of(layout: Layout) -> np.dtype[np.void]:
    return np.dtype([(name, "<I" if code == records.NAME else f"<{code}") for name, code in layout.fields])


@dataclass
class _Boot:
    """What one node recorded between two reboots, still on its own clock."""

    host: str | None = None
    names: dict[str, int] = field(default_factory=dict)
    # Per segment: its blocks, and the map from its name indexes to this boot's.
    blocks: dict[Layout, list[tuple[list[Block], Array]]] = field(default_factory=lambda: defaultdict(list))
    events: dict[str, list[Block]] = field(default_factory=lambda: defaultdict(list))
    notes: dict[str, dict[Note, None]] = field(default_factory=lambda: defaultdict(dict))

    def table(self, layout: Layout, window_boot_ns: tuple[int, int] = ALL_TIME) -> Table:
        parts = [np.empty(0, dtype_of(layout))]
        for blocks, to_boot_index in self.blocks[layout]:
            payload = bytearray().join(block.payload() for block in blocks if block.overlaps(*window_boot_ns))
            rows = np.frombuffer(payload, dtype_of(layout))
            named = np.ones(len(rows), bool)
            for column in layout.name_columns:
                name = layout.fields[column][0]
                indexes = to_boot_index.take(rows[name], mode="clip")
                named &= indexes >= 0
                rows[name] = indexes
            parts.append(rows if named.all() else rows[named])
        return Table(**{name: np.concatenate([part[name] for part in parts]) for name, _ in layout.fields})

    def count(self, layouts: Iterable[Layout], window_boot_ns: tuple[int, int] = (-(1 << 63), 1 << 63)) -> int:
        """The records that the blocks' headers promise. Nothing is unpacked."""
        count = 0
        for layout in layouts:
            lists = self.events.values() if layout is EVENT else (blocks for blocks, _ in self.blocks[layout])
            size = sum(block.payload_bytes for blocks in lists for block in blocks if block.overlaps(*window_boot_ns))
            count += size // layout.struct.size
        return count

    def text(self, indexes: Array) -> Array:
        return np.asarray(np.array(list(self.names), object)[indexes])

    def raw_clock(self) -> RawClock:
        exchanges = self.table(EXCHANGE)
        for name in ("peer", "peer_boot_id"):
            exchanges[name] = self.text(exchanges[name])
        incidents = self.table(INCIDENT)
        sleeps = _rows(incidents.take(incidents["kind"] == self.names.get(Incident.SLEEP, -1)))
        return RawClock(_rows(exchanges), _rows(self.table(WALL)), [sleep[:2] for sleep in sleeps])


class _Timebase:
    """A ClockMap, applied to arrays."""

    def __init__(self, clock_map: ClockMap) -> None:
        self._boot_ns = np.array(clock_map.boot_ns, float)
        # Floats hold the offset's small changes exactly, and not the offset itself.
        self._base_ns = clock_map.offset_ns[0]
        self._rest_ns = np.array([offset_ns - clock_map.offset_ns[0] for offset_ns in clock_map.offset_ns], float)
        errors_ns = [error_ns for error_ns in clock_map.error_ns if error_ns is not None]
        self.error_ns = int(np.median(errors_ns)) if errors_ns else None

    def __call__(self, boot_ns: Array) -> Array:
        return np.asarray(boot_ns + self._base_ns + np.interp(boot_ns, self._boot_ns, self._rest_ns).astype(np.int64))

    def to_boot(self, window_ns: tuple[int, int]) -> tuple[int, int]:
        start_ns, end_ns = (edge_ns - self._base_ns for edge_ns in window_ns)
        return start_ns - int(self._rest_ns.max()), end_ns - int(self._rest_ns.min())


class SegmentReader:
    """Holds the blocks of many segments, still packed, and builds recordings from them."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.warnings: list[str] = []
        self._boots: dict[tuple[str, str], _Boot] = defaultdict(_Boot)
        # The same segment may come twice, from a state folder and from a recording of it.
        copies: dict[str, tuple[segments.Head, dict[int, Block], Path]] = {}
        for path in files:
            try:
                if blocks := self._scan(path):
                    head = segments.decode_head(blocks[0])
                    copies.setdefault(head.id, (head, {}, path))[1].update((_identity(b), b) for b in blocks[1:])
            except (OSError, ValueError, InputError) as error:
                self.warnings.append(f"{path} was left out: {getattr(error, 'strerror', None) or error}")
        self.segments = [(head, list(by_identity.values())) for head, by_identity, _ in copies.values()]
        for (head, blocks), (_, _, path) in zip(self.segments, copies.values(), strict=True):
            try:
                self._sort_blocks(head, blocks)
            except ValueError as error:
                self.warnings.append(f"the rest of {path} was left out: {error}")
        if (count := sum(boot.count(_CLOCK_LAYOUTS) for boot in self._boots.values())) > MAX_CLOCK_RECORDS:
            raise InputError(
                f"these are {count:,} heartbeats and incidents, and the limit is {MAX_CLOCK_RECORDS:,}: "
                "take a shorter recording, with stallscope collect --since"
            )
        maps = build_clock_maps({key: boot.raw_clock() for key, boot in self._boots.items()})
        self.clock_maps = {key: each for key, each in maps.items() if max(map(abs, each.offset_ns)) < ALL_TIME[1]}
        for node, _ in self._boots.keys() - self.clock_maps.keys():
            self.warnings.append(
                f"some records of {node} were left out: its clock records are missing, or make no sense"
            )

    def shift_clocks(self, shifts_ns: dict[str, int]) -> None:
        """Correct, by node, the clocks that no peer vouched for."""
        for (node, _), clock_map in self.clock_maps.items():
            clock_map.offset_ns[:] = [offset_ns + shifts_ns.get(node, 0) for offset_ns in clock_map.offset_ns]

    def recording(self, window_ns: tuple[int, int] = ALL_TIME) -> Recording:
        """From the blocks that reach into the window."""
        recording = Recording(warnings=list(self.warnings))
        bases = {key: _Timebase(clock_map) for key, clock_map in self.clock_maps.items()}
        by_node: dict[str, list[tuple[_Boot, _Timebase]]] = defaultdict(list)
        for key in sorted(bases.keys() & self._boots.keys()):
            by_node[key[0]].append((self._boots[key], bases[key]))
        count = sum(
            boot.count([EVENT, PROCESS, CONNECTION], base.to_boot(window_ns))
            + boot.count([SAMPLE], _with_keyframes(base.to_boot(window_ns)))
            for boots in by_node.values()
            for boot, base in boots
        )
        if count > MAX_RECORDS:
            raise InputError(
                f"these are {count:,} records, and the limit is {MAX_RECORDS:,}: narrow them with --since and --until"
            )
        for name, boots in by_node.items():
            node = recording.node(name)
            _read_host(node, boots, window_ns, recording)
            _warn_of_gaps(node, window_ns, recording)
            for boot, timebase in boots:
                _read_heartbeats(node, boot, timebase, bases, recording)
                recording.sources += _read_sources(node, boot, timebase, timebase.to_boot(window_ns))
        return recording

    def _scan(self, path: Path) -> list[Block]:
        if not stat.S_ISREG((found := path.stat()).st_mode):
            raise InputError("it is not a plain file")
        if found.st_size > MAX_SEGMENT_BYTES:
            raise InputError(f"it is over the limit of {MAX_SEGMENT_BYTES >> 20} MiB for one segment")
        damaged: list[int] = []
        blocks = list(segments.scan(path.read_bytes(), lambda start, end: damaged.append(end - start)))
        if (blocks or damaged) and not (blocks and blocks[0].kind == segments.HEAD):
            raise InputError("it is not a stallscope segment, or its beginning is damaged")
        if sum(block.payload_bytes for block in blocks if block.kind <= segments.NOTES) > segments.MAX_PAYLOAD_BYTES:
            raise InputError(f"its names and notes are over the limit of {segments.MAX_PAYLOAD_BYTES >> 20} MiB")
        if damaged:
            self.warnings.append(f"{path} is torn or damaged: {sum(damaged)} bytes were skipped, and the rest was read")
        return blocks

    def _sort_blocks(self, head: segments.Head, blocks: list[Block]) -> None:
        boot = self._boots[head.node, head.boot_id]
        boot.host = head.host
        names: dict[int, str] = {}
        for block in blocks:
            if block.kind == segments.NAMES:
                names |= segments.decode_names(block)
        # The last entry is for indexes whose names were in a damaged block.
        to_boot_index = np.full(max(names, default=0) + 2, -1)
        for index, name in names.items():
            to_boot_index[index] = boot.names.setdefault(name, len(boot.names))
        by_layout: dict[Layout, list[Block]] = defaultdict(list)
        for block in blocks:
            layout = records.LAYOUTS.get(block.kind)
            if layout and block.payload_bytes % layout.struct.size:
                raise ValueError(f"a block of {layout.name} does not hold whole records")
            if layout and layout is not EVENT:
                by_layout[layout].append(block)
            elif layout and block.source in names:
                boot.events[names[block.source]].append(block)
            elif block.kind == segments.NOTES and block.source in names:
                boot.notes[names[block.source]] |= dict.fromkeys(decode_notes(block.payload()))
        for layout, chosen in by_layout.items():
            boot.blocks[layout].append((chosen, to_boot_index))


def _identity(block: Block) -> int:
    return hash((block.first_boot_ns, block.last_boot_ns, len(block.raw), bytes(block.raw[-4:])))


def _with_keyframes(window_boot_ns: tuple[int, int]) -> tuple[int, int]:
    return window_boot_ns[0] - 2 * records.KEYFRAME_NS, window_boot_ns[1]


def _rows(table: Table) -> list[Any]:
    return list(zip(*(column.tolist() for column in table.columns.values()), strict=True))


def _on_cluster_time(table: Table, timebase: _Timebase) -> Table:
    table["time_ns"] = timebase(table.columns.pop("boot_ns"))
    return table.sorted_by("time_ns")


def _read_host(node: Node, boots: list[tuple[_Boot, _Timebase]], window_ns: tuple[int, int], into: Recording) -> None:
    node.recorded = True
    node.clock_error_ns = max((base.error_ns for _, base in boots if base.error_ns is not None), default=None)
    parts: dict[tuple[str, str], list[Table]] = defaultdict(list)
    for boot, timebase in boots:
        if boot.host:
            node.host = into.node(boot.host)
        names = list(boot.names)
        window_boot_ns = timebase.to_boot(window_ns)
        samples = _on_cluster_time(boot.table(SAMPLE, _with_keyframes(window_boot_ns)), timebase)
        for rows in filter(len, groups(codes(mix(samples["signal"], samples["device"]))[0])):
            parts[names[samples["signal"][rows[0]]], names[samples["device"][rows[0]]]].append(samples.take(rows))
        incidents = boot.table(INCIDENT)
        incidents["end_boot_ns"] = timebase(incidents["end_boot_ns"])
        for end_ns, kind, subject, value, start_ns in _rows(_on_cluster_time(incidents, timebase)):
            if names[kind] == Incident.VM_PAUSE and end_ns - start_ns < value / 2:
                end_ns = start_ns + int(value)
            node.incidents.setdefault(names[kind], []).append(Happening(start_ns, end_ns, names[subject], value))
        every_block = [block for listed in boot.blocks.values() for blocks, _ in listed for block in blocks]
        last_boot_ns = min(max(block.last_boot_ns for block in every_block), window_boot_ns[1])
        node.end_ns = max(node.end_ns, int(timebase(np.array(last_boot_ns))))
    for happenings in node.incidents.values():
        happenings.sort()
    for (signal, device), tables in parts.items():
        table = Table.concatenate(tables).sorted_by("time_ns")
        node.series.setdefault(signal, {})[device] = Series(table["time_ns"], table["value"], table["window_ns"])


def _warn_of_gaps(node: Node, window_ns: tuple[int, int], into: Recording) -> None:
    if count := sum(loss.value for loss in node.happenings(Incident.DROPPED, *window_ns)):
        into.warnings.append(
            f"{node.name} dropped {count:,.0f} records (a full disk, or a ring that overflowed), "
            "and verdicts about those moments may be wrong"
        )
    # A crash may be long before the window, and lasts until the agent's next start.
    started_ns = max((start.start_ns for start in node.happenings(Incident.AGENT_START, 0, window_ns[0])), default=0)
    for part in sorted({crash.subject for crash in node.happenings(Incident.PART_CRASHED, started_ns, window_ns[1])}):
        into.warnings.append(
            f"the {part} part of {node.name}'s agent crashed, so verdicts after that may be wrong; see the agent's log"
        )


def _read_heartbeats(
    node: Node, boot: _Boot, own: _Timebase, bases: dict[tuple[str, str], _Timebase], into: Recording
) -> None:
    exchanges, names = boot.table(EXCHANGE), list(boot.names)
    for rows in filter(len, groups(codes(mix(exchanges["peer"], exchanges["peer_boot_id"]))[0])):
        legs = exchanges.take(rows)
        peer = into.node(names[legs["peer"][0]]).name
        time_ns = own(legs["received_boot_ns"])
        theirs = bases.get((peer, names[legs["peer_boot_id"][0]]), own)
        inbound_ns = time_ns - theirs(legs["peer_sent_boot_ns"])
        outbound_ns = theirs(legs["peer_received_boot_ns"]) - own(legs["sent_boot_ns"])
        if theirs is own:
            # Without the peer's clock map, only the sum of the two legs means anything.
            inbound_ns = outbound_ns = (inbound_ns + outbound_ns) // 2
        table = Table(time_ns=time_ns, inbound_ns=inbound_ns, outbound_ns=outbound_ns)
        earlier = [node.heartbeats[peer]] if peer in node.heartbeats else []
        node.heartbeats[peer] = Table.concatenate([*earlier, table]).sorted_by("time_ns")


def _read_sources(node: Node, boot: _Boot, timebase: _Timebase, window_boot_ns: tuple[int, int]) -> Iterator[Source]:
    samples = _on_cluster_time(boot.table(PROCESS, window_boot_ns), timebase)
    connections = _on_cluster_time(boot.table(CONNECTION, window_boot_ns), timebase)
    for name in ("local", "remote", "interface"):
        connections[name] = boot.text(connections[name])
    exits_ns = {happening.subject: happening.start_ns for happening in node.happenings(Incident.PROCESS_EXIT)}
    for name in dict.fromkeys([*boot.notes, *boot.events]):
        notes = list(boot.notes[name])
        blocks = [block for block in boot.events[name] if block.overlaps(*window_boot_ns)]
        own_samples = samples.take(np.flatnonzero(samples["source"] == boot.names[name]))
        if blocks or len(own_samples):
            yield Source(
                name=name,
                node=node,
                process=next((note for note in reversed(notes) if isinstance(note, ProcessNote)), None),
                groups={note.id: note for note in notes if isinstance(note, GroupNote)},
                labels={note.id: note.text for note in notes if isinstance(note, LabelNote)},
                limits=[note.text for note in notes if isinstance(note, LimitNote)],
                samples=own_samples,
                connections=connections.take(np.flatnonzero(connections["source"] == boot.names[name])),
                read_events=partial(_read_events, sorted(blocks, key=lambda block: block.last_boot_ns), timebase),
                exit_ns=exits_ns.get(name),
            )


def _read_events(blocks: list[Block], timebase: _Timebase) -> Iterator[Array]:
    batch = bytearray()
    for block in blocks:
        batch += block.payload()
        if len(batch) >= _EVENT_BATCH_BYTES or block is blocks[-1]:
            events = np.frombuffer(batch, dtype_of(EVENT))
            boot_ns = np.ascontiguousarray(events["boot_ns"])
            events["boot_ns"] = timebase(boot_ns)
            # A ring is untrusted, and a time from the future would stretch the whole run.
            possible = (boot_ns > 0) & (boot_ns <= block.last_boot_ns + 10**9)
            yield events if possible.all() else events[possible]
            batch = bytearray()
