"""How the agent reaches the privileged part: a Unix socket, and one line of JSON each way."""

import socket
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from stallscope.core.control.power_messages import Begin, Describe, Follow, Hold
from stallscope.core.errors import InputError
from stallscope.tracer.channel import socket_address

SOCKET_NAME = "power.sock"
MAX_BYTES = 1 << 20

_Answer = TypeVar("_Answer")
_Interface = Annotated[str, msgspec.Meta(pattern=r"\A[^/\0]{1,64}\Z")]  # it becomes part of a path


class Energy(msgspec.Struct, tag=True):
    """Answered with each RAPL zone's counter in microjoules, by the name of its folder."""


class Reclaim(msgspec.Struct, tag=True):
    """A policy has been applied anew. Answered with null."""


class Order(msgspec.Struct):
    request: Describe | Begin | Follow | Hold | Energy | Reclaim
    via: tuple[_Interface, ...] = ()  # the interfaces that reach the peers
    busy: bool = False  # while this hold lasts, no other may bounce a link


class Reply(msgspec.Struct):
    answer: msgspec.Raw = msgspec.Raw(b"null")
    refusal: str | None = None


def send_order(folder: Path, order: Order, answer: type[_Answer], timeout_s: float = 10.0) -> _Answer:
    """Raises InputError for a refusal, and OSError if the privileged part does not answer."""
    with socket.socket(socket.AF_UNIX) as connection, socket_address(folder, SOCKET_NAME) as address:
        connection.settimeout(timeout_s)
        connection.connect(address)
        connection.sendall(msgspec.json.encode(order) + b"\n")
        with connection.makefile("rb") as lines:
            line = lines.readline(MAX_BYTES)
    if not line.endswith(b"\n"):
        raise ConnectionResetError(0, "it hung up")
    reply = msgspec.json.decode(line, type=Reply)
    if reply.refusal:
        raise InputError(reply.refusal)
    return msgspec.json.decode(reply.answer, type=answer)
