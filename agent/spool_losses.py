"""The count of records that the spool lost, kept until the spool itself can be told."""

import contextlib
import logging
import os
import threading
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from stallscope.core.records import Incident

from .clock import Clock

_FORMAT = 1
_MAX_SUBJECTS = 512
_FILE_BYTES = 32 << 10  # holds that many

_log = logging.getLogger(__name__)


class _Saved(msgspec.Struct):
    format: int
    boot_id: str
    since_boot_ns: int
    counts: dict[str, int]


class Losses:
    """Any thread may add. The file is rewritten in place, which a full disk allows, so the counts outlast the agent."""

    def __init__(self, path: Path, clock: Clock) -> None:
        self._path, self._clock = path, clock
        self._of_this_run: Counter[str] = Counter()
        self._unreported: Counter[str] = Counter()
        self._since_boot_ns = clock.boot_ns()
        self._lock = threading.Lock()
        self._load()
        self._saved = self._unreported.copy()
        self._write(self._saved, _FILE_BYTES)

    def add(self, subject: str, count: int, since_boot_ns: int | None = None) -> None:
        """They are from just now, unless `since_boot_ns` says otherwise."""
        with self._lock:
            since_boot_ns = since_boot_ns or self._clock.boot_ns()
            self._since_boot_ns = min(self._since_boot_ns, since_boot_ns) if self._unreported else since_boot_ns
            for counts in (self._of_this_run, self._unreported):
                counts[subject if subject in counts or len(counts) < _MAX_SUBJECTS else "others"] += count

    def of_this_run(self) -> dict[str, int]:
        with self._lock:
            return dict(self._of_this_run)

    def reports(self) -> list[tuple[Any, ...]]:
        """As INCIDENT rows. Give them to `reported` once they are written."""
        with self._lock:
            during = self._since_boot_ns, self._clock.boot_ns()
            return [(*during, Incident.DROPPED.value, *loss) for loss in self._unreported.items()]

    def reported(self, reports: list[tuple[Any, ...]]) -> None:
        with self._lock:
            self._unreported -= Counter({subject: count for *_, subject, count in reports})

    def save(self) -> None:
        with self._lock:
            counts = self._unreported.copy()
        if counts != self._saved and self._write(counts):
            self._saved = counts

    def _write(self, counts: Counter[str], padded_bytes: int = 0) -> bool:
        line = msgspec.json.encode(_Saved(_FORMAT, self._clock.boot_id, self._since_boot_ns, counts)) + b"\n"
        with contextlib.suppress(OSError), open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
            file.write(line.ljust(padded_bytes))
            file.flush()
            return True
        return False

    def _load(self) -> None:
        try:
            with self._path.open("rb") as file:
                saved = msgspec.json.decode(file.readline(_FILE_BYTES), type=_Saved)
            if saved.format > _FORMAT:
                raise ValueError("a newer stallscope wrote it")
        except FileNotFoundError:
            return
        except (OSError, ValueError, RecursionError) as error:
            _log.warning("what the last agent lost is not known, since %s cannot be read: %s", self._path, error)
            return
        self._unreported.update({subject: count for subject, count in saved.counts.items() if 0 < count < 1 << 63})
        if saved.boot_id == self._clock.boot_id and 0 < saved.since_boot_ns < self._since_boot_ns:
            self._since_boot_ns = saved.since_boot_ns
