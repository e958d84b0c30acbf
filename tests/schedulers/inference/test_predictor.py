"""The predictor on a simulated device, whose true pace is planted."""

import json
import math
import random

import numpy as np
import pytest

from stallscope.core.errors import InputError
from stallscope.schedulers.inference import Power, Predictor, Work
from stallscope.schedulers.inference.memory import Memory

SHORT, LONG = Work("short", 4), Work("long", 4)


def solo_s(work):
    return {"short": 0.01, "long": 0.1, "new": 0.05}[work.model] * (1 + work.size) / 5


class Bench:
    """Two slots. Beside another, a batch takes `crowding` times as long."""

    def __init__(self, crowding=2.0):
        self.predictor, self.crowding, self.now_s, self.chance = Predictor(), crowding, 0.0, random.Random(1)

    def alone(self, work, took_s):
        run = self.predictor.begin(work, self.now_s, self.predictor.forecast(work, self.now_s))
        self.now_s += took_s
        self.predictor.end(run, self.now_s)

    def load(self, count, models=("short", "long"), noise=0.02):
        """Poisson arrivals. Returns each batch's forecast with the time that it took."""
        left_s, results = {}, []
        while len(results) < count or left_s:
            stretch = self.crowding if len(left_s) == 2 else 1
            next_s = self.chance.expovariate(8) if len(left_s) < 2 and len(results) < count else math.inf
            step_s = min([next_s, *(each_s * stretch for each_s in left_s.values())])
            self.now_s += step_s
            for run in list(left_s):
                left_s[run] -= step_s / stretch
                if left_s[run] < 1e-12:
                    del left_s[run]
                    self.predictor.end(run, self.now_s)
                    results.append((run.forecast, self.now_s - run.began_s))
            if step_s == next_s:
                work = Work(self.chance.choice(models), self.chance.randint(1, 8))
                run = self.predictor.begin(work, self.now_s, self.predictor.forecast(work, self.now_s))
                left_s[run] = solo_s(work) * self.chance.lognormvariate(0, noise)
        return results


@pytest.fixture
def bench():
    bench = Bench()
    bench.load(500)
    return bench


@pytest.mark.parametrize("crowding", [1.0, 1.4, 2.0])
def test_it_finds_the_planted_times(crowding):
    bench = Bench(crowding)
    bench.load(500)
    for work in (SHORT, LONG, Work("long", 1), Work("short", 7)):
        assert bench.predictor.crowded_s(work, 1) == pytest.approx(solo_s(work), rel=0.06)
        assert bench.predictor.crowded_s(work, 2) == pytest.approx(solo_s(work) * crowding, rel=0.08)


def test_a_neighbour_counts_only_for_as_long_as_it_stays(bench):
    predictor, now_s = bench.predictor, bench.now_s + 1000  # so that no arrivals are expected
    predictor.begin(SHORT, now_s)
    assert predictor.forecast(LONG, now_s).expected_s == pytest.approx(0.1 + 0.01, rel=0.08)
    assert predictor.forecast(LONG, now_s, waiting=[LONG]).expected_s == pytest.approx(0.2, rel=0.08)


def test_it_expects_company_under_load_and_none_after_a_rest(bench):
    busy_s = bench.predictor.forecast(LONG, bench.now_s).expected_s
    assert bench.predictor.forecast(LONG, bench.now_s + 1000).expected_s == pytest.approx(0.1, rel=0.06)
    assert 0.11 < busy_s < 0.15


def test_the_longer_the_device_stays_full_the_likelier_that_someone_waits(bench):
    predictor, large = bench.predictor, Work("long", 8)
    predictor.begin(Work("long", 7), bench.now_s)
    rest_s = predictor.alone_s(large) - predictor.alone_s(Work("long", 7))
    shared_s = predictor.crowded_s(Work("long", 7), 2)
    assert predictor.forecast(large, bench.now_s).expected_s - shared_s > 1.4 * rest_s


def test_it_expects_no_company_that_the_caller_holds_back(bench):
    bench.predictor.tolerance = 0.0
    assert bench.predictor.forecast(LONG, bench.now_s).expected_s == pytest.approx(0.1, rel=0.06)


def test_it_keeps_up_with_a_machine_whose_speed_wanders():
    bench, errors = Bench(), []
    for _ in range(600):
        took_s = 0.1 * 2 ** math.sin(bench.now_s)
        errors.append(bench.predictor.forecast(LONG, bench.now_s).expected_s / took_s - 1)
        bench.alone(LONG, took_s * bench.chance.lognormvariate(0, 0.15))
    assert np.mean(np.abs(errors[100:]) < 0.2) > 0.8


def test_the_weights_do_not_grow_with_the_pairs_of_models():
    predictor = Predictor()
    for number in range(400):
        runs = [predictor.begin(Work(str(model), 1), number) for model in divmod(number, 20)]
        for run in runs:
            predictor.end(run, number + 0.5)
    assert len(predictor.state()["weights"]) < 200


def test_the_upper_bound_covers_its_quantile(bench):
    results = bench.load(1500, noise=0.1)
    assert np.mean([took_s <= forecast.upper_s for forecast, took_s in results]) == pytest.approx(0.95, abs=0.025)


def test_a_new_model_inherits_what_crowding_does(bench):
    new = Work("new", 4)
    assert bench.predictor.forecast(new, bench.now_s)[1:] == (0, math.inf)
    bench.alone(new, 0.05)
    assert bench.predictor.crowded_s(new, 2) == pytest.approx(0.1, rel=0.2)


def test_a_slowdown_counts_at_once_and_then_as_much_as_it_really_matters(bench):
    predictor = bench.predictor
    predictor.set_power(Power(4.0, throttled=True), bench.now_s)
    assert predictor.crowded_s(LONG, 1) == pytest.approx(0.4, rel=0.06)
    for _ in range(30):
        for power, took_s in ((Power(4.0, throttled=True), 0.2), (Power(), 0.1)):
            predictor.set_power(power, bench.now_s)
            bench.alone(LONG, took_s)
    assert predictor.crowded_s(LONG, 1) == pytest.approx(0.1, rel=0.1)
    predictor.set_power(Power(4.0, throttled=True), bench.now_s)
    assert predictor.crowded_s(LONG, 1) == pytest.approx(0.2, rel=0.1)


@pytest.mark.parametrize("cold", ["idle", "resumed"])
def test_it_learns_what_a_cold_start_costs(cold):
    bench = Bench()

    def cool(now):
        bench.now_s += 100
        if now and cold == "resumed":
            bench.predictor.set_power(Power(resumed_s=bench.now_s), bench.now_s)

    for _ in range(40):
        cool(now=True)
        bench.alone(SHORT, 0.02)
        if cold == "resumed":
            cool(now=False)
        bench.alone(SHORT, 0.01)
    if cold == "resumed":
        cool(now=False)
    assert bench.predictor.forecast(SHORT, bench.now_s).expected_s == pytest.approx(0.01, rel=0.15)
    cool(now=True)
    assert bench.predictor.forecast(SHORT, bench.now_s).expected_s == pytest.approx(0.02, rel=0.1)


def test_hours_of_one_input_and_then_of_none_leave_it_stable(bench):
    for _ in range(5000):
        bench.alone(LONG, 0.1)
        bench.now_s += 3
    covariance = bench.predictor.regression.covariance
    assert np.trace(covariance) < 10
    assert np.linalg.eigvalsh(covariance).min() > 0
    bench.now_s += 86400
    bench.alone(LONG, 30)  # frozen once
    bench.now_s += 100
    assert bench.predictor.forecast(LONG, bench.now_s).expected_s == pytest.approx(0.1, rel=0.08)
    assert bench.predictor.crowded_s(SHORT, 2) == pytest.approx(0.02, rel=0.1)


def test_it_follows_a_lasting_change(bench):
    for _ in range(40):
        bench.alone(LONG, 0.3)
    assert bench.predictor.crowded_s(LONG, 1) == pytest.approx(0.3, rel=0.1)


def test_what_it_learned_outlasts_a_restart_and_other_devices_stay(bench, tmp_path):
    path = tmp_path / "folder" / "memory.json"
    for name in ("one", "two"):
        memory = Memory(path, {name: bench.predictor})
        memory.save(memory.snapshot())
    Memory(path, {"one": (restored := Predictor())})
    assert restored.forecast(LONG, 5.0) == pytest.approx(bench.predictor.forecast(LONG, bench.now_s + 1000))


@pytest.mark.parametrize(
    "text",
    ["my notes", "[]", '{"a": 1}', json.dumps({"kind": "stallscope latencies", "format": 1, "devices": {}})],
)
def test_another_file_is_refused_and_left_alone(tmp_path, text):
    (path := tmp_path / "file").write_text(text)
    with pytest.raises(InputError, match="not a file of learned latencies"):
        Memory(path, {"cpu": Predictor()})
    assert path.read_text() == text
