"""What has been changed and what it was before. Each change is written here first."""

from pathlib import Path
from typing import Literal

import msgspec

from stallscope.core.errors import InputError

FORMAT = 1
Suspend = Literal["armed", "asked"] | None  # how far a timed suspend has got


class Entry(msgspec.Struct):
    original: str
    written: list[str]  # what we may have left there: as written, and as the kernel then showed it
    target: str | None = None  # None while a write is under way, when the setting may show anything


class Contents(msgspec.Struct):
    format: int = FORMAT
    sysfs: str = ""
    entries: dict[str, Entry] = {}  # by "<kind>:<device>"
    yielded: dict[str, str] = {}  # what somebody else changed while we held it, and what we had found there
    suspend: Suspend = None


class _Versioned(msgspec.Struct):
    format: int


class Journal:
    """No setting outlives a boot. So a journal is named after its boot, and needs no fsync."""

    def __init__(self, folder: Path) -> None:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._path = folder / f"journal-{boot_id}.json"
        for old in folder.glob("journal-*"):
            if old != self._path:
                old.unlink()

    def load(self) -> Contents:
        try:
            data = self._path.read_bytes()
            if (version := msgspec.json.decode(data, type=_Versioned).format) != FORMAT:
                raise ValueError(f"it has format {version}, and this version reads {FORMAT}")
            return msgspec.json.decode(data, type=Contents)
        except FileNotFoundError:
            return Contents()
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"cannot use the journal {self._path.resolve()}: {error}. A reboot restores every setting; "
                "or put back what the file lists, and remove it"
            ) from error

    def save(self, contents: Contents) -> None:
        (draft := self._path.with_suffix(".new")).write_bytes(msgspec.json.encode(contents))
        draft.replace(self._path)
