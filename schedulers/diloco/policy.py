"""When to merge. Pure functions, which live runs and replays share."""

import enum
import functools
import math
import random
from collections.abc import Sequence
from typing import Literal

import msgspec

from stallscope.core.control.states import NodeState
from stallscope.core.errors import InputError

from .lineage import Version

_H_FIRST, _H_MIN, _H_MAX = 4, 128, 512
_STEPS_PER_GAP = 100
_FULL_LOSS_DROP = 0.05
_FULL_STALE_S = 1800.0
_MOST_STEP_WORTH = 8.0  # however slow its node, a learner keeps an eighth of its steps
_SHARINGS = 30  # for each gap

Kind = Literal["forecast", "workload", "gate", "fixed", "listed", "random"]


class Reason(enum.StrEnum):
    SCORE = "score"
    LOW_PRESSURE = "low pressure"
    PERIOD = "period"
    H_MAX = "h_max"
    SLEEP = "a node is about to sleep"
    STARVED = "a learner was starved"
    WAITING = "all were waiting"


class Weights(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    loss_drop: float = 0.5
    tokens: float = 0.5
    staleness: float = 0.25
    network: float = 0.5
    serving: float = 0.75
    storage: float = 0.25
    overlap: float = 4.0  # tuned on the first third of Azure's code trace; the paper has 1


class Policy(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """Gaps count local steps at a node's usual speed."""

    kind: Kind = "forecast"
    h_min: int | None = None  # None lets it grow with the run
    h_max: int | None = None
    threshold: float = 0.0
    gate: float = 0.45  # for the kind "gate": the highest pressure that allows a merge
    alpha: float = 0.3  # the forecast's share for the latest second
    starved_s: float = 1800.0
    weights: Weights = Weights()
    gaps: tuple[int, ...] = ()  # for "listed", which takes them in turn, and "random", which matches them
    seed: int = 0  # for "random"

    def __post_init__(self) -> None:
        if not 1 <= self.least <= self.most:
            raise InputError(f"h_min must be from 1 to h_max; they are {self.least} and {self.most}")
        if not 0 < self.alpha <= 1:
            raise InputError(f"alpha must be above 0 and at most 1, and is {self.alpha}")
        if bool(self.gaps) != (self.kind in ("listed", "random")):
            raise InputError('the kinds "listed" and "random" take gaps = [128, 300, ...], and no other kind does')
        if outside := [gap for gap in self.gaps if not self.least <= gap <= self.most]:
            raise InputError(f"gaps must be from h_min to h_max, {self.least} to {self.most}; one is {outside[0]}")
        numbers = (self.threshold, self.gate, self.starved_s, *msgspec.structs.astuple(self.weights))
        if any(map(math.isnan, numbers)):
            raise InputError("a merge policy's settings must be numbers, and one is nan")

    @property
    def least(self) -> int:
        """h_min, once it has grown."""
        return min(_H_MIN, self.most) if self.h_min is None else self.h_min

    @property
    def most(self) -> int:
        if self.h_max is not None:
            return self.h_max
        return (self.h_min or _H_MIN) if self.kind == "fixed" else max(_H_MAX, self.h_min or 0)

    @classmethod
    def fixed(cls, period: int) -> "Policy":
        """Plain DiLoCo."""
        return cls(kind="fixed", h_min=period, h_max=period)


class Learner(msgspec.Struct, frozen=True, array_like=True):
    """One learner since its last merge. Pressures run from 0 to 1, and one that is not known counts for nothing."""

    gap: float | None = 0.0  # None while it only waits for the others' weights
    loss_drop: float = 0.0
    stale_s: float = 0.0
    network: float | None = None
    serving: float | None = None
    storage: float | None = None
    overlap: float = 0.0  # the forecast's
    state: NodeState = NodeState.UNKNOWN


def in_round(policy: Policy, start: Version) -> Policy:
    """The policy that `decide` goes by, in the round that begins with these weights."""
    if policy.gaps:
        gaps = policy.gaps if policy.kind == "listed" else _matched_gaps(policy)
        return Policy.fixed(gaps[start.round % len(gaps)])
    if policy.h_min is not None:
        return policy
    # A young model changes fast, so its learners soon drift too far apart for their mean to be any good.
    grown = max(_H_FIRST, int(start.mean_steps) // _STEPS_PER_GAP)
    return msgspec.structs.replace(policy, h_min=min(grown, policy.least))


@functools.lru_cache(maxsize=1)
def _matched_gaps(policy: Policy) -> list[int]:
    """As many gaps, with the same sum, inside the corridor. Sharing out pairs anew makes all such as likely."""
    gaps, draw = list(policy.gaps), random.Random(policy.seed).random  # the one method that Python keeps the same
    for turn in range(_SHARINGS * len(gaps)):
        first, second = turn % len(gaps), int(draw() * len(gaps))
        if first != second:
            both = gaps[first] + gaps[second]
            least, most = max(policy.least, both - policy.most), min(policy.most, both - policy.least)
            gaps[first] = least + int(draw() * (most - least + 1))
            gaps[second] = both - gaps[first]
    return gaps


def decide(policy: Policy, learners: Sequence[Learner]) -> Reason | None:
    """Why these learners should merge now, or None. Only a coming sleep makes a merge leave the corridor."""
    if any(learner.gap and learner.state is NodeState.ABOUT_TO_SLEEP for learner in learners):
        return Reason.SLEEP
    gaps = [learner.gap for learner in learners if learner.gap is not None]
    if not gaps or min(gaps) < policy.least:
        return None
    if policy.kind == "fixed":
        return Reason.PERIOD if min(gaps) >= policy.most else None
    if max(gaps) >= policy.most:
        return Reason.H_MAX
    # The mean would let the others outvote one learner for ever.
    if any(learner.stale_s >= policy.starved_s for learner in learners):
        return Reason.STARVED
    # One that has come back for the weights would stand idle until the merge, so it is no reason to put that off.
    if any(learner.state is NodeState.WARMING_UP and learner.gap is not None for learner in learners):
        return None
    if policy.kind == "gate":
        highest = max(max(each.network or 0, each.serving or 0, each.storage or 0) for each in learners)
        return Reason.LOW_PRESSURE if highest <= policy.gate else None
    # A merge loads every node at once, so a burst on any of them is a cost to all.
    overlap = max(learner.overlap for learner in learners) if policy.kind == "forecast" else 0.0
    mean = sum(score(policy, learner) for learner in learners) / len(learners)
    return Reason.SCORE if mean - policy.weights.overlap * overlap > policy.threshold else None


def score(policy: Policy, learner: Learner) -> float:
    weights = policy.weights
    return (
        weights.loss_drop * _share(learner.loss_drop / _FULL_LOSS_DROP)
        + weights.tokens * _share((learner.gap or 0) / policy.most)
        + weights.staleness * _share(learner.stale_s / _FULL_STALE_S)
        - weights.network * _share(learner.network or 0)
        - weights.serving * _share(learner.serving or 0)
        - weights.storage * _share(learner.storage or 0)
    )


def step_worth(slowdown: float | None) -> float:
    """How far a step moves its learner's gap: a slowed node gets there in fewer steps, and so at the same time."""
    return min(max(slowdown or 1.0, 1.0), _MOST_STEP_WORTH)


def _share(value: float) -> float:
    return min(max(value, 0.0), 1.0)
