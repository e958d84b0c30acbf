"""DiLoCo across real processes. Faults are keyed on rounds and steps."""

import contextlib
import dataclasses
import os
import signal
import time

import psutil
import pytest
import torch

from stallscope.core.control.advice import Advisor, NodeAdvice, NodeState
from stallscope.core.errors import InputError
from stallscope.schedulers.diloco import DiLoCo, Policy
from stallscope.schedulers.training.flat import flatten, trainable
from support import wait_for
from support.agents import free_port
from support.ranks import Rank, run_ranks

PATIENT = {"patience_s": 60, "advice": False}


def make(seed=0, device="cpu"):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).double().to(device)
    return model, torch.optim.AdamW(model.parameters(), 0.01)


def backward(model, rank, step):
    x = torch.randn(8, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(1000 * step + rank))
    x = x.to(model[0].weight.device)
    loss = (model(x) - x.sum(1, keepdim=True).sin()).square().mean()
    loss.backward()
    return loss


def weights(model):
    return flatten(trainable(model), "cpu")


def addresses(count):
    return [f"127.0.0.1:{free_port()}" for _ in range(count)]


@pytest.fixture
def start():
    ranks = []

    def start(*args, **keywords):
        ranks.append(Rank(*args, **keywords))
        return ranks[-1]

    yield start
    for rank in ranks:
        rank.kill()


def reference(world_size, rounds, momentum_steps):
    """The paper's algorithm in one process, with torch's own Nesterov step."""
    shared, learners = make()[0], [make() for _ in range(world_size)]
    outer, step = torch.optim.SGD(shared.parameters(), 0.7, momentum=0.9, nesterov=True), 0
    for steps in rounds:
        for rank, (model, inner) in enumerate(learners):
            model.load_state_dict(shared.state_dict())
            for index in range(step, step + steps):
                backward(model, rank, index)
                inner.step()
                inner.zero_grad()
        for own, *local in zip(shared.parameters(), *(model.parameters() for model, _ in learners), strict=True):
            own.grad = (own - torch.stack(local).mean(0)).detach()
        step += steps
        outer.param_groups[0]["momentum"] = 0.9 * min(1, step / momentum_steps) if momentum_steps else 0.9
        outer.step()
    return weights(shared)


def plain(rank, device, momentum_steps):
    model, optimizer = make(seed=rank, device=device)
    outer = {"outer_lr": 0.7, "outer_momentum": 0.9, "momentum_steps": momentum_steps}
    with DiLoCo(model, optimizer, policy=Policy.fixed(5), **outer, **PATIENT) as diloco:
        for step in range(17):
            diloco.step(backward(model, rank, step))
    assert model[0].weight.device.type == device
    return weights(model)


def expected(rank, momentum_steps):
    return reference(3, [5, 5, 5, 2], momentum_steps)


NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
@pytest.mark.parametrize("momentum_steps", [0, 12])
def test_three_learners_under_a_launcher_match_one_process(device, momentum_steps):
    (wanted,) = run_ranks(expected, 1, momentum_steps, group=False)
    for found in run_ranks(plain, 3, device, momentum_steps, group=False):
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-10)


def until_reunited(rank, peers, folder, fault=None):
    """Trains until a merge has had everyone's work again, after one without. Gives the merges and the weights."""
    model, optimizer = make(seed=rank)
    with DiLoCo(model, optimizer, peers, rank, policy=Policy.fixed(3), advice=False, patience_s=1) as diloco:
        merges, all_reduce = [], torch.distributed.all_reduce

        def interrupted(tensor):
            torch.distributed.all_reduce = all_reduce
            os.kill(os.getpid(), fault)
            all_reduce(tensor)

        for step in range(100_000):
            if fault and step == 7:
                torch.distributed.all_reduce = interrupted
            time.sleep(0.005)
            if merge := diloco.step(backward(model, rank, step)):
                merges.append(merge)
                if len(merge.learners) < len(peers):
                    (folder / f"apart-{rank}").touch()
                elif len(merge.steps) == len(peers) and any(folder.glob("apart-*")):
                    return merges, weights(model)
    raise AssertionError("the learners never met again")


@pytest.mark.parametrize(("victim", "fault"), [(0, signal.SIGKILL), (0, signal.SIGSTOP), (2, signal.SIGKILL)])
def test_the_rest_go_on_without_a_learner_and_it_catches_up(start, tmp_path, victim, fault):
    peers = addresses(3)
    ranks = [start(until_reunited, rank, peers, tmp_path, fault if rank == victim else None) for rank in range(3)]
    wait_for(lambda: all((tmp_path / f"apart-{rank}").exists() for rank in range(3) if rank != victim))
    if fault == signal.SIGSTOP:
        assert psutil.Process(ranks[victim].process.pid).status() == psutil.STATUS_STOPPED
        ranks[victim].signal(signal.SIGCONT)
    else:
        ranks[victim] = start(until_reunited, victim, peers, tmp_path)
    results = [rank.result() for rank in ranks]
    for merges, found in results:
        assert torch.equal(found, results[0][1])
        assert all(a >= b for merge in merges for a, b in zip(merges[-1].merged, merge.merged, strict=True))
    merged = results[victim][0][-1].merged
    assert 9 <= merged[victim] < merged[1]


def apart_then_together(rank, peers, elsewhere, folder):
    model, optimizer = make()
    with DiLoCo(model, optimizer, elsewhere[rank], rank, policy=Policy.fixed(2), start_s=0, **PATIENT) as diloco:
        for step in range(2 + 4 * rank):
            diloco.step(backward(model, rank, step))
    apart = weights(model)
    with DiLoCo(model, optimizer, peers, rank, saved=diloco.state_dict(), **PATIENT) as diloco:
        return apart, weights(model), diloco.merged


def test_work_merged_on_both_sides_of_a_cut_is_kept(tmp_path):
    first, second = run_ranks(apart_then_together, 2, addresses(2), [addresses(2), addresses(2)], tmp_path, group=False)
    for _, together, merged in (first, second):
        torch.testing.assert_close(together, 0.25 * first[0] + 0.75 * second[0])
        assert merged == (2, 6)


class Scripted(Advisor):
    """Stands in for an agent."""

    def __init__(self, **fields):
        self.advice, self.held = NodeAdvice("node", NodeState.READY), []
        self.tell(**fields)

    def tell(self, **fields):
        self.advice = dataclasses.replace(self.advice, **fields)

    def nodes(self):
        return {"node": self.advice}

    def hold(self, nodes, reason, changes=None):
        self.held.append(reason)
        return contextlib.nullcontext()


def first_merge(rank, peers, policy, advice, later=None):
    model, optimizer = make()
    advisor = Scripted(**advice if rank else {})
    with DiLoCo(model, optimizer, peers, rank, policy=policy, advice=advisor, patience_s=60) as diloco:
        for step in range(100_000):
            if later and rank and step == 4:
                advisor.tell(**later)
            if merge := diloco.step(backward(model, rank, step)):
                return merge, advisor.held
    raise AssertionError("no merge")


def test_a_slowed_node_takes_fewer_steps_and_nodes_are_held_for_the_merge():
    for merge, held in run_ranks(first_merge, 2, addresses(2), Policy.fixed(12), {"slowdown": 3.0}, group=False):
        assert (merge.steps, held[-1]) == ({0: 12, 1: 4}, "merge 1")


def test_a_coming_sleep_brings_the_merge_forward():
    sleepy = {"state": NodeState.ABOUT_TO_SLEEP}
    for merge, _ in run_ranks(first_merge, 2, addresses(2), Policy.fixed(10**6), {}, sleepy, group=False):
        assert (merge.reason, merge.steps[1]) == ("a node is about to sleep", 5)


@pytest.mark.parametrize("advice", [{"state": NodeState.WARMING_UP}, {"serving_pressure": 1.0}])
def test_one_nodes_trouble_puts_off_everyones_merge(advice):
    policy = Policy(kind="gate", h_min=2, h_max=30)
    for merge, _ in run_ranks(first_merge, 2, addresses(2), policy, advice, group=False):
        assert max(merge.steps.values()) == 30


def listed(rank, peers):
    model, optimizer = make()
    policy = Policy(kind="listed", h_min=1, h_max=9, gaps=(3, 1, 5))
    with DiLoCo(model, optimizer, peers, rank, policy=policy, **PATIENT) as diloco:
        return [step for step in range(1, 13) if diloco.step(backward(model, rank, step))]


def test_a_listed_schedule_is_followed():
    assert run_ranks(listed, 2, addresses(2), group=False) == [[3, 4, 9, 12]] * 2


def diverging(rank, peers):
    model, optimizer = make()
    try:
        with DiLoCo(model, optimizer, peers, rank, policy=Policy.fixed(2), **PATIENT) as diloco:
            for step in range(4):
                if rank == 0:
                    model[0].weight.data.fill_(torch.nan)
                diloco.step(backward(model, rank, step))
    except FloatingPointError:
        return None
    return diloco.merged, bool(weights(model).isfinite().all())


def test_a_learner_that_diverges_does_not_spoil_the_others():
    assert run_ranks(diverging, 2, addresses(2), group=False) == [None, ((0, 4), True)]


def mismatched(rank, peers, frozen):
    model, optimizer = make(seed=rank)
    model[0].requires_grad_(not frozen)
    try:
        DiLoCo(model, optimizer, peers, rank, outer_lr=0.5 if frozen else 0.5 + rank, **PATIENT)
    except InputError as error:
        return str(error)
    return None


@pytest.mark.parametrize("frozen", [False, True])
def test_learners_with_other_settings_or_frozen_weights_are_refused(frozen):
    assert "learner 1 has another model" in run_ranks(mismatched, 2, addresses(2), frozen, group=False)[0]


def with_batch_norm(rank, peers):
    model = torch.nn.BatchNorm1d(1, momentum=1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with DiLoCo(model, optimizer, peers, rank, policy=Policy.fixed(1), **PATIENT) as diloco:
        for _ in range(3):
            model(torch.tensor([[0.0], [0.2 + 0.2 * rank]])).sum().backward()
            diloco.step()
    return model.running_mean.item(), model.running_var.item()


def test_running_statistics_are_averaged_without_momentum():
    assert run_ranks(with_batch_norm, 2, addresses(2), group=False) == [pytest.approx((0.15, 0.05), abs=1e-6)] * 2


def in_16_bits(rank):
    model = torch.nn.Linear(8, 1, bias=False, dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with DiLoCo(model, optimizer, policy=Policy.fixed(1), outer_lr=0.7, outer_momentum=0, **PATIENT) as diloco:
        model.weight.data.mul_(0.3)
        shared = [diloco.step() and diloco.state_dict()["weights"].clone() for _ in range(2)]
    return torch.equal(*shared), torch.equal(shared[0], weights(model))


def test_a_16_bit_model_that_stands_still_leaves_the_finer_shared_weights_alone():
    assert run_ranks(in_16_bits, 1, group=False) == [(True, False)]
