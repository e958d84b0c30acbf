"""The recent part of a spool, for `collect`: whole blocks, copied as they are."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from stallscope.core import segments
from stallscope.core.control import control_pb2 as api
from stallscope.core.errors import InputError
from stallscope.core.records import KEYFRAME_NS, Tier

from .clock import Clock

_PIECE_BYTES = 128 << 10
_HEAD_BYTES = 4096


def slice_spool(folder: Path, clock: Clock, request: api.CollectRequest) -> Iterator[api.SegmentPiece]:
    """Each tier from its newest segment back to the first that is too old, without what the cursors cover."""
    for tier in Tier:
        # A sample is stored when it changes, so the value at the start of the slice may be a keyframe older.
        since_ago_ns = request.since_ago_ns + (KEYFRAME_NS if tier is Tier.HOST else 0)
        for path in sorted(folder.glob(f"{tier}-*{segments.SUFFIX}"), reverse=True):
            try:
                file = path.open("rb")
            except FileNotFoundError:
                break  # evicted meanwhile, as are all before it
            with file, suppress(InputError):  # damaged, or a newer stallscope has written it
                block = next(segments.scan(file.read(_HEAD_BYTES)), None)
                if not block or block.kind != segments.HEAD:
                    continue
                cursor = api.Cursor(segment_id=(head := segments.decode_head(block)).id)
                if head.boot_id == clock.boot_id:
                    since_boot_ns = clock.boot_ns() - since_ago_ns
                else:
                    # Of an earlier boot, only the wall clock can say how long ago the file was last written.
                    written_ago_ns = clock.wall_unix_ns() - clock.from_kernel_stamp(path.stat().st_mtime_ns)
                    if written_ago_ns > since_ago_ns:
                        break
                    since_boot_ns = _last_boot_ns(file) - (since_ago_ns - written_ago_ns)
                if (held := request.cursors.get(path.name)) and _can_resume(held, head, since_boot_ns, path):
                    cursor.CopyFrom(held)
                yield from _slice_segment(file, path.name, cursor, since_boot_ns)
                if not cursor.sent and cursor.HasField("skipped_until_boot_ns"):
                    break


def _can_resume(cursor: api.Cursor, head: segments.Head, since_boot_ns: int, path: Path) -> bool:
    wants_older = cursor.HasField("skipped_until_boot_ns") and cursor.skipped_until_boot_ns >= since_boot_ns
    size = path.stat().st_size
    fits = 0 < cursor.offset <= size if cursor.sent else cursor.offset == size
    return cursor.segment_id == head.id and fits and not wants_older


def _slice_segment(file: BinaryIO, name: str, cursor: api.Cursor, since_boot_ns: int) -> Iterator[api.SegmentPiece]:
    """Everything from the first block that is recent enough: a later one may tell of something that began earlier."""
    start = file.seek(cursor.offset)
    first, data = start == 0, bytearray()
    for block in segments.scan(file.read()):
        cursor.offset = start + block.end
        if block.kind > segments.NOTES and not cursor.sent:
            if block.last_boot_ns < since_boot_ns:
                cursor.skipped_until_boot_ns = max(cursor.skipped_until_boot_ns, block.last_boot_ns)
                continue
            cursor.sent = True
        data += block.raw
        while cursor.sent and len(data) > _PIECE_BYTES:
            yield api.SegmentPiece(name=name, first=first, data=bytes(data[:_PIECE_BYTES]))
            del data[:_PIECE_BYTES]
            first = False
    if cursor.offset > start:
        yield api.SegmentPiece(name=name, first=first, data=bytes(data) if cursor.sent else b"", cursor=cursor)


def _last_boot_ns(file: BinaryIO) -> int:
    file.seek(0)
    return max(block.last_boot_ns for block in segments.scan(file.read()))
