"""Replays a recording through each predictor. Every prediction is made before the batch has taught anything."""

import itertools
from collections import Counter

import numpy as np

from stallscope.schedulers.inference import Predictor, Work
from stallscope.schedulers.inference.features import PRIORS
from stallscope.schedulers.inference.regression import Prior

from .baselines import Linear, events

_OFF = Prior(0.0, 0.0)


class _StartOnly(Predictor):
    def _play(self, model, needs_s, waiting):
        return needs_s * self._stretch(model, self._with(model))


class _NoNewcomers(Predictor):
    def _newcomers(self, within_s, free_slots, full_s):
        return {}


def replay(trace, predictor, hindsight=False):
    """In hindsight, the neighbours' real comings and goings are known, as in the paper's lifetime average."""
    batches, models = trace["batches"], trace["models"]
    now_s = batches[0]["began_s"] - 10 * sum(sum(model["solo_s"]) for model in models.values())
    for name, model in models.items():
        for items, solo_s in [*enumerate(model["solo_s"], start=1)] * 2:
            run = predictor.begin(Work(name, model["item_size"] * items), now_s)
            predictor.end(run, now_s := now_s + solo_s)
    expected_s, runs = np.zeros(len(batches)), {}
    for time_s, begins, row in events(*([each[key] for each in batches] for key in ("began_s", "ended_s"))):
        if not begins:
            predictor.end(runs.pop(row), time_s)
            continue
        batch = batches[row]
        work = Work(batch["model"], models[batch["model"]]["item_size"] * batch["items"])
        forecast = predictor.forecast(work, time_s, [Work(*each) for each in batch["following"]])
        runs[row] = predictor.begin(work, time_s, forecast)
        expected_s[row] = _among_real(predictor, runs[row], row, batches) if hindsight else forecast.expected_s
    return expected_s


def _among_real(predictor, run, row, batches):
    batch = batches[row]
    began_s, ended_s = batch["began_s"], batch["ended_s"]
    met = [each for each in batches if each["began_s"] < ended_s and each["ended_s"] > began_s]
    edges_s = sorted({min(max(each[key], began_s), ended_s) for each in met for key in ("began_s", "ended_s")})
    pace = 0.0
    for from_s, until_s in itertools.pairwise(edges_s):
        running = Counter(each["model"] for each in met if each["began_s"] <= from_s < each["ended_s"])
        pace += (until_s - from_s) / (ended_s - began_s) / predictor._stretch(batch["model"], running)
    return run.needs_s / pace


def table(trace):
    linear, lifetime = Linear(trace), Linear(trace, hindsight=True)
    plain = PRIORS | dict.fromkeys(("suffers", "presses", "beside", "level", "idle"), _OFF)
    rows = {"static linear, trained offline": linear.frozen()}
    rows |= {f"  EWMA {alpha}": Linear(trace, alpha).frozen() for alpha in (0.3, 0.5, 0.7)}
    rows |= {f"  online SGD, step {step}": linear.sgd(step) for step in (0.01, 0.05)}
    rows["  online RLS"] = linear.rls()
    rows["log-scale RLS, learning from whole lives"] = replay(trace, _StartOnly(priors=plain))
    rows["  + neighbours that leave, or wait to start"] = replay(trace, _NoNewcomers(priors=plain))
    rows["  + neighbours yet to arrive"] = replay(trace, Predictor(priors=plain))
    rows["  + terms per model and pair, idling, drift"] = replay(trace, Predictor())
    rows["  + knowing whom the scheduler holds back"] = replay(trace, Predictor(tolerance=trace["tolerance"]))
    rows["stallscope, as forecast live"] = np.array([each["expected_s"] for each in trace["batches"]])
    rows["in hindsight: static linear"] = lifetime.frozen()
    rows["in hindsight: online RLS"] = lifetime.rls()
    rows["in hindsight: stallscope"] = replay(trace, Predictor(), hindsight=True)

    took_s, scored = linear.ended_s - linear.began_s, linear.began_s >= trace["all_began_s"]

    def mse(expected_s):
        return np.mean((((expected_s - took_s) / linear.solo_s) ** 2)[scored])

    covered = np.mean((took_s <= [each["upper_s"] for each in trace["batches"]])[scored])
    met = np.mean(lifetime.x[scored, 2] > 1e-6)
    lines = [
        f"{trace['device']}, seed {trace['seed']}: {linear.old.sum()} batches of the old models, then {scored.sum()} "
        f"of all, which are scored. Mean slowdown {linear.slowdown[scored].mean():.2f}; "
        f"{covered:.1%} ended within the upper bound.",
        f"Tolerance {trace['tolerance']}: {met:.0%} had a neighbour, and a request took "
        f"{np.mean(trace['latencies_s']) * 1e3:.0f} ms on average, its wait included.",
        f"{'':46} within 20%     MSE  below static",
    ]
    for name, expected_s in rows.items():
        within = np.mean((abs(expected_s / took_s - 1) <= 0.2)[scored])
        lines.append(
            f"{name:46} {within:10.1%} {mse(expected_s):7.4f} {1 - mse(expected_s) / mse(linear.frozen()):13.0%}"
        )
    return "\n".join(lines)
