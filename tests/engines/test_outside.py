"""The analysis on simulated samples, where the truth is exact and the machine's load does not matter."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallscope.analysis.arrays import MS, SECOND, Table
from stallscope.analysis.explanation import Explanation
from stallscope.analysis.findings import find_findings
from stallscope.analysis.model import Phase
from stallscope.analysis.outside import OutsideRun, find_engines
from stallscope.analysis.policy import Hardware, make_plan
from stallscope.analysis.policy.model import ModelSize
from stallscope.analysis.recording import Recording, Source
from stallscope.analysis.series import Series
from stallscope.analysis.verdicts import find_stalls
from stallscope.core.notes import ProcessNote
from stallscope.core.records import CONNECTION, PROCESS
from stallscope.core.signals import Signal

EPOCH_NS = 1_800_000_000 * SECOND


class Star:
    """A head and two workers that compute in turn, sampled every 40 ms with a kernel tick of 4 ms."""

    def __init__(self, compute_ms=(6, 10, 20), wire_ms=0.1, seed=0):
        self.now_ns, self.compute_ms, self.wire_ms = EPOCH_NS, compute_ms, wire_ms
        self.random = np.random.default_rng(seed)
        self.work, self.dozing = [[], [], []], None
        self.messages = {pair: [] for worker in (0, 1, 2) for pair in ((0, worker), (worker, 0))}
        self.messages |= {("client", 0): [], (0, "client"): []}

    def chat(self, tokens=100, late=None, late_ms=0, asleep=False, slow_wire=None, prompt_tokens=1):
        """Halfway through, the rank `late` or the connection to `slow_wire` takes `late_ms` longer."""
        self.rest(0.001)
        self.send("client", 0, 300)
        if prompt_tokens > 1:  # llama.cpp first fetches the last chat's cache
            self.rest(0.02)
            self.send(2, 0, 40_000)
            self.rest(0.05)
        for token in range(tokens):
            extra_ms, batch = late_ms * (token == tokens // 2), 1 if token else prompt_tokens
            for rank in range(3):
                if rank:
                    self.send(0, rank, 5000 * batch, extra_ms * (rank == slow_wire))
                if rank == late and asleep:
                    self.rest(extra_ms / 1000)
                start_ns = self.now_ns
                ms = self.compute_ms[rank] * self.random.uniform(0.9, 1.1) * (batch + 3) / 4
                self.rest((ms + extra_ms * (rank == late and not asleep)) / 1000)
                self.work[rank].append((start_ns, self.now_ns))
                if rank:
                    self.send(rank, 0, 2000 * rank**4)
            self.send(0, "client", 200)

    def send(self, source, target, size, extra_ms=0):
        sent_ns = self.now_ns
        if target == self.dozing and self.random.random() < 0.5:
            extra_ms += self.random.uniform(0, 100)  # until the next beacon
        self.rest((self.wire_ms + extra_ms) / 1000 * ("client" not in (source, target)))
        self.messages[source, target].append((sent_ns, self.now_ns, size))

    def rest(self, seconds):
        self.now_ns += int(seconds * SECOND)

    def run(self, *, spin=False, followed=(0, 1, 2), worker_host="10.0.0.{}"):
        self.recording = recording = Recording()
        for rank in followed:
            node = recording.node("abc"[rank])
            node.recorded, node.end_ns = True, self.now_ns
            time_ns = np.arange(EPOCH_NS - 100 * MS + rank * 7 * MS, self.now_ns + 40 * MS, 40 * MS)
            if rank:
                ends = [(0, f"{worker_host.format(rank)}:50052", f"10.0.0.0:4000{rank}", 1)]
            else:
                ends = [(worker, f"10.0.0.0:4000{worker}", f"10.0.0.{worker}:50052", 0) for worker in (1, 2)]
                ends.append(("client", "10.0.0.0:8080", "10.0.0.9:40000", 1))
            rows = Table.concatenate([self._connection(rank, time_ns, *end) for end in ends]).sorted_by("time_ns")
            note = ProcessNote(rank + 1, "engine", "attached", "port 1")
            samples = self._samples(rank, time_ns, spin)
            recording.sources.append(Source(f"{rank + 1}:1", node, note, {}, {}, [], samples, rows, lambda: iter(())))
        (engine,) = find_engines(recording)
        return OutsideRun(engine)

    def sensor(self, rank, signal, *readings):
        """Each reading is a time and a value. After `run`."""
        time_ns, value = map(np.array, zip(*readings, strict=True))
        self.recording.node("abc"[rank]).series[signal] = {"0": Series(time_ns, value, np.zeros_like(time_ns))}

    def _samples(self, rank, time_ns, spin):
        start_ns, end_ns = np.array(self.work[rank]).T
        cpu_ns = time_ns - time_ns[0] if spin else (time_ns[:, None] - start_ns).clip(0, end_ns - start_ns).sum(axis=1)
        running = spin | ((time_ns[:, None] >= start_ns) & (time_ns[:, None] < end_ns)).any(axis=1)
        columns = {name: np.zeros_like(time_ns) for name, _ in PROCESS.fields}
        state = np.where(running, ord("R"), ord("S"))
        return Table(**columns | {"time_ns": time_ns, "state": state, "cpu_ns": cpu_ns, "lead_cpu_ns": cpu_ns})

    def _connection(self, rank, time_ns, peer, local, remote, accepted):
        def by_then(pair, column):
            messages = np.array([(EPOCH_NS - SECOND, EPOCH_NS - SECOND, 0), *self.messages[pair]])
            last = np.searchsorted(messages[:, column], time_ns, side="right") - 1
            return np.cumsum(messages[:, 2])[last], (time_ns // (4 * MS) - messages[last, column] // (4 * MS)) * 4

        (written, since_sent_ms), (acked, _) = by_then((rank, peer), 0), by_then((rank, peer), 1)
        received, since_received_ms = by_then((peer, rank), 1)
        columns = {name: np.zeros_like(time_ns) for name, _ in CONNECTION.fields} | {
            "time_ns": time_ns,
            "local": np.full(len(time_ns), local, object),
            "remote": np.full(len(time_ns), remote, object),
            "accepted": np.full(len(time_ns), accepted),
            "acked_bytes": acked + (not accepted),
            "send_queue_bytes": written - acked,
            "received_bytes": received,
            "since_sent_ms": since_sent_ms,
            "since_received_ms": since_received_ms,
        }
        return Table(**columns)


def delays(run):
    return [delay for delay in run.delays() if delay.excess_ns >= run.floor_ns]


@settings(max_examples=30)
@given(st.integers(0, 2), st.integers(400, 5000), st.booleans(), st.booleans(), st.integers(0, 1000))
def test_the_late_rank_and_the_time_lost(late, late_ms, asleep, spin, seed):
    star = Star(seed=seed)
    star.chat()
    star.rest(3)
    star.chat(late=late, late_ms=late_ms, asleep=asleep)
    star.rest(8)
    (delay,) = delays(run := star.run(spin=spin))
    assert (delay.phase, [suspect.rank.number for suspect in delay.suspects]) == (Phase.COMPUTE, [late])
    assert run.cost(delay.start_ns, delay.end_ns, None).lost_ns == pytest.approx(late_ms * MS, abs=60 * MS)


@pytest.mark.parametrize("worker_host", ["10.0.0.{}", "172.17.0.2"], ids=["plain", "in containers"])
def test_a_slow_transfer_has_both_ends_as_suspects(worker_host):
    star = Star()
    star.chat(slow_wire=2, late_ms=900)
    (delay,) = delays(star.run(worker_host=worker_host))
    assert (delay.phase, [suspect.rank.node.name for suspect in delay.suspects]) == (Phase.TRANSFER, ["c", "a"])


@pytest.mark.parametrize(
    ("fault", "ranks"), [({"late": 1}, [1]), ({"late": 2}, [2]), ({"slow_wire": 2}, [2, 0])], ids=str
)
def test_a_pause_amid_a_slowdown_is_a_delay_of_its_own(fault, ranks):
    star = Star()
    star.chat(300)
    star.compute_ms = (6, 70, 20)
    star.chat(late_ms=1200, **fault)
    before, pause, after = delays(star.run())
    assert [suspect.rank.number for suspect in pause.suspects] == ranks
    assert pause.excess_ns == pytest.approx(1200 * MS, abs=200 * MS)
    assert [delay.suspects[0].rank.number for delay in (before, after)] == [1, 1]


def test_only_a_prompt_unlike_the_others_is_a_delay_even_if_other_traffic_comes_first():
    star = Star()
    for prompt_tokens in (40, 45, 35, 50, 400, 40):
        star.rest(1)
        star.chat(50, prompt_tokens=prompt_tokens)
    (delay,) = delays(star.run())
    assert delay.work_ratio > 50
    assert delay.excess_ns > 3 * SECOND


@pytest.mark.parametrize("spin", [False, True])
def test_shares_of_a_token(spin):
    star = Star(compute_ms=(10, 20, 30), wire_ms=10)
    star.chat(600)
    shares = [value for share in star.run(spin=spin).shares for value in share[1:4]]
    assert shares == pytest.approx([0.1, 0.2, 0.7, 0.2, 0.1, 0.7, 0.3, 0.1, 0.6], abs=0.05)


def test_a_throttled_link_is_many_slow_transfers():
    star = Star(compute_ms=(2, 5, 5))
    star.chat(300)
    star.wire_ms = 15
    star.chat(20)
    (delay,) = delays(star.run())
    assert delay.phase is Phase.TRANSFER
    assert len(delay.suspects[0].spans) >= 15


def test_a_pause_is_found_where_the_pace_drifts():
    star = Star()
    for turn, factor in enumerate([1, 2.6, 1.2, 2.8, 1, 2.4] * 2):
        star.compute_ms = (10, 60 * factor, 60 * factor)
        star.chat(4, late=2, late_ms=900 * (turn == 7), asleep=True)
    (delay,) = delays(star.run())
    assert delay.suspects[0].rank.number == 2


def test_slow_times_do_not_set_the_baseline_by_having_more_samples():
    star = Star(compute_ms=(1, 5, 5))
    for _ in range(20):
        for star.wire_ms, tokens in ((0.1, 50), (12, 20)):
            star.chat(tokens)
    assert [delay.excess_ns for delay in delays(star.run())] == pytest.approx([20 * 48 * MS] * 20, rel=0.25)


def test_a_growing_context_is_no_stall():
    star = Star()
    for factor in (1, 1.3, 1.6, 2):
        star.compute_ms = (2, 15 * factor, 15 * factor)
        star.chat()
    assert not delays(star.run())


def test_a_worker_that_is_not_followed_can_still_be_late():
    star = Star()
    star.chat(late=2, late_ms=900)
    (delay,) = delays(run := star.run(followed=(0, 1)))
    assert (delay.suspects[0].rank.number, delay.suspects[0].rank.source) == (2, None)
    assert "10.0.0.2:50052, is not followed" in " ".join(run.limits)


@pytest.mark.parametrize(
    ("gpu_use", "falls", "cause"),
    [
        (1.0, Signal.CPU_FREQUENCY, "cpu_frequency"),
        (1.0, None, "application"),
        (1.0, Signal.GPU_FREQUENCY, "gpu_clock"),
        (0.5, Signal.CPU_FREQUENCY, "cpu_frequency"),
        (0.5, Signal.GPU_FREQUENCY, "gpu_clock"),
        (0.5, None, "unknown"),
    ],
)
def test_a_gpu_that_is_busier_than_the_rank_is_somebody_else_s(gpu_use, falls, cause):
    """The rank works for 55% of the time, on its CPU or spinning beside its GPU."""
    star = Star()
    star.chat(200)
    slow_ns, star.compute_ms = star.now_ns, (6, 10, 60)
    star.chat(30)
    well_ns, star.compute_ms = star.now_ns, (6, 10, 20)
    star.chat(200)
    run = star.run()
    star.sensor(2, Signal.GPU_UTILIZATION, (0, gpu_use))
    for signal in (Signal.CPU_FREQUENCY, Signal.GPU_FREQUENCY):
        star.sensor(2, signal, (0, 3e9), (slow_ns, 1e9 if signal is falls else 3e9), (well_ns, 3e9))
    assert [(stall.origin.number, stall.cause) for stall in find_stalls(run, star.recording)] == [(2, cause)]


def test_a_short_run_of_equal_ranks_has_no_finding():
    """A token takes about as long as a sample, so that for a while the samples keep finding the same rank at work."""
    for seed, tokens in enumerate([*range(14, 34, 2), 60, 120, 180]):
        star = Star(compute_ms=(13.2, 13.2, 13.2), seed=seed)
        star.chat(tokens)
        assert not find_findings(star.run(), [])


def test_ranks_whose_turns_overlap_a_little_are_still_a_pipeline():
    star = Star(compute_ms=(10, 10, 30))
    star.chat(400)
    star.work = [[(start_ns, end_ns + 4 * MS) for start_ns, end_ns in turns] for turns in star.work]
    run = star.run()
    star.sensor(2, Signal.GPU_UTILIZATION, (0, 1.0))  # somebody else's, and no slower processor
    star.sensor(2, Signal.GPU_FREQUENCY, (0, 1e9))
    for rank in range(3):
        star.sensor(rank, Signal.CPU_FREQUENCY, (0, 3e9))
    assert [(finding.kind, finding.origin.number) for finding in find_findings(run, [])] == [("stage_imbalance", 2)]
    assert sum(share.computing for share in run.shares) > 1.15


_RPC = "--rpc 10.0.0.1:50052,10.0.0.2:50052"


@pytest.mark.parametrize(
    ("compute_ms", "server_gpu", "now", "flags"),
    [
        ((20, 10, 60), 0, {}, f"--n-gpu-layers 19 {_RPC} --tensor-split 12,7"),
        ((20, 10, 60), 0.2, {}, f"--n-gpu-layers 31 {_RPC} --tensor-split 12,8,11"),
        ((20, 10, 60), 0, {"a": 0, "b": 1, "c": 1}, None),
        ((60, 3, 20), 0, {}, f"--n-gpu-layers 23 {_RPC} --tensor-split 12,11"),
    ],
    ids=["on the server's CPU", "on its GPU", "on neither", "a worker that is very fast"],
)
def test_a_split_as_llama_cpp_takes_it(compute_ms, server_gpu, now, flags):
    """Each node has room for 12 of 30 layers, and the last device gives up two of them for the output layer."""
    star = Star(compute_ms)
    star.chat(300)
    run = star.run(worker_host="172.17.0.2")
    star.sensor(0, Signal.GPU_UTILIZATION, (0, server_gpu))
    room = dict.fromkeys("abc", 12 if flags else 20)
    hardware = Hardware(ModelSize(30, 1, 2), room, current_split=now)
    (split,) = make_plan(Explanation(star.recording, [run], []), hardware).splits
    assert split.llama_cpp == (flags or f"--n-gpu-layers 31 {_RPC} --tensor-split 20,11")


def test_a_worker_that_is_started_anew_by_hand_keeps_its_rank_and_does_not_wait_for_itself():
    star = Star()
    star.chat()
    ended_ns = star.now_ns
    star.rest(2)
    star.chat()
    star.run()
    whole = star.recording.sources.pop()
    for pid, life_ns in ((7, (0, ended_ns)), (8, (ended_ns + SECOND, star.now_ns))):
        note = ProcessNote(pid, "engine", "attached", f"pid {pid}")
        samples, connections = whole.samples.between(*life_ns), whole.connections.between(*life_ns)
        star.recording.sources.append(
            replace(whole, name=f"{pid}:1", process=note, samples=samples, connections=connections)
        )
        if pid == 7:  # the front calls its successor from another port
            front = star.recording.sources[0].connections
            front["local"][(front["local"] == "10.0.0.0:40002") & (front["time_ns"] > ended_ns)] = "10.0.0.0:40003"
    connections["remote"] = np.full(len(connections), "10.0.0.0:40003", object)
    (engine,) = find_engines(star.recording)
    ranks = engine.job.ranks
    assert [rank.number for rank in ranks] == [0, 1, 2, 2]
    waiters = OutsideRun(engine).cost(ended_ns, ended_ns + 2 * SECOND, ranks[2]).waiters
    assert [waiter.rank.number for waiter in waiters] == [0, 1]


def test_a_worker_that_dies_in_a_long_prompt_is_the_origin():
    star = Star()
    star.chat()
    star.rest(1)
    star.send("client", 0, 300)
    star.send(0, 2, 500_000)
    star.rest(4)
    star.run()
    worker, died_ns = star.recording.sources[2], star.now_ns - 2 * SECOND
    worker.exit_ns, worker.samples = died_ns, worker.samples.between(0, died_ns)
    (engine,) = find_engines(star.recording)
    (delay,) = delays(OutsideRun(engine))
    assert (delay.failed_ns, [suspect.rank.number for suspect in delay.suspects]) == (died_ns, [2])


@settings(max_examples=8)
@given(st.integers(0, 1000), st.sampled_from([120, 200]))
def test_a_link_that_dozes_costs_long_tokens_under_a_fifth_and_is_found(seed, head_ms):
    star = Star(compute_ms=(head_ms, 10, 10), seed=seed)
    star.chat(100)
    began_ns, star.dozing = star.now_ns, 2
    star.chat(100)
    ended_ns, star.dozing = star.now_ns, None
    star.chat(100)
    found = delays(star.run())
    assert {(delay.phase, delay.suspects[0].rank.number) for delay in found} == {(Phase.TRANSFER, 2)}
    assert began_ns - SECOND < found[0].start_ns < found[-1].end_ns < ended_ns + SECOND
    lost_ns = sum(arrived_ns - sent_ns for sent_ns, arrived_ns, _ in star.messages[0, 2])
    assert sum(delay.excess_ns for delay in found) == pytest.approx(lost_ns, rel=0.4)


def test_a_small_slowdown_beside_a_slow_link_is_not_put_down_to_the_link():
    for seed in range(8):
        star = Star(compute_ms=(100, 20, 20), wire_ms=15, seed=seed)
        for star.compute_ms in ((100, 20, 20), (100, 20, 40), (100, 20, 20)):
            star.chat(100)
        assert not delays(star.run())
