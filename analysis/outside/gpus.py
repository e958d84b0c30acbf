"""Which of a node's GPUs a rank may be working on. A GPU's use is known only for the node as a whole."""

import numpy as np

from stallscope.core.signals import Signal

from ..arrays import SECOND, Spans
from ..job import Job, Rank
from .turns import Turns

_IN_USE = 0.1
_SLACK = 0.25  # for a desktop on the same GPU, and for the sampling
_AROUND_NS = 30 * SECOND


def own_gpus(job: Job, turns: Turns, rank: Rank, calm: Spans) -> frozenset[str]:
    """Those that are in use during the `calm` steps, and not by somebody else alone."""
    if not (rank.source and calm):
        return frozenset()
    node, time_ns = rank.source.node, rank.source.samples["time_ns"]
    # With the rests nearby, in which only somebody else can keep a GPU busy.
    around = Spans.of(
        [max(calm.start_ns[0] - _AROUND_NS, time_ns[0])], [min(calm.end_ns[-1] + _AROUND_NS, time_ns[-1])]
    )
    if not around:
        return frozenset()
    working = Spans.union(turns[each].working for each in job.ranks if each.node is node)
    most = working.overlap_ns(around) / around.total_ns + _SLACK
    # A rank that sleeps through its turns has its work done elsewhere, however busy others keep the GPU.
    cpu_ns = np.ptp(rank.source.samples.between(int(around.start_ns[0]), int(around.end_ns[0]), bracket=True)["cpu_ns"])
    offloads = 4 * cpu_ns < turns[rank].working.overlap_ns(around)
    return frozenset(
        name
        for name, use in node.signal(Signal.GPU_UTILIZATION).items()
        if use.mean(calm) > _IN_USE and (offloads or use.mean(around) <= most)
    )
