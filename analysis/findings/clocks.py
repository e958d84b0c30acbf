"""The clock that a rank's processor reaches while the rank works."""

from typing import NamedTuple

import numpy as np

from stallscope.core.signals import Signal

from ..arrays import Array, Spans
from ..recording import Node
from ..series import Series
from .loads import Load

_MOMENTS = 400
_GPU_IN_USE = 0.1


class Clock(NamedTuple):
    on_gpu: bool
    hz: float  # its better readings: an idle moment, or a ramp after one, does not lower this
    rated_hz: float | None
    moments_ns: Array  # at which it was read


def busy_clock(load: Load) -> Clock | None:
    node = load.rank.node
    if node is None or not load.working:
        return None
    moments_ns = _spread_over(load.working)
    mostly_on_cpu = (load.cpu_share or 0) > 0.7
    gpus = node.signal(Signal.GPU_UTILIZATION)
    use = {name: values_at(gpus[name], moments_ns) for name in (gpus if load.gpus is None else sorted(load.gpus))}
    busy = [name for name, values in use.items() if np.mean(values >= _GPU_IN_USE) >= (0.9 if mostly_on_cpu else 0.3)]
    if busy or load.rank.operations["on_gpu"][-1:].any():
        clocks = [_gpu_clock(node, name, moments_ns) for name in busy or node.signal(Signal.GPU_FREQUENCY)]
        # Of GPUs at work, the slowest sets the pace. Where use is not known, the others may simply be idle.
        return (min if busy else max)(filter(None, clocks), key=lambda clock: clock.hz, default=None)
    if load.cpu_share is not None and load.cpu_share < 0.5:
        return None
    devices = node.signal(Signal.CPU_JOB_FREQUENCY) or node.signal(Signal.CPU_FREQUENCY)
    hz = max((_better(series, moments_ns) for series in devices.values()), default=0)
    # The job may run on the smaller cores.
    rated_hz = min((_better(series, moments_ns) for series in node.signal(Signal.CPU_RATED_MAX).values()), default=0)
    return Clock(False, hz, rated_hz or None, moments_ns) if hz else None


def values_at(series: Series, moments_ns: Array) -> Array:
    return np.asarray(np.append(np.nan, series.value)[np.searchsorted(series.time_ns, moments_ns, side="right")])


def _gpu_clock(node: Node, name: str, moments_ns: Array) -> Clock | None:
    hz, rated_hz = (
        _better(series, moments_ns) if (series := node.signal(signal).get(name)) else 0
        for signal in (Signal.GPU_FREQUENCY, Signal.GPU_RATED_MAX)
    )
    return Clock(True, hz, rated_hz or None, moments_ns) if hz else None


def _better(series: Series, moments_ns: Array) -> float:
    values = np.sort(values_at(series, moments_ns))
    values = values[values > 0]
    return float(values[len(values) * 85 // 100]) if len(values) else 0.0


def _spread_over(spans: Spans) -> Array:
    """Moments at equal distances within the spans."""
    through_ns = np.cumsum(spans.end_ns - spans.start_ns)
    wanted_ns = np.linspace(0, through_ns[-1], _MOMENTS).astype(np.int64)
    rows = np.searchsorted(through_ns, wanted_ns)
    return np.asarray(spans.end_ns[rows] - (through_ns[rows] - wanted_ns))
