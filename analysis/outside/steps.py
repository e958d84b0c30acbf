"""Cuts an engine's progress into steps, each with the time that it should have taken."""

import enum
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..arrays import MS, Array, Spans, Table
from ..baseline import usual
from .demand import asked, busy
from .engines import STEADY_MOVES, Engine
from .turns import SAMPLE_NS, Turns

_SEVERAL = 4


class Gauge(enum.StrEnum):
    """What shows progress, the best first."""

    TOKENS = "token times"
    TRAFFIC = "traffic between the ranks"
    ANSWERS = "traffic to the clients"
    REQUESTS = "whole requests"
    CPU = "CPU time"


@dataclass(frozen=True, eq=False)
class Steps:
    """`table` has start_ns, time_ns (its end), expected_ns, and the flags `opening` and `unfinished`.

    An opening step leads to a request's first token, and an unfinished one to no progress at all.
    """

    gauge: Gauge
    table: Table
    step_ns: int
    prompt_ns: int  # what an ordinary prompt takes
    requests: Spans | None

    @cached_property
    def excess_ns(self) -> Array:
        return np.asarray(self.table["time_ns"] - self.table["start_ns"] - self.table["expected_ns"])

    def paced_without(self, left_out: Array) -> "Steps":
        """With the usual pace of the other steps, if that is quicker. A slight slowdown passes for usual at first."""
        table = self.table.take(slice(None))
        ordinary = ~(left_out | table["opening"] | table["unfinished"]) & (self.excess_ns < self.step_ns / 2)
        if not left_out.any() or ordinary.sum() < STEADY_MOVES:
            return self
        scale = min(1 + self.excess_ns[ordinary].sum() / table["expected_ns"][ordinary].sum(), 1)
        table["expected_ns"] = (table["expected_ns"] * np.where(table["opening"], 1, scale)).astype(np.int64)
        return replace(self, table=table, step_ns=int(self.step_ns * scale))


def find_steps(engine: Engine, turns: Turns) -> list[Steps]:
    """By token times while there are any, and by the next best gauge for the rest of the time."""
    tokens = Table.concatenate([rank.tokens.take(slice(None)) for rank in engine.job.ranks]).sorted_by("time_ns")
    tokens = tokens.take(tokens["size"] > 0)
    one_by_one = len(tokens) > 2 * len(engine.job.requests)
    found = []
    if one_by_one and (marked := engine.job.serving):
        found.append(_cut(Gauge.TOKENS, _by_streams(tokens), marked, marked))
    gauges = (
        (Gauge.TRAFFIC, traffic(engine)),
        (Gauge.ANSWERS, _merged([end.departures for end in engine.clients])),
        (Gauge.REQUESTS, _merged([] if one_by_one else [tokens])),
        (Gauge.CPU, _cpu(engine)),
    )
    for gauge, progress in gauges:
        pause_ns = _pause_ns(progress["time_ns"]) if len(progress) >= STEADY_MOVES else 0
        if pause_ns and (gauge is not Gauge.ANSWERS or _streams(engine)):
            requests = asked(engine, progress["time_ns"], pause_ns)
            spans = busy(engine, turns, progress["time_ns"], pause_ns, requests)
            found.append(_cut(gauge, progress, spans, requests, but=engine.job.serving if found else None))
            break
    return [steps for steps in found if steps]


def _by_streams(tokens: Table) -> Table:
    """Sizes each token by the engine's time that it takes: less where several requests get theirs in one pass.

    Engines differ in how much less, so the pace for each number of streams is taken from the run itself.
    """
    order = np.argsort(tokens["id"], kind="stable")
    time_ns, same = tokens["time_ns"][order], np.diff(tokens["id"][order]) == 0
    firsts_ns, lasts_ns = np.sort(time_ns[np.append(True, ~same)]), np.sort(time_ns[np.append(~same, True)])
    # From the middle of a gap between two of a request's tokens, where no other stream is just beginning or ending.
    gaps_ns = np.diff(time_ns)[same]
    middles_ns = time_ns[1:][same] - gaps_ns // 2
    streams = (np.searchsorted(firsts_ns, middles_ns) - np.searchsorted(lasts_ns, middles_ns)).clip(1)
    levels = np.flatnonzero(np.bincount(streams) >= STEADY_MOVES)
    if not len(levels) or streams.max() == 1:
        return tokens
    paces_ns = gaps_ns / tokens["size"][order][1:][same]
    usual_ns = np.array([np.quantile(paces_ns[streams == level], 0.4) for level in levels])
    usual_ns = np.minimum.accumulate(usual_ns[::-1])[::-1].clip(1)  # more streams are never quicker
    weights = np.ones(len(order))
    weights[order[1:][same]] = np.interp(streams, levels, usual_ns) / usual_ns[0] / streams
    return Table(time_ns=tokens["time_ns"], size=tokens["size"] * weights)


def _pause_ns(time_ns: Array) -> int:
    return max(int(4 * np.median(np.diff(time_ns))), 200 * MS)


def _streams(engine: Engine) -> bool:
    """Health checks and whole answers show no progress."""
    return sum(len(end.departures) for end in engine.clients) > 3 * sum(len(end.arrivals) for end in engine.clients)


def _merged(parts: list[Table]) -> Table:
    empty = Table(time_ns=np.empty(0, np.int64), size=np.empty(0, np.int64))
    return Table.concatenate([empty, *(part.take(slice(None)) for part in parts)]).sorted_by("time_ns")


def traffic(engine: Engine) -> Table:
    """What comes back to the front from one peer: about the same for every token, however long its prompt."""
    by_peer = defaultdict(list)
    for side in engine.sides:
        if side.rank in engine.front:
            # The first record holds all that came before it.
            by_peer[side.peer.number].append(side.end.arrivals.take(slice(1, None)))
    candidates = [_merged(parts) for parts in by_peer.values()]
    most = max(map(len, candidates), default=0)
    steady = [table for table in candidates if len(table) > most / 2]
    best = max(steady, key=lambda table: np.median(table["size"]), default=_merged([]))
    # A control connection beside RDMA or shared memory has heartbeats of a few bytes.
    return best if len(best) and np.quantile(best["size"], 0.75) >= 256 else _merged([])


def _cpu(engine: Engine) -> Table:
    """Of the busiest rank: in lockstep, it stands still or spins when any other does."""
    parts: dict[int | None, list[Table]] = defaultdict(list)
    for rank in engine.job.ranks:
        if rank.source:
            time_ns, used_ns = rank.source.samples["time_ns"], np.diff(rank.source.samples["cpu_ns"])
            parts[rank.number].append(Table(time_ns=time_ns[1:], size=used_ns).take(used_ns > np.diff(time_ns) / 50))
    return max(map(_merged, parts.values()), key=lambda table: int(table["size"].sum()))


def _cut(gauge: Gauge, progress: Table, spans: Spans, requests: Spans | None, but: Spans | None = None) -> Steps | None:
    if not spans:
        return None
    time_ns, size = progress["time_ns"], progress["size"].astype(float)
    span = (np.searchsorted(spans.start_ns, time_ns) - 1).clip(0)
    inside = (time_ns > spans.start_ns[span]) & (
        time_ns <= spans.end_ns[span] + (gauge is not Gauge.TOKENS) * SAMPLE_NS
    )
    time_ns, size, span = time_ns[inside], size[inside], span[inside]
    first = np.diff(span, prepend=-1) > 0
    start_ns = np.where(first, spans.start_ns[span], np.roll(time_ns, 1))
    opening = first & (requests is not None)
    if (~opening).sum() < STEADY_MOVES // 2:
        return None
    took_ns = time_ns - start_ns
    expected_ns = size * _usual_rate(took_ns[~opening], size[~opening])
    step_ns = float(np.median(expected_ns[~opening]))
    # A prompt is read faster than tokens are made, so it is compared with other prompts.
    opening_ns = float(np.quantile(took_ns[opening], 0.5, method="lower")) if opening.any() else 0.0
    expected_ns[opening] = np.minimum(opening_ns, took_ns[opening])
    prompt_ns = opening_ns
    if gauge is Gauge.TRAFFIC and opening.sum() >= _SEVERAL:
        # Other traffic may come before the prompt's, as when an engine saves its cache.
        longest_ns = np.maximum.reduceat(took_ns, np.flatnonzero(opening))
        prompt_ns = max(prompt_ns, float(np.quantile(longest_ns, 0.25, method="lower")))

    last_ns = spans.start_ns.copy()
    np.maximum.at(last_ns, span, time_ns)
    left = spans.end_ns - last_ns > 2 * step_ns + SAMPLE_NS
    barren = last_ns[left] == spans.start_ns[left]
    table = Table(
        start_ns=np.concatenate([start_ns, last_ns[left]]),
        time_ns=np.concatenate([time_ns, spans.end_ns[left]]),
        expected_ns=np.concatenate([expected_ns, np.where(barren, opening_ns, step_ns)]).astype(np.int64),
        opening=np.concatenate([opening, barren]),
        unfinished=np.arange(len(time_ns) + left.sum()) >= len(time_ns),
    ).sorted_by("time_ns")
    if but:
        table = table.take(but.covered_ns(table["start_ns"] - SAMPLE_NS, table["time_ns"] + SAMPLE_NS) == 0)
    return Steps(gauge, table, int(step_ns), int(prompt_ns), requests) if len(table) else None


def _usual_rate(took_ns: Array, size: Array) -> float:
    """Nanoseconds to a unit of progress. A sample may fall inside a message, so several steps are taken together."""
    # In groups of equal progress, or a slow time would count for more just because it has more samples.
    shares = np.minimum(size / np.quantile(size, 0.75), 1)
    group = (np.cumsum(shares) - shares) // min(4, max(shares.sum() // 3, 1))
    firsts = np.flatnonzero(np.diff(group, prepend=-1))
    took_ns, size = (np.add.reduceat(values, firsts) for values in (took_ns, size))
    typical = float(np.quantile(size, 0.6))
    return usual(took_ns / size * typical) / typical
