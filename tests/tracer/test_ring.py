import itertools
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope.tracer.events import EVENT
from stallscope.tracer.ring import NOTES_BYTES, RingReader, RingWriter

SLOTS = 256


def write(ring, numbers):
    for number in numbers:
        lap, offset = next(ring.slots)
        EVENT.pack_into(ring.events, offset, number, number, number, 0, 0, 0, 0, 0, 0, 1, 0, lap)


def drain(reader):
    packed, lost = reader.drain()
    return [event[0] for event in EVENT.iter_unpack(packed)], lost


@given(st.lists(st.integers(0, 4 * SLOTS), max_size=12))
def test_each_event_is_read_in_order_or_counted_as_lost(bursts):
    ring = RingWriter(SLOTS)
    reader = RingReader(ring.fd)
    written = 0
    for burst in bursts:
        write(ring, range(written, written + burst))
        numbers, lost = drain(reader)
        assert numbers == list(range(written + lost, written + burst))
        assert (lost == 0) == (burst <= SLOTS)
        written += burst
    reader.close()
    os.close(ring.fd)


def test_a_later_reader_goes_on_where_the_last_one_closed_and_reads_all_notes():
    ring = RingWriter(SLOTS)
    ring.add_note(note="limit", text="one")
    first = RingReader(ring.fd)
    write(ring, range(5))
    assert drain(first) == (list(range(5)), 0)
    assert first.new_notes() == b'{"note":"limit","text":"one"}\n'
    assert first.new_notes() == b""
    first.close()
    write(ring, range(5, 8))
    ring.add_note(note="limit", text="two")
    second = RingReader(ring.fd)
    assert drain(second) == ([5, 6, 7], 0)
    assert second.new_notes().count(b"\n") == 2


def test_the_successor_of_a_killed_reader_begins_after_what_was_stored():
    ring = RingWriter(SLOTS)
    killed, receipts = RingReader(ring.fd), []
    for numbers in ([0, 1], [2], [3], [4]):
        write(ring, numbers)
        drain(killed)
        receipts.append(killed.receipt())
    receipts[1]()
    assert drain(RingReader(ring.fd)) == ([3, 4], 0)
    killed.close()
    receipts[2]()
    assert drain(RingReader(ring.fd)) == ([], 0)


@pytest.mark.parametrize("before", [3, SLOTS - 1])
def test_a_slot_that_is_never_filled_holds_the_reader_up_for_one_drain(before):
    ring = RingWriter(SLOTS)
    reader = RingReader(ring.fd)
    write(ring, range(before))
    drain(reader)
    next(ring.slots)
    write(ring, [7, 8])
    assert [drain(reader), drain(reader)] == [([], 0), ([7, 8], 1)]


def test_no_event_is_torn_while_another_process_laps_the_reader():
    ring = RingWriter(SLOTS)
    reader = RingReader(ring.fd)
    total = 300_000
    if (pid := os.fork()) == 0:
        write(ring, range(1, total + 1))
        os._exit(0)
    numbers, lost = [], 0
    while not numbers or numbers[-1] < total:
        packed, missed = reader.drain()
        lost += missed
        for first, second, third, *_ in EVENT.iter_unpack(packed):
            assert first == second == third
            numbers.append(first)
    os.waitpid(pid, 0)
    assert all(earlier < later for earlier, later in itertools.pairwise(numbers))
    assert len(numbers) + lost == total


@given(st.binary(min_size=4, max_size=480))
def test_a_ring_full_of_nonsense_gives_bounded_whole_events(pattern):
    ring = RingWriter(SLOTS)
    reader = RingReader(ring.fd)
    ring.events[:] = (pattern * len(ring.events))[: len(ring.events)]
    for _ in range(3):
        packed, lost = reader.drain()
        assert len(packed) % EVENT.size == 0
        assert len(packed) <= len(ring.events)
        assert 0 <= lost < 1 << 48
    reader.close()
    os.close(ring.fd)


def test_notes_past_the_area_are_dropped_whole():
    ring = RingWriter(SLOTS)
    for _ in range(5):
        ring.add_note(text="x" * (NOTES_BYTES // 4))
    assert RingReader(ring.fd).new_notes().count(b"\n") == 3


def test_what_is_not_a_sealed_ring_is_refused(tmp_path):
    ring = RingWriter(SLOTS)
    with pytest.raises(PermissionError):
        os.ftruncate(ring.fd, 0)
    unsealed = os.memfd_create("copy")
    os.sendfile(unsealed, ring.fd, 0, os.fstat(ring.fd).st_size)
    os.pwrite(ring.fd, (SLOTS * 2).to_bytes(8, "little"), 8)
    for fd in (unsealed, ring.fd, os.pipe()[0], os.open(tmp_path, os.O_RDONLY)):
        with pytest.raises(ValueError, match="ring"):
            RingReader(fd)
