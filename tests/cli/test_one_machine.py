"""Every command that asks the local agent, beside one with no key and no peers, as a single machine has."""

import json
import shlex
import signal
import subprocess
import sys

import pytest

from support import STALLSCOPE, stallscope
from support.agents import running_agent
from support.engines import started
from support.tracing import JOBS


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with running_agent(tmp_path_factory.mktemp("alone") / "state", "--node", "attic") as running:
        yield running


@pytest.mark.parametrize("line", ["status", "collect -o .", "explain", "policy show", "policy release"])
def test_it_answers(agent, line, tmp_path):
    done = stallscope(*line.split(), "--json", "--state-dir", agent.state_dir, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert '"attic"' in done.stdout


def test_watch_tells_a_stall_that_the_command_which_run_suggests_finds_too(agent):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with started([STALLSCOPE, "watch", "--json-lines", "--state-dir", agent.state_dir], **pipes) as watch:
        assert watch.stderr.readline().startswith("Watching")
        job = stallscope("run", "--state-dir", agent.state_dir, "--", sys.executable, JOBS / "pause.py")
        assert any(is_the_pause(json.loads(line)) for line in watch.stdout)
        watch.send_signal(signal.SIGTERM)
        assert watch.wait() == 0
    suggested = shlex.split(job.stderr.rpartition("its pauses: stallscope ")[2])
    assert any(map(is_the_pause, json.loads(stallscope(*suggested, "--json").stdout)["stalls"]))


def is_the_pause(stall):
    return stall["rank"] == 1 and stall["lost_ns"] > 0.7e9


def test_a_mistyped_command_gets_a_suggestion():
    assert "Did you mean 'status'?" in stallscope("stauts").stderr
