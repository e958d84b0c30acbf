"""Long work that one rank does now and then while the others only wait, such as a checkpoint before a barrier.

Its own past would call that usual, or has nothing to say. So it is held against what the others did meanwhile.
"""

import numpy as np

from stallscope.tracer.events import Op

from .arrays import Array
from .episodes import ALWAYS_NS
from .timeline import Timeline

# Not the calls by which one rank hands work round: before those, it is meant to be the only one at work.
_MEETINGS = [Op.BARRIER, Op.ALL_REDUCE, Op.ALL_GATHER, Op.ALL_GATHER_INTO_TENSOR]
_RARE = 4  # times rarer than the commonest kind of turn
_FAR_LONGER = 4


def expose_errands(timelines: list[Timeline]) -> None:
    """Lowers the usual time of each errand to what the other ranks took."""
    candidates = {timeline: turns for timeline in timelines if len(turns := _long_and_rare(timeline))}
    if not candidates:
        return
    matches = np.unique(np.concatenate([timeline.column("match", turns) for timeline, turns in candidates.items()]))
    # In units of each rank's own pace, so that a slower node does not stand out.
    paces_ns = {timeline: max(float(np.median(timeline.usual_compute_ns[:4096])), 1) for timeline in timelines}
    least = np.full(len(matches), np.inf)
    for timeline, pace_ns in paces_ns.items():
        turns = np.flatnonzero(np.isin(timeline.column("match"), matches))
        np.minimum.at(
            least, np.searchsorted(matches, timeline.column("match", turns)), timeline.compute_ns[turns] / pace_ns
        )
    for timeline, turns in candidates.items():
        others_ns = least[np.searchsorted(matches, timeline.column("match", turns))] * paces_ns[timeline]
        alone = timeline.usual_compute_ns[turns] >= _FAR_LONGER * others_ns + ALWAYS_NS
        timeline.errands = turns[alone]
        timeline.usual_compute_ns[timeline.errands] = others_ns[alone]


def _long_and_rare(timeline: Timeline) -> Array:
    turns = np.flatnonzero(timeline.usual_compute_ns >= ALWAYS_NS)
    turns = turns[timeline.under_way[turns] & np.isin(timeline.column("op", turns), _MEETINGS)]
    if not len(turns):
        return turns
    counts = np.bincount(timeline.kind)
    rare = counts[timeline.kind] * _RARE <= counts.max()
    # A stage of a pipeline has a micro-batch left to do when the others are done.
    routine_ns = np.quantile(timeline.usual_compute_ns[~rare], 0.9)
    return np.asarray(turns[rare[turns] & (timeline.usual_compute_ns[turns] >= _FAR_LONGER * routine_ns)])
