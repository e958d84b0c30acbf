"""PYTHONPATH=tests python -m benchmarks.gateway.whole_loop AZURE.csv

Two nodes each serve a replica and train on their emulated GPU, behind a gateway on a third. In turn their clocks fall,
and they sleep. It runs with advice and without, at the same time, and `explain` reads both recordings.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from stallscope.lab.cluster import Cluster
from stallscope.lab.hardware import Machine
from stallscope.tracer.launch import traced_environment
from support import stallscope

from . import stage

CALM_S, PERIOD_S, EVENT_S, SLOWDOWN = 6, 11, 6, 4.5
CAUSES = {"slowdown": "gpu_clock", "sleep": "suspend"}
_SETTLED_S = 1.0  # after an event, until its effects have reached the client


def run(out, advice, requests, seconds, together):
    with Cluster(out, [Machine(gpu=True)] * 3) as cluster:
        assert not cluster.not_isolated, cluster.not_isolated
        front, *nodes = cluster.nodes
        stage.start_engines(nodes)
        stage.start_agents(cluster, cluster.nodes, attached=nodes)
        learners = []
        for rank, node in enumerate(nodes):
            command = [sys.executable, "-P", Path(__file__).with_name("learner.py"), rank, advice]
            variables = traced_environment(node.state_dir, {**node.environment, "OMP_NUM_THREADS": "1"})
            learners.append(
                node.spawn([*command, *(n.address for n in nodes)], variables, "learner", stdin=subprocess.PIPE)
            )
        stage.start_gateway(cluster, front, nodes, advice)
        stage.await_line(nodes[0], "learner", "training")
        together.wait(200)
        replay = stage.Replay(front, [stage.GATEWAY_PORT], requests)
        events, turns = [], itertools.cycle([("slowdown", 0), ("sleep", 1), ("slowdown", 1), ("sleep", 0)])
        for at_s, (kind, place) in zip(range(CALM_S, seconds - EVENT_S, PERIOD_S), turns, strict=False):
            replay.wait_until(at_s - (stage.WARNING_S if kind == "sleep" else 0))
            stage.disturb(kind, [nodes[place]], EVENT_S, SLOWDOWN)
            span_s = replay.began_s + at_s, time.time() + _SETTLED_S
            events.append({"cause": CAUSES[kind], "node": nodes[place].name, "span_s": span_s})
        (results,) = replay.results()
        for learner in learners:
            learner.stdin.close()
        lines = nodes[0].log_path("learner").read_text().splitlines()
        merges = [json.loads(line) for line in lines if line.startswith("{")]
    record = {
        "span_s": (replay.began_s, replay.began_s + seconds),
        "events": events,
        "results": results,
        "merges": merges,
    }
    (out / "record.json").write_text(json.dumps(record))


def report(out):
    record = json.loads((out / "record.json").read_text())
    results, events, stalls = record["results"], record["events"], explained(out, record["span_s"])
    missed = [result for result in results if stage.violation(result)]
    ways = dict(Counter(map(stage.violation, missed)))
    print(f"{out.name}: {len(events)} events; {len(missed)} of {len(results)} requests missed the objective {ways}")
    right = [
        stall
        for stall in stalls
        if stall["serving"]
        and any(
            (stall["node"], stall["cause"]) == (each["node"], each["cause"]) and meet(stall, each) for each in events
        )
    ]
    told = sum(any(meet(stall, life(result)) for stall in right) for result in missed)
    print(f"  {told} of those were open during a stall to which explain gave the node and cause of an event")
    by_client, by_explain = Counter(), Counter()
    for pause in pauses(results):
        cause = next((event["cause"] for event in events if meet(pause, event)), "other")
        by_client[cause] += pause["span_s"][1] - pause["span_s"][0]
    for stall in stalls:
        by_explain["serving" if stall["serving"] else "training", stall["cause"]] += stall["lost_ns"] / 1e9
    print("  lost by the client's clock:", *(f"{cause} {lost_s:.1f} s;" for cause, lost_s in sorted(by_client.items())))
    print("  lost by explain:", *(f"{' '.join(key)} {lost_s:.1f} s;" for key, lost_s in sorted(by_explain.items())))
    merges = [merge for merge in record["merges"] if meet(merge, record)]
    rate = (merges[-1]["steps"] - merges[0]["steps"]) / (merges[-1]["span_s"][1] - merges[0]["span_s"][1])
    beside = sum(any(meet(merge, life(result)) for merge in merges) for result in results)
    reasons = dict(Counter(merge["reason"] for merge in merges))
    print(f"  training merged {rate:.1f} steps a second; {len(merges)} merges, beside {beside} requests {reasons}")


def explained(out, span_s):
    done = stallscope("explain", out / "nodes", "--json")
    assert done.returncode == 0, done.stderr
    answer = json.loads(done.stdout)
    engines = {engine["job"] for engine in answer["engines"]}
    for stall in answer["stalls"]:
        stall["span_s"] = stall["start_unix_ns"] / 1e9, (stall["start_unix_ns"] + stall["duration_ns"]) / 1e9
        stall["serving"] = stall["job"] in engines
    return [stall for stall in answer["stalls"] if meet(stall, {"span_s": span_s})]


def life(result):
    return {"span_s": (result["sent_s"], result["ended_s"])}


def meet(one, other):
    return one["span_s"][0] < other["span_s"][1] and other["span_s"][0] < one["span_s"][1]


def pauses(results):
    """When a token was overdue, after a wait of three usual ones or more. Those of one replica count once."""
    usual_s = np.median(np.concatenate([np.diff(result["tokens_s"]) for result in results]))
    for replica in {result["replica"] for result in results}:
        own = [[each["sent_s"], *each["tokens_s"], each["ended_s"]] for each in results if each["replica"] == replica]
        counted_s = 0.0
        for from_s, until_s in sorted(gap for times_s in own for gap in itertools.pairwise(times_s)):
            if until_s > max(from_s + 3 * usual_s, counted_s):
                yield {"span_s": (max(from_s + usual_s, counted_s), until_s)}
                counted_s = until_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--out", type=Path, help="keep the recordings here; if they are there, only report")
    parser.add_argument("--record-only", action="store_true")
    parser.add_argument("--first-row", type=int, default=6000)
    parser.add_argument("--seconds", type=int, default=182)
    options = parser.parse_args()
    requests = stage.read_requests(options.trace, options.first_row, options.seconds, every=2)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        runs = {
            (options.out or Path(scratch)) / name: name == "with-advice" for name in ("without-advice", "with-advice")
        }
        if not all((out / "record.json").exists() for out in runs):
            together = threading.Barrier(len(runs))
            list(pool.map(lambda out: run(out, runs[out], requests, options.seconds, together), runs))
        for out in () if options.record_only else runs:
            report(out)


if __name__ == "__main__":
    main()
