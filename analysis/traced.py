"""Builds jobs from the events that traced processes wrote."""

from collections import defaultdict

import numpy as np

from stallscope.core.notes import GroupNote
from stallscope.core.records import EVENT
from stallscope.tracer.events import Op, Type

from .arrays import Array, Spans, Table
from .job import MARK_COLUMNS, NEVER, OPERATION_COLUMNS, Ending, Group, Job, Outcome, Rank
from .reader import dtype_of
from .recording import Recording, Source


def traced_jobs(recording: Recording) -> list[Job]:
    ranks: dict[str, list[Rank]] = defaultdict(list)
    for source in recording.sources:
        if source.groups:
            rank = read_rank(source)
            ranks[next(iter(source.groups.values())).job].append(rank)
    jobs = [Job(job, sorted(members, key=lambda rank: rank.number or 0)) for job, members in ranks.items()]
    for job in jobs:
        _add_unrecorded_ranks(job, recording)
    return jobs


def read_rank(source: Source) -> Rank:
    notes = list(source.groups.values())
    rank = Rank(notes[0].rank if notes else None, source.node, source)
    rank.groups = [(Group(note.world, note.name, note.ranks), note.rank) for note in notes]
    starts, updates, others = [], [], [np.empty(0, dtype_of(EVENT))]
    for events in source.read_events():
        kind = np.ascontiguousarray(events["type"])
        others.append(events[np.flatnonzero(kind >= Type.GC_BEGIN)])
        table = _start_operations(events, np.flatnonzero((kind == Type.CALL) | (kind == Type.ISSUE)))
        later = np.flatnonzero((kind >= Type.WAIT) & (kind < Type.GC_BEGIN))
        # Nearly every operation ends in the batch in which it began.
        updates.append(events[_apply(table, events, later)])
        starts.append(table)
    if starts:
        operations = Table.concatenate(starts)
        leftovers = np.concatenate(updates)
        _apply(operations, leftovers, np.arange(len(leftovers)))
        rank.operations = _finish(operations, notes)
    _read_marks(rank, np.concatenate(others))
    return rank


def _start_operations(events: Array, rows: Array) -> Table:
    def column(name: str) -> Array:
        return np.asarray(events[name][rows])

    issue_ns, blocks = column("boot_ns"), column("type") == Type.CALL
    return Table(
        issue_ns=issue_ns,
        begin_ns=np.where(blocks, issue_ns, NEVER),
        end_ns=np.full(len(rows), NEVER),
        begin_cpu_ns=column("cpu_ns"),
        end_cpu_ns=np.full(len(rows), NEVER),
        outcome=np.zeros(len(rows), np.uint8),
        on_gpu=np.zeros(len(rows), bool),
        group=column("note"),
        **{name: column(name) for name in ("id", "size", "seq", "peer", "tag", "thread", "op")},
    )


def _apply(operations: Table, events: Array, rows: Array) -> Array:
    """Write waits and endings into their operations, and return the rows whose operation is not among these."""
    if not len(operations):
        return rows
    # Counted from just before the first, so that the order survives the wrap.
    origin = np.uint32((int(operations["id"][0]) - (1 << 20)) % (1 << 32))
    ids, wanted = operations["id"] - origin, events["id"][rows] - origin
    order = np.argsort(ids, kind="stable")
    target = order.take(np.searchsorted(ids[order], wanted), mode="clip")
    found = ids[target] == wanted
    kind = np.where(found, events["type"][rows], 0)

    def write(chosen: Array, **columns: str) -> Array:
        into, source = target[chosen], rows[chosen]
        for name, field in columns.items():
            operations[name][into] = events[field][source]
        return np.asarray(into)

    def host(chosen: Array) -> Array:
        # Once the GPU's times are in, a later wait on the host says nothing new.
        picked = np.flatnonzero(chosen)
        return np.asarray(picked[~operations["on_gpu"][target[picked]]])

    write(host(kind == Type.WAIT), begin_ns="boot_ns", begin_cpu_ns="cpu_ns", thread="thread")
    endings = host((kind >= Type.DONE) & (kind <= Type.TIMED_OUT))
    ended = write(endings, end_ns="boot_ns", end_cpu_ns="cpu_ns", peer="peer", seq="seq")
    operations["outcome"][ended] = kind[endings] - (Type.DONE - Outcome.DONE)
    begun = write(np.flatnonzero(kind == Type.DEVICE_BEGIN), issue_ns="boot_ns", begin_ns="boot_ns")
    operations["on_gpu"][begun] = True
    operations["end_ns"][begun], operations["outcome"][begun] = NEVER, Outcome.OPEN
    write(np.flatnonzero(kind == Type.DEVICE_WAIT), begin_ns="boot_ns")
    operations["outcome"][write(np.flatnonzero(kind == Type.DEVICE_END), end_ns="boot_ns")] = Outcome.DONE
    return np.asarray(rows[~found])


def _finish(operations: Table, notes: list[GroupNote]) -> Table:
    """Drop what makes no sense: the ring is written by the job, and may hold anything."""
    to_index = np.full(1 << 16, -1, np.int32)
    to_index[[note.id for note in notes]] = np.arange(len(notes))
    group = to_index[operations["group"]]
    members = np.array([len(note.ranks) for note in notes] + [0])[group]
    op, begin_ns, end_ns = operations["op"], operations["begin_ns"], operations["end_ns"]
    sound = (op > Op.NONE) & (op <= max(Op)) & (operations["peer"] < members) & (members > 0)
    sound &= (end_ns >= begin_ns) | (end_ns == NEVER)
    operations["group"] = group.astype(np.uint16)
    operations = Table(**{name: operations[name] for name in OPERATION_COLUMNS})
    return operations if sound.all() else operations.take(sound)


def _read_marks(rank: Rank, events: Array) -> None:
    def of(kind: Type) -> Array:
        return np.asarray(events[events["type"] == kind])

    # Collections do not nest, so each ending follows its beginning.
    gc = events[(events["type"] == Type.GC_BEGIN) | (events["type"] == Type.GC_END)]
    ends_ns = np.append(gc["boot_ns"][1:], rank.last_seen_ns)
    whole = (gc["type"] == Type.GC_BEGIN) & np.append(gc["type"][1:] == Type.GC_END, True)[: len(gc)]
    rank.collections = Spans.of(gc["boot_ns"][whole], ends_ns[: len(gc)][whole])
    tokens = of(Type.TOKEN)
    loads = _marks(of(Type.LOAD_BEGIN), of(Type.LOAD_END), tokens[:0])
    rank.loading = Spans.of(loads["start_ns"], np.where(loads["end_ns"] == NEVER, rank.last_seen_ns, loads["end_ns"]))
    if rank.source and len(endings := of(Type.EXIT)):
        rank.ending = Ending(int(endings["boot_ns"][0]), rank.source.labels.get(int(endings["note"][0])))
    rank.tokens = Table(time_ns=tokens["boot_ns"].copy(), size=tokens["size"].copy(), id=tokens["id"].copy())
    rank.requests = _marks(of(Type.REQUEST_BEGIN), of(Type.REQUEST_END), tokens)
    rank.steps = _marks(of(Type.STEP_BEGIN), of(Type.STEP_END), tokens[:0])
    rank.stages = _marks(of(Type.STAGE_BEGIN), of(Type.STAGE_END), tokens[:0])


def _marks(begins: Array, ends: Array, tokens: Array) -> Table:
    def first_with_same_id(events: Array, field: str) -> Array:
        ids, first = np.unique(events["id"], return_index=True)
        place = np.searchsorted(ids, begins["id"])
        found = np.append(ids.astype(np.int64), -1)[place] == begins["id"]
        return np.where(found, np.append(events[field][first].astype(np.int64), NEVER)[place], NEVER)

    columns = {name: begins[name].astype(np.int64) for name in ("size", "seq", "peer", "note")} | {
        "start_ns": begins["boot_ns"].copy(),
        "end_ns": first_with_same_id(ends, "boot_ns"),
        "tokens": first_with_same_id(ends, "size"),
        "first_token_ns": first_with_same_id(tokens, "boot_ns"),
    }
    return Table(**{name: columns[name] for name in MARK_COLUMNS})


def _add_unrecorded_ranks(job: Job, recording: Recording) -> None:
    """The others' groups name ranks of which nothing was collected. They may be the culprits."""
    seen = {number for rank in job.ranks for _, number in rank.groups}
    groups = {group: None for rank in job.ranks for group, _ in rank.groups}
    absent = sorted({number for group in groups for number in group.ranks} - seen)
    unrecorded = [node for node in recording.nodes.values() if not node.recorded]
    for number in absent:
        rank = Rank(number, unrecorded[0] if len(unrecorded) == 1 else None)
        rank.groups = [(group, number) for group in groups if number in group.ranks]
        job.ranks.append(rank)
    if absent:
        listed = ", ".join(map(str, absent[:8])) + (", ..." if len(absent) > 8 else "")
        recording.warnings.append(f"job {job.id} has no records of rank {listed}")
