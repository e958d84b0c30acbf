"""Two nodes on a made-up wire and clock. One has the key, and says odd things: a later version, or one with a bug."""

import ipaddress
import math
import os
import socket
from types import SimpleNamespace

import msgspec
import pytest

from stallscope.agent import peers_mesh
from stallscope.agent.heartbeat import PREFIX, TAG_BYTES, Seal
from stallscope.agent.heartbeat_socket import Arrival
from stallscope.agent.node import Node
from stallscope.agent.peers import Peers
from stallscope.agent.peers_addresses import socket_address
from stallscope.agent.spool import Spool
from stallscope.core.config import Config
from stallscope.core.control import control_pb2 as api
from stallscope.core.control.credentials import create_key_file
from support.fuzzing import damaged_bytes, damaged_value, for_seeds


class Wire:
    """In place of HeartbeatSocket. Nothing is sent, but a socket must take each address without a look-up."""

    family, port = socket.AF_INET6, 7471

    def __init__(self, listen, clock):
        self.sent, self.arrivals = [], []

    def send(self, datagram, address):
        host, port, _, scope = socket_address(address, self.family)
        assert (ipaddress.ip_address(host).version, 0 <= port < 1 << 16, 0 <= scope < 1 << 32) == (6, True, True)
        self.sent.append(datagram)

    def read(self):
        arrivals, self.arrivals = self.arrivals, []
        return {}, arrivals


@pytest.fixture
def pair(tmp_path, monkeypatch):
    monkeypatch.setattr(peers_mesh, "HeartbeatSocket", Wire)
    seal = Seal(create_key_file(tmp_path / "key").heartbeat_key)
    clock = SimpleNamespace(now_ns=10**12, boot_id="boot")
    clock.boot_ns = clock.monotonic_ns = lambda: clock.now_ns
    clock.wall_unix_ns = lambda: clock.now_ns + 18 * 10**17

    def join(name, *peer):
        config = Config(state_dir=tmp_path, node=name, listen="[::1]:7471", peer=peer, key_file=tmp_path / "key")
        peers = Peers(Node(config, clock, Spool(config, clock)))
        for seed in peers.mesh.members.seeds:
            seed.addresses, seed.resolve = [("::1", 7471)], lambda family: None
        return peers

    def talk(beats, alter):
        """Returns attic, once it has heard `beats` of office's."""
        attic, office = join("attic"), join("office", "[::1]:7471")
        for _ in range(beats):
            for sender, receiver in ((office, attic), (attic, office)):
                clock.now_ns += 50_000_000
                sender.mesh.step()
                while sender.mesh._socket.sent:
                    datagram = sender.mesh._socket.sent.pop(0)
                    datagram = alter(datagram, seal) if sender is office else datagram
                    receiver.mesh._socket.arrivals.append(Arrival(datagram, ("::1", 7471), clock.now_ns + 10**5, True))
            usable(attic)
        for peers in (attic, office):
            os.close(peers.mesh._wake_fd)
        return attic

    return talk


def usable(peers):
    msgspec.json.encode(peers.status())
    for advice in peers.advice():
        api.NodeAdvice(age_ns=advice.age_ns)
        assert advice.slowdown is None or 0 <= advice.slowdown < math.inf
    assert -(2**63) <= peers.status()["clock"]["cluster_unix_ns"] < 2**63


def test_the_pair_meets_when_nothing_is_damaged(pair):
    status = pair(25, lambda datagram, seal: datagram).status()
    assert [(peer["name"], peer["state"]) for peer in status["peers"]] == [("office", "ready")]
    assert status["peers"][0]["clock_offset_ns"] is not None
    assert not any(status["refused_datagrams"].values())


def test_a_later_version_is_named(pair):
    status = pair(2, lambda datagram, seal: seal.wrap(b"anything", b"STL\x02")).status()
    assert (status["peers"], status["refused_datagrams"]["other_version"]) == ([], 1)


def test_no_heartbeat_stops_the_agent(pair):
    def trial(chance):
        def alter(datagram, seal):
            body = datagram[len(PREFIX) : -TAG_BYTES]
            if (how := chance.random()) < 0.6:
                return datagram
            if how < 0.68:
                return seal.wrap(damaged_bytes(chance, body))
            fields = msgspec.msgpack.decode(body)
            fields[4][4:8], fields[-1] = [2.0, 0.5, 0.5, 0.5], ["cellar", ["::1", 7472]]
            if chance.random() < 0.5:
                place = chance.choice((4, 5, 5, -1))
                fields[place] = damaged_value(chance, fields[place])
            else:
                fields = damaged_value(chance, fields)
            return seal.wrap(msgspec.msgpack.encode(fields))

        pair(25, alter)

    for_seeds(60, trial)
