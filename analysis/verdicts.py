"""Names the cause of each delay, and joins those that are one stall."""

from bisect import bisect_left
from dataclasses import dataclass, field, replace

from .arrays import MS, Spans
from .causes import BY_NAME, CAUSES
from .causes.cause import Answer, Cause, Found, RuledOut, Unchecked
from .job import Rank
from .links import Links
from .model import OWN_CODE, Delay, Dominant, Phase, Run, Stall, Waiter
from .recording import Recording
from .scene import Scene

_VAGUE = ("application", "unknown")


@dataclass(frozen=True, eq=False)
class _Verdict:
    scene: Scene
    cause: Cause
    found: Found
    origin: Rank | None
    followers: list[Waiter] = field(default_factory=list)

    @property
    def delay(self) -> Delay:
        return self.scene.delay


@dataclass(eq=False)
class _Chain:
    """Verdicts with one origin and cause, close together. The largest speaks for all."""

    lead: _Verdict
    members: list[_Verdict]

    @property
    def window_ns(self) -> tuple[int, int]:
        """A little noise, thinly spread, must not stretch a stall over the seconds around it."""

        def density(delay: Delay) -> float:
            return delay.excess_ns / max(delay.end_ns - delay.start_ns, 1)

        def belongs(member: _Verdict) -> bool:
            delay, lead = member.delay, self.lead.delay
            if member.cause is not self.lead.cause:
                return 2 * density(delay) > density(lead)
            return delay is lead or 4 * delay.excess_ns > lead.excess_ns or 8 * density(delay) > density(lead)

        core = [member.delay for member in self.members if belongs(member)]
        return min(delay.start_ns for delay in core), max(delay.end_ns for delay in core)

    @property
    def excess_ns(self) -> int:
        busy = Spans.union(member.scene.suspect.spans for member in self.members)
        return min(sum(member.delay.excess_ns for member in self.members), busy.total_ns)


def find_stalls(run: Run, recording: Recording) -> list[Stall]:
    verdicts = sorted((_judge(d, recording) for d in run.delays() if d.suspects), key=lambda v: v.delay.start_ns)
    gap_ns = max(run.gap_ns, 150 * MS)
    chains = _absorb_fringes(_chain(_without_shared_work(_without_followers(verdicts), run), gap_ns), gap_ns)
    return [stall for chain in chains if (stall := _stall(chain, run))]


def _judge(delay: Delay, recording: Recording) -> _Verdict:
    scenes = [Scene(recording, delay, suspect) for suspect in delay.suspects]
    for cause in CAUSES:
        fits = [(scene, answer) for scene in scenes if isinstance(answer := cause.judge(scene), Found)]
        if fits:
            scene, found = max(fits, key=lambda fit: (fit[0].suspect.late, fit[1].strength))
            return _Verdict(scene, cause, found, scene.suspect.rank if cause.has_origin and found.sure else None)
    raise AssertionError("the last cause fits every scene")


def _without_followers(verdicts: list[_Verdict]) -> list[_Verdict]:
    """A rank that sleeps while another is held up, and wakes when that one goes on, was waiting for it."""
    sleepers = {v for v in verdicts if v.cause.name in _VAGUE and v.delay.phase is Phase.COMPUTE and v.scene.slept}
    holders = sorted((v for v in verdicts if v.origin and v not in sleepers), key=lambda v: v.delay.end_ns)
    ends_ns, followers = [holder.delay.end_ns for holder in holders], set()
    for sleeper in sleepers:
        rank, own, excess_ns = sleeper.scene.suspect.rank, sleeper.scene.suspect.spans, sleeper.scene.excess_ns
        # Both may have the rest of a step to do before their next operations.
        reach_ns = sleeper.scene.slack_ns + own.total_ns - excess_ns
        first, stop = (bisect_left(ends_ns, sleeper.delay.end_ns + way * reach_ns) for way in (-1, 1))
        for holder in holders[first:stop]:
            held_ns = min(holder.scene.suspect.spans.overlap_ns(own), holder.scene.excess_ns)
            if holder.origin is not rank and held_ns >= 0.7 * excess_ns:
                holder.followers.append(Waiter(rank, OWN_CODE, excess_ns))
                followers.add(sleeper)
                break
    return [verdict for verdict in verdicts if verdict not in followers]


def _without_shared_work(verdicts: list[_Verdict], run: Run) -> list[_Verdict]:
    """When every rank takes longer at once, in its own code, none is late: the job rests, or has more to do."""
    vague = [v for v in verdicts if v.cause.name in _VAGUE and v.delay.phase is Phase.COMPUTE]
    spans = [Spans.union(v.scene.suspect.spans for v in vague if v.origin is rank) for rank in run.job.ranks]
    if len(spans) < 2:
        return verdicts
    shared, kept, is_vague = Spans.common(spans), [], set(vague)
    for verdict in verdicts:
        own = verdict.scene.suspect.spans
        if verdict not in is_vague or shared.overlap_ns(own) < 0.7 * own.total_ns:
            kept.append(verdict)
        elif verdict.scene.computed_longer:
            kept.append(replace(verdict, origin=None))
    return kept


def _chain(verdicts: list[_Verdict], gap_ns: int) -> list[_Chain]:
    chains: list[_Chain] = []
    latest: dict[tuple[Rank | None, str], tuple[_Chain, int]] = {}
    for verdict in verdicts:
        key = verdict.origin, verdict.cause.name
        chain, end_ns = latest.get(key, (None, 0))
        if chain is None or verdict.delay.start_ns > end_ns + gap_ns:
            chain = _Chain(verdict, [])
            chains.append(chain)
        chain.members.append(verdict)
        chain.lead = max(chain.lead, verdict, key=lambda member: member.delay.excess_ns)
        latest[key] = chain, max(end_ns, verdict.delay.end_ns)
    return chains


def _absorb_fringes(chains: list[_Chain], gap_ns: int) -> list[_Chain]:
    """A stall's ragged edges, and its echo in the others' transfers, are part of it and no stalls of their own."""
    kept: list[tuple[_Chain, int, int, int]] = []
    for chain in sorted(chains, key=lambda chain: -chain.excess_ns):
        (start_ns, end_ns), excess_ns = chain.window_ns, chain.excess_ns
        near = (entry for entry in kept if entry[1] - gap_ns <= end_ns and start_ns <= entry[2] + gap_ns)
        for larger, from_ns, to_ns, larger_ns in near:
            same_origin = chain.lead.origin in (None, larger.lead.origin)
            echo = (
                chain.lead.delay.phase is not Phase.COMPUTE
                and from_ns - gap_ns <= start_ns
                and end_ns <= to_ns + gap_ns
            )
            vague = chain.lead.cause.name in _VAGUE
            if (same_origin and excess_ns * (2 if vague else 4) <= larger_ns) or (
                echo and (vague or excess_ns * 4 <= larger_ns)
            ):
                larger.members += chain.members
                break
        else:
            kept.append((chain, start_ns, end_ns, excess_ns))
    return [chain for chain, *_ in kept]


def _stall(chain: _Chain, run: Run) -> Stall | None:
    lead, (start_ns, end_ns) = chain.lead, chain.window_ns
    scene, cause, delay = lead.scene, lead.cause, lead.delay
    cost = run.cost(start_ns, end_ns, lead.origin)
    hang = any(member.delay.phase is Phase.HANG for member in chain.members)
    lost_ns = cost.lost_ns if hang else min(cost.lost_ns, chain.excess_ns)
    # With no cause to show for it, a few per cent over a long time is drift, as when a context grows.
    if lost_ns < run.floor_ns or (
        cause.name in _VAGUE and lost_ns < 0.15 * (end_ns - start_ns) and len(scene.suspect.spans) > 3
    ):
        return None
    answers: list[Answer] = [other.judge(scene) for other in CAUSES if other is not cause]
    origin, transition_ns = lead.origin, lead.found.transition_ns
    recovery_ns = _recovery_ns(lead, lost_ns)
    one_node = all(rank.node is scene.node for rank in run.job.ranks)
    next_step = (lead.found.next_step or cause.next_step).format(
        node=scene.node.name if origin or one_node else "each node", rank=scene.who if origin else "the ranks"
    )
    waiters = {w.rank: w for w in (*cost.waiters, *lead.followers)}
    dominant: Dominant = "transport" if cause is BY_NAME["unknown"] and not scene.suspect.late else cause.dominant
    return Stall(
        job=run.job,
        start_ns=start_ns,
        end_ns=end_ns,
        lost_ns=lost_ns,
        origin=origin,
        cause=cause.name,
        power=cause.power,
        dominant="recovery" if recovery_ns * 2 > lost_ns else dominant,
        evidence=lead.found.evidence + _failure(delay),
        ruled_out=tuple(answer.what for answer in answers if isinstance(answer, RuledOut)),
        unchecked=tuple(answer.what for answer in answers if isinstance(answer, Unchecked)),
        next_step=next_step,
        waiters=tuple(sorted(waiters.values(), key=lambda waiter: waiter.rank.number or 0)),
        transition_ns=transition_ns,
        recovery_ns=recovery_ns,
        split_ns=scene.split_ns() | ({"recovering": recovery_ns} if recovery_ns else {}),
        ongoing=delay.ongoing,
    )


def _recovery_ns(verdict: _Verdict, lost_ns: int) -> int:
    """The time lost after the physical event was over: to time-outs, retransmissions, and rebuilding the group."""
    delay, transition_ns = verdict.delay, verdict.found.transition_ns
    if delay.failed_ns is not None:
        return max(lost_ns - (transition_ns or 0), delay.end_ns - delay.failed_ns)
    if transition_ns is not None and delay.phase is Phase.TRANSFER and Links(verdict.scene).retransmits():
        return max(lost_ns - transition_ns, 0)
    return 0


def _failure(delay: Delay) -> tuple[str, ...]:
    if delay.failed_ns is None:
        return ()
    how = "timed out" if delay.timed_out else "failed"
    return (f"operations {how}, and the job " + ("did not go on" if delay.ongoing else "had to start over"),)
