import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope.lab import faults
from stallscope.lab.cluster import Cluster
from stallscope.lab.errors import Unavailable
from stallscope.lab.hardware import CPUS, POLICY, Hardware, Machine
from stallscope.lab.silicon import Silicon
from stallscope.lab.sysfs import StandIn
from support import wait_for
from support.lab import isolated_cluster

# Each try is a datagram to a closed port, and the node's kernel refusing it.
ROUND_TRIPS = """
import socket, sys, time
probe = socket.socket(type=socket.SOCK_DGRAM)
probe.connect((sys.argv[1], 7))
probe.settimeout(2)
for _ in range(5):
    time.sleep(0.02)
    began = time.monotonic()
    try:
        probe.send(b"x")
        probe.recv(1)
    except ConnectionRefusedError:
        print(time.monotonic() - began)
"""
SPIN = ["sh", "-c", "while :; do :; done"]


def round_trip_s(cluster):
    times = cluster.nodes[0].run(sys.executable, "-S", "-c", ROUND_TRIPS, cluster.nodes[1].address)
    return statistics.median(map(float, times.split()))


@pytest.fixture
def bench(tmp_path):
    """Hardware that ticks only when told to."""
    sysfs = StandIn(tmp_path / "sys")
    return Hardware(Machine(jitter=0), sysfs, tmp_path / "page", random.Random(0)), sysfs, Silicon(tmp_path / "page")


@given(st.lists(st.integers(0, 10**12), min_size=1))
def test_a_kept_open_file_shows_each_new_value(tmp_path_factory, values):
    sysfs = StandIn(tmp_path_factory.mktemp("sys"))
    sysfs.create("a", {"b": 0})
    with (sysfs.root / "a/b").open("rb") as file:
        for value in values:
            sysfs.write("a/b", value)
            assert int(os.pread(file.fileno(), 100, 0)) == value


def test_a_lower_limit_makes_the_same_work_take_longer_on_the_cpu(bench):
    hardware, sysfs, silicon = bench
    sysfs.write(f"{POLICY}/scaling_max_freq", 1_300_000)
    began_s = time.thread_time()
    with silicon.compute(at_least_s=0.05):
        hardware.tick()
        assert sysfs.read(f"{POLICY}/scaling_cur_freq") == "1300000"
    assert time.thread_time() - began_s == pytest.approx(0.15, rel=0.1)


def test_an_idle_node_shows_its_floor_and_is_no_slower_for_it(bench):
    hardware, sysfs, _ = bench
    assert (sysfs.read(f"{POLICY}/scaling_cur_freq"), hardware.cpu.unit.slowdown) == ("800000", 1)


def test_a_clock_floor_cures_a_slow_wake_but_not_heat(bench):
    hardware, sysfs, _ = bench
    hardware.cpu.wake_s = 60
    hardware.tick()
    assert hardware.cpu.unit.slowdown == 3.9 / 0.8
    sysfs.write(f"{POLICY}/scaling_min_freq", 3_900_000)
    hardware.tick()
    assert hardware.cpu.unit.slowdown == 1
    hardware.cpu.held_back = 2
    hardware.tick()
    assert hardware.cpu.unit.slowdown == 2


def test_throttling_is_counted_when_it_starts_and_timed_when_it_ends(tmp_path):
    with Cluster(tmp_path, 1, isolate=False) as cluster:
        read, counters = cluster.nodes[0].sysfs.read, f"{CPUS}/cpu0/thermal_throttle/package_throttle"
        with faults.thermal(cluster.nodes[0], 2):
            wait_for(lambda: read(f"{counters}_count") == "1")
            assert read(f"{counters}_total_time_ms") == "0"
            assert int(read("class/hwmon/hwmon0/temp1_input")) > 90_000
        wait_for(lambda: read(f"{counters}_total_time_ms") != "0")


def test_a_suspend_stops_one_node_and_drops_its_link(tmp_path):
    with isolated_cluster(tmp_path) as cluster:
        node, net = cluster.nodes[1], cluster.nodes[1].sysfs.root / "class/net/eth0"
        awake, asleep = (psutil.Process(each.spawn(["sleep", "600"]).pid) for each in cluster.nodes)
        wait_for(lambda: asleep.name() == "sleep")
        changes = int(node.run("cat", net / "carrier_changes"))
        with faults.suspend(node):
            wait_for(lambda: asleep.status() == psutil.STATUS_STOPPED)
            assert awake.status() != psutil.STATUS_STOPPED
        assert asleep.status() != psutil.STATUS_STOPPED
        assert int(node.run("cat", net / "carrier_changes")) == changes + 2
        assert node.sysfs.read("power/suspend_stats/success") == "1"


@pytest.mark.parametrize(
    ("network", "fault"),
    [
        ("cable", lambda node: faults.link_power_save(node, wake_s=0.1)),
        ("wifi", faults.link_power_save),
        ("cable", lambda node: faults.congestion(node, delay_s=0.1)),
    ],
    ids=["adapter", "wifi", "congestion"],
)
def test_a_slow_link_delays_packets_until_the_fault_ends(tmp_path, network, fault):
    with isolated_cluster(tmp_path, [Machine(network=network)] * 2) as cluster:
        cluster.nodes[1].run("sh", "-c", "echo 0 > /proc/sys/net/ipv4/icmp_ratemask")
        with fault(cluster.nodes[1]):
            assert round_trip_s(cluster) > 0.03
        assert round_trip_s(cluster) < 0.03


def control_group(cluster, pid):
    try:
        return faults.Cgroup(cluster, pid)
    except Unavailable as error:
        pytest.skip(str(error))


def test_competing_load_keeps_one_process_waiting_for_its_core_and_leaves_the_others_theirs(tmp_path):
    with Cluster(tmp_path, 2, isolate=False) as cluster:
        node = cluster.nodes[0]
        victim, bystander = node.spawn(SPIN).pid, cluster.nodes[1].spawn(["sleep", "600"]).pid

        def running_and_waiting_ns():
            return [int(field) for field in Path(f"/proc/{victim}/schedstat").read_text().split()[:2]]

        with faults.cpu_contention(node, control_group(cluster, victim), competitors=4):
            before = running_and_waiting_ns()
            wait_for(lambda: running_and_waiting_ns()[1] > before[1] + 400e6)
            after = running_and_waiting_ns()
            assert os.sched_getaffinity(bystander) == os.sched_getaffinity(0)
        assert after[1] - before[1] > 2 * (after[0] - before[0])
        assert (node.pids(), os.sched_getaffinity(victim)) == ([victim], os.sched_getaffinity(0))


def test_a_quota_limits_a_busy_process(tmp_path):
    with Cluster(tmp_path, 1, isolate=False) as cluster:
        victim = psutil.Process(cluster.nodes[0].spawn(SPIN, stdout=subprocess.DEVNULL).pid)
        with control_group(cluster, victim.pid).quota(cores=0.05):
            assert victim.cpu_percent(interval=0.5) < 15
