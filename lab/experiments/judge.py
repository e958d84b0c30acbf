"""Holds what the blind analysis found in a recording against what the trials did."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from stallscope.analysis.explanation import Explanation, explain_segments, open_segments
from stallscope.analysis.job import Job, Outcome
from stallscope.analysis.model import Stall
from stallscope.analysis.words import duration

from ..errors import LabError
from .trials import CHANGES, SHAM, Counts, Observation, Series

HARMLESS_NS = 250_000_000
"""The analysis reports every loss of that size that stands clear of the noise."""
_EARLY_TOKENS, _EARLY_NS = 5, 300_000_000  # a stall is dated from the start of the work that it fell into
_ANY_TRANSITION = {cause for change in CHANGES.values() for cause in change.causes}
# A broadcast opens each request.
_DEPENDENCIES = {"tensor": {"all_reduce", "broadcast"}, "pipeline": {"send", "recv", "irecv", "broadcast"}}


class Found(msgspec.Struct, frozen=True):
    """A stall, as the analysis gave it."""

    node: str | None
    cause: str
    lost_ns: int
    recovery_ns: int
    evidence: tuple[str, ...]
    waiters: dict[str, str]  # the operation, by node


class Result(msgspec.Struct, frozen=True, kw_only=True):
    transition: str
    change: str
    node: str
    parallelism: str | None
    late_peer: str | None
    emulated: bool
    passed: bool
    outcome: Literal["passed", "harmless", "failed", "clear"]  # a sham that does not pass is clear
    reason: str
    dominant: str | None
    start_unix_ns: int
    transition_ns: int
    pause_ns: int
    token_ns: int
    timeouts: int | None
    retries: int | None
    rebuilds: int | None
    requests_lost: int
    found: Found | None
    tokens_ns: tuple[int, ...]


def judge(recording: Path, series: Series) -> tuple[list[Result], Explanation]:
    reader = open_segments([recording])
    explanation = explain_segments(reader)
    if not (clock := reader.clock_maps.get((series.home, series.home_boot_id))):
        raise LabError(f"{recording} has no clock records of {series.home}, so the trials cannot be placed in it")
    results = []
    for seen in series.observations:
        start_ns, end_ns = clock.to_cluster_ns(seen.start_boot_ns), clock.to_cluster_ns(seen.end_boot_ns)
        stalls = [stall for stall in explanation.stalls if stall.end_ns > start_ns and stall.start_ns < end_ns]
        jobs = [run.job for run in explanation.runs]
        results.append(_result(series, seen, stalls, start_ns, _count(jobs, start_ns, end_ns, seen.counts)))
    return results, explanation


def _result(series: Series, seen: Observation, stalls: list[Stall], start_ns: int, counts: Counts) -> Result:
    trial, sham = seen.trial, seen.trial.transition == SHAM
    change = CHANGES[trial.change]
    causes = _ANY_TRANSITION if sham else change.causes + (() if series.in_lab else change.lookalikes)
    right = [stall for stall in stalls if _node(stall) == trial.node and stall.cause in causes]
    lead = max(right or stalls, key=lambda stall: stall.lost_ns, default=None)
    # A sham passes on the bare blame: nothing else that a real trial needs may hide a false one.
    objection = seen.problem or (None if sham and right else _objection(series, seen, stalls, right, start_ns))
    outcome: Literal["passed", "harmless", "failed", "clear"] = "failed" if objection else "passed"
    reason = objection or f"found {_describe(lead)}"
    if objection and not seen.problem:
        if sham:
            outcome, reason = "clear", f"found {_describe(lead)}"
        elif seen.pause_ns < max(HARMLESS_NS, seen.noise_ns) and not (lead and lead.lost_ns >= HARMLESS_NS):
            outcome, reason = "harmless", f"it cost {duration(seen.pause_ns)}, too little to tell from no change"
    # A link decides for itself how long it renegotiates, and logind tells of a wake-up late. The recording shows both.
    ends_unseen = trial.change == "renegotiation" or (trial.change == "sleep" and not series.emulated)
    measured_ns = lead.transition_ns if lead and right and ends_unseen else None
    return Result(
        transition=trial.transition,
        change=trial.change,
        node=trial.node,
        parallelism=series.parallelism,
        late_peer=trial.late_peer,
        emulated=series.emulated,
        passed=outcome == "passed",
        outcome=outcome,
        reason=reason,
        dominant=lead.dominant if lead and outcome != "harmless" else None,
        start_unix_ns=start_ns,
        transition_ns=measured_ns or seen.transition_ns,
        pause_ns=seen.pause_ns,
        token_ns=seen.token_ns,
        timeouts=counts.timeouts,
        retries=counts.retries,
        rebuilds=counts.rebuilds,
        requests_lost=seen.requests_lost,
        found=_found(lead) if lead else None,
        tokens_ns=seen.tokens_ns,
    )


def _objection(series: Series, seen: Observation, stalls: list[Stall], right: list[Stall], start_ns: int) -> str | None:
    """Why the trial does not pass."""
    if right:
        # What happens once the change and its pause are both over has nothing to do with them.
        over_ns = max(start_ns + seen.transition_ns, *(stall.end_ns for stall in right))
        stalls = [stall for stall in stalls if stall.start_ns < over_ns]
    if not right or 2 * sum(stall.lost_ns for stall in right) < sum(stall.lost_ns for stall in stalls):
        others = [stall for stall in stalls if stall not in right]
        largest = max(others, key=lambda stall: stall.lost_ns, default=None)
        return f"found {'mostly ' if right else ''}{_describe(largest)}"
    early_ns = start_ns - min(stall.start_ns for stall in right)
    if early_ns > _EARLY_NS + _EARLY_TOKENS * seen.token_ns:
        return f"the pause began {duration(early_ns)} before the change"
    waiters = _waiters(right)
    nodes = {rank.node.name for rank in right[0].job.ranks if rank.node} - {seen.trial.node}
    # Only of the lab's server is it known who depends on whom, and in which operation.
    if series.in_lab and series.parallelism:
        if absent := sorted(node for node in nodes if waiters.get(node) not in _DEPENDENCIES[series.parallelism]):
            return f"{', '.join(absent)} did not wait where {series.parallelism} parallelism depends on the others"
    elif nodes and not nodes & waiters.keys():
        return "no other node waited for it"
    return None


def _count(jobs: Sequence[Job], start_ns: int, end_ns: int, told: Counts) -> Counts:
    """Adds what traced ranks recorded to what the site told."""
    timed_out, old, new = set(), set(), set()
    traced = [(job, rank) for job in jobs for rank in job.ranks if len(rank.operations)]
    for job, rank in traced:
        operations = rank.operations
        within = (operations["end_ns"] >= start_ns) & (operations["end_ns"] <= end_ns)
        for group in np.unique(operations["group"][within & (operations["outcome"] == Outcome.TIMED_OUT)]):
            timed_out.add((job, rank.groups[group][0]))
        old |= {
            rank.groups[group][0].world for group in np.unique(operations["group"][operations["issue_ns"] < start_ns])
        }
        new |= {rank.groups[group][0].world for group in np.unique(operations["group"][within])}
    if not traced:
        return told
    return Counts(len(timed_out) + (told.timeouts or 0), told.retries, max(len(new - old), told.rebuilds or 0))


def _found(stall: Stall) -> Found:
    return Found(_node(stall), stall.cause, stall.lost_ns, stall.recovery_ns, stall.evidence, _waiters([stall]))


def _node(stall: Stall) -> str | None:
    return stall.origin.node.name if stall.origin and stall.origin.node else None


def _waiters(stalls: list[Stall]) -> dict[str, str]:
    waiters = sorted((waiter for stall in stalls for waiter in stall.waiters), key=lambda waiter: waiter.waited_ns)
    return {waiter.rank.node.name: waiter.op for waiter in waiters if waiter.rank.node}


def _describe(stall: Stall | None) -> str:
    if stall is None:
        return "no stall"
    return f"{stall.cause} on {_node(stall) or 'no one node'}, {duration(stall.lost_ns)} lost"
