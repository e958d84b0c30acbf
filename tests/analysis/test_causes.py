"""Plant a cause in a simulated run, and require it back. The fault is on attic, rank 2, from the fifth second."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallscope.analysis.causes import BY_NAME
from stallscope.core.records import Incident
from stallscope.core.signals import Signal
from stallscope.tracer.events import Type
from support.simulation import START_UNIX_NS, Cluster, during, ramp

CLOCK = (Signal.CPU_FREQUENCY, "policy0")


def clock_drop(cluster, factor=4, rank=2):
    cluster[rank].slowdowns.append((5, 7, factor))
    cluster[rank].signals[CLOCK] = during(5, 7, 3.9e9 / factor, 3.9e9)


def heat(cluster):
    clock_drop(cluster)
    cluster[2].signals[Signal.CPU_TEMPERATURE, "package"] = during(4, 7, 99, 54)


def power_cap(cluster):
    clock_drop(cluster)
    cluster[2].signals[Signal.CPU_POWER_LIMIT, "package"] = during(5, 7, 15, 65)


def pause(how, **counters):
    def plant(cluster):
        cluster[2].pauses.append((5, 1, how))
        cluster[2].counters = {name: ramp(5, 6, total) for name, total in counters.items()}

    return plant


def core_offline(cluster):
    pause("runnable")(cluster)
    cluster[2].signals[Signal.CPU_ONLINE, "cpu1"] = during(5, 6.1, 0, 1)


def suspend(cluster):
    pause("sleep")(cluster)
    cluster[2].incidents.append((5, 6.02, Incident.SLEEP, "s3"))
    cluster[2].signals[Signal.LINK_UP, "eth0"] = during(5, 6, 0, 1)


def paused_machine(cluster):
    pause("sleep")(cluster)
    cluster[2].incidents.append((5, 6.02, Incident.AGENT_GAP, ""))


def link_down(cluster):
    cluster.slow_wire.append((5, 5.1, 1.4))
    cluster[2].signals[Signal.LINK_UP, "eth0"] = during(5, 6, 0, 1)


def renegotiation(cluster):
    link_down(cluster)
    cluster[2].signals[Signal.LINK_SPEED, "eth0"] = during(6, 99, 1e8, 1e9)


def black_hole(cluster):
    cluster.slow_wire.append((5, 5.1, 1.4))
    for other in cluster.machines[:2]:
        other.incidents.append((4.95, 6, Incident.PEER_GAP, "attic"))
        cluster[2].incidents.append((4.95, 6, Incident.PEER_GAP, other.name))


def congestion(cluster):
    cluster.slow_wire.append((5, 7, 0.06))
    cluster[2].queueing.append((5, 7, 0.03, 0.03))


def wifi_naps(cluster):
    cluster.slow_wire.append((5, 7, 0.06))
    cluster[2].queueing.append((5, 7, 0.05, 0))
    cluster[2].signals[Signal.LINK_WIFI_POWER_SAVE, "eth0"] = during(5, 7, 1, 0)


def idle_wake(cluster):
    cluster.rests = {60: 1.5, 120: 1.1}
    cluster.sizes = dict.fromkeys((0, 60, 120), 3)
    cluster[2].slowdowns.append((2.7, 3.6, 4))
    cluster[2].signals[CLOCK] = during(1.6, 3.6, 3.9e9 / 4, 3.9e9)


def congestion_beside_eee(cluster):
    congestion(cluster)
    for machine in cluster.machines:
        machine.signals[Signal.LINK_EEE, "eth0"] = 1


def clock_drop_too_small(cluster):
    clock_drop(cluster, 2)
    cluster[2].slowdowns.append((5, 7, 12))


def clock_drop_on_the_waiters(cluster):
    pause("cpu")(cluster)
    cluster[0].signals[CLOCK] = cluster[1].signals[CLOCK] = during(5.05, 6, 0.8e9, 3.9e9)


def clock_drop_of_a_sleeper(cluster):
    pause("sleep")(cluster)
    cluster[2].signals[CLOCK] = during(5, 6, 0.4e9, 3.9e9)


def clock_drop_afterwards(cluster):
    cluster[2].slowdowns.append((5, 8, 2))
    cluster[2].signals[CLOCK] = during(6.5, 8, 0.8e9, 3.9e9)


def slow_without_a_sensor(cluster):
    clock_drop(cluster)
    del cluster[2].signals[CLOCK]


SCENARIOS = [
    (clock_drop, "cpu_frequency"),
    (heat, "thermal"),
    (power_cap, "power_cap"),
    (core_offline, "core_offline"),
    (suspend, "suspend"),
    (paused_machine, "frozen"),
    (link_down, "link_down"),
    (black_hole, "link_down"),
    (renegotiation, "link_renegotiation"),
    (congestion, "network_congestion"),
    (wifi_naps, "link_power_save"),
    (pause("stopped"), "frozen"),
    (pause("gc"), "gc"),
    (pause("runnable"), "cpu_contention"),
    (pause("runnable", throttled_ns=1e9), "cpu_quota"),
    (pause("disk", storage_bytes=1e6), "storage"),
    (pause("disk", major_faults=3000), "page_faults"),
    (pause("cpu", minor_faults=1e6), "page_faults"),
    (pause("cpu"), "application"),
    (pause("sleep"), "application"),
    (congestion_beside_eee, "network_congestion"),
    (clock_drop_too_small, "application"),
    (clock_drop_on_the_waiters, "application"),
    (clock_drop_of_a_sleeper, "application"),
    (clock_drop_afterwards, "application"),
    (slow_without_a_sensor, "unknown"),
]


def verdicts(explanation):
    return [(stall.cause, stall.origin and stall.origin.node.name) for stall in explanation.stalls]


@pytest.mark.parametrize("topology", ["all_reduce", "pipeline"])
@pytest.mark.parametrize(("plant", "cause"), SCENARIOS, ids=[f"{p.__name__}-{cause}" for p, cause in SCENARIOS])
def test_a_planted_cause_is_named(tmp_path, plant, cause, topology):
    cluster = Cluster()
    plant(cluster)
    explanation = cluster.run(step=getattr(cluster, topology)).explain(tmp_path)
    assert verdicts(explanation) == [(cause, "attic")]
    stall = explanation.stalls[0]
    assert stall.power == BY_NAME[cause].power
    assert stall.start_ns == pytest.approx(START_UNIX_NS + 5e9, abs=150e6)
    assert {waiter.rank.number for waiter in stall.waiters} == {0, 1}


def test_others_traffic_on_one_link_clears_power_save_on_the_rest(tmp_path):
    cluster = Cluster(2)
    cluster.slow_wire.append((5, 7, 0.06))
    cluster[1].queueing.append((5, 7, 0.05, 0))
    cluster[1].signals[Signal.LINK_RECEIVED, "eth0"] = ramp(5, 7, 2e7)
    cluster[0].signals[Signal.LINK_WIFI_POWER_SAVE, "eth0"] = during(5, 7, 1, 0)
    assert verdicts(cluster.run().explain(tmp_path)) == [("network_congestion", "cellar")]


def test_a_slow_wake_is_told_from_a_clock_drop(tmp_path):
    cluster = Cluster()
    idle_wake(cluster)
    explanation = cluster.run().explain(tmp_path)
    assert verdicts(explanation) == [("idle_wake", "attic")]


@pytest.mark.parametrize(("reasons", "cause"), [(0, "gpu_clock"), (0x4, "power_cap"), (0x20, "thermal")])
def test_gpu_causes(tmp_path, reasons, cause):
    cluster = Cluster(on_gpu=True)
    cluster[2].slowdowns.append((5, 7, 3))
    cluster[2].signals[Signal.GPU_FREQUENCY, "gpu0"] = during(5, 7, 0.7e9, 2.1e9)
    cluster[2].signals[Signal.GPU_CLOCK_REASONS, "gpu0"] = during(5, 7, reasons, 0)
    assert verdicts(cluster.run().explain(tmp_path)) == [(cause, "attic")]


def test_only_the_power_draw_moved(tmp_path):
    cluster = Cluster(on_gpu=True)
    cluster[2].slowdowns.append((5, 7, 1.5))
    cluster[2].signals[Signal.GPU_FREQUENCY, "gpu0"] = 2.1e9
    cluster[2].signals[Signal.GPU_POWER, "gpu0"] = during(5, 7, 31, 48)
    explanation = cluster.run().explain(tmp_path)
    assert verdicts(explanation) == [("unknown", "attic")]
    assert "from 48 to 31 W" in explanation.stalls[0].evidence[-1]


@pytest.mark.parametrize("topology", ["all_reduce", "pipeline"])
def test_a_long_prompt_blames_no_node(tmp_path, topology):
    cluster = Cluster()
    cluster.sizes = {0: 4, 20: 3, 40: 4, 60: 64, 80: 5}
    assert verdicts(cluster.run(step=getattr(cluster, topology)).explain(tmp_path)) == [("long_prompt", None)]


@pytest.mark.parametrize(("pause_s", "expected"), [(0, []), (1.5, [("application", "attic")])])
def test_a_pause_in_a_prompt_whose_size_comes_only_once(tmp_path, pause_s, expected):
    cluster = Cluster()
    cluster.sizes = {20: 3, 50: 4, 80: 6, 110: 5}

    def step(scale):
        cluster.spend(2, pause_s * (scale == 6), "cpu")
        cluster.all_reduce(scale)

    assert verdicts(cluster.run(step=step).explain(tmp_path)) == expected


@pytest.mark.parametrize(("rest_s", "expected"), [(0, [("storage", "office")]), (1, [])])
def test_a_disk_wait_between_requests_counts_only_if_a_request_follows_at_once(tmp_path, rest_s, expected):
    cluster = Cluster()
    for request in range(6):
        cluster.spend(0, 1.0 * (request == 3), "disk")
        cluster.spend(0, rest_s, "sleep")
        cluster.event(0, Type.REQUEST_BEGIN, id=request)
        for _ in range(30):
            cluster.all_reduce()
        cluster.event(0, Type.REQUEST_END, id=request)
    assert verdicts(cluster.explain(tmp_path)) == expected


def test_overlapping_faults_on_two_nodes_are_two_stalls(tmp_path):
    cluster = Cluster()
    clock_drop(cluster)
    cluster[0].pauses.append((5.5, 0.8, "gc"))
    assert verdicts(cluster.run().explain(tmp_path)) == [("cpu_frequency", "attic"), ("gc", "office")]


def test_a_little_contention_just_before_a_pause_does_not_move_its_start(tmp_path):
    cluster = Cluster()
    cluster[2].pauses += [(4.3 + 0.03 * index, 0.006, "runnable") for index in range(20)] + [(5, 1, "stopped")]
    (stall,) = cluster.run().explain(tmp_path).stalls
    assert (stall.cause, stall.start_ns) == ("frozen", pytest.approx(START_UNIX_NS + 5e9, abs=50e6))


def test_a_slowdown_that_fills_most_of_the_run(tmp_path):
    cluster = Cluster()
    cluster[1].slowdowns.append((3, 99, 2))
    cluster[1].signals[CLOCK] = during(3, 99, 1.95e9, 3.9e9)
    explanation = cluster.run().explain(tmp_path)
    assert verdicts(explanation) == [("cpu_frequency", "cellar")]
    assert explanation.stalls[0].lost_ns == pytest.approx(4.5e9, rel=0.1)


def harmless_clock_drop(cluster):
    cluster[2].signals[CLOCK] = during(5, 7, 0.8e9, 3.9e9)


def slowdown_within_slack(cluster):
    cluster[2].work_s = 0.004
    clock_drop(cluster)


def time_between_requests(cluster):
    cluster.rests = {40: 1, 80: 3, 120: 0.4}
    cluster.sizes = dict.fromkeys((0, 40, 80, 120), 3)


def everybody_sleeps(cluster):
    for machine in cluster.machines:
        machine.pauses.append((5, 1, "sleep"))


def slow_start(cluster):
    cluster[1].pauses.append((0.021, 3, "cpu"))


@pytest.mark.parametrize(
    "plant", [harmless_clock_drop, slowdown_within_slack, time_between_requests, everybody_sleeps, slow_start]
)
def test_what_is_no_stall(tmp_path, plant):
    cluster = Cluster()
    plant(cluster)
    assert verdicts(cluster.run().explain(tmp_path)) == []


def test_work_that_is_longer_every_few_steps_is_no_stall(tmp_path):
    cluster = Cluster()

    def accumulate(_):
        for _ in range(7):
            cluster.all_reduce()
        cluster.spend(0, 0.12, "cpu")
        cluster.all_reduce()

    assert verdicts(cluster.run(step=accumulate).explain(tmp_path)) == []


@pytest.mark.parametrize("error_s", [-40, 0.3])
@pytest.mark.parametrize("topology", ["all_reduce", "pipeline"])
def test_without_heartbeats_clocks_are_aligned_on_the_operations(tmp_path, topology, error_s):
    cluster = Cluster(heartbeats=False)
    cluster[2].wall_error_s = error_s
    clock_drop(cluster)
    explanation = cluster.run(step=getattr(cluster, topology)).explain(tmp_path)
    assert verdicts(explanation) == [("cpu_frequency", "attic")]
    assert explanation.stalls[0].start_ns == pytest.approx(START_UNIX_NS + 5e9, abs=150e6)


@settings(max_examples=25)
@given(
    seed=st.integers(0, 999),
    size=st.integers(2, 4),
    at_s=st.floats(1, 4),
    length_s=st.floats(0.25, 3),
    how=st.sampled_from(["stopped", "gc", "sleep"]),
)
def test_any_clear_pause_is_found_and_sized(tmp_path_factory, seed, size, at_s, length_s, how):
    cluster, rank = Cluster(size, seed), seed % size
    cluster[rank].pauses.append((at_s, length_s, how))
    (stall,) = cluster.run(at_s + length_s + 1).explain(tmp_path_factory.mktemp("run")).stalls
    assert (stall.origin.number, stall.power) == (rank, False)
    assert stall.lost_ns == pytest.approx(length_s * 1e9, rel=0.05)
