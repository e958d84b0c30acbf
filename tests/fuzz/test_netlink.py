"""Answers that no kernel gives, over a socket pair. Each gives a value or an OSError, as a refusal does."""

import contextlib
import socket
import struct
from contextlib import closing

import pytest

from stallscope.agent import netlink
from stallscope.agent.engines.sockets import Diag, Socket
from stallscope.agent.netlink import GenericNetlink, attribute, attributes
from stallscope.agent.routes import interface_towards
from support.fuzzing import damaged_bytes, for_seeds

OWN = Socket(7, False, 0, socket.AF_INET, bytes(48))
SOCKET = struct.pack("=BBxx48s4xIIII", socket.AF_INET, 1, bytes(48), 0, 0, 0, 7)
EXTRAS = attribute(2, bytes(232)) + attribute(21, struct.pack("=Q", 5))


def message(kind, payload):
    return struct.pack("=IHHII", 16 + len(payload), kind, 0, 1, 0) + payload


def sockets():
    with closing(Diag()) as diag:
        return [(str(each.local), each.cgroup_id) for each in diag.sockets()]


def reading():
    with closing(Diag()) as diag:
        return diag.read(OWN) is not None


def family():
    GenericNetlink("ethtool").close()
    return True


CASES = [
    (sockets, message(18, SOCKET + EXTRAS) * 2 + message(3, bytes(4)), [("0.0.0.0:0", 5)] * 2),
    (reading, message(18, SOCKET + EXTRAS), True),
    (family, message(16, bytes(4) + attribute(1, b"\x15\0")), True),
    (lambda: interface_towards("127.0.0.1"), message(24, bytes(12) + attribute(4, struct.pack("=I", 1))), "lo"),
]


@pytest.mark.parametrize(("ask", "whole", "expected"), CASES, ids=["sockets", "reading", "family", "route"])
def test_a_damaged_answer_is_an_os_error(monkeypatch, ask, whole, expected):
    def answered(answer):
        ours, kernel = socket.socketpair(type=socket.SOCK_DGRAM)
        with ours, kernel:
            ours.setblocking(False)
            kernel.send(answer)
            monkeypatch.setattr(netlink, "_open", lambda protocol: ours)
            return ask()

    def trial(chance):
        with contextlib.suppress(OSError):
            answered(damaged_bytes(chance, whole, chance.choice((1, 2, 4))))

    assert answered(whole) == expected
    for_seeds(1500, trial)


def test_attributes_come_back():
    def trial(chance):
        written = {kind: chance.randbytes(chance.randrange(9)) for kind in chance.sample(range(1 << 14), 5)}
        assert attributes(b"".join(attribute(*each) for each in written.items())) == written

    for_seeds(100, trial)
