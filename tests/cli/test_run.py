import os
import pty
import re
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from stallscope.core.records import EVENT
from stallscope.tracer.channel import agent_listens
from stallscope.tracer.events import Type
from support import STALLSCOPE, stallscope, wait_for
from support.agents import read_rows, running_agent
from support.tracing import JOBS

# Prints each signal's name as it comes, and ends at SIGUSR2.
LISTENER = """
    import os, signal
    numbers = [signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM]
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    print(os.getpid(), flush=True)
    while (info := signal.sigwaitinfo(numbers)).si_signo != signal.SIGUSR2:
        print(signal.Signals(info.si_signo).name, "forwarded" if info.si_pid == os.getppid() else "direct", flush=True)
"""
STEPPER = """
    import stallscope_tracer as tracer, sys
    tracer.step().end()
    print(flush=True)
    sys.stdin.read()
    tracer.step().end()
"""


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with running_agent(tmp_path_factory.mktemp("run") / "state") as running:
        yield running


def run(state_dir, *command, **options):
    return stallscope("run", "--state-dir", state_dir, "--", *command, **options)


def start(state_dir, script, *wrapper, **options):
    command = [STALLSCOPE, "run", "--state-dir", state_dir, "--", sys.executable, "-c", textwrap.dedent(script)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([*wrapper, *command], text=True, **pipes | options)


def count(state_dir, kind):
    return sum(event["type"] == kind for event in read_rows(state_dir, EVENT))


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_streams_descriptors_and_exit_status_pass_through(agent):
    reader, writer = os.pipe()
    script = f"cat; echo oops >&2; echo extra > /dev/fd/{writer}; exit 7"
    done = run(agent.state_dir, "sh", "-c", script, input="text\n", pass_fds=[writer])
    assert (done.returncode, done.stdout, os.read(reader, 99)) == (7, "text\n", b"extra\n")
    assert done.stderr.startswith("oops\n")
    assert re.search(rf"stallscope explain --since \S+ --state-dir {agent.state_dir}\n$", done.stderr)


def test_the_command_starts_with_the_signal_settings_that_it_would_have_had(agent):
    show = ["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"]
    plain, traced = (
        subprocess.check_output(["nohup", *prefix, *show], stderr=subprocess.DEVNULL)
        for prefix in ([], [STALLSCOPE, "run", "--state-dir", agent.state_dir])
    )
    assert traced == plain


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGSEGV])
def test_it_dies_of_the_signal_that_its_command_died_of(number, agent):
    assert run(agent.state_dir, "sh", "-c", f"ulimit -c 0; kill -{number:d} $$").returncode == -number


def test_a_signal_comes_once_whether_it_is_for_run_or_for_the_group(agent):
    with start(agent.state_dir, LISTENER, start_new_session=True) as process:
        process.stdout.readline()
        for send, number, expected in [
            (os.kill, signal.SIGTERM, "SIGTERM forwarded\n"),
            (os.killpg, signal.SIGINT, "SIGINT direct\n"),
            (os.kill, signal.SIGUSR1, "SIGUSR1 forwarded\n"),
            (os.kill, signal.SIGINT, "SIGINT forwarded\n"),
        ]:
            send(process.pid, number)
            assert process.stdout.readline() == expected
        process.send_signal(signal.SIGUSR2)
        assert (process.stdout.read(), process.wait()) == ("", 0)


def test_the_command_has_the_terminal_and_gets_one_ctrl_c(agent):
    keyboard, terminal = pty.openpty()
    script = "    import os; assert os.tcgetpgrp(0) == os.getpgrp()" + LISTENER
    with start(agent.state_dir, script, "setsid", "--ctty", stdin=terminal) as process:
        process.stdout.readline()
        os.write(keyboard, b"\x03")
        assert process.stdout.readline() == "SIGINT direct\n"
        process.send_signal(signal.SIGUSR2)
        assert (process.stdout.read(), process.wait()) == ("", 0)


def test_all_is_on_disk_when_run_returns(agent):
    done = run(agent.state_dir, sys.executable, JOBS / "loop.py", env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert count(agent.state_dir, Type.DONE) == 11
    assert "warning" not in done.stderr


def test_two_runs_share_an_agent_that_ends_with_the_last_of_them(tmp_path):
    with start(tmp_path / "new", STEPPER) as first:
        first.stdout.readline()
        with start(tmp_path / "new", STEPPER) as second:
            second.stdout.readline()
            first.communicate()
            assert agent_listens(tmp_path / "new")
    assert not agent_listens(tmp_path / "new")
    assert count(tmp_path, Type.STEP_END) == 4


def test_runs_that_start_and_end_together_are_all_recorded(tmp_path):
    runs = [start(tmp_path, STEPPER, stdin=subprocess.DEVNULL) for _ in range(3)]
    assert [(process.communicate()[0], process.returncode) for process in runs] == [("\n", 0)] * 3
    assert count(tmp_path, Type.STEP_END) == 6
    wait_for(lambda: not agent_listens(tmp_path))


def test_killing_run_leaves_no_process_behind(tmp_path):
    with start(tmp_path, LISTENER) as process:
        process.stdout.readline()
        children = psutil.Process(process.pid).children()
        process.kill()
    assert len(children) == 3
    wait_for(lambda: all(map(ended, children)))


def test_it_warns_when_it_saw_no_workers(agent):
    done = run(agent.state_dir, "true")
    assert "saw no workers" in done.stderr
    assert f"--volume={agent.state_dir}:" in done.stderr


def test_a_container_gets_its_warning_before_it_starts_unless_it_is_traced(agent, tmp_path):
    docker = tmp_path / "docker"
    docker.write_text("#!/bin/sh\necho started >&2")
    docker.chmod(0o755)
    before, after = run(agent.state_dir, docker, "run", "image").stderr.split("started")
    assert "--env=PYTHONPATH=" in before
    assert "warning" not in after
    assert "warning" not in run(agent.state_dir, docker, "run", "--env=STALLSCOPE_STATE_DIR=/x", "image").stderr


def test_bad_usage_gets_one_message(tmp_path):
    (tmp_path / "file").touch()
    for done, cause in [
        (run(tmp_path, "no-such-command"), "no-such-command"),
        (run(tmp_path / "file" / "state", "true"), "state folder"),
    ]:
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert cause in done.stderr
