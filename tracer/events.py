"""The events that a job writes into its ring. They reach the spool byte for byte, so this is a stored format."""

from __future__ import annotations

import enum
import struct

# In the order in which they are packed. `position` is last so that a reader can tell a finished record by it.
EVENT_FIELDS = (
    ("boot_ns", "q"),
    ("cpu_ns", "q"),  # CPU time of `thread`, or NOT_KNOWN
    ("size", "q"),
    ("id", "I"),  # joins the events of one operation or mark; counts up within the process, and wraps
    ("seq", "I"),
    ("peer", "i"),
    ("tag", "i"),
    ("thread", "I"),  # native id, as the job sees it
    ("note", "H"),  # id of a group or label note; 0 for none
    ("type", "B"),
    ("op", "B"),
    ("position", "I"),  # the ring's own bookkeeping
)
EVENT = struct.Struct("<" + "".join(code for _, code in EVENT_FIELDS))
NOT_KNOWN = -1
CPU_ERROR_NS = 100_000
"""How far `cpu_ns` can be too high: reading it is a system call, so for this long a thread is taken to be running."""


class Type(enum.IntEnum):
    """What happened. Values are stored: never reuse one.

    An operation is CALL then an ending, or ISSUE, then WAIT and an ending if somebody waits for it. Each of its
    events repeats `op`, `note` (its group), `size` (bytes), `tag`, `peer` and `seq`, and the last one to be written
    holds: a receive from any source learns its peer and sequence only when it ends. `peer` is a rank within the
    group, or NOT_KNOWN. `seq` counts from 0: a group's collectives, or the messages of one direction, peer and tag.
    """

    CALL = 1  # an operation starts, and the thread blocks on it
    ISSUE = 2  # an operation starts, and the thread goes on
    WAIT = 3  # the thread blocks on an issued operation
    DONE = 4
    FAILED = 5
    TIMED_OUT = 6
    DEVICE_BEGIN = 7  # written late: `boot_ns` is when the GPU's stream reached the operation
    DEVICE_END = 8  # and when it got past it
    DEVICE_WAIT = 9  # between the two, for an issued operation: when the stream had nothing else left to do

    GC_BEGIN = 16  # `seq` is the generation
    GC_END = 17  # `size` is the number of objects collected
    LOAD_BEGIN = 18  # the thread asks a DataLoader for a batch, or starts its workers
    LOAD_END = 19
    EXIT = 20  # the interpreter begins to shut down; `note` is a label with the class of an uncaught exception

    REQUEST_BEGIN = 32  # `size` is the prompt's tokens, or NOT_KNOWN; `seq` numbers the request within the job
    TOKEN = 33  # `size` is the number of tokens that came out
    REQUEST_END = 34  # `size` is the output's tokens, or NOT_KNOWN; `tag` is 1 if it failed
    STEP_BEGIN = 35  # `seq` is the step's number; `size` is its tokens, or NOT_KNOWN
    STEP_END = 36
    STAGE_BEGIN = 37  # `peer` is the stage, `seq` the micro-batch, `size` the queue's depth; `note` is a label
    STAGE_END = 38
    CONTEXT = 39  # the caller's span, for mark `id`: trace id in `cpu_ns` and `size`, span id in `seq` and `tag`


class Op(enum.IntEnum):
    """Operations; the lower-case name is torch's public one. Values are stored: never reuse one."""

    NONE = 0
    SEND = 1
    RECV = 2
    ISEND = 3
    IRECV = 4
    ALL_REDUCE = 5
    BROADCAST = 6
    REDUCE = 7
    ALL_GATHER = 8
    ALL_GATHER_INTO_TENSOR = 9
    GATHER = 10
    SCATTER = 11
    REDUCE_SCATTER = 12
    REDUCE_SCATTER_TENSOR = 13
    ALL_TO_ALL = 14
    ALL_TO_ALL_SINGLE = 15
    BARRIER = 16
    MONITORED_BARRIER = 17
