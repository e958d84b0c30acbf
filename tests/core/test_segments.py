import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope.core import segments
from stallscope.core.errors import InputError
from stallscope.core.notes import LabelNote, decode_notes
from stallscope.core.records import EVENT, LAYOUTS, NAME, WALL, Tier
from stallscope.core.segments import Head, SegmentEncoder, scan

HEAD = Head("id", "attic", "boot", Tier.HOST)


def values(code):
    if code == NAME:
        return st.text(max_size=8)
    if code == "d":
        return st.floats(allow_nan=False)
    bits = 8 * struct.calcsize(code)
    return st.integers(0, 2**bits - 1) if code.isupper() else st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def batches(layout):
    rows = st.lists(st.tuples(*(values(code) for _, code in layout.fields)), min_size=1, max_size=3)
    return st.tuples(st.just(layout), rows)


@given(st.lists(st.one_of(*map(batches, LAYOUTS.values())), max_size=4))
def test_rows_of_every_layout_come_back(written):
    encoder = SegmentEncoder(HEAD)
    head, *blocks = scan(encoder.opening + b"".join(encoder.rows(*batch) for batch in written), pytest.fail)
    assert segments.decode_head(head) == HEAD
    names, read = {}, []
    for block in blocks:
        if block.kind == segments.NAMES:
            names |= segments.decode_names(block)
        else:
            rows = [tuple(row) for row in segments.decode_rows(LAYOUTS[block.kind], block, names)]
            assert (block.first_boot_ns, block.last_boot_ns) == (min(rows)[0], max(rows)[0])
            read.append((LAYOUTS[block.kind], rows))
    assert read == written


def test_events_and_notes_name_their_source():
    encoder = SegmentEncoder(HEAD)
    payload, notes = bytes(range(EVENT.struct.size)), [LabelNote(1, "two\nlines")]
    names, events, noted = scan(encoder.packed(EVENT, "7:1", payload, 5, 9) + encoder.notes("7:1", notes))
    assert segments.decode_names(names) == {events.source: "7:1"} == {noted.source: "7:1"}
    assert (events.payload(), decode_notes(noted.payload())) == (payload, notes)
    assert [events.overlaps(*span) for span in ((0, 4), (0, 5), (9, 20), (10, 20))] == [False, True, True, False]
    assert noted.overlaps(10, 20)


def sample():
    encoder = SegmentEncoder(HEAD)
    return [encoder.opening] + [encoder.rows(WALL, [(number, 1, 2)]) for number in range(4)]


def read(data):
    """The blocks, having checked that they and the damage cover every byte once."""
    spans = []
    blocks = list(scan(data, lambda start, end: spans.append((start, end))))
    spans += [(block.end - len(block.raw), block.end) for block in blocks]
    assert [offset for start, end in sorted(spans) for offset in range(start, end)] == list(range(len(data)))
    return [bytes(block.raw) for block in blocks]


def test_a_file_torn_anywhere_keeps_every_whole_block():
    blocks = sample()
    data = b"".join(blocks)
    for size in range(len(data)):
        assert read(data[:size]) == [block for block in blocks if data.index(block) + len(block) <= size]


def test_a_flipped_bit_anywhere_costs_one_block():
    blocks = sample()
    data = b"".join(blocks)
    for at in range(len(data)):
        damaged = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
        assert read(damaged) == [block for block in blocks if not 0 <= at - data.index(block) < len(block)]


@given(st.lists(st.binary(max_size=80) | st.sampled_from([bytes(4096), sample()[1][:30]]), min_size=5, max_size=5))
def test_junk_between_blocks_is_skipped(junk):
    blocks = sample()
    assert read(b"".join(gap + block for gap, block in zip(junk, blocks, strict=True))) == blocks


def rewritten(block, offset, data):
    body = block[:offset] + data + block[offset + len(data) : -4]
    return body + struct.pack("<I", zlib.crc32(body))


@pytest.mark.parametrize("rest", [None, b"laid out in some other way" * 9])
def test_a_newer_format_asks_for_an_upgrade(rest):
    block = rewritten(sample()[0], 4, bytes([segments.FORMAT + 1]))
    with pytest.raises(InputError, match=r"format 2.*upgrade"):
        list(scan(block[:5] + rest if rest else block))


@pytest.mark.parametrize(("offset", "data"), [(10, struct.pack("<I", 1)), (34, b"nonsense")])
def test_a_block_that_lies_under_a_good_checksum_is_refused(offset, data):
    (block,) = scan(rewritten(sample()[1], offset, data))
    with pytest.raises(ValueError, match="a block"):
        block.payload()
