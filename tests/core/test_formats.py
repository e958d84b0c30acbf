"""What format 1 wrote must keep opening. Never write the samples anew: a new format gets a folder of its own."""

import json
from pathlib import Path
from shutil import copytree

import pytest

from stallscope.agent.clock import Clock
from stallscope.agent.heartbeat import Condition, Seal, Standing, TimeClaim
from stallscope.agent.power.journal import Journal
from stallscope.agent.power.settings import Settings
from stallscope.agent.spool import Spool
from stallscope.agent.spool_losses import Losses
from stallscope.analysis.explanation import explain
from stallscope.core.config import Config
from stallscope.core.errors import InputError
from stallscope.core.records import INCIDENT, LAYOUTS
from support.agents import read_rows
from support.power import FLOOR, WIFI, StandInMachine

SAMPLES = Path(__file__).with_name("format1")
HEARTBEAT = bytes.fromhex(
    "53544c01dc0010a56174746963a162010299c3c2c2c2cb3ff8000000000000c0c0c0c0969300030401050607cb00000000000000000000"
    "0000000800c20092a663656c6c617292a33a3a31cd1d2f03780c5b6f8b264ad6544e17189f80de"
)


def test_a_recording_keeps_its_values_and_its_verdict():
    layouts = {layout.name: layout for layout in LAYOUTS.values()}
    for name, row in json.loads((SAMPLES / "rows.json").read_text()).items():
        assert row in read_rows(SAMPLES / "recording", layouts[name])
    explanation = explain([SAMPLES / "recording"])
    assert [(stall.cause, stall.origin.node.name) for stall in explanation.stalls] == [("gc", "cellar")]
    assert explanation.recording.warnings == []


def test_a_newer_segment_is_named_and_the_rest_is_read(tmp_path):
    copytree(SAMPLES / "recording", tmp_path, dirs_exist_ok=True)
    (tmp_path / "newer.seg").write_bytes(b"\x89STL\x02" + bytes(99))
    (warning,) = explain([tmp_path]).recording.warnings
    assert warning.endswith("newer.seg was left out: it is in format 2, and this stallscope reads up to 1: upgrade it")


def test_a_journal_is_restored_from_and_a_newer_one_is_kept(tmp_path):
    machine, path = StandInMachine(tmp_path / "sys"), tmp_path / f"journal-{Clock().boot_id}.json"
    machine[FLOOR], machine[WIFI] = 4_000_000, 0
    path.write_text('{"format": 2, "entries": []}')
    with pytest.raises(InputError, match="format 2, and this version reads 1"):
        Journal(tmp_path).load()
    assert path.exists()
    path.write_text((SAMPLES / "journal.json").read_text().replace("STAND-IN", str(machine.root)))
    Settings(Journal(tmp_path))
    assert machine.changed() == {}


def test_the_counts_of_dropped_records(tmp_path, caplog):
    saved = '{"format":1,"boot_id":"earlier","since_boot_ns":5,"counts":{"7:1":40}}\n   '
    (tmp_path / "dropped").write_text(saved)
    Spool(Config(state_dir=tmp_path), Clock()).close()
    assert [(row["subject"], row["value"]) for row in read_rows(tmp_path, INCIDENT)] == [("7:1", 40)]
    (tmp_path / "dropped").write_text(saved.replace(":1,", ":2,"))
    assert Losses(tmp_path / "dropped", Clock()).reports() == []
    assert "newer stallscope" in caplog.text


def test_a_heartbeat():
    beat = Seal(b"k" * 32).open(HEARTBEAT)
    assert (beat.node, beat.session, beat.id, beat.count) == ("attic", 1, 2, 8)
    assert (beat.condition, beat.introduces) == (Condition(active=True, slowdown=1.5), ("cellar", ("::1", 7471)))
    assert beat.time == TimeClaim(Standing(0, 3, 4), 1, 5, 6, 7, 0.0)
