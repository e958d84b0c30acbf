"""The datagram that agents exchange, and its authentication."""

import functools
import hashlib
import hmac
import ipaddress
import math
from typing import Annotated

import msgspec

from stallscope.core.control.states import NodeState

TAG_BYTES = 16
MAX_BYTES = 1200
PREFIX = b"STL\x01"  # its last byte is the version

Address = tuple[str, int]
"""An IP address and a port."""

# Far beyond what any clock shows, and near enough that their sums still fit into a record.
_BootNs = Annotated[int, msgspec.Meta(ge=-(1 << 60), le=1 << 60)]
_UnixNs = Annotated[int, msgspec.Meta(ge=-(1 << 62), le=1 << 62)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]


class Standing(msgspec.Struct, frozen=True, order=True, array_like=True):
    """A node's claim to be the one that cluster time comes from. The least wins."""

    tier: int
    since_unix_ns: _UnixNs
    session: int


class TimeClaim(msgspec.Struct, frozen=True, array_like=True):
    """The sender's cluster time, as a line over its boot clock, and whom it has that from."""

    reference: Standing
    hops: _Count
    boot_ns: _BootNs
    offset_ns: _UnixNs
    error_ns: _Count
    drift: Annotated[float, msgspec.Meta(ge=-0.1, le=0.1)]


class Condition(msgspec.Struct, frozen=True, array_like=True):
    """How a node says that it is doing. None is unknown."""

    active: bool = False
    sleeping: bool = False
    warming_up: bool = False
    leaving: bool = False
    slowdown: float | None = None
    serving_pressure: float | None = None
    network_pressure: float | None = None
    storage_pressure: float | None = None
    wake_address: str | None = None  # of an adapter with Wake-on-LAN armed

    def __post_init__(self) -> None:
        """A figure that makes no sense is unknown. It is no reason to count the node as lost."""
        for name in ("slowdown", "serving_pressure", "network_pressure", "storage_pressure"):
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                msgspec.structs.force_setattr(self, name, None)

    @property
    def slowed(self) -> bool:
        return self.slowdown is not None and self.slowdown > 1

    def state(self, *, silent: bool = False) -> NodeState:
        if self.sleeping:
            return NodeState.ASLEEP if silent else NodeState.ABOUT_TO_SLEEP
        if silent or self.leaving:
            return NodeState.LOST
        if self.warming_up:
            return NodeState.WARMING_UP
        return NodeState.SLOWED if self.slowed else NodeState.READY


class Heartbeat(msgspec.Struct, array_like=True, kw_only=True):
    """Times are on the sender's boot clock, but for `echo_id`. Later versions may add fields at the end."""

    node: str
    boot_id: str
    session: int  # random, and new at each start of the agent
    id: _BootNs  # the time just before sending, which never repeats within a session
    condition: Condition
    time: TimeClaim
    # The last heartbeat that came from the receiver. That it is recent proves that this one is no replay.
    echo_session: int = 0
    echo_id: _BootNs = 0
    echo_received_ns: _BootNs = 0
    # The heartbeat before this one to the same receiver: its kernel stamp exists only once it has left.
    previous_id: _BootNs = 0
    previous_sent_ns: _BootNs = 0
    count: _Count = 0  # of heartbeats to this receiver; 0 in greetings and their answers
    period_ns: _Count = 0  # the next comes within this
    link_naps: bool = False
    turn: _Count = 0  # 1 answers a greeting, and 2 answers that
    introduces: tuple[str, Address] | None = None

    def __post_init__(self) -> None:
        if self.introduces and not _is_address(self.introduces[1]):
            self.introduces = None


@functools.lru_cache(maxsize=256)
def _is_address(address: Address) -> bool:
    """As `plain_address` writes it. A name would be looked up, and hold up the heartbeats."""
    host, port = address
    try:
        ipaddress.ip_address(host)
        return 0 < port < 1 << 16 and 0 <= int(host.partition("%")[2] or 0) < 1 << 32
    except ValueError:
        return False


class Refused(Exception):
    """Its one argument is the reason, under which the datagram is counted."""


class Seal:
    """Turns heartbeats into datagrams and back. Nothing is parsed before it is authenticated."""

    def __init__(self, key: bytes) -> None:
        self._keyed = hashlib.blake2b(key=key, digest_size=TAG_BYTES)
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(Heartbeat).decode

    def close(self, heartbeat: Heartbeat) -> bytes:
        return self.wrap(self._encode(heartbeat))

    def wrap(self, packed: bytes, prefix: bytes = PREFIX) -> bytes:
        body = prefix + packed
        return body + self._tag(body)

    def open(self, datagram: bytes) -> Heartbeat:
        body = datagram[:-TAG_BYTES]
        if not body.startswith(PREFIX[:-1]):
            raise Refused("malformed")
        if not hmac.compare_digest(self._tag(body), datagram[-TAG_BYTES:]):
            raise Refused("wrong_key")
        if not body.startswith(PREFIX):
            raise Refused("other_version")
        try:
            return self._decode(body[len(PREFIX) :])
        except (ValueError, RecursionError):
            raise Refused("malformed") from None

    def _tag(self, body: bytes) -> bytes:
        digest = self._keyed.copy()
        digest.update(body)
        return digest.digest()
