"""Recursive least squares over named features, which come into being when they are first seen."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

Feature = tuple[str, ...]
"""Its family, and then whom it concerns, such as ("beside", "resnet", "vit")."""
Features = Mapping[Feature, float]

_NOISE_AT_FIRST, _LEAST_NOISE = 0.15**2, 0.02**2
_NOISE_STEP = 0.02
_OUTLIER_SIGMAS = 2.0


class Prior(NamedTuple):
    mean: float
    sigma: float
    drift: float = 0.0  # how far the weight may move between two updates that use it
    most: float = math.inf  # features of the family that are learned; later ones stay at the mean


class Regression:
    """The textbook forgetting factor inflates the covariance without bound wherever the input does not vary.

    This forgets by adding to the variance of the weights in use instead, and never beyond their prior's.
    """

    def __init__(self, priors: Mapping[str, Prior]) -> None:
        self._priors = priors
        self._index: dict[Feature, int] = {}
        self._counts: Counter[str] = Counter()  # by family
        self._weights: list[float] = []
        self.covariance = np.zeros((0, 0))
        self.noise = _NOISE_AT_FIRST  # the variance of recent errors

    def predict(self, features: Features) -> float:
        total = 0.0
        for feature, value in features.items():
            index = self._index.get(feature)
            total += value * (self._priors[feature[0]].mean if index is None else self._weights[index])
        return total

    def sigma(self, features: Features) -> float:
        """Of a prediction, from what is not yet known about the weights."""
        variance, indices, values = 0.0, [], []
        for feature, value in features.items():
            if (index := self._index.get(feature)) is None:
                variance += (self._priors[feature[0]].sigma * value) ** 2
            else:
                indices.append(index)
                values.append(value)
        rows, x = np.array(indices, int), np.array(values)
        return math.sqrt(variance + max(float(x @ self.covariance[rows[:, None], rows] @ x), 0.0))

    def update(self, features: Features, target: float) -> float:
        """Returns the prediction's error, in standard deviations."""
        learned = {feature: self._place(feature) for feature in features if self._has_room(feature)}
        covariance = self.covariance
        for feature, index in learned.items():
            prior = self._priors[feature[0]]
            covariance[index, index] += max(min(prior.drift**2, prior.sigma**2 - covariance[index, index]), 0.0)
        indices, x = list(learned.values()), np.array([features[feature] for feature in learned])
        error, gain = target - self.predict(features), x @ covariance[indices]
        variance = self.noise + max(float(x @ gain[indices]), 0.0)
        surprise = error / math.sqrt(variance)
        self.noise += _NOISE_STEP * self.noise * (min(surprise**2, 9.0) - 1)
        self.noise = max(self.noise, _LEAST_NOISE)
        # Huber's weight, so that one frozen batch does not undo what a thousand others taught.
        variance *= max(abs(surprise) / _OUTLIER_SIGMAS, 1.0)
        self._weights = (self._weights + gain * (error / variance)).tolist()
        root = gain / math.sqrt(variance)
        covariance -= np.outer(root, root)
        return surprise

    def fade(self, feature: Feature, kept: float, widening: float) -> None:
        """Let one weight go back towards its prior, widened so many times: not at all at 1, all the way at 0."""
        index, prior = self._place(feature), self._priors[feature[0]]
        self._weights[index] = prior.mean + kept * (self._weights[index] - prior.mean)
        self.covariance[index] *= kept
        self.covariance[:, index] *= kept
        self.covariance[index, index] += (1 - kept**2) * (widening * prior.sigma) ** 2

    def state(self) -> dict[str, Any]:
        return {
            "features": list(self._index),
            "weights": list(self._weights),
            "covariance": self.covariance.tolist(),
            "noise": self.noise,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Raises ValueError, TypeError or LookupError for what `state` did not make."""
        index = {tuple(feature): number for number, feature in enumerate(state["features"])}
        weights = np.array(state["weights"], float).reshape(len(index))
        covariance = np.array(state["covariance"], float).reshape(len(index), len(index))
        finite = np.isfinite(weights).all() and np.isfinite(covariance).all() and 0 < state["noise"] < math.inf
        if not finite or any(feature[0] not in self._priors for feature in index):
            raise ValueError("these are no weights of this model")
        self._index, self._weights, self.covariance, self.noise = index, weights.tolist(), covariance, state["noise"]
        self._counts = Counter(feature[0] for feature in index)

    def _has_room(self, feature: Feature) -> bool:
        return feature in self._index or self._counts[feature[0]] < self._priors[feature[0]].most

    def _place(self, feature: Feature) -> int:
        if feature not in self._index:
            prior = self._priors[feature[0]]
            self._index[feature] = len(self._weights)
            self._counts[feature[0]] += 1
            self._weights.append(prior.mean)
            self.covariance = np.pad(self.covariance, (0, 1))
            self.covariance[-1, -1] = prior.sigma**2
        return self._index[feature]
