"""A run's summary and bubbles, as JSON and in words."""

from collections.abc import Iterator, Sequence
from typing import Any

from .bubbles import Bubble
from .causes import BY_NAME
from .job import Rank
from .summary import Summary
from .words import duration

_MAX_ROWS = 6


def place_as_json(rank: Rank | None) -> dict[str, Any]:
    return {"node": rank.node.name if rank and rank.node else None, "rank": rank.number if rank else None}


def summary_as_json(summary: Summary) -> dict[str, Any]:
    return {
        "job": summary.job.id,
        "busy_ns": summary.busy_ns,
        "lost_ns": summary.lost_ns,
        "tokens": summary.tokens,
        "tokens_per_s": summary.tokens_per_s(),
        "losses": [
            loss._asdict()
            | {
                "node": loss.node.name if loss.node else None,
                "lost_tokens_per_s": summary.lost_tokens_per_s(loss.lost_ns),
            }
            for loss in summary.losses
        ],
        "without": [
            {"cause": cause, "busy_ns": summary.busy_ns - ns, "saved_ns": ns, "tokens_per_s": summary.tokens_per_s(ns)}
            for cause, ns in sorted(summary.saved_ns.items(), key=lambda item: -item[1])
        ],
        "power_events": [events._asdict() | {"rate": events.rate} for events in summary.power_events],
        "stages": [stage._asdict() | place_as_json(stage.rank) for stage in summary.stages],
    }


def bubble_as_json(bubble: Bubble) -> dict[str, Any]:
    before, peak, drained_ns = bubble.queue or (None, None, None)
    return place_as_json(bubble.rank) | {
        "hops": bubble.hops,
        "start_unix_ns": bubble.start_ns,
        "end_unix_ns": bubble.end_ns,
        "idle_ns": bubble.idle_ns,
        "queue_before": before,
        "queue_peak": peak,
        "drained_unix_ns": drained_ns,
    }


def summary_headline(summary: Summary) -> str:
    return f"Job {summary.job.id}: {_pace(summary, 0)}"


def summary_rows(summary: Summary) -> Iterator[tuple[str, str]]:
    for loss in summary.losses[:_MAX_ROWS]:
        tokens_per_s = summary.lost_tokens_per_s(loss.lost_ns)
        amounts = [duration(loss.lost_ns)]
        amounts += [f"{tokens_per_s:,.1f} tokens/s"] if tokens_per_s else []
        amounts += [f"{loss.lost_joules:,.0f} J"] if loss.lost_joules else []
        where = f" on {loss.node.name}" if loss.node else ""
        yield "lost", f"{', '.join(amounts)}: {BY_NAME[loss.cause].title}{where}"
    for cause, ns in sorted(summary.saved_ns.items(), key=lambda item: -item[1])[:_MAX_ROWS]:
        yield "without", f"{BY_NAME[cause].title}: {_pace(summary, ns)}"
    for events in summary.power_events:
        followed = f"{events.followed} of {events.events} events were followed by a stall"
        yield "power", f"{BY_NAME[events.kind].title}: {followed}, against {events.chance_rate:.0%} by chance"
    for stage in [stage for stage in summary.stages if stage.stage is not None][:_MAX_ROWS]:
        total_ns = max(stage.working_ns + stage.schedule_idle_ns + stage.injected_idle_ns, 1)
        shares = f"{stage.schedule_idle_ns / total_ns:.0%} by the schedule, {stage.injected_idle_ns / total_ns:.0%}"
        yield "idle", f"stage {stage.stage} ({stage.rank.title}): {shares} by stalls"


def bubble_rows(bubbles: Sequence[Bubble], start_ns: int) -> Iterator[tuple[str, str]]:
    """How far and how fast it went along the pipeline."""
    for way, sign in (("downstream", 1), ("upstream", -1)):
        if reached := [bubble for bubble in bubbles if (bubble.hops or 0) * sign > 0][:_MAX_ROWS]:
            arrivals = (f"{b.rank.title} after {duration(max(b.start_ns - start_ns, 0))}" for b in reached)
            yield "bubble", f"went {way} to {', '.join(arrivals)}"


def _pace(summary: Summary, spared_ns: int) -> str:
    tokens_per_s = summary.tokens_per_s(spared_ns)
    return f"{duration(summary.busy_ns - spared_ns)} of work" + (
        f", {tokens_per_s:,.1f} tokens/s" if tokens_per_s else ""
    )
