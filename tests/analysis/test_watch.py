"""`watch` beside a live job in the lab."""

import json
import signal
import subprocess

from stallscope.lab import faults
from stallscope.lab.cluster import Cluster
from stallscope.lab.job import Job
from stallscope.lab.workloads.spec import Workload
from support import STALLSCOPE, stallscope, wait_for
from support.otlp import Receiver


def traces(receiver, name):
    return {span.trace for span in receiver.named(name)}


def test_a_hang_is_told_while_it_lasts_and_once_more_when_it_is_over(tmp_path):
    with Receiver() as receiver, Cluster(tmp_path, 2, isolate=False) as cluster:
        cluster.start_agents("--otlp-endpoint", receiver.url, "--otlp-protocol", receiver.protocol)
        job = Job(cluster, Workload(parallelism="pipeline", token_s=0.01, pace_s=0.01))
        job.wait_steps(60)
        command = [STALLSCOPE, "watch", "--json-lines", "--state-dir", cluster.nodes[0].state_dir]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watch:
            try:
                assert watch.stderr.readline().startswith("Watching")
                told = (stall for stall in map(json.loads, watch.stdout) if stall["cause"] == "frozen")
                with faults.stopped([job.processes[1].pid]):
                    during = next(told)
                after = next(told)
                # The verdict goes where the agents' spans go, into the trace of the request that it held up.
                wait_for(lambda: traces(receiver, "frozen") & traces(receiver, "request"))
                # With no path, explain collects from the cluster first.
                collected = json.loads(
                    stallscope("explain", "--json", "--state-dir", cluster.nodes[0].state_dir).stdout
                )
            finally:
                watch.send_signal(signal.SIGTERM)
            assert list(told) == []
        assert watch.returncode == 0
    origin = cluster.nodes[1].name, 1
    assert [((stall["node"], stall["rank"]), stall["ongoing"]) for stall in (during, after)] == [
        (origin, True),
        (origin, False),
    ]
    assert after["lost_ns"] > 1e9
    largest = max(collected["stalls"], key=lambda stall: stall["lost_ns"] * (stall["cause"] == "frozen"))
    # On a busy machine, either may take in the contention just before it.
    assert 0 < after["start_unix_ns"] + after["duration_ns"] / 2 - largest["start_unix_ns"] < largest["duration_ns"]


def test_without_an_agent_it_says_so(tmp_path):
    result = stallscope("watch", "--state-dir", tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "no agent answers" in result.stderr
