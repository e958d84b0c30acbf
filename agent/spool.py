"""The flight recorder: a size-capped folder of segments that every part of the agent writes to."""

import logging
import os
import struct
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from stallscope.core.config import Config
from stallscope.core.errors import InputError
from stallscope.core.notes import Note
from stallscope.core.records import EVENT, INCIDENT, Incident, Layout, Tier

from .clock import Clock
from .spool_files import TierFiles
from .spool_losses import Losses

MAX_WAITING_EVENT_BYTES = 16 << 20
MAX_WAITING_ROWS = 50_000
"""What may pile up in memory while the disk hangs. More is dropped, and counted."""

_Rows = dict[Layout, list[Sequence[Any]]]
_Events = tuple[str, bytes, int, int]

_log = logging.getLogger(__name__)


class Spool:
    """Any thread may add, and never waits for the disk: only `flush` touches it."""

    def __init__(self, config: Config, clock: Clock) -> None:
        self.folder = config.state_dir / "spool"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._tiers = {tier: TierFiles(self.folder, tier, config, clock) for tier in Tier}
        except OSError as error:
            raise InputError(f"cannot keep the spool in {self.folder}: {error.strerror}") from error
        if not os.access(self.folder, os.W_OK):
            raise InputError(f"cannot keep the spool in {self.folder}: this user may not write there")
        self.losses = Losses(config.state_dir / "dropped", clock)
        self._clock = clock
        self._error: str | None = None
        self._failures = 0
        self._rows: deque[tuple[Layout, Sequence[Any]]] = deque()
        self._events: list[_Events] = []
        self._event_bytes = 0
        self._note_changes: deque[tuple[str, list[Note] | None]] = deque()
        self._notes: dict[str, list[Note]] = {}
        self._receipts: dict[str, Callable[[], None]] = {}
        self._adding = threading.Lock()  # guards the events and the receipts
        self._flushing = threading.Lock()

    def add(self, layout: Layout, *fields: Any) -> None:
        """One record, in the layout's order, with strings for its names."""
        if len(self._rows) < MAX_WAITING_ROWS:
            self._rows.append((layout, fields))
        else:
            self.losses.add(layout.name, 1)

    def add_incident(
        self,
        kind: Incident,
        subject: str = "",
        value: float = 0.0,
        *,
        boot_ns: int | None = None,
        end_boot_ns: int | None = None,
    ) -> None:
        """It happened now, unless the times say otherwise."""
        boot_ns = self._clock.boot_ns() if boot_ns is None else boot_ns
        self.add(INCIDENT, boot_ns, boot_ns if end_boot_ns is None else end_boot_ns, kind.value, subject, value)

    def add_events(self, source: str, packed: bytes, first_boot_ns: int, last_boot_ns: int) -> None:
        with self._adding:
            if self._event_bytes + len(packed) <= MAX_WAITING_EVENT_BYTES:
                self._events.append((source, packed, first_boot_ns, last_boot_ns))
                self._event_bytes += len(packed)
            else:
                self.losses.add(source, len(packed) // EVENT.struct.size)

    def when_accounted_for(self, source: str, receipt: Callable[[], None]) -> None:
        """Call it once the source's events so far are on disk, themselves or in the count of the dropped."""
        with self._adding:
            self._receipts[source] = receipt

    def add_notes(self, source: str, notes: list[Note]) -> None:
        """They are repeated in each new segment, until the source is forgotten."""
        self._note_changes.append((source, notes))

    def forget(self, source: str) -> None:
        self._note_changes.append((source, None))

    def flush(self, *, sync: bool = False) -> None:
        """Write what was added. What the disk refuses is counted, and reported once it takes writes again."""
        with self._flushing:
            # Taken first, so that no source is forgotten while some of its records are still to come.
            note_changes = _take(self._note_changes)
            with self._adding:
                events, self._events, self._event_bytes = self._events, [], 0
                receipts, self._receipts = self._receipts, {}
            rows: dict[Tier, _Rows] = {tier: defaultdict(list) for tier in Tier}
            for layout, fields in _take(self._rows):
                rows[layout.tier][layout].append(fields)
            failures = self._failures
            self._flush_job_tier(rows[Tier.JOB], events, note_changes)
            self.losses.save()
            for receipt in receipts.values():
                receipt()
            self._flush_host_tier(rows[Tier.HOST])
            if sync:
                self._sync()
            # While a loss is unreported, every flush tries to write.
            if self._error and self._failures == failures:
                _log.info("the spool takes writes again")
                self.add_incident(Incident.FAULT, self._error, 1)
                self._error = None

    def segment_names(self, tier: Tier) -> dict[int, str]:
        """The files in `folder`, by number, oldest first. One may be evicted at any moment."""
        return self._tiers[tier].names()

    def status(self) -> dict[str, Any]:
        tiers = {tier.value: files.status() for tier, files in self._tiers.items()}
        return {"spool": tiers | {"dropped": self.losses.of_this_run()}, "problems": list(filter(None, [self._error]))}

    def close(self) -> None:
        self.flush(sync=True)
        for files in self._tiers.values():
            files.close()
        if lost := sum(count for *_, count in self.losses.reports()):
            _log.warning("%d records were lost, and the spool could not be told yet", lost)

    def _flush_job_tier(
        self, rows: _Rows, events: list[_Events], note_changes: list[tuple[str, list[Note] | None]]
    ) -> None:
        notes = [(source, added) for source, added in note_changes if added]
        for source, added in notes:
            self._notes.setdefault(source, []).extend(added)
        if rows or events or notes:
            files = self._tiers[Tier.JOB]
            try:
                if files.begin_if_due():
                    notes = list(self._notes.items())
                blocks = [files.encoder.notes(*entry) for entry in notes]
                blocks += [files.encoder.packed(EVENT, *entry) for entry in _joined(events)]
                files.append(b"".join(blocks + self._encode(files, rows)))
            except (OSError, UnicodeError) as error:
                self._failed(Tier.JOB, error, rows)
                for source, packed, _, _ in events:
                    self.losses.add(source, len(packed) // EVENT.struct.size)
        # The last change counts: a process that was let go may be followed again at once.
        for source, change in dict(note_changes).items():
            if change is None:
                self._notes.pop(source, None)

    def _flush_host_tier(self, rows: _Rows) -> None:
        reports = self.losses.reports()
        if not (rows or reports):
            return
        files = self._tiers[Tier.HOST]
        try:
            files.begin_if_due()
            blocks = self._encode(files, rows)
            if reports:
                blocks.append(files.encoder.rows(INCIDENT, reports))
            files.append(b"".join(blocks))
        except (OSError, UnicodeError) as error:
            self._failed(Tier.HOST, error, rows)
        else:
            self.losses.reported(reports)
        self.losses.save()

    def _encode(self, files: TierFiles, rows: _Rows) -> list[bytes]:
        blocks = []
        for layout, records in rows.items():
            try:
                blocks.append(files.encoder.rows(layout, records))
            except struct.error:
                # One value that does not fit its field must not cost the records beside it.
                for record in records:
                    try:
                        blocks.append(files.encoder.rows(layout, [record]))
                    except struct.error:
                        self.losses.add(layout.name, 1)
        return blocks

    def _sync(self) -> None:
        for tier, files in self._tiers.items():
            try:
                files.sync()
            except OSError as error:
                self._failed(tier, error, {})

    def _failed(self, tier: Tier, error: OSError | UnicodeError, rows: _Rows) -> None:
        self._tiers[tier].close()
        reason = error.strerror if isinstance(error, OSError) else "a name is not Unicode"
        sentence = f"cannot write to the spool: {reason}"
        if not self._error:
            _log.warning("%s; records are dropped, and counted, until it takes writes again", sentence)
        self._error = sentence
        self._failures += 1
        for layout, records in rows.items():
            self.losses.add(layout.name, len(records))


def _take(queue: deque[Any]) -> list[Any]:
    # popleft is atomic, so what other threads add meanwhile stays for the next flush.
    return [queue.popleft() for _ in range(len(queue))]


def _joined(events: list[_Events]) -> list[_Events]:
    """One batch for each source: larger blocks compress better, and cost less to write and to read."""
    batches: dict[str, list[_Events]] = defaultdict(list)
    for batch in events:
        batches[batch[0]].append(batch)
    joined = []
    for source, own in batches.items():
        _, packed, firsts_ns, lasts_ns = zip(*own, strict=True)
        joined.append((source, b"".join(packed), min(firsts_ns), max(lasts_ns)))
    return joined
