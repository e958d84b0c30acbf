"""The kinds of fixed-width record that spools and recordings hold. Every time is the node's own boot clock."""

import enum
import struct
from dataclasses import dataclass
from functools import cached_property

from stallscope.tracer.events import EVENT_FIELDS

NAME = "name"
"""Field code for a string, stored as a 32-bit index into the segment's name table."""


class Tier(enum.StrEnum):
    """Each tier has its own segments and its own share of the spool, so a busy job cannot evict the host's past."""

    HOST = "host"
    JOB = "job"


@dataclass(frozen=True, eq=False)
class Layout:
    """One kind of record. The first field is its time."""

    kind: int
    name: str
    tier: Tier
    fields: tuple[tuple[str, str], ...]

    @cached_property
    def struct(self) -> struct.Struct:
        return struct.Struct("<" + "".join("I" if code == NAME else code for _, code in self.fields))

    @cached_property
    def name_columns(self) -> tuple[int, ...]:
        return tuple(column for column, (_, code) in enumerate(self.fields) if code == NAME)


KEYFRAME_NS = 60_000_000_000
"""A sample is stored when its value changes, and again this often, so a reader need look back only this far."""

SAMPLE = Layout(
    16,
    "samples",
    Tier.HOST,
    (
        ("boot_ns", "q"),
        ("signal", NAME),  # see signals.py
        ("device", NAME),
        ("value", "d"),  # NaN once it can no longer be read
        ("window_ns", "q"),  # since the reading before, stored or not: a change happened within it; 0 for the first
    ),
)

INCIDENT = Layout(
    17,
    "incidents",
    Tier.HOST,
    (("boot_ns", "q"), ("end_boot_ns", "q"), ("kind", NAME), ("subject", NAME), ("value", "d")),
)


class Incident(enum.StrEnum):
    """The `kind` of an INCIDENT. An instant has `end_boot_ns` equal to `boot_ns`."""

    AGENT_START = "agent.start"
    AGENT_STOP = "agent.stop"
    AGENT_GAP = "agent.gap"  # the agent did not run, and nothing says that the node slept
    PART_CRASHED = "agent.crash"  # the part `subject` records nothing more until the agent starts again
    DROPPED = "dropped"  # `value` records of `subject` (a source, or a layout's name) were lost
    FAULT = "fault"  # the agent met trouble and went on; `subject` says what
    PROBE_STATE = "probe.state"  # `subject` is "<probe>=<state>"
    SLEEP_ANNOUNCED = "sleep.announced"
    SLEEP = "sleep"  # `subject` is s3, s2idle, hibernate, aborted or unknown; the boot clock may miss some of it
    VM_PAUSE = "vm.pause"  # the peers' clocks went on for `value` ns that this node's did not
    REBOOT = "reboot"  # the boot id is not the one that the agent last ran under
    WALL_STEP = "wall.step"  # the wall clock was set by `value` ns
    PEER_SILENT = "peer.silent"  # no heartbeat from `subject` since `boot_ns`; written as soon as it is noticed
    PEER_GAP = "peer.gap"  # the whole silence of `subject`, once over; `value` heartbeats were lost on the way
    PEER_SLEEPING = "peer.sleeping"  # `subject` said that it is about to sleep
    PEER_LEAVING = "peer.leaving"  # `subject` said that its agent is stopping
    PEER_ROUTE = "peer.route"  # `subject` is "<peer>=<interface>"; repeated every KEYFRAME_NS
    PROCESS_EXIT = "process.exit"  # `subject` is a source


EXCHANGE = Layout(
    18,
    "exchanges",
    Tier.HOST,
    (
        # One heartbeat each way. The two need not be request and answer: each leg bounds the offset from one side.
        ("received_boot_ns", "q"),
        ("sent_boot_ns", "q"),
        ("peer_received_boot_ns", "q"),
        ("peer_sent_boot_ns", "q"),
        ("peer", NAME),
        ("peer_boot_id", NAME),
    ),
)

WALL = Layout(
    19,
    "walls",
    Tier.HOST,
    (
        ("boot_ns", "q"),
        ("wall_unix_ns", "q"),
        ("cluster_unix_ns", "q"),  # what the agent took cluster time to be at that moment
    ),
)

EVENT = Layout(32, "events", Tier.JOB, EVENT_FIELDS)
"""Copied from a ring in bulk, and untrusted. The block's header names the source."""

PROCESS = Layout(
    33,
    "processes",
    Tier.JOB,
    (
        # Counters are running totals, and -1 where they cannot be read.
        ("boot_ns", "q"),
        ("source", NAME),
        ("state", "B"),  # the lead thread's letter from /proc; "F" if the cgroup is frozen
        ("cpu", "h"),  # where the lead thread last ran
        ("cpu_ns", "q"),  # all threads, on a CPU
        ("runqueue_ns", "q"),  # all threads, runnable and waiting for one
        ("lead_cpu_ns", "q"),  # the lead thread issues the operations, or else is the busiest
        ("lead_runqueue_ns", "q"),
        ("minor_faults", "q"),
        ("major_faults", "q"),
        ("storage_bytes", "q"),  # read from and written to block devices
        ("throttled_ns", "q"),  # the cgroup's time held back by its CPU quota
    ),
)

CONNECTION = Layout(
    34,
    "connections",
    Tier.JOB,
    (
        # A followed process's TCP connection, from tcp_info. Stored when it has changed, or has data queued.
        # Counters are -1 where they cannot be read.
        ("boot_ns", "q"),
        ("source", NAME),
        ("local", NAME),  # host:port
        ("remote", NAME),
        ("interface", NAME),  # that the route to `remote` leaves by
        ("accepted", "B"),  # 1 if the other end dialled
        ("acked_bytes", "q"),
        ("received_bytes", "q"),
        ("send_queue_bytes", "I"),  # written by the process, and not yet acknowledged
        ("receive_queue_bytes", "I"),  # arrived, and not yet read by the process
        ("retransmits", "I"),
        ("backoff", "B"),
        ("rtt_us", "I"),
        ("min_rtt_us", "I"),
        ("busy_us", "q"),
        ("receiver_limited_us", "q"),
        ("since_sent_ms", "I"),
        ("since_received_ms", "I"),
    ),
)

LAYOUTS = {layout.kind: layout for layout in (SAMPLE, INCIDENT, EXCHANGE, WALL, EVENT, PROCESS, CONNECTION)}
