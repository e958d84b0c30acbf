"""PYTHONPATH=tests python -m benchmarks.gateway.faults AZURE.csv

The gateway and HAProxy each have three emulated replicas on nodes of their own. Both get the same requests, and the
same faults, at the same moments.
"""

import argparse
import itertools
import json
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from stallscope.lab.cluster import Cluster
from stallscope.lab.hardware import Machine
from support.debian import debian_program

from . import stage

# How many times slower a slowed node is, and how many seconds each fault lasts.
SEVERITIES = {"none": (1, 0), "mild": (2, 2), "medium": (4, 4), "severe": (8, 6)}
CALM_S, PERIOD_S = 5, 7
HAPROXY_PORT = 8001
_MACHINE = Machine(gpu=True, missing=frozenset({"cpufreq", "temperature", "energy", "power_limit"}))
_HAPROXY = """
global
    nbthread 1
    tune.bufsize 65536
defaults
    mode http
    option http-buffer-request
    option http-no-delay
    option redispatch 1
    option abortonclose
    retries 3
    retry-on all-retryable-errors
    timeout connect 250ms
    timeout check 250ms
    timeout server {timeout_ms}ms
    timeout client 30s
    timeout queue 30s
listen replicas
    bind 127.0.0.1:{port}
    balance leastconn
    option httpchk GET /health
    default-server check inter 250ms fall 2 rise 1 maxconn 8 on-marked-down shutdown-sessions
"""


def run(out, severity, requests, seconds):
    slowdown, fault_s = SEVERITIES[severity]
    with Cluster(out, [_MACHINE] * 7) as cluster:
        assert not cluster.not_isolated, cluster.not_isolated
        front, ours, theirs = cluster.nodes[0], cluster.nodes[1:4], cluster.nodes[4:]
        stage.start_engines(ours + theirs)
        stage.start_agents(cluster, [front, *ours], attached=ours)
        servers = "".join(f"    server {node.name} {node.address}:{stage.ENGINE_PORT}\n" for node in theirs)
        # A replica that is silent for most of the objective's second is given up, and the request is tried again.
        (config := out / "haproxy.cfg").write_text(_HAPROXY.format(port=HAPROXY_PORT, timeout_ms=750) + servers)
        front.spawn([debian_program("haproxy", "usr/sbin/haproxy"), "-db", "-f", config], log="haproxy")
        stage.start_gateway(cluster, front, ours)
        replay, done, threads = stage.Replay(front, [stage.GATEWAY_PORT, HAPROXY_PORT], requests), [], []
        kinds = itertools.cycle(["slowdown", "sleep", "loss"])
        for number, at_s in enumerate(range(CALM_S, int(seconds) - 4, PERIOD_S) if fault_s else ()):
            kind, place = next(kinds), (number + number // 3) % 3
            replay.wait_until(at_s - (stage.WARNING_S if kind == "sleep" else 0))
            done.append({"kind": kind, "replica": str(place), "began_s": time.time()})
            threads.append(
                threading.Thread(target=stage.disturb, args=(kind, [ours[place], theirs[place]], fault_s, slowdown))
            )
            threads[-1].start()
        results = replay.results()
        for thread in threads:
            thread.join()
    return {"severity": severity, "faults": done, "gateway": results[0], "haproxy": results[1]}


def report(record):
    counts = {name: Counter(filter(None, map(stage.violation, record[name]))) for name in ("gateway", "haproxy")}
    # Whatever was on its way at the warning, or came during it and the sleep. Every answer fits in the warning time.
    lost = sum(
        stage.violation(result) == "lost"
        and result["replica"] in (None, fault["replica"])
        and result["ended_s"] > fault["began_s"] > result["sent_s"] - stage.WARNING_S - PERIOD_S
        for fault in record["faults"]
        if fault["kind"] == "sleep"
        for result in record["gateway"]
    )
    line = f"{record['severity']:7} {len(record['gateway'])} requests, {len(record['faults'])} faults."
    line += "".join(f" {name}: {count.total()} {dict(count)}." for name, count in counts.items())
    print(f"{line} Lost by the gateway to announced sleeps: {lost}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--first-row", type=int, default=7000)
    parser.add_argument("--seconds", type=float, default=94)
    parser.add_argument("--severity", choices=SEVERITIES, nargs="+", default=list(SEVERITIES))
    parser.add_argument("--out", type=Path, help="keep the logs and the results here")
    options = parser.parse_args()
    requests = stage.read_requests(options.trace, options.first_row, options.seconds, every=2)
    debian_program("haproxy", "usr/sbin/haproxy")
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or Path(scratch)
        for severity in options.severity:
            record = run(out / severity, severity, requests, options.seconds)
            (out / f"{severity}.json").write_text(json.dumps(record))
            report(record)


if __name__ == "__main__":
    main()
