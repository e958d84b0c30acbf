"""Real three-node runs, to be collected and explained."""

import random
import shutil
import time
from pathlib import Path

from stallscope.lab import faults
from stallscope.lab.cluster import Cluster
from stallscope.lab.job import Job
from stallscope.lab.workloads.spec import Order, Workload

_CALM_S = 20


def recorded_run(folder: Path, minutes: float) -> Path:
    """Tensor parallelism, which has the most operations, with a fault every 20 s. One that is in `folder` is kept."""
    out = folder / f"run-{minutes:g}"
    if (out / "whole").exists():
        return out
    shutil.rmtree(out, ignore_errors=True)
    chance = random.Random(minutes)
    with Cluster(out, 3) as cluster:
        cluster.start_agents()
        job = Job(cluster, Workload(parallelism="tensor", pace_s=0.02))
        job.wait_steps(3)
        end_s = time.monotonic() + minutes * 60
        while time.monotonic() + _CALM_S < end_s:
            time.sleep(_CALM_S)
            _disturb(cluster, job, chance)
        time.sleep(max(end_s - time.monotonic(), 0))
        job.finish()
    (out / "whole").touch()
    return out


def _disturb(cluster: Cluster, job: Job, chance: random.Random) -> None:
    rank, seconds = chance.randrange(3), chance.uniform(0.3, 2)
    node = cluster.nodes[rank]
    if chance.random() < 1 / 3:
        job.order(rank, Order("collect_once", seconds))
    else:
        with chance.choice([faults.suspend(node), faults.clock_drop(node, 3, "cpu")]):
            time.sleep(seconds)
