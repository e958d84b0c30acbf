"""Predicts how long a batch will take on one device, and learns from each that ends.

A batch needs some seconds of the device alone. It earns them at a pace that changes whenever a neighbour comes or
goes, or the power state moves. A forecast plays that forward; learning looks at what the batch really lived through.
"""

import math
from collections import Counter, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any, NamedTuple

from .features import LEVEL, PRIORS, Power, Work, alone, surroundings
from .regression import Feature, Prior, Regression

_UNKNOWN_S = 0.01  # for a model never seen: little, so that it gets tried
_LEVEL_FADES_S = 10.0
_UNREST_STEP, _MOST_UNREST = 0.15, 4.0
_ARRIVALS_FADE_S = 10.0
_SAME_MOMENT_S = 0.001
_LOAD_FADES_S = 0.5
_LEAST_LEFT = 0.1  # of what it has had already: a batch that overruns is not about to end at every moment
_LET_IN = 0.3  # of the tolerance: what newcomers use of it, at most, on average
_MAX_CHANGES = 8  # of neighbours, in one forecast
_ERRORS_KEPT, _ERRORS_NEEDED = 500, 40


class Forecast(NamedTuple):
    expected_s: float
    lower_s: float
    upper_s: float  # the predictor's quantile; infinite for a model never seen


_NONE = Forecast(_UNKNOWN_S, 0.0, math.inf)


@dataclass
class _Clock:
    """All batches of one model go at one pace, so one running total serves however many there are."""

    earned_s: float = 0.0
    slowness: float = 0.0  # like `exposure`, summed over the seconds earned
    exposure: dict[Feature, float] = field(default_factory=dict)


@dataclass(eq=False)
class Run:
    work: Work
    began_s: float
    forecast: Forecast
    needs_s: float
    idle_s: float
    clock_then: _Clock


class Predictor:
    """For one thread at a time. All times are seconds on one monotonic clock of the caller's.

    `tolerance` is the share by which the caller lets later batches push a running one past its forecast.
    """

    def __init__(
        self, slots: int = 2, quantile: float = 0.95, tolerance: float = math.inf, priors: Mapping[str, Prior] = PRIORS
    ) -> None:
        if not 0.5 < quantile < 1:
            raise ValueError(f"the quantile must lie between 0.5 and 1, and is {quantile}")
        self.slots, self.tolerance, self._quantile = slots, tolerance, quantile
        self.regression = Regression(priors)
        self.runs: dict[Run, None] = {}
        self._running: Counter[str] = Counter()
        self._clocks: dict[str, _Clock] = {}
        self._seen: set[str] = set()
        self._power = Power()
        self._errors: deque[float] = deque(maxlen=_ERRORS_KEPT)  # the logarithms of times over their forecasts
        self._sigmas = NormalDist().inv_cdf(quantile)
        self._spread: tuple[float, float] | None = None  # of those, below and above
        self._arrivals: dict[str, tuple[float, float]] = {}  # by model: recent batches, and the seconds they needed
        self._open_s = 0.0  # recent time with a slot free beside a batch
        self._unrest, self._surprise = 1.0, 0.0  # how much the level wanders, over its prior; and the last error
        self._stretches: dict[Hashable, float] = {}  # planning a queue asks for the same ones again and again
        self._load = 0.0
        self._now_s = self._faded_s = self._changed_s = -math.inf

    def set_power(self, power: Power, now_s: float) -> None:
        if power != self._power:
            self._advance(now_s)
            self._power = power
            self._stretches.clear()

    def forecast(self, work: Work, now_s: float, waiting: Sequence[Work] = ()) -> Forecast:
        """From its start in the next free slot. `waiting` are the batches that will follow it, in order."""
        self._advance(now_s)
        if work.model not in self._seen:
            return Forecast(_UNKNOWN_S * self._stretch(work.model, self._with(work.model)), 0.0, math.inf)
        own = alone(work, self._idle_s(now_s))
        expected_s = self._play(work.model, _exp(self.regression.predict(own)), waiting)
        around = surroundings(work.model, self._with(work.model), self._power, now_s)
        doubt = self._sigmas * self.regression.sigma(own | around)
        spread = self._spread or (self._sigmas * math.sqrt(self.regression.noise),) * 2
        below, above = (_exp(math.hypot(doubt, each)) for each in spread)
        return Forecast(expected_s, expected_s / below, expected_s * above)

    def alone_s(self, work: Work) -> float:
        """At full power, on a device that is otherwise idle."""
        return _exp(self.regression.predict(alone(work))) if work.model in self._seen else _UNKNOWN_S

    def crowded_s(self, work: Work, batches: int) -> float:
        """As one of so many of its kind, in the present power state."""
        return self.alone_s(work) * self._stretch(work.model, {work.model: batches})

    def remaining_s(self, now_s: float, beside: tuple[Work, float] | None = None) -> dict[Run, float]:
        """For each running batch, if the others stay; or if also the work `beside` runs for so many seconds."""
        self._advance(now_s)
        before = {model: self._stretch(model, self._running) for model in self._running}
        if beside is None:
            return {run: self._left_s(run) * before[run.work.model] for run in self.runs}
        work, for_s = beside
        during = {model: self._stretch(model, self._with(work.model)) for model in self._running}
        remaining = {}
        for run in self.runs:
            model, left_s = run.work.model, self._left_s(run)
            shared_s = min(left_s, for_s / during[model])
            remaining[run] = shared_s * during[model] + (left_s - shared_s) * before[model]
        return remaining

    def load(self, now_s: float) -> float:
        """The share of the last half second in which a batch ran, and at least a half while one does."""
        self._advance(now_s)
        return max(self._load, 0.5) if self.runs else round(self._load, 2)

    def begin(self, work: Work, now_s: float, forecast: Forecast | None = None) -> Run:
        """The bounds learn from the errors of the forecasts that are handed back here."""
        self._advance(now_s)
        clock = self._clocks.setdefault(work.model, _Clock())
        then = _Clock(clock.earned_s, clock.slowness, dict(clock.exposure))
        run = Run(work, now_s, forecast or _NONE, self.alone_s(work), self._idle_s(now_s), then)
        # One that takes a slot the moment that it can was waiting, and forecasts are told of those.
        if self.runs and now_s > self._changed_s + _SAME_MOMENT_S:
            count, needed_s = self._arrivals.get(work.model, (0.0, 0.0))
            self._arrivals[work.model] = count + 1, needed_s + run.needs_s
        self._changed_s = now_s
        self.runs[run] = None
        self._running[work.model] += 1
        return run

    def end(self, run: Run, now_s: float, *, learn: bool = True, size: float | None = None) -> None:
        """`size` corrects the work's, where only the end shows it."""
        self._advance(now_s)
        model = run.work.model
        clock, then = self._clocks[model], run.clock_then
        if learn and (earned_s := clock.earned_s - then.earned_s) > 0:
            features = alone(Work(model, size or run.work.size), run.idle_s)
            for feature, total in clock.exposure.items():
                if exposure := total - then.exposure.get(feature, 0.0):
                    features[feature] = exposure / earned_s
            needed = math.log(earned_s) + (clock.slowness - then.slowness) / earned_s
            self._gauge_unrest(self.regression.update(features, needed))
            self._stretches.clear()
            self._seen.add(model)
            self._score(run.forecast, now_s - run.began_s)
        del self.runs[run]
        self._running[model] -= 1
        if not self._running[model]:
            del self._running[model], self._clocks[model]
        self._changed_s = now_s

    def state(self) -> dict[str, Any]:
        own = {"seen": sorted(self._seen), "errors": list(self._errors), "unrest": self._unrest}
        return self.regression.state() | own

    def restore(self, state: Mapping[str, Any]) -> None:
        self.regression.restore(state)
        self._stretches.clear()
        self._seen, self._unrest = set(state["seen"]), float(state["unrest"])
        self._errors.extend(map(float, state["errors"]))
        self._calibrate()

    def _advance(self, now_s: float) -> None:
        if (elapsed_s := now_s - self._now_s) <= 0:
            return
        for model, clock in self._clocks.items():
            features = surroundings(model, self._running, self._power, now_s - elapsed_s / 2)
            slowness = self.regression.predict(features)
            earned_s = elapsed_s * _exp(-slowness)
            clock.earned_s += earned_s
            clock.slowness += earned_s * slowness
            for feature, value in features.items():
                clock.exposure[feature] = clock.exposure.get(feature, 0.0) + earned_s * value
        self._load += (bool(self.runs) - self._load) * -math.expm1(-elapsed_s / _LOAD_FADES_S)
        kept = math.exp(-elapsed_s / _ARRIVALS_FADE_S)
        self._open_s = self._open_s * kept + (0 < len(self.runs) < self.slots) * (1 - kept) * _ARRIVALS_FADE_S
        self._arrivals = {model: (n * kept, s * kept) for model, (n, s) in self._arrivals.items() if n * kept > 0.01}
        if now_s > self._faded_s + _LEVEL_FADES_S / 200:
            # A device that was slow gets no work to show that it has recovered.
            self.regression.fade(LEVEL, math.exp((self._faded_s - now_s) / _LEVEL_FADES_S), self._unrest)
            self._faded_s = now_s
        self._now_s = now_s
        self._stretches.clear()

    def _play(self, model: str, needs_s: float, waiting: Sequence[Work]) -> float:
        running, elapsed_s, full_s, queue = self._with(model), 0.0, 0.0, deque(waiting)
        others = [(self._left_s(run), run.work.model) for run in self.runs]
        if len(others) >= self.slots:  # it will have to wait for one of them
            running[others.pop(others.index(min(others)))[1]] -= 1
        for _ in range(_MAX_CHANGES):
            while queue and len(others) + 1 < self.slots:
                work = queue.popleft()
                others.append((self.alone_s(work), work.model))
                running[work.model] = running.get(work.model, 0) + 1
            if not others:
                break
            stretch = {each: self._stretch(each, running) for each in running}
            step_s, first = min((left_s * stretch[each], place) for place, (left_s, each) in enumerate(others))
            if step_s >= needs_s * stretch[model]:
                break
            full_s += step_s * (len(others) + 1 >= self.slots)
            running[others.pop(first)[1]] -= 1
            others = [(left_s - step_s / stretch[each], each) for left_s, each in others]
            needs_s -= step_s / stretch[model]
            elapsed_s += step_s
        known_s = elapsed_s + needs_s * self._stretch(model, running)
        if len(others) + 1 >= self.slots or not self._arrivals:
            return known_s
        for each, count in self._newcomers(needs_s, self.slots - len(others) - 1, full_s).items():
            running[each] = running.get(each, 0) + count
        # Were the forecast to make room for newcomers that the caller can hold back, it would let more of them in.
        return min(elapsed_s + needs_s * self._stretch(model, running), known_s * (1 + self.tolerance * _LET_IN))

    def _newcomers(self, within_s: float, free_slots: int, full_s: float) -> dict[str, float]:
        """How many batches that have not arrived yet will run, on average over the coming time.

        Before that time, the device has had no slot free for `full_s`.
        """
        count, needed_s = (sum(column) for column in zip(*self._arrivals.values(), strict=True))
        # Free slots fill at the recent rate, and empty again as their batches end.
        filling = count / (self._open_s + _ARRIVALS_FADE_S / 100)
        settling = filling / free_slots + count / needed_s
        at_first, at_last = -math.expm1(-filling * full_s), filling / settling
        present = at_last + (at_last - at_first) * math.expm1(-settling * within_s) / (settling * within_s)
        return {model: present * own_s / needed_s for model, (_, own_s) in self._arrivals.items()}

    def _with(self, model: str) -> dict[str, float]:
        return {**self._running, model: self._running[model] + 1}

    def _stretch(self, model: str, running: Mapping[str, float]) -> float:
        if (key := (model, *running.items())) not in self._stretches:
            features = surroundings(model, running, self._power, self._now_s)
            self._stretches[key] = _exp(self.regression.predict(features))
        return self._stretches[key]

    def _left_s(self, run: Run) -> float:
        earned_s = self._clocks[run.work.model].earned_s - run.clock_then.earned_s
        return max(run.needs_s - earned_s, _LEAST_LEFT * earned_s)

    def _idle_s(self, now_s: float) -> float:
        return 0.0 if self.runs else now_s - self._changed_s

    def _gauge_unrest(self, surprise: float) -> None:
        """Errors that come in runs show that the level moves faster than it is followed, as on a shared machine."""
        surprise = min(max(surprise, -2.0), 2.0)
        unrest = self._unrest * math.exp(_UNREST_STEP * surprise * self._surprise)
        self._unrest, self._surprise = min(max(unrest, 1.0), _MOST_UNREST), surprise

    def _score(self, forecast: Forecast, took_s: float) -> None:
        if forecast.upper_s < math.inf and took_s > 0:
            self._errors.append(math.log(took_s / forecast.expected_s))
            self._calibrate()

    def _calibrate(self) -> None:
        """The bounds follow the forecasts' own errors, which have a longer tail than a normal distribution's."""
        if len(self._errors) >= _ERRORS_NEEDED:
            errors = sorted(self._errors)
            beyond = int(len(errors) * (1 - self._quantile))
            self._spread = max(-errors[beyond], 0.0), max(errors[-1 - beyond], 0.0)


def _exp(exponent: float) -> float:
    return math.exp(min(max(exponent, -30.0), 30.0))
