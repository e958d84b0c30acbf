"""One rank takes longer than others that have the same work, and they wait for it at every step."""

from collections.abc import Iterator

from ..arrays import SECOND
from ..causes.application import FASTER_LOADER, FIND_THE_WAIT
from ..model import Finding
from .clocks import busy_clock
from .loads import Load
from .survey import Lag, Survey, where

_CORES_DIFFER_BY = 0.9
_CORES_EVEN_OUT_NS = 40 * SECOND


def find(survey: Survey) -> Iterator[Finding]:
    for load in survey.loads:
        if (lag := survey.lag_among_replicas(load)) and survey.matters(lag) and not _may_pass(lag):
            yield _sleeper(survey, lag) or _finding(survey, lag, "for the same work")
        elif _starved(load, survey):
            evidence = f"{load.rank.title} waited for a CPU for {load.queued_share:.0%} of the run; the others did not"
            next_step = f"find what else runs on {where(load.rank)}, or what limits the job's CPU time there"
            yield Finding(survey.run.job, "slow_node", load.rank, (evidence,), next_step)
        elif not lag and (lag := survey.lag_among_stages(load)) and survey.matters(lag) and _weaker(lag):
            yield _finding(survey, lag, "for its stage, on a slower processor")


def _finding(survey: Survey, lag: Lag, for_what: str) -> Finding:
    rank = lag.load.rank
    evidence = (
        f"{rank.title} takes {lag.ratio:.1f}x as long as {lag.typical.rank.title} {for_what}",
        f"the difference is {lag.extra_share:.0%} of the run's time",
    )
    if _neighbours(lag):
        next_step = f"see whether {rank.title} has more work, or slower cores or a slower GPU, than the others there"
        return Finding(survey.run.job, "slow_node", rank, evidence, next_step, "slow rank")
    count = len(survey.stages[survey.stage_of.get(rank)])
    # An even split among n takes ratio / n on this rank. Without it, the others take 1 / (n - 1).
    alone = count > 1 and lag.ratio / count >= 1 / (count - 1)
    next_step = f"give {where(rank)} {1 / lag.ratio:.0%} as much work as each of the others"
    return Finding(
        survey.run.job, "slow_node", rank, evidence, next_step + ", or leave it out: they are faster without it" * alone
    )


def _sleeper(survey: Survey, lag: Lag) -> Finding | None:
    """Less work would not help a rank that is late because it waits for something."""
    load, other, rank = lag.load, lag.typical, lag.load.rank
    loading = load.loading_share - other.loading_share
    if loading >= lag.extra_share / 2:
        what, next_step, share = "for its DataLoader", FASTER_LOADER, loading
    elif (other.cpu_share or 0) >= 0.7 and (asleep := load.asleep_share - other.asleep_share) >= 0.7 * lag.extra_share:
        what, next_step, share = "asleep in its own code", FIND_THE_WAIT, asleep
    else:
        return None
    evidence = (
        f"{rank.title} takes {lag.ratio:.1f}x as long as {other.rank.title} for the same work",
        f"it waits {what} for {share:.0%} more of the run's time",
    )
    next_step = next_step.format(rank=rank.title, node=where(rank))
    return Finding(survey.run.job, "slow_node", rank, evidence, next_step, "slow rank")


def _neighbours(lag: Lag) -> bool:
    return lag.load.rank.node is not None and lag.load.rank.node is lag.typical.rank.node


def _may_pass(lag: Lag) -> bool:
    """The cores of one machine differ for seconds at a time, by turbo, a busy sibling thread or a shared cache."""
    load = lag.load
    if not _neighbours(lag) or (load.cpu_share or 0) < 0.7:
        return False
    seen_ns = load.working.end_ns[-1] - load.working.start_ns[0] if load.working else 0
    return bool(lag.ratio < 1 + _CORES_DIFFER_BY * (1 - seen_ns / _CORES_EVEN_OUT_NS))


def _starved(load: Load, survey: Survey) -> bool:
    others = [each for each in survey.loads if each is not load]
    if not others or load.queued_share < max(0.25, 0.7 * load.share, 5 * max(each.queued_share for each in others)):
        return False
    return load.share + load.queued_share >= 1.5 * max(each.share for each in others)


def _weaker(lag: Lag) -> bool:
    """Whether the processors' clocks account for most of the difference."""
    own, other = busy_clock(lag.load), busy_clock(lag.typical)
    return bool(own and other and (own.on_gpu != other.on_gpu or other.hz / own.hz - 1 >= (lag.ratio - 1) / 2))
