"""The answer in plain words."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from stallscope.core.text import printable

from .bubbles import Bubble
from .causes import BY_NAME
from .explanation import Explanation
from .job import Rank
from .model import Finding, Stall
from .outside import OutsideRun
from .outside.forms import engine_headline, engine_rows
from .summary import total_lost_ns
from .summary_forms import bubble_rows, summary_headline, summary_rows
from .words import count, duration

_MAX_STALLS = 20
_MAX_WAITERS = 4

Row = tuple[str, str]


def as_text(explanation: Explanation) -> str:
    stalls = explanation.stalls
    shown = sorted(sorted(stalls, key=lambda stall: -stall.lost_ns)[:_MAX_STALLS], key=lambda stall: stall.start_ns)
    blocks = [stall_as_text(stall, explanation.bubbles.get(stall, ())) for stall in shown]
    blocks += [_block(finding_headline(finding), finding_rows(finding)) for finding in explanation.findings]
    if len(shown) < len(stalls):
        blocks.append(f"These are the {len(shown)} largest of {len(stalls)} stalls; --json and --html have them all.")
    blocks += [_block(*block) for block in run_blocks(explanation)]
    return "\n\n".join([*blocks, printable(overview(explanation))])


def stall_as_text(stall: Stall, bubbles: Sequence[Bubble] = ()) -> str:
    return _block(headline(stall), list(stall_rows(stall, bubbles)))


def run_blocks(explanation: Explanation) -> Iterator[tuple[str, list[Row]]]:
    """What is said of each job as a whole, under a title."""
    for summary in explanation.summaries:
        if summary.losses and not summary.only_hung:
            yield summary_headline(summary), list(summary_rows(summary))
    for run in explanation.runs:
        if isinstance(run, OutsideRun):
            yield engine_headline(run), list(engine_rows(run))


def overview(explanation: Explanation) -> str:
    ranks = [rank for run in explanation.runs for rank in run.job.ranks]
    if not ranks:
        return "No job was recorded. Start one with `stallscope run`, or follow one with `stallscope attach`."
    # A restarted rank is a second process in the same place.
    places = {
        (run.job, rank if rank.number is None else rank.number) for run in explanation.runs for rank in run.job.ranks
    }
    nodes = {rank.node for rank in ranks if rank.node}
    seen = count(len(places), "rank") + f" on {count(len(nodes), 'node')}" * bool(nodes)
    if not (stalls := explanation.stalls):
        return f"No stalls, in {seen}."
    lost, to_power = (duration(_lost_ns([s for s in stalls if s.power or every])) for every in (True, False))
    share = f"{to_power} of it" if any(stall.power for stall in stalls) else "none of it"
    return f"{count(len(stalls), 'stall')}, in {seen}: {lost} lost, {share} to power."


def _lost_ns(stalls: list[Stall]) -> int:
    return sum(total_lost_ns([s for s in stalls if s.job is job]) for job in {stall.job for stall in stalls})


def headline(stall: Stall) -> str:
    when = datetime.fromtimestamp(stall.start_ns / 1e9).strftime("%H:%M:%S")
    lost = f"{duration(stall.lost_ns)} lost" + (" so far" if stall.ongoing and not stall.job.ended else "")
    return f"{lost} at {when}{_on(stall.origin)}: {BY_NAME[stall.cause].title}" + ", a power transition" * stall.power


def stall_rows(stall: Stall, bubbles: Sequence[Bubble]) -> Iterator[Row]:
    yield from (("why", evidence) for evidence in stall.evidence)
    for waiter in stall.waiters[:_MAX_WAITERS]:
        yield "waited", f"{place(waiter.rank)}, {duration(waiter.waited_ns)} in {waiter.op}"
    if len(stall.waiters) > _MAX_WAITERS:
        yield "waited", f"and {len(stall.waiters) - _MAX_WAITERS} more"
    if stall.recovery_ns and not stall.ongoing:
        event = "" if stall.transition_ns is None else f", after an event of {duration(stall.transition_ns)}"
        yield "recovery", duration(stall.recovery_ns) + event
    if stall.ruled_out:
        yield "ruled out", ", ".join(stall.ruled_out)
    if stall.unchecked:
        yield "unchecked", ", ".join(stall.unchecked)
    yield from bubble_rows(bubbles, stall.start_ns)
    yield "next", stall.next_step


def finding_headline(finding: Finding) -> str:
    return f"Slow throughout{_on(finding.origin)}: {finding.title or finding.kind.replace('_', ' ')}"


def finding_rows(finding: Finding) -> list[Row]:
    return [*(("why", evidence) for evidence in finding.evidence), ("next", finding.next_step)]


def place(rank: Rank) -> str:
    if rank.node is None:
        return rank.title
    return rank.node.name if rank.number is None else f"{rank.node.name} ({rank.title})"


def _on(origin: Rank | None) -> str:
    return f" on {place(origin)}" if origin else ""


def _block(title: str, rows: list[Row]) -> str:
    labels = [label if label != above else "" for (label, _), (above, _) in zip(rows, [("", ""), *rows], strict=False)]
    lines = [title, *(f"  {label:<9}  {text}" for label, (_, text) in zip(labels, rows, strict=True))]
    return "\n".join(map(printable, lines))
