"""Trouble from a node's own operating system."""

import contextlib
import os
import signal
from collections.abc import Iterable, Iterator, Sequence

import psutil

from ..janitor import signal_all
from ..node import Node
from .cgroups import Cgroup
from .links import link_down


@contextlib.contextmanager
def stopped(pids: Sequence[int]) -> Iterator[None]:
    signal_all(pids, signal.SIGSTOP)
    try:
        yield
    finally:
        signal_all(pids, signal.SIGCONT)


@contextlib.contextmanager
def paused(node: Node) -> Iterator[None]:
    """Emulates a paused virtual machine: everything on the node stops, and its link stays up."""
    agent = [node.agent.pid] if node.agent and node.agent.poll() is None else []
    others = [pid for pid in node.pids() if pid not in agent]
    # The agent stops first and goes on last: on a real machine it cannot see the others stopped.
    with stopped(agent), stopped(others):
        yield


@contextlib.contextmanager
def suspend(node: Node) -> Iterator[None]:
    """Emulates suspend-to-idle: everything stops, the link drops, and the kernel counts a suspend."""
    counter = "power/suspend_stats/success"
    with paused(node), link_down(node) if node.links else contextlib.nullcontext():
        yield
        node.sysfs.write(counter, int(node.sysfs.read(counter)) + 1)


def node_lost(node: Node) -> None:
    """The plug is pulled: no connection is closed, and nobody is told."""
    node.link.set_carrier(False)
    node.power_off()


@contextlib.contextmanager
def cpu_contention(node: Node, group: Cgroup, competitors: int) -> Iterator[None]:
    """Real busy processes share a core with the group's process. All of them give way to the other nodes."""
    cpus = os.sched_getaffinity(0)
    busy = [node.spawn(["sh", "-c", "while :; do :; done"]) for _ in range(competitors)]
    try:
        for process in busy:
            group.add(process.pid)
        _pin([group.pid, *(process.pid for process in busy)], {min(cpus)})
        with group.giving_way():
            yield
    finally:
        for process in busy:
            process.kill()
        _pin([group.pid], cpus)
        for process in busy:
            process.wait()


@contextlib.contextmanager
def core_offline(node: Node, group: Cgroup) -> Iterator[None]:
    """Emulated: the stand-in loses a core, and that core's work really crowds onto the one that the group runs on."""
    cpu = max(os.sched_getaffinity(0))
    node.hardware.set_online(cpu, False)
    try:
        with cpu_contention(node, group, competitors=1):
            yield
    finally:
        node.hardware.set_online(cpu, True)


def _pin(pids: Iterable[int], cpus: set[int]) -> None:
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            for thread in psutil.Process(pid).threads():
                os.sched_setaffinity(thread.id, cpus)
