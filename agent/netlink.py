"""Questions to the kernel over netlink. pyroute2 would do, but importing any part of it costs 20 MiB."""

import errno
import os
import socket
import struct
from typing import Any, NoReturn

_HEADER = struct.Struct("=IHHII")  # length, kind, flags, sequence, port
_ATTRIBUTE = struct.Struct("=HH")  # length, kind
_CODE, _FAMILY = struct.Struct("=i"), struct.Struct("=H")
_REQUEST, _ACKNOWLEDGE, _DUMP = 0x1, 0x4, 0x300
_ERROR, _DONE = 2, 3
_GENERIC, _CONTROLLER, _GET_FAMILY, _FAMILY_ID, _FAMILY_NAME = 16, 16, 3, 1, 2
NESTED = 0x8000


def attribute(kind: int, data: bytes) -> bytes:
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(data), kind) + data + bytes(-len(data) % 4)


class Attributes(dict[int, bytes]):
    """One that an answer lacks, as an older kernel's may, is an OSError like any other refusal."""

    def __missing__(self, kind: int) -> NoReturn:
        raise _malformed()


def attributes(data: bytes) -> Attributes:
    found, offset = Attributes(), 0
    while offset + _ATTRIBUTE.size <= len(data):
        length, kind = _ATTRIBUTE.unpack_from(data, offset)
        if length < _ATTRIBUTE.size:
            break
        found[kind & ~NESTED] = data[offset + _ATTRIBUTE.size : offset + length]
        offset += length + -length % 4
    return found


def unpack(layout: struct.Struct, data: bytes, offset: int = 0) -> tuple[Any, ...]:
    """Raises OSError if the answer is too short."""
    try:
        return layout.unpack_from(data, offset)
    except struct.error:
        raise _malformed() from None


def _malformed() -> OSError:
    return OSError(errno.EBADMSG, "the kernel's answer lacks a part, or is malformed")


def _open(protocol: int) -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)


class Netlink:
    """One socket, for one thread at a time."""

    def __init__(self, protocol: int) -> None:
        self._socket = _open(protocol)
        self._sequence = 0

    def request(self, kind: int, payload: bytes, *, dump: bool = False) -> list[bytes]:
        """The payloads of the answer, which has just one unless it is a dump. Raises OSError if the kernel refuses."""
        self._send([(kind, _DUMP if dump else 0, payload)])
        return self._receive(dump)

    def order(self, *messages: tuple[int, int, bytes], acknowledged: int = -1) -> None:
        """Send kinds, flags and payloads that change something, and wait for the kernel's word on one of them."""
        chosen = acknowledged % len(messages)
        self._send(
            [(kind, flags | _ACKNOWLEDGE * (n == chosen), data) for n, (kind, flags, data) in enumerate(messages)]
        )
        self._receive(dump=True)

    def _send(self, messages: list[tuple[int, int, bytes]]) -> None:
        self._sequence = (self._sequence + 1) & 0xFFFFFFFF
        self._socket.send(
            b"".join(
                _HEADER.pack(_HEADER.size + len(payload), kind, _REQUEST | flags, self._sequence, 0) + payload
                for kind, flags, payload in messages
            )
        )

    def _receive(self, dump: bool) -> list[bytes]:
        payloads: list[bytes] = []
        while True:
            data, offset = self._socket.recv(1 << 16), 0
            while offset < len(data):
                length, answer_kind, _, sequence, _ = unpack(_HEADER, data, offset)
                if not _HEADER.size <= length <= len(data) - offset:
                    raise _malformed()
                body = data[offset + _HEADER.size : offset + length]
                offset += length + -length % 4
                if sequence != self._sequence:
                    continue
                if answer_kind in (_ERROR, _DONE):
                    if code := abs(unpack(_CODE, body)[0]) % (1 << 31):
                        raise OSError(code, os.strerror(code))
                    if not dump:
                        raise _malformed()
                    return payloads
                payloads.append(body)
                if not dump:
                    return payloads

    def close(self) -> None:
        self._socket.close()


class GenericNetlink(Netlink):
    """One family, such as ethtool or nl80211. Raises FileNotFoundError if the kernel lacks it."""

    def __init__(self, family: str) -> None:
        super().__init__(_GENERIC)
        self._family = _CONTROLLER
        try:
            answer = self.ask(_GET_FAMILY, attribute(_FAMILY_NAME, family.encode() + b"\0"))
            (self._family,) = unpack(_FAMILY, answer[_FAMILY_ID])
        except OSError:
            self.close()
            raise

    def ask(self, command: int, arguments: bytes) -> Attributes:
        (answer,) = self.request(self._family, bytes([command, 1, 0, 0]) + arguments)
        return attributes(answer[4:])

    def tell(self, command: int, arguments: bytes) -> None:
        self.order((self._family, 0, bytes([command, 1, 0, 0]) + arguments))
