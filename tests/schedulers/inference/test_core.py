"""The scheduling core, on a clock of the test's own."""

import contextlib
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallscope.schedulers.inference import Power, Predictor, Refused, Work
from stallscope.schedulers.inference.core import Core, Device, Job

NOW_S = 10_000.0


def device(name="a", slots=1, item_s=0.1):
    """It has learned that a batch takes `item_s` for each item, and twice that beside another."""
    predictor, now_s = Predictor(slots), 0.0
    for size in [1, 2, 4, 8] * 15:
        for together in range(1, min(slots, 2) + 1):
            work = Work("m", size)
            runs = [predictor.begin(work, now_s, predictor.forecast(work, now_s)) for _ in range(together)]
            now_s += item_s * size * together
            for run in runs:
                predictor.end(run, now_s)
    return Device(name, predictor)


def job(devices, within_s=math.inf, size=1, **options):
    return Job(None, Work("m", size), NOW_S + within_s, tuple(devices), **options)


def begun(core, *jobs, after_s=0.0):
    for each in jobs:
        core.submit(each, NOW_S + after_s)
    return core.dispatch(NOW_S + after_s)[0]


def test_the_earliest_deadline_goes_first():
    devices = [device()]
    late, soon = job(devices, 9), job(devices, 1)
    assert [batch.jobs for batch in begun(Core(9), late, soon)] == [[soon]]


def test_a_batch_is_as_large_as_its_deadline_allows_and_of_one_shape():
    def sizes(within_s, **options):
        devices = [device()]
        jobs = [job(devices, within_s, max_batch=8), *(job(devices, max_batch=8, **options) for _ in range(9))]
        return [len(batch.jobs) for batch in begun(Core(99), *jobs)]

    assert sizes(5) == [8]
    assert sizes(0.45) == [3]
    assert sizes(5, shape="other") == [1]


@pytest.mark.parametrize(("within_s", "joins"), [(0.6, False), (5, True)])
def test_nothing_starts_beside_a_batch_that_it_would_make_late(within_s, joins):
    core, devices = Core(9), [device(slots=2)]
    (first,) = begun(core, job(devices, within_s, size=4))
    assert bool(begun(core, job(devices, size=4))) == joins
    core.finish(first, NOW_S + 0.4)
    assert bool(begun(core, after_s=0.4)) != joins


@pytest.mark.parametrize(("size", "within_s", "joins"), [(4, 5, False), (1, 5, True), (4, 1.4, True)])
def test_a_forecast_is_kept_unless_a_deadline_demands_otherwise(size, within_s, joins):
    core, devices = Core(9), [device(slots=2)]
    devices[0].predictor.tolerance = 0.15
    begun(core, job(devices, size=8))
    assert bool(begun(core, job(devices, within_s, size=size))) == joins
    assert bool(begun(core, after_s=2)) != joins  # the first is stuck


def test_what_cannot_be_in_time_is_refused_at_once():
    core, devices = Core(9), [device()]
    begun(core, job(devices, size=8))
    with pytest.raises(Refused) as refusal:
        core.submit(job(devices, 0.5), NOW_S)
    assert (refusal.value.reason, refusal.value.retry_after_s) == ("deadline", pytest.approx(0.8, rel=0.1))
    core.submit(job(devices, 1.0), NOW_S)
    with pytest.raises(Refused):  # the one before it counts too
        core.submit(job(devices, 1.05, size=3), NOW_S)


def test_a_long_queue_counts_in_full():
    core, devices = Core(999), [device()]
    begun(core, *(job(devices, 500, size=1 + number % 3) for number in range(600)))
    with pytest.raises(Refused) as refusal:
        core.submit(job(devices, 501, size=100_000), NOW_S)
    assert refusal.value.retry_after_s == pytest.approx(120, rel=0.1)


def test_a_waiting_job_is_refused_once_its_chance_has_gone():
    core, devices = Core(9), [device()]
    begun(core, job(devices))
    begun(core, waiting := job(devices, 0.5))
    assert core.dispatch(NOW_S + 0.3) == ([], [])
    assert [each for each, _ in core.dispatch(NOW_S + 0.45)[1]] == [waiting]


def test_a_forecast_that_refuses_everything_is_put_to_the_test():
    core, devices = Core(9), [device(item_s=10)]
    for after_s in (0, 5):
        with pytest.raises(Refused):
            core.submit(job(devices, after_s + 1), NOW_S + after_s)
    assert begun(core, job(devices, 12), after_s=11)


def test_the_queue_is_bounded():
    core, devices = Core(2), [device()]
    begun(core, job(devices))
    begun(core, job(devices), job(devices))
    with pytest.raises(Refused, match="2 requests are waiting"):
        core.submit(job(devices), NOW_S)


def test_placement_avoids_slowed_and_closed_devices_and_waits_for_a_quick_one():
    core, devices = Core(9), [device("slowed"), device("closed", item_s=0.01), device("quick")]
    devices[0].predictor.set_power(Power(3.5), NOW_S)
    devices[1].opens_in_s = 0.01
    assert [batch.device.name for batch in begun(core, job(devices), job(devices))] == ["quick"]
    assert [batch.device.name for batch in begun(core, *(job(devices) for _ in range(4)))] == ["slowed"]


def test_a_tail_keeps_its_slot():
    core, devices = Core(9), [device()]
    (batch,) = begun(core, job(devices, tail=Work("m", 8)))
    core.answered(batch, NOW_S + 0.1)
    with pytest.raises(Refused):
        core.submit(job(devices, 0.6), NOW_S + 0.1)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.floats(0, 0.3), st.floats(0.01, 3), st.integers(1, 4), st.booleans()), max_size=25))
def test_every_job_is_run_or_refused_once_and_no_device_is_overfilled(arrivals):
    core, devices = Core(8), [Device("a", Predictor(2)), Device("b", Predictor(1))]
    accepted, settled, running, now_s = [], [], [], NOW_S
    for gap_s, within_s, max_batch, one_ends in [*arrivals, *[(0.1, None, 1, True)] * 12]:
        now_s += gap_s
        if one_ends and running:
            core.finish(running.pop(0), now_s)
        if within_s:
            with contextlib.suppress(Refused):
                core.submit(new := job(devices, now_s - NOW_S + within_s, max_batch=max_batch), now_s)
                accepted.append(new)
        batches, refused = core.dispatch(now_s)
        running += batches
        settled += [each for batch in batches for each in batch.jobs] + [each for each, _ in refused]
        assert all(len(each.predictor.runs) <= each.predictor.slots for each in devices)
        assert running or not core.waiting
    assert sorted(map(id, settled)) == sorted(map(id, accepted))
