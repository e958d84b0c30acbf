"""Finds other tools' files, and tells them apart by what they hold."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from stallscope.core.errors import InputError

from .dump import MAX_PICKLE_BYTES, Dump, read_json_dump, read_pickled_dump
from .profiler import Trace, read_trace

MAX_BYTES = 1 << 30
"""Of one file, once unpacked."""
_KEPT_BYTES = 128 << 20
_GZIP, _PICKLE = b"\x1f\x8b", b"\x80"
_TRACE_SUFFIXES = (".json", ".gz", ".pkl", ".pickle")


def find_files(path: Path) -> Iterator[Path]:
    """Under a folder, the files that begin as a trace or a dump does. A file that was named is always tried."""
    if not path.is_dir():
        yield from [path] if path.suffix != ".seg" and path.is_file() else []
        return
    for file in sorted(path.rglob("*")):
        named_like_one = file.suffix in _TRACE_SUFFIXES or file.name[-1].isdigit()
        if named_like_one and file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts):
            yield file


def read_file(path: Path) -> Trace | Dump:
    """Raises InputError with the reason, which does not repeat the path."""
    try:
        content = _content(path)
        if content.startswith(_PICKLE):
            return read_pickled_dump(path, content)
        if content[:64].lstrip().startswith(b"{"):
            found = read_trace(path, content) or read_json_dump(path, content)
            if found:
                return found
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"its gzip stream is damaged or cut short ({error})") from error
    except OSError as error:
        raise InputError(error.strerror or str(error)) from error
    except (msgspec.ValidationError, OverflowError) as error:
        raise InputError(f"it is not laid out as PyTorch writes it ({error})") from error
    except RecursionError as error:
        raise InputError("its JSON is nested too deeply") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"its JSON is damaged or cut short ({error})") from error
    raise NotForeign("it is not a stallscope recording, a PyTorch profiler trace or a Flight Recorder dump")


class NotForeign(InputError):
    """The file is something else altogether."""


def _content(path: Path) -> bytes:
    with path.open("rb") as raw:
        packed = raw.peek(2).startswith(_GZIP)
        file = gzip.GzipFile(fileobj=raw) if packed else raw
        head = file.read(64)
        if not head.lstrip().startswith((b"{", _PICKLE)):
            return head
        limit = MAX_PICKLE_BYTES if head.startswith(_PICKLE) else MAX_BYTES
        too_large = InputError(f"it holds more than the limit of {limit >> 20} MiB")
        if path.stat().st_size > limit:
            raise too_large
        if not packed:
            return path.read_bytes()
        # A large one is measured before any more of it is kept, so that refusing it takes little memory.
        parts, size = [head], len(head)
        while part := file.read(1 << 22):
            if (size := size + len(part)) > limit:
                raise too_large
            if size <= _KEPT_BYTES:
                parts.append(part)
        if size <= _KEPT_BYTES:
            return b"".join(parts)
        parts.clear()
        file.seek(0)
        return file.read(size)
