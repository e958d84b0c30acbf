"""A simulated cluster that writes real segments, so that a cause can be planted exactly and at no cost in time.

A scenario changes what `Cluster` would otherwise do at given moments, in seconds from the start of the run.
"""

import random
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import starmap

import numpy as np

from stallscope.analysis.explanation import explain
from stallscope.core import records
from stallscope.core.notes import GroupNote, LabelNote, ProcessNote
from stallscope.core.records import Incident, Tier
from stallscope.core.segments import Head, SegmentEncoder
from stallscope.core.signals import Signal
from stallscope.tracer.events import EVENT, Op, Type

START_UNIX_NS = 1_800_000_000 * 10**9
NAMES = ("office", "cellar", "attic", "garage")
LABELS = {101: "ValueError", 102: "KeyboardInterrupt"}
TICK_S = 0.04
STATES = {"cpu": "R", "runnable": "R", "sleep": "S", "disk": "D", "stopped": "T", "gc": "R"}


@dataclass
class Machine:
    name: str
    boot_offset_ns: int
    wall_error_s: float = 0
    process: str = "100:1"
    recorded: bool = True
    gone_s: float = np.inf  # nothing of it is recorded after this
    exit_s: float | None = None
    work_s: float = 0.02
    slowdowns: list = field(default_factory=list)  # from, to, factor
    pauses: list = field(default_factory=list)  # at, length, one of STATES or "loader"
    signals: dict = field(default_factory=dict)  # (signal, device): value, or a function of time
    counters: dict = field(default_factory=dict)  # a PROCESS column: function of time
    incidents: list = field(default_factory=list)  # from, to, kind, subject
    queueing: list = field(default_factory=list)  # from, to, inbound delay, outbound delay
    interface: str | None = None  # by which it has a connection to each other rank
    events: list = field(default_factory=list)
    doing: list = field(default_factory=list)
    now_s: float = 0
    cpu_s: float = 0

    def boot_ns(self, time_s):
        return self.boot_offset_ns + round(time_s * 1e9)


def during(start_s, end_s, inside, outside):
    return lambda time_s: inside if start_s <= time_s < end_s else outside


def ramp(start_s, end_s, total):
    return lambda time_s: total * float(np.clip((time_s - start_s) / (end_s - start_s), 0, 1))


class Cluster:
    def __init__(self, size=3, seed=0, *, heartbeats=True, on_gpu=False):
        self.chance = random.Random(seed)
        self.machines = [Machine(name, self.chance.randrange(10**12, 10**15)) for name in NAMES[:size]]
        self.heartbeats, self.on_gpu = heartbeats, on_gpu
        self.slow_wire = []  # from, to, extra time for each transfer
        self.sizes = {}  # step: the size of its work, against the usual
        self.rests = {}  # step: how long rank 0 waits for a request before it
        self.sequence = defaultdict(int)
        for machine in self.machines:
            machine.signals = {
                (Signal.CPU_FREQUENCY, "policy0"): 3.9e9,
                (Signal.CPU_TEMPERATURE, "package"): 54,
                (Signal.LINK_UP, "eth0"): 1,
                (Signal.LINK_SPEED, "eth0"): 1e9,
                (Signal.SUSPENDS, "host"): 0,
            }

    def __getitem__(self, rank):
        return self.machines[rank]

    def event(self, rank, kind, *, id=0, op=Op.NONE, size=0, seq=0, peer=-1, note=1):
        machine = self[rank]
        fields = (
            machine.boot_ns(machine.now_s),
            round(machine.cpu_s * 1e9),
            size,
            id,
            seq,
            peer,
            0,
            7,
            note,
            kind,
            op,
            0,
        )
        if machine.now_s < machine.gone_s:
            machine.events.append(EVENT.pack(*fields))

    def compute(self, rank, scale=1):
        machine = self[rank]
        work_s = machine.work_s * scale * self.chance.gauss(1, 0.02)
        for _ in range(4):
            factor = max([f for start, end, f in machine.slowdowns if start <= machine.now_s < end], default=1)
            self.spend(rank, work_s / 4 * factor, "sleep" if self.on_gpu else "cpu")
            for pause in [pause for pause in machine.pauses if pause[0] <= machine.now_s]:
                machine.pauses.remove(pause)
                self.spend(rank, *pause[1:])

    def spend(self, rank, length_s, how):
        machine = self[rank]
        if how == "loader":
            self.event(rank, Type.LOAD_BEGIN, id=(number := len(machine.events)))
            self.spend(rank, length_s, "sleep")
            self.event(rank, Type.LOAD_END, id=number)
            return
        if how == "gc":
            self.event(rank, Type.GC_BEGIN)
        machine.doing.append((machine.now_s, machine.now_s + length_s, how))
        machine.now_s += length_s
        machine.cpu_s += length_s * (how in ("cpu", "gc"))
        if how == "gc":
            self.event(rank, Type.GC_END)

    def enter(self, rank, op, size=4096, peer=-1, note=1):
        seq = self.sequence[rank, op <= Op.IRECV and op, peer, note]
        self.sequence[rank, op <= Op.IRECV and op, peer, note] += 1
        fields = {"id": len(self[rank].events) + 1, "op": op, "size": size, "seq": seq, "peer": peer, "note": note}
        self.event(rank, Type.CALL, **fields)
        if self.on_gpu:
            self.event(rank, Type.DEVICE_BEGIN, **fields)
        return fields

    def meet(self, calls, ending=Type.DONE):
        """The ranks that have entered `calls` finish together."""
        ready_s = max(self[rank].now_s for rank in calls)
        extra_s = sum(extra for start, end, extra in self.slow_wire if start <= ready_s < end)
        for rank, fields in calls.items():
            self[rank].now_s = ready_s + 0.0005 * self.chance.uniform(1, 2) + extra_s
            self.event(rank, Type.DEVICE_END if self.on_gpu else ending, **fields)

    def all_reduce(self, scale=1, ranks=None, note=1):
        ranks = ranks or range(len(self.machines))
        for rank in ranks:
            self.compute(rank, scale)
        self.meet({rank: self.enter(rank, Op.ALL_REDUCE, 4096 * scale, note=note) for rank in ranks})

    def pipeline(self, scale=1):
        for rank in range(len(self.machines)):
            after = (rank + 1) % len(self.machines)
            self.compute(rank, scale)
            size = 4096 * scale if after else 8
            self.meet({rank: self.enter(rank, Op.SEND, size, after), after: self.enter(after, Op.RECV, size, rank)})

    def run(self, until_s=12, step=None):
        number = 0
        while self[0].now_s < until_s:
            self.spend(0, self.rests.get(number, 0), "sleep")
            (step or self.all_reduce)(self.sizes.get(number, 1))
            number += 1
        return self

    def write(self, folder, end_s=None, worlds=()):
        """`worlds` lists the members of each rebuilt group; its note ids go on from 2."""
        end_s = end_s or max(machine.now_s for machine in self.machines) + 0.1
        everybody = tuple(range(len(self.machines)))
        for rank, machine in enumerate(self.machines):
            if not machine.recorded:
                continue
            ticks_s = np.arange(self.chance.uniform(-TICK_S, 0), min(end_s, machine.gone_s), TICK_S).tolist()
            notes = [ProcessNote(100, "python", "traced"), *starmap(LabelNote, LABELS.items())] + [
                GroupNote(
                    index + 1, "job", f"world{index}", index, "0", everybody[: len(ranks)], ranks.index(rank), "gloo"
                )
                for index, ranks in enumerate([everybody, *worlds])
                if rank in ranks
            ]
            job, host = (
                SegmentEncoder(Head(uuid.uuid4().hex, machine.name, "boot", tier)) for tier in (Tier.JOB, Tier.HOST)
            )
            blocks = [
                job.opening,
                job.notes(machine.process, notes),
                job.rows(records.PROCESS, self._process(machine, ticks_s)),
            ]
            if machine.interface:
                blocks.append(job.rows(records.CONNECTION, self._connections(machine, ticks_s)))
            edges_ns = machine.boot_ns(0), machine.boot_ns(end_s)
            blocks.append(job.packed(records.EVENT, machine.process, b"".join(machine.events), *edges_ns))
            (folder / f"{rank}-job.seg").write_bytes(b"".join(blocks))
            blocks = [host.opening] + [host.rows(layout, rows) for layout, rows in self._host(machine, ticks_s) if rows]
            (folder / f"{rank}-host.seg").write_bytes(b"".join(blocks))
        return folder

    def explain(self, folder, **options):
        return explain([self.write(folder, **options)])

    def _process(self, machine, ticks_s):
        starts_s, ends_s, hows = (np.array(column) for column in zip(*machine.doing, strict=True))
        for time_s in (time_s for time_s in ticks_s if time_s < (machine.exit_s or np.inf)):
            spent_ns = np.clip(time_s - starts_s, 0, ends_s - starts_s) * 1e9
            cpu_ns, queued_ns = (int(spent_ns[np.isin(hows, kinds)].sum()) for kinds in (["cpu", "gc"], ["runnable"]))
            now = hows[(starts_s <= time_s) & (time_s < ends_s)]
            names = ("minor_faults", "major_faults", "storage_bytes", "throttled_ns")
            counters = [int(machine.counters.get(name, lambda _: 0)(time_s)) for name in names]
            state = ord(STATES[now[0]] if len(now) else "S")
            yield machine.boot_ns(time_s), machine.process, state, 0, cpu_ns, queued_ns, cpu_ns, queued_ns, *counters

    def _connections(self, machine, ticks_s):
        for count, time_s in enumerate(ticks_s):
            for peer in (peer for peer in self.machines if peer is not machine):
                ends = (f"10.0.0.{self.machines.index(end) + 1}:5000" for end in (machine, peer))
                yield machine.boot_ns(time_s), machine.process, *ends, machine.interface, 0, count, count, *[0] * 10

    def _host(self, machine, ticks_s):
        samples = []
        for (signal, device), value in machine.signals.items():
            values = [value(time_s) if callable(value) else value for time_s in ticks_s]
            if signal is Signal.CPU_FREQUENCY:
                values = [value * self.chance.gauss(1, 0.01) for value in values]
            samples += [
                (machine.boot_ns(time_s), signal.value, device, value, round(TICK_S * 1e9) * (before is not None))
                for time_s, value, before in zip(ticks_s, values, [None, *values], strict=False)
                if value != before
            ]
        yield records.SAMPLE, samples
        incidents = machine.incidents + [
            (machine.exit_s, machine.exit_s, Incident.PROCESS_EXIT, machine.process)
        ] * bool(machine.exit_s)
        yield (
            records.INCIDENT,
            [(machine.boot_ns(a), machine.boot_ns(b), kind.value, subject, 0) for a, b, kind, subject in incidents],
        )
        walls_ns = [(s, START_UNIX_NS + round(s * 1e9)) for s in (ticks_s[0], ticks_s[-1])]
        error_ns = round(machine.wall_error_s * 1e9)
        yield (
            records.WALL,
            [(machine.boot_ns(s), ns + error_ns, ns + error_ns * (not self.heartbeats)) for s, ns in walls_ns],
        )
        peers = [peer for peer in self.machines if peer is not machine and self.heartbeats]
        yield (
            records.EXCHANGE,
            [self._exchange(machine, peer, s) for peer in peers for s in ticks_s[::3] if s < peer.gone_s],
        )

    def _exchange(self, machine, peer, time_s):
        def leg_s(sender, receiver):
            queued_s = sum(out for start, end, _, out in sender.queueing if start <= time_s < end)
            queued_s += sum(into for start, end, into, _ in receiver.queueing if start <= time_s < end)
            return self.chance.uniform(50e-6, 90e-6) + queued_s

        there_s = time_s + leg_s(machine, peer)
        back_s = there_s + 1e-4 + leg_s(peer, machine)
        times_ns = machine.boot_ns(back_s), machine.boot_ns(time_s), peer.boot_ns(there_s), peer.boot_ns(there_s + 1e-4)
        return *times_ns, peer.name, "boot"
