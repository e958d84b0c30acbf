"""The processor had clocked down while idle, and was slow to come back."""

import numpy as np

from stallscope.core.signals import Signal

from ..arrays import MS, SECOND
from ..processor import STEADY
from ..scene import Scene
from ..words import clock_fall, duration
from .cause import Answer, Cause, Found

_RESTED_NS = 200 * MS
_RAMP_NS = 3 * SECOND


def judge(scene: Scene) -> Answer:
    clock, idle_ns = scene.processor.clock, scene.suspect.idle_before_ns
    start_ns, end_ns = scene.window
    if clock is None or not scene.processor.explains or idle_ns < _RESTED_NS or end_ns - start_ns > _RAMP_NS:
        return None
    if _had_come_back(scene, clock.usual_hz):
        return None
    # A limit that was lowered meanwhile is a decision, and no waking.
    limits = scene.node.signal(Signal.CPU_LIMIT_MAX).values()
    if not scene.processor.is_gpu and any(
        s.during(start_ns, end_ns).min(initial=np.inf) < STEADY * clock.usual_hz for s in limits
    ):
        return None
    return Found(
        (
            f"in {duration(idle_ns)} of idleness, {scene.node.name} {clock_fall(clock.usual_hz, clock.now_hz)}",
            f"{scene.who} ran {scene.slowdown:.1f}x slower until it came back",
        ),
        clock.explained_ns,
    )


def _had_come_back(scene: Scene, usual_hz: float) -> bool:
    """A clock that was up after the rest, and then fell, did not fall for idleness."""
    woke_ns, (start_ns, _) = scene.suspect.woke_ns, scene.window
    if woke_ns is None or woke_ns >= start_ns:
        return False
    return any(s.during(woke_ns, start_ns).max(initial=0) > STEADY * usual_hz for s in scene.processor.devices)


CAUSE = Cause(
    "idle_wake",
    "waking from idle",
    True,
    "compute",
    judge,
    "hold {node}'s clock floor between requests: stallscope policy apply",
)
