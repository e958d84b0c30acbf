"""Joins followed processes into jobs, by their connections and by the rules that found them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..arrays import SECOND
from ..job import Job, Rank
from ..recording import Recording, Source
from ..traced import read_rank
from .ends import End, ends_of, pair_up, port_of
from .marks import hand_over_marks, hooks_miss_tokens

STEADY_MOVES = 12
"""A connection that moved bytes at fewer samples than this carries no tokens."""


class Side(NamedTuple):
    """A connection between two ranks, as one of them has it."""

    rank: Rank
    end: End
    peer: Rank
    peer_end: End | None  # None where the peer is not followed


@dataclass(eq=False)
class Engine:
    job: Job
    front: list[Rank]  # the rank that serves the clients, with its restarts. It has the requests' marks
    sides: list[Side]
    clients: list[End]  # the front's ends of their connections
    limits: list[str] = field(default_factory=list)  # what could not be seen, worded for the user


def find_engines(recording: Recording, traced: Sequence[Job] = ()) -> list[Engine]:
    """Also those of the `traced` jobs whose hooks miss most tokens. Clients' marks go to the job that served them."""
    ends = {source: list(ends_of(source)) for source in recording.sources if not source.groups}
    others = pair_up([end for own in ends.values() for end in own])
    clients = [source for source in ends if source.process and source.process.how == "client"]
    members = [source for source in ends if source not in clients and len(source.samples)]
    ranks = [source for source in recording.sources if source.groups]
    engines = [
        _engine(sources, ends, others, recording)
        for sources in _join(members, ends, others)
        if not _serves_ranks(sources, ends, ranks)
    ]
    for client in clients:
        calls = {end: others[end].source for end in ends[client] if end in others}
        hand_over_marks(client, calls, [*(engine.job for engine in engines), *traced])
    # Beside a real job, a process that neither talks nor serves is somebody's helper.
    working = [engine for engine in engines if _works(engine)]
    if not (working or ranks):
        return [engine for engine in engines if engine.sides or _computes(engine)]
    return working + [_past_the_hooks(job) for job in traced if hooks_miss_tokens(job, job.requests)]


def _past_the_hooks(job: Job) -> Engine:
    ranks = {rank.source: rank for rank in job.ranks if rank.source}
    others = pair_up([end for source in ranks for end in ends_of(source)])
    sides = [Side(ranks[end.source], end, ranks[far.source], far) for end, far in others.items()]
    limit = "most tokens passed no hook (CUDA graphs, the engine's own kernels), so its operations were set aside"
    front = [rank for rank in job.ranks if rank.number == job.ranks[0].number]
    return Engine(job, front, [side for side in sides if side.rank is not side.peer], [], [limit])


def _join(members: list[Source], ends: dict[Source, list[End]], others: dict[End, End]) -> list[list[Source]]:
    sharing: dict[Hashable, list[Source]] = defaultdict(list)
    for source in members:
        sharing[_found_by(source)].append(source)
        for end in ends[source]:
            if end in others:
                sharing[frozenset((end, others[end]))].append(source)
    together = {source: [source] for source in members}
    for first, *rest in sharing.values():
        for source in rest:
            if together[source] is not together[first]:
                together[first] += together[source]
                together |= dict.fromkeys(together[source], together[first])
    return list({id(sources): sources for sources in together.values()}.values())


def _found_by(source: Source) -> Hashable:
    return source.node, (source.process and source.process.rule) or source.name


def _serves_ranks(sources: list[Source], ends: dict[Source, list[End]], ranks: list[Source]) -> bool:
    """Launchers and helpers of a traced job: they came with its ranks, or those call them."""
    called = {remote for rank in ranks for remote in set(rank.connections["remote"])}
    rules = set(map(_found_by, ranks))
    return any(_found_by(each) in rules or any(end.local in called for end in ends[each]) for each in sources)


def _engine(
    sources: list[Source], ends: dict[Source, list[End]], others: dict[End, End], recording: Recording
) -> Engine:
    inner = {end for each in sources for end in ends[each] if end in others and others[end].source in sources}
    outer = [end for each in sources for end in ends[each] if end not in inner]
    linked = {end for end in inner if others[end].source is not end.source}
    busiest_ns = max(map(_cpu_ns, sources))
    talking = {end.source for end in [*linked, *outer]}
    ranks = {each: read_rank(each) for each in sources if each in talking or _cpu_ns(each) >= busiest_ns / 20}
    sides = [Side(ranks[end.source], end, ranks[others[end].source], others[end]) for end in linked]

    # Clients come to the front. If none was seen, it is the one that dialled the others.
    served: Counter[Source] = Counter()
    for end in outer:
        served[end.source] += len(end.departures) if end.accepted and end.written_bytes[-1] else 0
    dialled = Counter(end.source for end in linked if not end.accepted)
    first = max(ranks, key=lambda each: (served[each] >= STEADY_MOVES, dialled[each], served[each], _cpu_ns(each)))
    numbered = _number(sorted(ranks.values(), key=lambda rank: _order(rank, first)))
    front = [rank for rank in numbered if rank.number == 0]
    clients = [end for end in outer if end.accepted and end.counted and ranks[end.source] in front]
    name = f"{first.process.comm if first.process else 'engine'}@{first.node.name}:{first.name.partition(':')[0]}"
    engine = Engine(Job(name, numbered), front, sorted(sides, key=lambda side: side.end.local), clients)
    _add_unfollowed(engine, [(ranks[end.source], end) for end in outer if not end.accepted], recording)
    for limit in dict.fromkeys(limit for each in ranks for limit in each.limits):
        nodes = dict.fromkeys(each.node.name for each in ranks if limit in each.limits)
        engine.limits.append(f"on {', '.join(nodes)}, {limit}")
    return engine


def _order(rank: Rank, first: Source) -> tuple[bool, str, int]:
    assert rank.source
    return _role(rank.source) != _role(first), rank.source.node.name, int(rank.source.samples["time_ns"][0])


def _role(source: Source) -> Hashable:
    """What a process has in common with the one that replaces it."""
    process = source.process
    # `run` and `attach --pid` make a new rule for each start, so there it is the port that it is called on.
    if process and (process.rule or "").startswith("pid "):
        called_on = Counter(source.connections["local"][source.connections["accepted"] == 1].tolist())
        if called_on:
            return source.node, process.comm, port_of(called_on.most_common(1)[0][0])
    return _found_by(source), process and process.comm


def _number(ranks: list[Rank]) -> list[Rank]:
    """A process takes over the number of the one that it replaces."""
    latest: list[Source] = []
    roles = {rank.source: _role(rank.source) for rank in ranks if rank.source}
    for rank in ranks:
        assert rank.source
        born_ns, role = rank.source.samples["time_ns"][0], roles[rank.source]
        ended = (n for n, each in enumerate(latest) if roles[each] == role and each.samples["time_ns"][-1] < born_ns)
        rank.number = next(ended, len(latest))
        latest[rank.number : rank.number + 1] = [rank.source]
    return ranks


def _add_unfollowed(engine: Engine, dialled: list[tuple[Rank, End]], recording: Recording) -> None:
    """Whatever the engine talks to about as often as it makes a token is a rank, whether or not it is followed."""
    usual = max(
        (len(end.arrivals) for end in [*(end for _, end in dialled), *(s.end for s in engine.sides)]), default=0
    )
    unrecorded = [node for node in recording.nodes.values() if not node.recorded]
    absent: dict[str, Rank] = {}
    for rank, end in dialled:
        if max(len(end.arrivals), len(end.departures)) >= max(STEADY_MOVES, usual / 4):
            if end.remote not in absent:
                number = 1 + max(each.number or 0 for each in engine.job.ranks)
                absent[end.remote] = Rank(number, unrecorded[0] if len(unrecorded) == 1 else None)
                engine.job.ranks.append(absent[end.remote])
                engine.limits.append(f"rank {number}, at {end.remote}, is not followed: run `stallscope attach` there")
            engine.sides.append(Side(rank, end, absent[end.remote], None))


def _works(engine: Engine) -> bool:
    moves = [len(side.end.arrivals) for side in engine.sides] + [sum(len(end.departures) for end in engine.clients)]
    return max(moves) >= STEADY_MOVES or any(len(rank.requests) for rank in engine.job.ranks)


def _computes(engine: Engine) -> bool:
    return any(rank.source and _cpu_ns(rank.source) >= SECOND for rank in engine.job.ranks)


def _cpu_ns(source: Source) -> float:
    return float(np.diff(source.samples["cpu_ns"]).clip(0).sum())
