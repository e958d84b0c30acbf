"""Finds the steps that took too long, and cuts them apart wherever one trouble gives way to another."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from ..arrays import MS, Array, Spans
from .steps import Steps
from .turns import SAMPLE_NS

_WINDOW = 5
"""Steps are judged together with their neighbours: tokens come in bursts, and a sample may cut a message in two."""
_SLOWER = 0.2
_FAR_SLOWER = 1.5  # never noise
_SLOWER_ON_WIRE = 0.05
_WIRE_WINDOW = 15
_LONGEST_NAP_NS = 350 * MS
_COMPARED_NS = 400 * MS
_CLEAR_CHANGE = 3.0
"""In samples times squared distance. A pace that falls to a third, or passes to another rank, just makes it."""


def slow_steps(steps: Steps) -> Array:
    """Which steps, with their neighbours, took clearly longer than they should."""
    expected_ns = steps.table["expected_ns"]
    # One step that brought a great deal must not make up for its neighbours.
    excess_ns = steps.excess_ns.clip(-2 * steps.step_ns)
    around_ns, usual_ns = _around(excess_ns, _WINDOW), _around(expected_ns, _WINDOW)
    # Where the pace drifts, a window's noise is five steps' worth, and would hide one long pause.
    lone = excess_ns > max(4 * _noise_ns(excess_ns), 2 * steps.step_ns)
    clear = around_ns > np.minimum(4 * _noise_ns(around_ns), _FAR_SLOWER * usual_ns)
    return np.asarray((around_ns > _SLOWER * usual_ns) & (lone | clear))


def held_up_steps(steps: Steps, on_wire: Spans) -> Array:
    """Which steps, with their neighbours, lost a little time that was seen to pass on the wire.

    A link that dozes holds up one message in a few, by a fraction of a long token. The pace alone could not tell that
    from noise. Tokens that are quicker than a sample need no such help, since one nap costs them several steps.
    """
    table, excess_ns = steps.table, steps.excess_ns.clip(-steps.step_ns, steps.step_ns)
    if steps.step_ns < SAMPLE_NS or not (on_time := excess_ns <= _SLOWER_ON_WIRE * table["expected_ns"]).any():
        return np.zeros(len(table), bool)
    # A long wait is a stall of its own, and says nothing about its neighbours.
    short = steps.excess_ns < _LONGEST_NAP_NS
    wire_ns = on_wire.covered_ns(table["start_ns"], table["time_ns"])
    usual_ns = _around(table["expected_ns"], _WIRE_WINDOW)
    usual_wire_ns = usual_ns * (wire_ns[on_time].sum() / max(table["expected_ns"][on_time].sum(), 1))
    lost_ns, extra_wire_ns = (
        _around(excess_ns * short, _WIRE_WINDOW),
        _around(wire_ns * short, _WIRE_WINDOW) - usual_wire_ns,
    )
    by_chance_ns = np.maximum(3 * np.sqrt(usual_wire_ns * SAMPLE_NS), 2 * SAMPLE_NS)
    return np.asarray((lost_ns > _SLOWER_ON_WIRE * usual_ns) & (extra_wire_ns > np.maximum(lost_ns / 2, by_chance_ns)))


def _around(values: Array, count: int) -> Array:
    return np.convolve(values, np.ones(count))[count // 2 :][: len(values)]


def _noise_ns(excess_ns: Array) -> float:
    """No fault makes a step quicker, so those that were show the noise."""
    quick_ns = excess_ns[excess_ns < 0]
    return -float(np.median(quick_ns)) if len(quick_ns) else 0.0


def episodes(steps: Steps, slow: Array, held_up: Array, holders: Sequence[Spans]) -> Iterator[tuple[int, int]]:
    """The first and last step of each stretch of slow ones. `holders` says when each rank, or the wire, had the work.

    A stretch ends at a rest, and where the pace or the holder changes: a machine that is busy all the while must not
    make one stall of all the faults that come meanwhile.
    """
    table, excess_ns = steps.table, steps.excess_ns
    least = np.where(held_up, 2 * _SLOWER_ON_WIRE, _SLOWER)
    rows = np.flatnonzero((slow | held_up) & (excess_ns > least * np.maximum(table["expected_ns"], steps.step_ns / 2)))
    rested_ns = np.cumsum(table["start_ns"] - np.append(table["start_ns"][0], table["time_ns"][:-1]))
    reach = np.where(held_up[rows[1:]] & held_up[rows[:-1]], _WIRE_WINDOW, _WINDOW)
    apart = (np.diff(rows) > reach) | (np.diff(rested_ns[rows]) > SAMPLE_NS)
    for episode in np.split(rows, np.flatnonzero(apart) + 1) if len(rows) else []:
        first, stop = int(episode[0]), int(episode[-1]) + 1
        cuts = _changes(steps, slice(first, stop), holders) if len(episode) > 1 else []
        for start, end in pairwise([first, *(first + cut for cut in cuts), stop]):
            yield start, end - 1


def _changes(steps: Steps, rows: slice, holders: Sequence[Spans]) -> list[int]:
    """The steps, counted from the first of `rows`, whose time before and time after are clearly unlike."""
    start_ns, end_ns, expected_ns = (steps.table[name][rows] for name in ("start_ns", "time_ns", "expected_ns"))
    took_ns = end_ns - start_ns
    pace = np.log((took_ns + steps.step_ns + 1) / (expected_ns + steps.step_ns + 1))
    traits_ns = np.stack([pace * took_ns, *(spans.covered_ns(start_ns, end_ns) for spans in holders)], axis=1)
    sums_ns = np.vstack([np.zeros(traits_ns.shape[1]), np.cumsum(traits_ns, axis=0)])
    clock_ns = np.append(0, np.cumsum(took_ns))
    at = np.arange(1, len(took_ns))
    since = (np.searchsorted(clock_ns, clock_ns[at] - _COMPARED_NS, side="right") - 1).clip(0)
    until = np.searchsorted(clock_ns, clock_ns[at] + _COMPARED_NS).clip(max=len(took_ns))
    before_ns, after_ns = (clock_ns[at] - clock_ns[since] + 1.0), (clock_ns[until] - clock_ns[at] + 1.0)
    change = (sums_ns[until] - sums_ns[at]) / after_ns[:, None] - (sums_ns[at] - sums_ns[since]) / before_ns[:, None]
    clarity = (change**2).sum(axis=1) * before_ns * after_ns / (before_ns + after_ns) / SAMPLE_NS
    cut = np.zeros(len(clock_ns), bool)
    for best in np.argsort(-clarity)[: np.count_nonzero(clarity > _CLEAR_CHANGE)]:
        cut[at[best]] = not cut[since[best] + 1 : until[best]].any()
    return [int(row) for row in np.flatnonzero(cut)]
