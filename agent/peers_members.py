"""Who is in the cluster: finding peers, and telling their heartbeats from forged, replayed and stray datagrams.

A run of an agent is let in once it echoes a heartbeat that we sent a moment ago, which no recording can do. Until
then it is only answered, so that it has one to echo. After that, each heartbeat must be newer than the last.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from .heartbeat import Address, Heartbeat, Refused, Seal
from .heartbeat_socket import Arrival, HeartbeatSocket
from .node import Node
from .peers_addresses import Seed, format_address, parse_address, plain_address
from .peers_link import SILENCE_NS, Absence, Peer

_FRESH_NS = 5_000_000_000
_GREETING_PERIOD_NS = 1_000_000_000
_RESOLVE_PERIOD_NS = 5_000_000_000
_REFUSALS = {
    "wrong_key": "ignored a heartbeat from {} that was not made with this key: do both nodes have the same key file?",
    "replayed": "ignored a heartbeat from {} that was replayed, or overtaken by a later one",
    "other_version": "ignored a heartbeat from {}, which runs another version of stallscope: upgrade the older one",
    "malformed": "ignored a malformed datagram from {}",
}


@dataclass
class Rumour:
    """A node that a peer hears, and we do not."""

    address: Address
    since_ns: int
    greeted_ns: int


class Members:
    def __init__(
        self, node: Node, session: int, seal: Seal, socket: HeartbeatSocket, compose: Callable[[], Heartbeat]
    ) -> None:
        self._node, self._session, self._seal, self._socket, self._compose = node, session, seal, socket, compose
        default_port = socket.port if node.config.listen else None
        self.seeds = [
            Seed(text, *parse_address(text, "--peer", default_port)) for text in dict.fromkeys(node.config.peer)
        ]
        self.peers: dict[str, Peer] = {}
        self.rumours: dict[str, Rumour] = {}
        self.refused = Counter(dict.fromkeys(_REFUSALS, 0))
        self.stirred_ns = 0  # when a datagram last needed more than to be filed
        self._claimants: dict[int, tuple[int, int]] = {}  # by session: its last id, and when it was first heard
        self._greeted_ns = self._resolved_ns = -_RESOLVE_PERIOD_NS
        self._faulted_ns = dict.fromkeys(_REFUSALS, -_FRESH_NS)

    def receive(self, arrival: Arrival, absence: Absence) -> None:
        try:
            heartbeat = self._seal.open(arrival.datagram)
            peer = self.peers.get(heartbeat.node)
            if peer and peer.last.session == heartbeat.session:
                self._from_peer(peer, heartbeat, arrival, absence)
            else:
                self._from_stranger(peer, heartbeat, arrival, absence)
        except Refused as refusal:
            [reason] = refusal.args
            self.refused[reason] += 1
            self.stirred_ns = arrival.boot_ns
            if arrival.boot_ns >= self._faulted_ns[reason] + _FRESH_NS:  # sources are easily forged, and many
                self._faulted_ns[reason] = arrival.boot_ns
                self._node.fault(_REFUSALS[reason].format(plain_address(arrival.source)[0]))

    def unanswered_seeds(self) -> list[Seed]:
        return [seed for seed in self.seeds if seed.node is None]

    def greet_seeds(self, boot_ns: int) -> None:
        if boot_ns < self._greeted_ns + _GREETING_PERIOD_NS:
            return
        self._greeted_ns = boot_ns
        absent = {name for name, peer in self.peers.items() if not peer.present}
        seeds = [seed for seed in self.seeds if seed.node is None or seed.node in absent]
        if boot_ns >= self._resolved_ns + _RESOLVE_PERIOD_NS:
            self._resolved_ns = boot_ns
            for seed in seeds:
                seed.resolve(self._socket.family)
        for seed in seeds:
            for address in seed.addresses:
                if not (seed.node in absent and self.peers[seed.node].address == address):
                    seed.greeting_ids.append(self._greet(address))

    def resolve_seeds(self, boot_ns: int) -> None:
        """At the start, so that the first greeting can leave at once."""
        self._resolved_ns = boot_ns
        for seed in self.seeds:
            seed.resolve(self._socket.family)
        for seed in self.seeds:
            seed.wait_for_addresses(0.1 / len(self.seeds))

    def _from_peer(self, peer: Peer, heartbeat: Heartbeat, arrival: Arrival, absence: Absence) -> None:
        if heartbeat.id <= peer.last.id:
            raise Refused("replayed")
        if heartbeat.echo_session != self._session:
            if heartbeat.id <= peer.greeting_id:
                raise Refused("replayed")
            peer.greeting_id = heartbeat.id
            self._answer(heartbeat, arrival)
            return
        # A node may have several addresses. Stay with the one that works both ways.
        if peer.silent or heartbeat.echo_id < arrival.boot_ns - _FRESH_NS:
            self._move(peer, plain_address(arrival.source))
        peer.hear(heartbeat, arrival.boot_ns, absence)
        if heartbeat.turn:
            self._credit_seed(heartbeat, arrival)
        if heartbeat.introduces:
            self._consider(*heartbeat.introduces, arrival.boot_ns)

    def _from_stranger(self, namesake: Peer | None, heartbeat: Heartbeat, arrival: Arrival, absence: Absence) -> None:
        boot_ns, name, address = arrival.boot_ns, heartbeat.node, plain_address(arrival.source)
        if heartbeat.session == self._session:
            if not (seeds := [seed for seed in self.seeds if heartbeat.id in seed.greeting_ids]):
                raise Refused("replayed")
            seeds[0].node = name  # this node lists itself
            return
        last_id, first_heard_ns = self._claimants.get(heartbeat.session, (0, boot_ns))
        if heartbeat.id <= last_id:
            raise Refused("replayed")
        self._claimants[heartbeat.session] = (heartbeat.id, first_heard_ns)
        if len(self._claimants) > 1024:
            del self._claimants[next(iter(self._claimants))]

        proven = heartbeat.echo_session == self._session and heartbeat.echo_id > boot_ns - _FRESH_NS
        if not proven:
            self._answer(heartbeat, arrival)
        elif name == self._node.config.node:
            self._report_twins(name, "this one", address)
            self._answer(heartbeat, arrival)
        elif namesake and namesake.present and boot_ns < namesake.heard_ns + SILENCE_NS:
            # It is a restart unless the other goes on.
            if namesake.heard_ns > first_heard_ns + SILENCE_NS:
                self._report_twins(name, format_address(namesake.address), address)
            self._answer(heartbeat, arrival)
        else:
            if namesake:
                namesake.record_held_exchange()
                self._claimants[namesake.last.session] = (namesake.last.id, boot_ns)
                if not namesake.last.condition.leaving:
                    namesake.end_silence(boot_ns, absence)
            self.peers[name] = peer = Peer(heartbeat, address, boot_ns, self._node.spool)
            self.rumours.pop(name, None)
            self.stirred_ns = boot_ns
            self._move(peer, address)
            self._credit_seed(heartbeat, arrival)

    def _report_twins(self, name: str, first: str, second: Address) -> None:
        self._node.fault(
            f"two nodes have the name {name!r}, {first} and {format_address(second)}, and only the first is heard: "
            "give each its own with --node"
        )

    def _credit_seed(self, answer: Heartbeat, arrival: Arrival) -> None:
        for seed in self.seeds:
            if answer.echo_id in seed.greeting_ids:
                seed.node = answer.node
                if (address := plain_address(arrival.source)) in seed.addresses:
                    self._move(self.peers[answer.node], address)  # the link that the user chose

    def _move(self, peer: Peer, address: Address) -> None:
        peer.address = address
        self._node.peer_addresses = {name: peer.address[0] for name, peer in self.peers.items()}

    def _consider(self, name: str, address: Address, boot_ns: int) -> None:
        peer, rumour = self.peers.get(name), self.rumours.get(name)
        if name == self._node.config.node or (peer and (peer.present or peer.address == address)):
            return
        if not rumour or boot_ns >= rumour.greeted_ns + _GREETING_PERIOD_NS:
            self.rumours[name] = Rumour(address, rumour.since_ns if rumour else boot_ns, boot_ns)
            self._greet(address)

    def _greet(self, address: Address) -> int:
        greeting = self._compose()
        self._socket.send(self._seal.close(greeting), address)
        return greeting.id

    def _answer(self, heartbeat: Heartbeat, arrival: Arrival) -> None:
        if heartbeat.turn < 2:
            answer = self._compose()
            answer.turn, answer.echo_session, answer.echo_id = heartbeat.turn + 1, heartbeat.session, heartbeat.id
            answer.echo_received_ns = arrival.boot_ns
            self._socket.send(self._seal.close(answer), plain_address(arrival.source))
            self.stirred_ns = arrival.boot_ns
