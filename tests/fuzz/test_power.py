"""Damaged orders and journals of the privileged part, on a stand-in /sys."""

import contextlib
import json
import socket

import msgspec
import pytest

from stallscope.agent.clock import Clock
from stallscope.agent.power.heat import Heat
from stallscope.agent.power.journal import Journal
from stallscope.agent.power.leases import Leases
from stallscope.agent.power.server import _Server
from stallscope.agent.power.settings import Settings
from stallscope.agent.power.wire import Energy, Order, Reclaim, Reply
from stallscope.core.config import Config
from stallscope.core.control.power_messages import HOLDS, Begin, Change, Describe, Follow, Hold, Operation
from stallscope.core.errors import InputError
from support.fuzzing import damaged_bytes, damaged_value, for_seeds
from support.power import StandInMachine

# Not a network cut, which is real even on a stand-in.
ALLOWED = frozenset({*HOLDS, Operation.CPU_CAP})
CHANGES = (
    Change(Operation.CPU_FLOOR, 0.5),
    Change(Operation.CPU_LATENCY, 20.0),
    Change(Operation.EEE_OFF, None, "eth0"),
)
HOLD = Hold("job", "a job", (*CHANGES, Change(Operation.CPU_GOVERNOR), Change(Operation.GPU_FLOOR)), 3.0)
REQUESTS = (HOLD, HOLD, Begin(Change(Operation.CPU_CAP, 0.5), 1.0), Follow("hold:job"), Describe(), Energy(), Reclaim())


@pytest.fixture
def machine(tmp_path):
    return StandInMachine(tmp_path / "sys")


def leases_of(machine):
    return Leases(Settings(Journal(machine.root.parent), machine.root), Heat(machine.root), ALLOWED, Clock().boot_ns)


def test_any_order_is_answered_and_all_is_put_back(machine, tmp_path):
    leases = leases_of(machine)
    server = _Server(tmp_path / "socket", Config(state_dir=tmp_path, sysfs=machine.root), leases)

    def ask(line):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.sendall(line + b"\n")
            server.finish_request(theirs, None)
            return msgspec.json.decode(ours.recv(1 << 20), type=Reply)

    def trial(chance):
        for request in chance.choices(REQUESTS, k=3):
            order = msgspec.to_builtins(Order(request, ("eth0",)))
            if chance.random() < 0.3:
                ask(damaged_bytes(chance, json.dumps(order).encode()))
            else:
                ask(json.dumps(damaged_value(chance, order)).encode())
        with leases.news:
            leases.end_all()
        assert machine.changed() == {}

    with server:
        assert ask(msgspec.json.encode(Order(HOLD))).refusal is None
        assert machine.changed()
        assert ask(b'{"request": {"type": "Describe"}, "other": ' + b"[" * 50_000).refusal
        for_seeds(100, trial)


def test_a_damaged_journal_is_restored_from_or_named(machine, tmp_path):
    leases = leases_of(machine)
    with leases.news:
        leases.hold(HOLD, ("eth0",), False)
    held, (path,) = machine.changed(), tmp_path.glob("journal-*.json")
    whole = json.loads(path.read_text())
    # It stays last and whole, so that no damage can turn the restore to another tree.
    tree = f', "sysfs": {json.dumps(whole.pop("sysfs"))}}}'.encode()

    def restore(content):
        for name, value in held.items():
            machine[name] = value
        path.write_bytes(content[:-1] + tree)
        Settings(Journal(tmp_path), machine.root)

    def trial(chance):
        with contextlib.suppress(InputError):
            if chance.random() < 0.3:
                restore(damaged_bytes(chance, json.dumps(whole).encode()))
            else:
                restore(json.dumps(damaged_value(chance, whole)).encode())

    restore(json.dumps(whole).encode())
    assert (len(held), machine.changed()) == (5, {})
    for_seeds(100, trial)
