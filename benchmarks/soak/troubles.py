"""What befalls a node. Each takes a Site and a function that lets some time pass, and leaves the node as it was."""

import contextlib
import errno
import signal

import psutil

from stallscope.core.control.collect import collect
from stallscope.core.control.power import Change, Operation, PowerClient
from stallscope.core.errors import InputError
from stallscope.lab.faults.links import link_down
from stallscope.lab.janitor import signal_all
from stallscope.lab.node import STALLSCOPE

from .sites import DISK_MIB, PATIENCE_S, tell


@contextlib.contextmanager
def _stopped(*processes):
    pids = [process.pid for process in processes]
    signal_all(pids, signal.SIGSTOP)
    try:
        yield
    finally:
        signal_all(pids, signal.SIGCONT)


def kill_job(site, linger):
    site.kill_job()
    linger()
    site.ask("flush")
    site.start_job()


def kill_job_under_a_frozen_agent(site, linger):
    with _stopped(site.node.agent):
        linger()
        site.kill_job()
    site.ask("flush")
    site.start_job()


def overflow_ring(site, linger):
    with _stopped(site.node.agent):
        tell(site.job, "burst")


def freeze_job(site, linger):
    with _stopped(site.job):
        linger()


def freeze_power(site, linger):
    with _stopped(site.node.power):
        linger()


def freeze_node(site, linger):
    with _stopped(site.job, site.node.agent, site.node.power):
        linger()


def kill_agent(site, linger):
    with site.expecting_restore("the agent"):
        site.node.agent.kill()
        site.node.agent.wait()
    site.start_agent()
    site.wait_until_followed()


def restart_agent(site, linger):
    site.node.agent.terminate()
    assert site.node.agent.wait(PATIENCE_S) == 0
    site.start_agent()
    site.wait_until_followed()


def kill_power(site, linger):
    with site.expecting_restore("the privileged part"):
        site.node.power.kill()
        site.node.power.wait()
    linger()
    site.start_power()


def kill_power_and_guard(site, linger):
    node = site.node
    with site.expecting_restore("the privileged part and its guard"):
        signal_all(
            [*(guard.pid for guard in psutil.Process(node.power.pid).children()), node.power.pid], signal.SIGKILL
        )
        node.power.wait()
        if site.planted:
            for journal in node.power_dir.glob("journal-*"):
                journal.unlink()
        node.run(*STALLSCOPE, "power", "--restore", "--power-dir", node.power_dir)
    site.start_power()


def fill_disk(site, linger):
    """It is topped up once, since the spool frees some room by evicting."""
    filler = site.node.state_dir / "filler"
    with filler.open("wb", buffering=0) as file:
        for _ in range(2):
            try:
                while True:
                    file.write(bytes(DISK_MIB << 16))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
            linger()
    filler.unlink()


def drop_link(site, linger):
    with link_down(site.node):
        linger()


def partition(site, linger):
    """The carrier stays, and no packet gets through."""
    link = site.node.link
    link.switch.ip(f"link set {link.port} nomaster")
    linger()
    link.switch.ip(f"link set {link.port} master bridge{link.subnet}")


def close_endpoint(site, linger):
    tell(site.endpoint, "close")
    linger()
    tell(site.endpoint, "open")


def freeze_endpoint(site, linger):
    with _stopped(site.endpoint):
        linger()
        linger()


def refuse_spans(site, linger):
    tell(site.endpoint, "refuse")


def cap_clock(site, linger):
    """A timed change over the holds, asked through another node. Either may be in trouble just then."""
    with contextlib.suppress(InputError), PowerClient(site.cluster.nodes[0].state_dir) as client:
        client.begin(site.node.name, Change(Operation.CPU_CAP, 0.5), 4)


def collect_recording(site, linger):
    with contextlib.suppress(InputError):
        collect(site.node.state_dir, site.cluster.out / "collected", since_s=30, timeout_s=20)


TO_JOBS = (kill_job, kill_job, kill_job_under_a_frozen_agent, overflow_ring, freeze_job, freeze_power, freeze_node)
TO_POWER = (kill_power, kill_power_and_guard)
TO_AGENTS = (kill_agent, kill_agent, kill_agent, restart_agent)
TO_DISKS = (fill_disk,)
TO_LINKS = (drop_link, partition)
TO_ENDPOINTS = (close_endpoint, freeze_endpoint, refuse_spans)
ERRANDS = (cap_clock, collect_recording)
