"""How fast a processor ran during a delay, against its usual speed for the same work."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .arrays import weighted_median
from .model import Suspect
from .series import Series

STEADY = 0.92
"""A clock that keeps this share of its usual speed only jitters."""
_MAX_CALM_SPANS = 600


class ClockReading(NamedTuple):
    usual_hz: float
    now_hz: float
    explained_ns: float  # how much longer the usual work takes at that speed
    in_time: bool  # it fell no later than the delay began

    @property
    def fell(self) -> bool:
        return self.now_hz < STEADY * self.usual_hz


class Processor(NamedTuple):
    is_gpu: bool
    worked: bool  # the excess was spent working on it, which is all that a lower clock can explain
    clock: ClockReading | None  # None if there is no reading, or nothing to compare it with
    explains: bool  # its clock fell, in time and far enough
    devices: Sequence[Series] = ()  # the clocks that were read


def read_clock(devices: list[Series], suspect: Suspect, usual_work_ns: int, onset_ns: int) -> ClockReading | None:
    """Only the moments when the suspect computed count: a processor that waits clocks down because it waits."""
    spans, calm = suspect.spans, suspect.calm.thinned(_MAX_CALM_SPANS)
    if not devices or not calm:
        return None
    now_hz = float(np.mean([series.mean(spans) for series in devices]))
    calm_hz = np.mean([series.lowest_means(calm) for series in devices], axis=0)
    if not now_hz > 0 or not (known := calm_hz > 0).any():
        return None
    calm_hz, weights = calm_hz[known], (calm.end_ns - calm.start_ns)[known]
    usual_hz = weighted_median(calm_hz, weights)
    # A reading that is common while all is well is no evidence.
    if weights[calm_hz <= now_hz * 1.03].sum() > 0.3 * weights.sum():
        usual_hz = min(usual_hz, now_hz)
    early_hz = np.mean([series.during(int(spans.start_ns[0]), onset_ns).min(initial=usual_hz) for series in devices])
    in_time = bool(early_hz < STEADY * usual_hz)
    return ClockReading(usual_hz, now_hz, usual_work_ns * (usual_hz / now_hz - 1), in_time)
