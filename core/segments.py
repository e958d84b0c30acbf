"""The file format of spools and recordings: append-only segments of checksummed, compressed blocks.

A segment opens with a HEAD block and carries its own names and notes, so any set of segments is a recording.
"""

import struct
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import zstandard

from .errors import InputError
from .notes import Note, encode_notes
from .records import Layout, Tier

FORMAT = 1
SUFFIX = ".seg"
HEAD, NAMES, NOTES = 1, 2, 3
"""Kinds of block that describe the others, and belong in every slice of a segment. Layouts have the other kinds."""

MAX_PAYLOAD_BYTES = 64 << 20
_MAGIC = b"\x89STL"
_HEADER = struct.Struct("<4sBBIIIqq")  # magic, format, kind, source, payload bytes, stored bytes, first and last time
_CRC = struct.Struct("<I")
_NameIndex = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]


class Damaged(InputError, ValueError):
    """A block's checksum is right, and its content is not what its header promises."""


class _PerThread(threading.local):
    def __init__(self) -> None:
        # Making one costs more than unpacking a small block, and threads must not share it.
        self.decompressor = zstandard.ZstdDecompressor()


_PER_THREAD = _PerThread()


class Head(msgspec.Struct, frozen=True):
    id: str  # tells copies of one segment from different segments
    node: str
    boot_id: str
    tier: Tier
    host: str | None = None  # the node that is this VM's host, and sees the hardware


class Block(NamedTuple):
    kind: int
    source: int  # index of a name, for events and notes
    first_boot_ns: int
    last_boot_ns: int
    payload_bytes: int
    raw: memoryview  # the whole block as stored, for copying
    end: int  # offset of the byte after it

    def payload(self) -> bytes:
        """Raises Damaged."""
        stored = self.raw[_HEADER.size : -_CRC.size]
        try:
            if zstandard.frame_content_size(stored) != self.payload_bytes:
                raise Damaged("a block's size is not the one in its header")
            return _PER_THREAD.decompressor.decompress(stored)
        except zstandard.ZstdError as error:
            raise Damaged(f"a block cannot be unpacked: {error}") from error

    def overlaps(self, since_boot_ns: int, until_boot_ns: int) -> bool:
        return self.kind <= NOTES or (self.last_boot_ns >= since_boot_ns and self.first_boot_ns <= until_boot_ns)


def scan(data: bytes, on_damage: Callable[[int, int], None] = lambda start, end: None) -> Iterator[Block]:
    """Yield every whole block, and report the byte range of whatever lies between them.

    Raises InputError at a block of a newer format.
    """
    view = memoryview(data)
    good_end = offset = 0
    budget_bytes = 16 * len(data)  # or false headers, each claiming the rest of the file, would take quadratic time
    while 0 <= offset <= len(data) - _HEADER.size:
        magic, version, kind, source, payload_bytes, stored_bytes, first_ns, last_ns = _HEADER.unpack_from(data, offset)
        crc_at = offset + _HEADER.size + stored_bytes
        if (
            magic != _MAGIC
            or payload_bytes > MAX_PAYLOAD_BYTES
            or crc_at + _CRC.size > len(data)
            or (budget_bytes := budget_bytes - stored_bytes) < 0
            or zlib.crc32(view[offset:crc_at]) != _CRC.unpack_from(data, crc_at)[0]
        ):
            offset = data.find(_MAGIC, offset + 1)
            continue
        if version > FORMAT:
            raise _newer(version)
        if offset > good_end:
            on_damage(good_end, offset)
        good_end = crc_at + _CRC.size
        yield Block(kind, source, first_ns, last_ns, payload_bytes, view[offset:good_end], good_end)
        offset = good_end
    # A later format may lay its headers out otherwise, but for the magic number and the version.
    if not good_end and data.startswith(_MAGIC) and data[4:5] > bytes([FORMAT]):
        raise _newer(data[4])
    if good_end < len(data):
        on_damage(good_end, len(data))


def _newer(version: int) -> InputError:
    return InputError(f"it is in format {version}, and this stallscope reads up to {FORMAT}: upgrade it")


def find_segments(path: Path) -> list[Path]:
    """The segments of a recording or a state folder; those of one node and tier sort oldest first."""
    return sorted(path.rglob(f"*{SUFFIX}")) if path.is_dir() else [path]


def decode_head(block: Block) -> Head:
    """Raises Damaged."""
    try:
        return msgspec.json.decode(block.payload(), type=Head)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"its head makes no sense ({error})") from error


def decode_names(block: Block) -> dict[int, str]:
    return msgspec.json.decode(block.payload(), type=dict[_NameIndex, str])


def decode_rows(layout: Layout, block: Block, names: dict[int, str]) -> Iterator[Sequence[Any]]:
    """A block's records one by one, for readers without NumPy. Raises KeyError for a name that was lost."""
    for row in layout.struct.iter_unpack(block.payload()):
        yield _map_names(layout, row, names.__getitem__)


def _map_names(layout: Layout, row: Sequence[Any], convert: Callable[[Any], Any]) -> Sequence[Any]:
    values = list(row)
    for column in layout.name_columns:
        values[column] = convert(values[column])
    return values


class SegmentEncoder:
    """Turns records into the bytes of one segment. Write everything that it returns, in order, `opening` first."""

    def __init__(self, head: Head) -> None:
        self._compressor = zstandard.ZstdCompressor(level=1)
        self._indexes: dict[str, int] = {}
        self._unwritten: dict[int, str] = {}
        self.opening = self._block(HEAD, msgspec.json.encode(head))

    def rows(self, layout: Layout, rows: Iterable[Sequence[Any]]) -> bytes:
        """Records whose NAME fields are strings."""
        indexed = [_map_names(layout, row, self._index) for row in rows]
        times_ns = [row[0] for row in indexed]
        pack = layout.struct.pack
        payload = b"".join([pack(*row) for row in indexed])
        return self._names() + self._block(layout.kind, payload, 0, min(times_ns), max(times_ns))

    def packed(self, layout: Layout, source: str, payload: bytes, first_boot_ns: int, last_boot_ns: int) -> bytes:
        """One source's records, as they came out of its ring."""
        index = self._index(source)
        return self._names() + self._block(layout.kind, payload, index, first_boot_ns, last_boot_ns)

    def notes(self, source: str, notes: list[Note]) -> bytes:
        index = self._index(source)
        return self._names() + self._block(NOTES, encode_notes(notes), index)

    def _index(self, name: str) -> int:
        if (index := self._indexes.get(name)) is None:
            index = self._indexes[name] = len(self._indexes) + 1
            self._unwritten[index] = name
        return index

    def _names(self) -> bytes:
        names, self._unwritten = self._unwritten, {}
        return self._block(NAMES, msgspec.json.encode(names)) if names else b""

    def _block(self, kind: int, payload: bytes, source: int = 0, first_ns: int = 0, last_ns: int = 0) -> bytes:
        stored = self._compressor.compress(payload)
        body = _HEADER.pack(_MAGIC, FORMAT, kind, source, len(payload), len(stored), first_ns, last_ns) + stored
        return body + _CRC.pack(zlib.crc32(body))
