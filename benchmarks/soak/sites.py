"""One node of the soak: its processes, its small disk, and the account of what its jobs wrote."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from stallscope.analysis.reader import dtype_of
from stallscope.core.control.power import PowerClient
from stallscope.core.errors import InputError
from stallscope.core.records import EVENT
from stallscope.core.segments import find_segments
from stallscope.lab.hardware import POLICY
from stallscope.lab.node import STALLSCOPE
from stallscope.tracer.channel import ask
from stallscope.tracer.ring import EVENTS_AT, SLOTS

from . import ROOT

DISK_MIB, SPOOL_MIB = 12, 8
PATIENCE_S = 120  # for whatever should take a moment: the soak may be starved of CPU
HELD_SETTINGS = (
    *(f"{POLICY}/scaling_{name}" for name in ("min_freq", "governor")),
    *("power/stay_awake", "power/cpu_latency_us", "class/net/eth0/eee_active", "class/net/eth0/wake_on_lan"),
)
SETTINGS = (*HELD_SETTINGS, f"{POLICY}/scaling_max_freq")


def comes_true(condition, patience_s=PATIENCE_S):
    deadline_s = time.monotonic() + patience_s
    while not condition():
        if time.monotonic() > deadline_s:
            return False
        time.sleep(0.25)
    return True


def tell(process, line):
    process.stdin.write(f"{line}\n")
    process.stdin.flush()
    assert process.stdout.readline(), f"{process.args} has ended"


class Site:
    def __init__(self, cluster, node, protocol, spared, planted):
        self.cluster, self.node, self.protocol, self.spared, self.planted = cluster, node, protocol, spared, planted
        self.copy = cluster.out / "recording" / node.name  # of every segment, also those that the spool evicts
        self.copy.mkdir(parents=True)
        self.arrivals = cluster.out / f"{node.name}-arrivals.txt"
        self.written = {}  # events, by the pid of each job that has ended
        self.usage = []  # the time, a part, its resident bytes, descriptors and threads
        self.ever_changed = set()
        self.restores = []  # what died, whether anything was held then, the seconds it took, and what did not come back
        self._usual = {name: node.sysfs.read(name) for name in SETTINGS}
        node.power_dir = node.state_dir / "power"  # so that the journal meets the full disk too

    def start(self):
        self.endpoint = self._converse("endpoint", self.protocol, self.arrivals, self.planted)
        self._url = self.endpoint.stdout.readline().strip()
        self.start_power()
        self.start_agent()
        self.start_job()

    def start_power(self):
        self.cluster.start_power("holds", "experiments", "wake_on_lan", nodes=[self.node])

    def start_agent(self):
        program = (sys.executable, "-m", f"{__package__}.flawed_agent") if self.planted else STALLSCOPE
        flags = ["--spool-mib", SPOOL_MIB, "--otlp-endpoint", self._url, "--otlp-protocol", self.protocol]
        command = [*program, "agent", *self.cluster.agent_flags(self.node), *flags]
        self.node.agent = self.node.spawn(command, log="agent", cwd=ROOT)
        self.node.wait_for_agent(PATIENCE_S)

    def start_job(self):
        self.job = self._converse("job")
        self._ring = Path(f"/proc/{self.job.pid}/fd/{int(self.job.stdout.readline())}").open("rb")  # noqa: SIM115
        self.wait_until_followed()

    def wait_until_followed(self):
        def followed():
            return any(process["pid"] == self.job.pid for process in self.ask("status")["processes"])

        assert comes_true(followed), f"the agent of {self.node.name} does not follow its job"

    def kill_job(self):
        """What it wrote is read off its ring, where each slot shows the lap in which it was last filled."""
        self.job.kill()
        self.job.communicate()
        with self._ring as ring:
            laps = np.fromfile(ring, dtype_of(EVENT), SLOTS, offset=EVENTS_AT)["position"]
        lap = max(int(laps.max()), 1)
        self.written[self.job.pid] = (lap - 1) * SLOTS + int((laps == lap).sum())

    def ask(self, request):
        return ask(self.node.state_dir, {"request": request}, timeout_s=PATIENCE_S)

    def release_policy(self):
        """False if the agent refuses, as it may for a moment after starting on a full disk."""
        with contextlib.suppress(InputError), PowerClient(self.node.state_dir) as client:
            return client.apply("", None).policy is None
        return False

    def changed(self):
        changed = {name for name, usual in self._usual.items() if self.node.sysfs.read(name) != usual}
        self.ever_changed |= changed
        return changed

    @contextlib.contextmanager
    def expecting_restore(self, after):
        held = bool(self.changed())
        yield
        started_s = time.monotonic()
        comes_true(lambda: not self.changed(), 15 if self.planted else PATIENCE_S)
        self.restores.append((after, held, time.monotonic() - started_s, self.changed()))

    def note_usage(self):
        self.changed()
        for part in ("agent", "power"):
            process = psutil.Process(getattr(self.node, part).pid)
            figures = process.memory_info().rss, process.num_fds(), process.num_threads()
            self.usage.append((time.monotonic(), part, *figures))

    def copy_segments(self):
        for path in find_segments(self.node.state_dir):
            with contextlib.suppress(FileNotFoundError):
                copy = self.copy / path.name
                if not copy.exists() or copy.stat().st_size != path.stat().st_size:
                    shutil.copyfile(path, copy)

    def _converse(self, module, *arguments):
        command = [sys.executable, "-m", f"{__package__}.{module}", *arguments]
        return self.node.spawn(command, log=module, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def mount_small_disk(folder):
    os.makedirs(folder)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_MIB}m,mode=755", "soak", folder], check=True)
