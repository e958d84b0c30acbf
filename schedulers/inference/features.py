"""What the logarithm of a latency is a sum of: the work's time alone, and what slows it while it runs."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from .regression import Feature, Prior


class Work(NamedTuple):
    model: str
    size: float  # above 0, in any unit that is the same for all of the model's work


class Power(NamedTuple):
    slowdown: float = 1.0  # the usual clock over the present one
    throttled: bool = False
    resumed_s: float = -math.inf  # when the node last woke, on the caller's clock


LEVEL = ("level",)
PRIORS = {
    "model": Prior(0.0, 10.0, 0.004),
    "size": Prior(0.8, 0.3),
    "bend": Prior(0.0, 0.15, 0.002, most=128),  # of the curve over sizes, at one power of two
    "idle": Prior(0.0, 0.2, 0.002),
    "level": Prior(0.0, 0.15),  # whatever else slows the whole device just now, such as another program
    "slowdown": Prior(1.0, 0.3, 0.005),
    "throttled": Prior(0.0, 0.1, 0.002),
    "resumed": Prior(0.3, 0.4, 0.005),
    # At a weight of 1, batches take turns on the device. A new model starts from what the others have shown.
    "crowd": Prior(0.5, 0.4, 0.004),
    "suffers": Prior(0.0, 0.2, 0.002),
    "presses": Prior(0.0, 0.2, 0.002),
    "beside": Prior(0.0, 0.15, 0.002, most=64),  # or an update would cost the fourth power of the models
}
_COOLING_S = 0.5
_WARMING_S = 5.0


def alone(work: Work, idle_s: float = 0.0) -> dict[Feature, float]:
    """`idle_s` is how long the device had nothing to do before."""
    model = work.model
    octave, above = divmod(math.log2(work.size), 1)
    features: dict[Feature, float] = {("model", model): 1.0, ("size", model): math.log(work.size)}
    features["bend", model, f"{octave:.0f}"] = 1 - above
    if above:
        features["bend", model, f"{octave + 1:.0f}"] = above
    if idle_s > 0:
        features["idle", model] = -math.expm1(-idle_s / _COOLING_S)
    return features


def surroundings(model: str, running: Mapping[str, float], power: Power, now_s: float) -> dict[Feature, float]:
    """`running` counts the device's batches by model, this one included."""
    features: dict[Feature, float] = {LEVEL: 1.0}
    if power.slowdown > 1:
        features["slowdown",] = math.log(power.slowdown)
    if power.throttled:
        features["throttled",] = 1.0
    if (awake_s := now_s - power.resumed_s) < 4 * _WARMING_S:
        features["resumed",] = math.exp(-max(awake_s, 0) / _WARMING_S)
    if (others := sum(running.values()) - 1) > 1e-9:
        features["crowd",] = features["suffers", model] = crowd = math.log1p(others)
        for other, count in running.items():
            if (share := (count - (other == model)) / others) > 0:
                features["presses", other] = features["beside", model, other] = crowd * share
    return features
