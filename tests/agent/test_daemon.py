"""The life of the agent: starting, status, trouble and stopping."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from stallscope.analysis.explanation import open_segments
from stallscope.core.notes import ProcessNote
from stallscope.core.records import EVENT, INCIDENT, WALL, Incident
from support import STALLSCOPE, stallscope, wait_for
from support.agents import read_notes, read_rows, running_agent
from support.rings import fake_rank


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_flushes_and_exits_0(tmp_path, number):
    with running_agent(tmp_path / "state", preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)) as agent:
        agent.process.send_signal(number)
        assert agent.process.wait(60) == 0
    (start,), (stop,) = agent.incidents(Incident.AGENT_START), agent.incidents(Incident.AGENT_STOP)
    walls = agent.rows(WALL)
    assert start["boot_ns"] < walls[0]["boot_ns"] < walls[-1]["boot_ns"] < stop["boot_ns"]
    assert abs(walls[-1]["wall_unix_ns"] - time.time_ns()) < 600e9
    assert all(abs(wall["cluster_unix_ns"] - wall["wall_unix_ns"]) < 1e9 for wall in walls)
    assert not (agent.state_dir / "agent.sock").exists()


def test_status_and_one_agent_a_folder(tmp_path):
    state_dir = tmp_path / "state"
    absent = stallscope("status", "--state-dir", state_dir, "--json")
    assert (absent.returncode, json.loads(absent.stdout)["ready"]) == (1, False)
    with running_agent(state_dir, "--node", "attic") as agent, fake_rank(state_dir) as rank:
        rank.do("open('/proc/self/comm', 'w').write('\\x1b[2Jr) 0'), connect()")
        second = stallscope("agent", "--state-dir", state_dir)
        assert (second.returncode, "running in" in second.stderr) == (2, True)
        agent.ask("flush")
        status = json.loads(stallscope("status", "--state-dir", state_dir, "--json").stdout)
        assert (status["ready"], status["node"], status["pid"]) == (True, "attic", agent.process.pid)
        assert 0 <= time.time_ns() - status["spool"]["host"]["since_unix_ns"] < 600e9
        text = stallscope("status", "--state-dir", state_dir)
        assert text.returncode == 0
        assert all(word in text.stdout for word in ("attic", str(rank.pid), "back to"))
        assert "\x1b" not in text.stdout
    stopped = stallscope("status", "--state-dir", state_dir)
    assert (stopped.returncode, "no agent" in stopped.stderr) == (1, True)


def test_without_a_key_no_network_port_is_open(tmp_path):
    with running_agent(tmp_path / "state") as agent:
        assert psutil.Process(agent.process.pid).net_connections("inet") == []


def test_a_file_as_the_state_folder_gets_one_message(tmp_path):
    (tmp_path / "file").touch()
    done = stallscope("agent", "--state-dir", tmp_path / "file")
    assert (done.returncode, done.stderr.count("\n"), "state folder" in done.stderr) == (2, 1, True)


@pytest.mark.parametrize("method", ["__init__", "start", "_sample"])
def test_a_crashed_part_is_said_and_the_rest_goes_on(tmp_path, method):
    script = f"""
from stallscope.agent.sensors import Sensors
from stallscope.cli.main import main
Sensors.{method} = lambda *_: 1 / 0
main()
"""
    with running_agent(tmp_path / "state", command=[sys.executable, "-c", script, "agent"]) as agent:
        (problem,) = wait_for(lambda: agent.status()["problems"])
        assert "sensors part crashed" in problem
        with fake_rank(agent.state_dir) as rank:
            rank.do("operate(1)")
    assert (agent.process.returncode, len(agent.rows(EVENT))) == (0, 2)
    assert [fault["subject"] for fault in agent.incidents(Incident.FAULT)] == [problem]
    assert "ZeroDivisionError" in agent.log()
    assert "the sensors part of" in open_segments([agent.state_dir]).recording().warnings[0]


def test_systemd_hears_ready_watchdog_and_stopping(tmp_path):
    name = f"stallscope-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{name}")
        systemd.settimeout(60)
        with running_agent(tmp_path / "state", env=os.environ | {"NOTIFY_SOCKET": f"@{name}", "WATCHDOG_USEC": "1000"}):
            assert [systemd.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
        while (message := systemd.recv(99)) == b"WATCHDOG=1":
            pass
        assert message == b"STOPPING=1"


def test_a_full_disk_is_said_and_every_lost_event_is_counted(tmp_path):
    if subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not allowed here")
    disk = tmp_path / "state" / "spool"
    disk.mkdir(parents=True)
    on_small_disk = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"', disk]
    with running_agent(disk.parent, command=[*on_small_disk, STALLSCOPE, "agent"]) as agent:
        disk = tmp_path.joinpath(f"/proc/{agent.process.pid}/root", disk.relative_to("/"))
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(2 << 20))
        with fake_rank(agent.state_dir) as rank:
            rank.do("operate(1000)")
            agent.ask("flush")
            status = agent.status()
            assert any("No space left" in problem for problem in status["problems"])
            assert status["spool"]["dropped"][status["processes"][0]["source"]] == 2000
            (disk / "filler").unlink()
            rank.do("operate(10)")
            agent.ask("flush")
        agent.ask("flush")
        assert agent.status()["problems"] == []
        incidents = read_rows(disk, INCIDENT)
        assert len(read_rows(disk, EVENT)) == 20
        assert isinstance(read_notes(disk)[0][1], ProcessNote)
    dropped = [row for row in incidents if row["kind"] == Incident.DROPPED]
    assert sum(row["value"] for row in dropped if row["subject"].startswith(f"{rank.pid}:")) == 2000
    assert any(row["kind"] == Incident.FAULT and "No space left" in row["subject"] for row in incidents)
    assert agent.log().count("No space left") == 1
