"""What training scripts do besides their steps, planted in a simulated cluster. Rank 2 is on attic."""

import pytest

from stallscope.analysis.explanation import explain
from stallscope.analysis.model import OWN_CODE
from stallscope.analysis.reader import ALL_TIME
from stallscope.core.records import Incident
from stallscope.core.signals import Signal
from stallscope.tracer.events import EVENT, Op, Type
from support.simulation import START_UNIX_NS, Cluster, during

RANKS = range(3)


def verdicts(explanation):
    return [(stall.cause, stall.origin and stall.origin.number) for stall in explanation.stalls]


def meeting(cluster, op=Op.BARRIER):
    cluster.meet({rank: cluster.enter(rank, op, size=4) for rank in RANKS})


def epochs(count, errands, op=Op.BARRIER, cluster=None):
    cluster = cluster or Cluster()
    for _ in range(count):
        for _ in range(40):
            cluster.all_reduce()
        for errand in errands:
            cluster.spend(*errand)
        meeting(cluster, op)
    for _ in range(10):
        cluster.all_reduce()
    return cluster


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize("op", [Op.BARRIER, Op.ALL_REDUCE])
@pytest.mark.parametrize(("how", "cause", "words"), [("cpu", "application", "computed"), ("disk", "storage", "disk")])
def test_one_rank_evaluates_or_saves_while_the_others_wait(tmp_path, count, op, how, cause, words):
    explanation = epochs(count, [(0, 0.6, how)], op).explain(tmp_path)
    assert verdicts(explanation) == [(cause, 0)] * count
    for stall in explanation.stalls:
        assert words in stall.evidence[0]
        assert stall.lost_ns == pytest.approx(0.6e9, rel=0.1)
        assert [waiter.rank.number for waiter in stall.waiters] == [1, 2]


@pytest.mark.parametrize(
    ("errands", "op"),
    [([(rank, 0.5 + 0.1 * rank, "cpu") for rank in RANKS], Op.BARRIER), ([(0, 0.6, "cpu")], Op.BROADCAST)],
    ids=["all evaluate", "one prepares what it hands round"],
)
def test_routine_work_that_is_no_stall(tmp_path, errands, op):
    assert verdicts(epochs(6, errands, op).explain(tmp_path)) == []


@pytest.mark.parametrize("how", ["cpu", "gc"])
def test_what_one_rank_does_before_the_first_step_is_start_up(tmp_path, how):
    cluster = Cluster()
    meeting(cluster, Op.ALL_GATHER)
    cluster.spend(0, 2, how)
    meeting(cluster)
    assert verdicts(cluster.run(6).explain(tmp_path)) == []


def test_the_first_epoch_is_not_all_warm_up(tmp_path):
    cluster = Cluster()
    cluster[2].pauses.append((0.6, 1, "sleep"))
    assert verdicts(epochs(6, [], cluster=cluster).explain(tmp_path)) == [("application", 2)]


def test_a_late_batch_is_put_down_to_the_data_loader(tmp_path):
    cluster = Cluster()
    cluster[2].pauses.append((3, 1, "loader"))
    (stall,) = cluster.run(6).explain(tmp_path).stalls
    assert (stall.cause, stall.origin.number) == ("application", 2)
    assert "DataLoader" in stall.evidence[0]
    assert "more workers" in stall.next_step


@pytest.mark.parametrize(("how", "words"), [("loader", "more workers"), ("sleep", "py-spy"), ("cpu", "as much work")])
def test_a_rank_that_is_always_late_gets_advice_that_fits_what_it_does(tmp_path, how, words):
    cluster = Cluster()

    def step(scale):
        cluster.spend(2, 0.018, how)
        cluster.all_reduce(scale)

    (finding,) = cluster.run(3, step).explain(tmp_path).findings
    assert (finding.kind, finding.origin.number) == ("slow_node", 2)
    assert words in finding.next_step


@pytest.mark.parametrize(("factor", "seconds", "found"), [(1.4, 4, False), (1.4, 30, True), (2.5, 4, True)])
def test_cores_of_one_machine_may_differ_for_a_few_seconds(tmp_path, factor, seconds, found):
    cluster = Cluster(2, heartbeats=False)
    cluster[1].name, cluster[1].boot_offset_ns = cluster[0].name, cluster[0].boot_offset_ns
    cluster[1].process, cluster[1].signals = "101:1", {(Signal.SUSPENDS, "host"): 0}
    cluster[1].work_s *= factor
    findings = cluster.run(seconds).explain(tmp_path).findings
    assert [(finding.title, finding.origin.number) for finding in findings] == [("slow rank", 1)] * found


@pytest.mark.parametrize(("how", "cause"), [("stopped", "frozen"), ("cpu", "application")])
def test_ranks_that_wait_for_another_outside_any_collective_are_its_waiters(tmp_path, how, cause):
    cluster = Cluster()
    for rank in RANKS:
        cluster[rank].pauses.append((3, 1.5, how if rank == 2 else "sleep"))
    explanation = cluster.run(7).explain(tmp_path)
    assert verdicts(explanation) == [(cause, 2)]
    assert [(w.rank.number, w.op) for w in explanation.stalls[0].waiters] == [(0, OWN_CODE), (1, OWN_CODE)]
    assert explanation.summaries[0].saved_ns[cause] == pytest.approx(1.5e9, rel=0.05)


def test_a_sleep_that_only_overlaps_another_rank_s_pause_is_a_stall_of_its_own(tmp_path):
    cluster = Cluster()
    cluster[2].pauses.append((3, 2, "stopped"))
    cluster[0].pauses.append((3, 1, "sleep"))
    explanation = cluster.run(7).explain(tmp_path)
    assert sorted(verdicts(explanation)) == [("application", 0), ("frozen", 2)]
    assert explanation.summaries[0].lost_ns == pytest.approx(2e9, rel=0.05)


@pytest.mark.parametrize(
    ("note", "ends_after_s", "cause", "words"),
    [
        (101, 0, "process_exit", "ended with ValueError"),
        (0, 4, "process_exit", "exited"),
        (102, 4, "application", "never joined"),
        (102, 0, None, None),
    ],
)
def test_an_interpreter_that_takes_seconds_to_go(tmp_path, note, ends_after_s, cause, words):
    cluster = Cluster().run(5)
    calls = {rank: cluster.enter(rank, Op.ALL_REDUCE) for rank in (0, 1)}
    cluster.spend(2, ends_after_s, "sleep")
    cluster.event(2, Type.EXIT, note=note)
    cluster.spend(2, 3, "sleep")
    cluster[2].exit_s = cluster[0].now_s = cluster[2].now_s
    cluster.meet(calls, Type.FAILED)
    stalls = cluster.explain(tmp_path).stalls
    assert [(s.cause, s.origin.number, words in s.evidence[0]) for s in stalls] == [(cause, 2, True)] * bool(cause)


@pytest.mark.parametrize(("outlived_s", "oom_kills", "found"), [(0.3, 0, True), (0.08, 1, True), (0.08, 0, False)])
def test_a_launcher_ends_the_others_at_once(tmp_path, outlived_s, oom_kills, found):
    cluster = Cluster().run(5)
    cluster[2].signals[Signal.OOM_KILLS, "host"] = during(5.1, 99, oom_kills, 0)
    cluster[2].exit_s = cluster[2].now_s + 0.1
    for rank in (0, 1):
        cluster.compute(rank)
        cluster.enter(rank, Op.ALL_REDUCE)
        cluster[rank].exit_s = cluster[2].exit_s + outlived_s
    assert verdicts(cluster.explain(tmp_path, end_s=6)) == [("process_exit", 2)] * found


def test_records_that_were_dropped_are_no_pause(tmp_path):
    cluster = Cluster().run(9)
    for machine in cluster.machines[:2]:
        machine.events = [e for e in machine.events if not 4e9 < EVENT.unpack(e)[0] - machine.boot_offset_ns < 7e9]
        machine.incidents = [(4.2, 7.2, Incident.DROPPED, machine.process)]
    assert verdicts(cluster.explain(tmp_path)) == []


def test_a_stray_barrier_meets_the_first_of_two_buckets(tmp_path):
    cluster = Cluster().run(5)
    for rank in (0, 1):
        cluster.event(rank, Type.ISSUE, id=10**6, op=Op.ALL_REDUCE, seq=cluster.sequence[rank, False, -1, 1])
        cluster.sequence[rank, False, -1, 1] += 1
        cluster.enter(rank, Op.ALL_REDUCE)
    cluster.enter(2, Op.BARRIER)
    assert verdicts(cluster.explain(tmp_path, end_s=9)) == [("deadlock", 2)]


def test_a_job_that_ended_before_the_window_is_left_out(tmp_path):
    cluster = Cluster().run(2)
    for machine in cluster.machines:
        machine.exit_s = 2.1
    folder = cluster.write(tmp_path, end_s=9)
    runs = [explain([folder], (START_UNIX_NS + since_s * 10**9, ALL_TIME[1])).runs for since_s in (1, 5)]
    assert list(map(len, runs)) == [1, 0]
