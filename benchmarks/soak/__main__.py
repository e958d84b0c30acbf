"""Three real agents on a bad day. It fails unless every event is accounted for, nothing grows and all is put back."""

import argparse
import json
import os
import random
import resource
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stallscope.core.control.power import Change, NodePolicy, Operation, PowerClient
from stallscope.lab.cluster import NAMES, Cluster
from stallscope.lab.hardware import Machine

from . import checks, troubles
from .sites import Site, comes_true, mount_small_disk

# A leak shows only in a process that lasts, so some are never killed.
PLAN = (("http/protobuf", ("agent", "power")), ("grpc", ("agent",)), ("http/protobuf", ()))
HELD = ("cpu_floor", "cpu_governor", "cpu_latency", "stay_awake", "eee_off", "wake_on_lan")
_IN_OWN_MOUNTS = "STALLSCOPE_SOAK_MOUNTS"


class Weather:
    """Each node has several lanes of trouble, which overlap as they happen to."""

    def __init__(self, seed, pace):
        self.over, self.counts = threading.Event(), Counter()
        self._seed, self._pace, self._started_s = seed, pace, time.monotonic()

    def lanes(self, site):
        kills = troubles.TO_POWER * ("power" not in site.spared) + troubles.TO_AGENTS * ("agent" not in site.spared)
        yield site, troubles.TO_JOBS + kills, 15 if "agent" not in site.spared else 25
        yield site, troubles.TO_DISKS, 70
        yield site, troubles.TO_LINKS, 60
        yield site, troubles.TO_ENDPOINTS, 40
        yield site, troubles.ERRANDS, 200

    def run_lane(self, site, choices, mean_calm_s):
        chance = random.Random(f"{self._seed} {site.node.name} {choices[0].__name__}")
        try:
            while True:
                for trouble in chance.sample(choices, len(choices)):
                    if self.over.wait(chance.uniform(0.2, 1.8) * mean_calm_s / self._pace):
                        return
                    if troubles.kill_job in choices:
                        site.note_usage()
                    print(
                        f"{time.monotonic() - self._started_s:7.1f} s  {site.node.name}: {trouble.__name__}\n", end=""
                    )
                    trouble(site, lambda: self.over.wait(chance.uniform(0.5, 12)))
                    self.counts[trouble.__name__] += 1
        finally:
            self.over.set()


def soak(sites, minutes, weather):
    with ThreadPoolExecutor(len(sites)) as pool:
        list(pool.map(Site.start, sites))
    for site in sites:
        with PowerClient(site.node.state_dir) as client:
            client.apply("", NodePolicy(tuple(Change(Operation(name)) for name in HELD), linger_s=1))
    lanes = [lane for site in sites for lane in weather.lanes(site)]
    with ThreadPoolExecutor(len(lanes)) as pool:
        running = [pool.submit(weather.run_lane, *lane) for lane in lanes]
        end_s = time.monotonic() + 60 * minutes
        try:
            while time.monotonic() < end_s and not weather.over.wait(3):
                for site in sites:
                    site.copy_segments()
        finally:
            weather.over.set()
    for lane in running:
        lane.result()


def wind_down(site):
    site.kill_job()
    for _ in range(2):  # the second writes the counts of what the first could not
        site.ask("flush")
    site.copy_segments()
    wanted = checks.steps_to_export(site)
    comes_true(lambda: wanted <= checks.arrivals(site).keys(), *[15] * site.planted)
    with site.expecting_restore("the policy"):
        comes_true(site.release_policy)


def report(sites):
    """The names of the checks that failed."""
    failed = set()
    for check in checks.CHECKS:
        for site in sites:
            for passed, line in check(site):
                print(f"{'ok' if passed else 'FAILED':7}{check.__name__:12}{site.node.name:8}{line}")
                failed |= set() if passed else {check.__name__}
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--pace", type=float, default=1, help="how many times as often trouble comes")
    parser.add_argument("--out", type=Path, help="a new folder for the logs and the recording")
    parser.add_argument("--plant", action="store_true", help="plant a flaw for each check, which must then fail")
    options = parser.parse_args()
    if not os.environ.get(_IN_OWN_MOUNTS):
        unshare = ["unshare", "--mount", *["--map-root-user"] * (os.geteuid() != 0)]
        os.execvpe("unshare", [*unshare, *sys.orig_argv], os.environ | {_IN_OWN_MOUNTS: "1"})
    sys.stdout.reconfigure(line_buffering=True)
    out = (options.out or Path(tempfile.mkdtemp(prefix="stallscope-soak-"))).absolute()
    for name in NAMES[: len(PLAN)]:
        mount_small_disk(out / "nodes" / name)
    weather, started_s = Weather(options.seed, options.pace), time.monotonic()
    with Cluster(out, [Machine(network="cable_with_eee")] * len(PLAN)) as cluster:
        if cluster.not_isolated:
            sys.exit(f"the soak needs namespaces: {cluster.not_isolated}")
        cluster.agent_flags(cluster.nodes[0])  # makes the key
        sites = [Site(cluster, node, *plan, options.plant) for node, plan in zip(cluster.nodes, PLAN, strict=True)]
        soak(sites, options.minutes, weather)
        with ThreadPoolExecutor(len(sites)) as pool:
            list(pool.map(wind_down, sites))
    cpu_s = sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(f"\n{weather.counts.total()} troubles: {dict(sorted(weather.counts.items()))}")
    (out / "usage.json").write_text(json.dumps({site.node.name: site.usage for site in sites}))
    print(f"{cpu_s / (time.monotonic() - started_s):.0%} of a core in all. The logs and the recording are in {out}\n")
    failed = report(sites)
    sys.exit(failed != {check.__name__ for check in checks.CHECKS} if options.plant else bool(failed))


main()
