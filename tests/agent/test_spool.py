import random
import shutil

import pytest

from stallscope.agent.clock import Clock
from stallscope.agent.faults import Faults
from stallscope.agent.spool import MAX_WAITING_EVENT_BYTES, MAX_WAITING_ROWS, Spool
from stallscope.core.config import Config
from stallscope.core.notes import LabelNote
from stallscope.core.records import EVENT, INCIDENT, WALL, Incident
from stallscope.core.segments import find_segments
from support.agents import read_notes, read_rows


@pytest.fixture
def open_spool(tmp_path):
    return lambda: Spool(Config(state_dir=tmp_path, spool_mib=1), Clock())


def flood(spool, flushes):
    noise = random.Random(0)
    for _ in range(flushes):
        spool.add_events("1:1", noise.randbytes(400 * EVENT.struct.size), 0, 1)
        spool.flush()


def losses(spool):
    rows = read_rows(spool.folder, INCIDENT)
    return [(row["subject"], row["value"]) for row in rows if row["kind"] == Incident.DROPPED]


def test_a_flood_stays_under_the_cap_across_restarts_and_spares_the_host(open_spool):
    for run in range(3):
        spool = open_spool()
        spool.add(WALL, run, 0, 0)
        flood(spool, 60)
        spool.close()
        assert 1 << 19 < sum(path.stat().st_size for path in spool.folder.iterdir()) <= 1 << 20
    assert [row["boot_ns"] for row in read_rows(spool.folder, WALL)] == [0, 1, 2]
    assert spool.status()["spool"]["job"]["bytes"] == sum(path.stat().st_size for path in spool.folder.glob("job-*"))


def test_each_segment_has_the_notes_until_the_source_is_forgotten(open_spool):
    spool = open_spool()
    spool.add_notes("1:1", [LabelNote(1, "forward")])
    flood(spool, 15)
    segments = find_segments(spool.folder)
    assert len(segments) > 2
    assert all(read_notes(segment) == [("1:1", LabelNote(1, "forward"))] for segment in segments)
    spool.forget("1:1")
    flood(spool, 10)
    assert read_notes(find_segments(spool.folder)[-1]) == []


def test_files_of_others_are_left_alone(open_spool, tmp_path):
    (tmp_path / "spool").mkdir()
    copy = tmp_path / "spool" / "job-0000000001-5 (copy).seg"
    copy.touch()
    flood(open_spool(), 60)
    assert copy.exists()


def test_recording_goes_on_after_the_folder_is_deleted(open_spool):
    spool = open_spool()
    for boot_ns in (1, 2):
        shutil.rmtree(spool.folder)
        spool.add(WALL, boot_ns, 0, 0)
        spool.flush()
    assert [row["boot_ns"] for row in read_rows(spool.folder, WALL)] == [2]


def test_what_piles_up_is_bounded_and_counted(open_spool):
    spool = open_spool()
    for boot_ns in range(MAX_WAITING_ROWS + 7):
        spool.add(WALL, boot_ns, 0, 0)
    events = MAX_WAITING_EVENT_BYTES // EVENT.struct.size
    for _ in range(2):
        spool.add_events("1:1", bytes(events * EVENT.struct.size), 0, 0)
    spool.flush()
    assert losses(spool) == [("walls", 7), ("1:1", events)]


def test_a_loss_that_could_not_be_written_is_reported_once_by_the_next_agent(open_spool):
    killed, receipts = open_spool(), []
    killed.folder.rmdir()
    killed.folder.touch()
    killed.add_events("1:1", bytes(3 * EVENT.struct.size), 0, 0)
    killed.losses.add("1:1", 40)  # as an overflowing ring does
    killed.when_accounted_for("1:1", lambda: receipts.append("given"))
    assert receipts == []
    killed.flush()
    killed.folder.unlink()
    for _ in range(2):
        open_spool().close()
    assert (losses(killed), receipts) == ([("1:1", 43)], ["given"])


def test_a_value_that_does_not_fit_costs_only_its_record(open_spool):
    spool = open_spool()
    for boot_ns in (1, 1 << 70, 3):
        spool.add(WALL, boot_ns, 0, 0)
    spool.flush()
    spool.flush()
    assert [row["boot_ns"] for row in read_rows(spool.folder, WALL)] == [1, 3]
    assert losses(spool) == [("walls", 1)]


def test_a_name_that_is_not_unicode_is_counted_and_survived(open_spool):
    spool = open_spool()
    for subject in ("\udcff", "fine"):
        spool.add_incident(Incident.PEER_ROUTE, subject)
        spool.flush()
    assert [row["subject"] for row in read_rows(spool.folder, INCIDENT)] == ["fine", "incidents"]


def test_faults_cannot_flood(open_spool, caplog):
    spool = open_spool()
    faults = Faults(Clock(), spool)
    for number in range(1000):
        faults.add("the same")
        faults.add(f"fault {number}")
    spool.flush()
    assert len(read_rows(spool.folder, INCIDENT)) == len(caplog.records) == len(faults.recent()) == 21
    assert faults.recent()[0] == "the same (1000 times)"
