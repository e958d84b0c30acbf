"""Carries out trials on a running job, and says what each one was."""

import contextlib
import os
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import psutil

from stallscope.lab import faults
from stallscope.lab.cluster import Cluster
from stallscope.lab.errors import Unavailable
from stallscope.lab.hardware import Machine, Sensor
from stallscope.lab.job import Job
from stallscope.lab.workloads.mishaps import WEIGHTS_FILE
from stallscope.lab.workloads.spec import Order

from .scenarios import HANGS, POWER_CAUSES, Trial
from .truth import Injected

_ORDERED = ("gc", "storage", "application", "page_faults")


class Injector:
    """Make it as soon as the ranks have started, so that they are in their control groups all their life."""

    def __init__(self, cluster: Cluster, job: Job) -> None:
        self._cluster, self._job, self._device = cluster, job, job.workload.device
        self._groups: list[faults.Cgroup] = []
        with contextlib.suppress(Unavailable):
            self._groups = [faults.Cgroup(cluster, process.pid) for process in job.processes]
        self._disk = cluster.janitor.make_folder(cluster.out, "disk")
        with (self._disk / WEIGHTS_FILE).open("wb") as file:
            file.write(os.urandom(1 << 20) * 32)
            os.fsync(file.fileno())
        self.cores: list[float] = []
        self._usual_step_ns = 0.0

    def watch(self, seconds: float) -> None:
        """Leave the job alone, and learn its usual pace and each rank's share of a core."""
        pids = [process.pid for process in self._job.processes]
        before = [_counters(pid)["cpu_s"] for pid in pids]
        time.sleep(seconds)
        self.cores = [(_counters(pid)["cpu_s"] - cpu_s) / seconds for pid, cpu_s in zip(pids, before, strict=True)]
        self._usual_step_ns = statistics.median(step.duration_ns for step in self._job.steps)

    def run(self, trial: Trial) -> Injected:
        """Raises Unavailable if this machine cannot make the fault."""
        job, node, pid = self._job, self._cluster.nodes[trial.rank], self._job.processes[trial.rank].pid
        time.sleep(trial.calm_s)
        job.wait_until(lambda: job.steps[-1].start_unix_ns > job.idle_until_unix_ns)
        before = _counters(pid)
        with self._decoy(trial), self._preparation(trial):
            start_unix_ns = time.time_ns()
            self._strike(trial)
        after = before if trial.cause in HANGS else _counters(pid)
        return Injected(
            trial,
            node=None if trial.cause == "long_prompt" else node.name,
            emulated=trial.cause in (*POWER_CAUSES, "thermal") or trial.variant == "paused_vm",
            sensor_missing=self._sensor_missing(trial, node.hardware.machine),
            start_unix_ns=start_unix_ns,
            end_unix_ns=time.time_ns() if trial.cause in HANGS else self._settle(),
            effect={name: round(after[name] - before[name], 3) for name in before},
        )

    def _settle(self) -> int:
        steps, undone = self._job.steps, len(self._job.steps)

        def usual() -> bool:
            return all(step.duration_ns < 1.5 * self._usual_step_ns for step in steps[-3:])

        self._job.wait_until(lambda: len(steps) > undone + 3 and (usual() or len(steps) > undone + 20))
        return steps[-3].start_unix_ns

    @contextlib.contextmanager
    def _decoy(self, trial: Trial) -> Iterator[None]:
        """A clock drop that begins just before a pause of another cause."""
        match trial.decoy:
            case "clock_drop_elsewhere":
                rank, slowdown = trial.other_rank, min(trial.slowdown + 0.3, 3)
            case "clock_drop_too_small":
                rank, slowdown = trial.rank, trial.slowdown**0.3
            case _:
                yield
                return
        with faults.clock_drop(self._cluster.nodes[rank], slowdown, self._device):
            time.sleep(trial.calm_s / 10)
            yield

    @contextlib.contextmanager
    def _preparation(self, trial: Trial) -> Iterator[None]:
        """What comes before the moment at which a delay can begin."""
        node = self._cluster.nodes[trial.rank]
        with contextlib.ExitStack() as stack:
            if trial.cause == "idle_wake":
                stack.enter_context(faults.slow_wake(node, trial.seconds, self._device))
                self._job.order(0, Order("idle", trial.calm_s))
            elif trial.cause == "long_prompt":
                self._job.order(0, Order("long_prompt", trial.seconds))
            elif trial.cause == "thermal":
                stack.enter_context(faults.thermal(node, trial.slowdown, self._device))
            yield

    def _strike(self, trial: Trial) -> None:
        job, node = self._job, self._cluster.nodes[trial.rank]
        if trial.cause in _ORDERED:
            job.order(trial.rank, Order(trial.variant or "fault_pages", trial.seconds, str(self._disk)))
        elif trial.cause == "long_prompt":
            job.wait_until(lambda: job.steps[-1].index == 0)
        elif trial.decoy == "noise":
            noise = random.Random(trial.seconds)
            for _ in range(4):
                order = Order(noise.choice(("compute", "sleep")), noise.uniform(0.001, 0.006))
                job.order(noise.randrange(len(job.processes)), order)
                time.sleep(trial.seconds / 4)
        elif trial.decoy == "clock_drop_while_idle":
            job.order(0, Order("idle", trial.seconds + 0.06), wait=False)
            job.wait_until(lambda: job.idle_until_unix_ns > time.time_ns())
            with faults.clock_drop(node, trial.slowdown, self._device, by_limit=self._device == "cpu"):
                time.sleep(trial.seconds)
        else:
            with self._holding(trial):
                time.sleep(trial.seconds)

    def _holding(self, trial: Trial) -> AbstractContextManager[None]:
        cluster, device, slowdown = self._cluster, self._device, trial.slowdown
        node, process = cluster.nodes[trial.rank], self._job.processes[trial.rank]
        match trial.cause or trial.decoy, trial.variant:
            case "cpu_frequency" | "gpu_clock", variant:
                return faults.clock_drop(node, slowdown, device, by_limit=variant == "limit")
            case "small_clock_drop", _:
                return faults.clock_drop(node, slowdown**0.08, device)
            case "heat", _:
                return faults.heat(node, 88, device)
            case "power_cap", _:
                return faults.power_cap(node, slowdown, device)
            case "core_offline", _:
                return faults.core_offline(node, self._group(trial.rank))
            case "link_power_save", _:
                return faults.link_power_save(node, wake_s=0.012 * slowdown)
            case "link_renegotiation", _:
                return faults.renegotiation(
                    node, 100 if node.sysfs.read(f"{node.link.folder}/speed") == "1000" else 1000
                )
            case "suspend", _:
                return faults.suspend(node)
            case "network_congestion", variant:
                return faults.congestion(node, 0.012 * slowdown, lossy=variant == "overflow")
            case "link_down", _:
                return faults.link_down(node)
            case "cpu_contention", _:
                return faults.cpu_contention(node, self._group(trial.rank), competitors=round(2 * slowdown))
            case "cpu_quota", _:
                return self._group(trial.rank).quota(self.cores[trial.rank] / slowdown)
            case "frozen", "signal":
                return faults.stopped([process.pid])
            case "frozen", "cgroup":
                return self._group(trial.rank).frozen()
            case "frozen", "paused_vm":
                return faults.paused(node)
            case "deadlock", variant:
                self._job.order(trial.rank, Order(variant), wait=False)
            case "process_exit", _:
                process.kill()
            case "node_lost", _:
                faults.node_lost(node)
        return contextlib.nullcontext()

    def _group(self, rank: int) -> faults.Cgroup:
        if not self._groups:
            raise Unavailable("no control group could be made, which takes root")
        return self._groups[rank]

    def _sensor_missing(self, trial: Trial, machine: Machine) -> bool:
        deciding: dict[str | None, Sensor] = {
            **dict.fromkeys(("cpu_frequency", "gpu_clock", "idle_wake"), "cpufreq"),
            "power_cap": "power_limit",
            "thermal": "temperature",
        }
        # A rank's own code looks like a lower clock on the device that it keeps busy, or seems to wait for.
        if (trial.variant, self._device) in (("compute", "cpu"), ("sleep", "gpu")):
            deciding["application"] = "cpufreq"
        return (
            trial.cause in deciding and ("gpu" if self._device == "gpu" else deciding[trial.cause]) in machine.missing
        )


def _counters(pid: int) -> dict[str, float]:
    """To check that a fault did what it claims, without the agent's help."""
    process, folder = psutil.Process(pid), Path(f"/proc/{pid}")
    times, io = process.cpu_times(), process.io_counters()
    return {
        "cpu_s": times.user + times.system,
        "runqueue_s": int((folder / "schedstat").read_text().split()[1]) / 1e9,
        "major_faults": int((folder / "stat").read_text().rpartition(")")[2].split()[9]),
        "storage_mb": (io.read_bytes + io.write_bytes) / 1e6,
    }
