"""The kernel's TCP sockets, through sock_diag(7). It needs no privilege, and sends nothing to the engine."""

import ctypes
import ipaddress
import os
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ..netlink import Netlink, attributes, unpack

_NETLINK_SOCK_DIAG = 4
_TCPDIAG_GETSOCK = 18  # unlike its successor, it lists IPv4 and IPv6 in one walk of the kernel's table
_INFO, _CGROUP_ID = 2, 21
_ESTABLISHED, _LISTEN = 1, 10
_CLONE_NEWNET = 0x40000000

_QUERY = struct.Struct("=BxxB48sII")  # family, extensions, socket id, states, unused
_MESSAGE = struct.Struct("=BBxx48s4xIIII")  # family, state, socket id, receive queue, send queue, uid, inode
_TCP_INFO = struct.Struct("=4xB39xI4xI12xI28xI16xQQ12xI16xQQ")


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Socket(NamedTuple):
    inode: int  # 0 until the process accepts it
    listening: bool
    uid: int
    family: int
    id: bytes  # struct inet_diag_sockid: both ports, both addresses, the interface and a cookie
    extras: bytes = b""

    @property
    def cgroup_id(self) -> int | None:
        """Of the process that made it. Kernels before 5.8 do not say."""
        packed = attributes(self.extras).get(_CGROUP_ID, b"")
        return int.from_bytes(packed, sys.byteorder) if packed else None

    @property
    def local(self) -> Endpoint:
        return self._endpoint(self.id[0:2], self.id[4:20])

    @property
    def remote(self) -> Endpoint:
        return self._endpoint(self.id[2:4], self.id[20:36])

    @property
    def local_port(self) -> int:
        return int.from_bytes(self.id[:2])

    def _endpoint(self, port: bytes, address: bytes) -> Endpoint:
        if self.family == socket.AF_INET:
            return Endpoint(socket.inet_ntoa(address[:4]), int.from_bytes(port))
        host = ipaddress.IPv6Address(address)
        return Endpoint(str(host.ipv4_mapped or host), int.from_bytes(port))


class Reading(NamedTuple):
    """The last fields of a CONNECTION record, in its order."""

    acked_bytes: int
    received_bytes: int
    send_queue_bytes: int
    receive_queue_bytes: int
    retransmits: int
    backoff: int
    rtt_us: int
    min_rtt_us: int
    busy_us: int
    receiver_limited_us: int
    since_sent_ms: int
    since_received_ms: int


class Diag:
    """The sockets of this network namespace, or of another process's. Raises OSError where that is not allowed."""

    def __init__(self, inside_pid: int | None = None) -> None:
        if inside_pid is None:
            self._netlink = Netlink(_NETLINK_SOCK_DIAG)
        else:
            # A socket stays in the namespace where it was made, and the thread that entered it ends here.
            with ThreadPoolExecutor(1) as thread:
                self._netlink = thread.submit(_open_netlink_inside, inside_pid).result()

    def sockets(self, *, connected: bool = True) -> list[Socket]:
        """Listening sockets, and connected ones, for which the kernel walks a table of 100,000 slots or more."""
        query = _QUERY.pack(0, 0, bytes(48), 1 << _LISTEN | connected << _ESTABLISHED, 0)
        found = []
        for answer in self._netlink.request(_TCPDIAG_GETSOCK, query, dump=True):
            family, state, socket_id, _, _, uid, inode = unpack(_MESSAGE, answer)
            found.append(Socket(inode, state == _LISTEN, uid, family, socket_id, answer[_MESSAGE.size :]))
        return found

    def read(self, connected: Socket) -> Reading | None:
        """It is looked up by its addresses, which walks nothing. None once it has been closed."""
        query = _QUERY.pack(connected.family, 1 << _INFO - 1, connected.id, 0, 0)
        try:
            (answer,) = self._netlink.request(_TCPDIAG_GETSOCK, query)
            _, _, _, unread, unacked, _, inode = unpack(_MESSAGE, answer)
            info = unpack(_TCP_INFO, attributes(answer[_MESSAGE.size :])[_INFO])
        except OSError:
            return None
        if inode != connected.inode:
            return None
        backoff, sent, heard, rtt, retransmits, acked, received, min_rtt, busy, limited = info
        return Reading(acked, received, unacked, unread, retransmits, backoff, rtt, min_rtt, busy, limited, sent, heard)

    def close(self) -> None:
        self._netlink.close()


class ProcTable:
    """What anybody may read of another namespace, in /proc/PID/net: addresses and queues, but no counters."""

    def __init__(self, pid: int) -> None:
        self._folder = Path(f"/proc/{pid}/net")
        self._readings: dict[bytes, Reading] = {}

    def sockets(self) -> list[Socket]:
        found, self._readings = [], {}
        for family, table in ((socket.AF_INET, self._folder / "tcp"), (socket.AF_INET6, self._folder / "tcp6")):
            for line in table.read_text().splitlines()[1:] if table.exists() else []:
                _, local, remote, state, queues, _, timeouts, uid, _, inode, *_ = line.split()
                if int(state, 16) in (_ESTABLISHED, _LISTEN):
                    socket_id = _socket_id(local, remote)
                    unacked, unread = (int(queue, 16) for queue in queues.split(":"))
                    backoff = min(int(timeouts, 16), 255)
                    self._readings[socket_id] = Reading(-1, -1, unacked, unread, 0, backoff, 0, 0, -1, -1, 0, 0)
                    found.append(Socket(int(inode), int(state, 16) == _LISTEN, int(uid), family, socket_id))
        return found

    def read(self, connected: Socket) -> Reading | None:
        """As it was when last listed."""
        return self._readings.get(connected.id)

    def close(self) -> None:
        pass


def _open_netlink_inside(pid: int) -> Netlink:
    with open(f"/proc/{pid}/ns/net", "rb") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return Netlink(_NETLINK_SOCK_DIAG)


def _socket_id(*endpoints: str) -> bytes:
    """From /proc's spelling, where an address is 32-bit words in the machine's byte order."""
    ports = addresses = b""
    for endpoint in endpoints:
        words, port = map(bytes.fromhex, endpoint.split(":"))
        ports += port
        addresses += b"".join(struct.pack("=I", *word) for word in struct.iter_unpack(">I", words)).ljust(16, b"\0")
    return ports + addresses
