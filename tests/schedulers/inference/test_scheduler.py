"""The Scheduler, around real torch models."""

import threading
import time

import pytest
import torch

from stallscope.schedulers.inference import Refused, Scheduler

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"))


class Gated:
    """Doubles its input, once it is let through."""

    def __init__(self):
        self.sizes, self.open = [], threading.Event()

    def __call__(self, batch):
        self.sizes.append(len(batch))
        assert self.open.wait(60)
        if (batch < 0).any():
            raise ValueError("negative")
        return 2 * batch


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_each_caller_gets_the_result_of_its_own_input(device):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 2))
    inputs = [torch.randn(length, 8) for length in (1, 3, 5) * 40]
    expected = [model.eval()(each) for each in inputs]
    with Scheduler(device) as scheduler:
        scheduler.add("net", model.train(), example=inputs[0])
        scheduler.add("named", lambda a, b: {"sum": a + b, "pair": (a, None)})
        futures = [scheduler.submit("net", each) for each in inputs]
        named = scheduler.submit("named", {"b": torch.tensor(1), "a": torch.tensor(2)})
    for future, result in zip(futures, expected, strict=True):
        torch.testing.assert_close(future.result(0), result, atol=1e-4, rtol=1e-3)
    assert named.result(0) == {"sum": 3, "pair": (2, None)}


def test_waiting_requests_share_a_batch_which_a_bad_or_cancelled_one_does_not_spoil():
    model = Gated()
    with Scheduler(concurrency=1) as scheduler:
        scheduler.add("gated", model)
        futures = [scheduler.submit("gated", torch.tensor(value)) for value in (1, 2, -3, 4, 5)]
        assert futures[3].cancel()
        model.open.set()
    assert model.sizes[:2] == [1, 3]
    assert [futures[place].result(0) for place in (0, 1, 4)] == [2, 4, 10]
    assert str(futures[2].exception(0)) == "negative"


def test_a_request_stuck_in_the_queue_is_refused_by_its_deadline():
    model = Gated()
    with Scheduler(concurrency=1) as scheduler:
        scheduler.add("gated", model)
        scheduler.submit("gated", torch.tensor(1))
        assert isinstance(scheduler.submit("gated", torch.tensor(1), deadline_s=0.1).exception(30), Refused)
        model.open.set()


def test_after_a_restart_it_knows_what_cannot_be_in_time(tmp_path):
    def slow(batch):
        time.sleep(0.05)
        return batch

    for example in (torch.zeros(1), None):
        with Scheduler(memory=tmp_path / "memory") as scheduler:
            scheduler.add("slow", slow, max_batch=2, example=example)
            assert scheduler.forecast("slow", torch.zeros(1)).expected_s > 0.03
            with pytest.raises(Refused, match="deadline"):
                scheduler.submit("slow", torch.zeros(1), deadline_s=0.001)


def test_mistakes_are_named():
    with Scheduler() as scheduler:
        scheduler.add("sum", lambda batch: batch.sum())
        with pytest.raises(KeyError, match="no model is called 'other'"):
            scheduler.submit("other", torch.zeros(1))
        with pytest.raises(TypeError, match="this holds str"):
            scheduler.submit("sum", "text")
        assert "one row for each" in str(scheduler.submit("sum", torch.zeros(1)).exception(30))
    with pytest.raises(RuntimeError, match="closed"):
        scheduler.submit("sum", torch.zeros(1))
