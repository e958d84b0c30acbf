"""Wake-on-LAN. A node whose adapter is armed says so in its heartbeats, and only such a node is sent the packet."""

import ipaddress
import socket
from contextlib import suppress

import msgspec

from stallscope.core.control.states import NodeState
from stallscope.core.errors import InputError

from .node import Node
from .peers import Peers
from .probes.files import Files

_FILE, _FORMAT = "wake.json", 1
_PORT = 9


class _Saved(msgspec.Struct):
    """On disk, since a peer may sleep through a restart of this agent."""

    format: int = _FORMAT
    peers: dict[str, tuple[str, str]] = {}  # the adapter's address, and the peer's IP address


class Waker:
    def __init__(self, node: Node, peers: Peers) -> None:
        self._node, self._peers = node, peers
        self._path = node.config.state_dir / _FILE
        self._was_active = False
        self._known: dict[str, tuple[str, str]] = {}
        with suppress(OSError, ValueError, RecursionError):
            saved = msgspec.json.decode(self._path.read_bytes(), type=_Saved)
            self._known = saved.peers if saved.format == _FORMAT else {}

    def advertise(self, armed: bool) -> None:
        condition = self._peers.condition
        if not armed:
            condition.wake_address = None
        elif not condition.wake_address:
            from .power.links import WakeOnLan, adapters_under, link_knobs

            files = Files(self._node.config.sysfs)
            able = link_knobs(WakeOnLan, files).keys()
            names = sorted(able & adapters_under(files, self._node.peer_interfaces.values()) or able)
            condition.wake_address = files.name(f"{files.root}/class/net/{names[0]}/address") if names else None

    def tick(self, *, may_wake: bool) -> None:
        """Note who can be woken. A job that starts here wakes those of them that sleep."""
        active, was_active = self._node.active.is_set(), self._was_active
        self._was_active = active
        self._learn()
        if may_wake and active and not was_active and self._known:
            states = {advice.node: advice.state for advice in self._peers.advice()}
            for name in self._known:
                if states.get(name) in (None, NodeState.ASLEEP, NodeState.LOST):
                    with suppress(InputError):
                        self.wake(name)

    def wake(self, name: str) -> None:
        self._learn()
        if name not in self._known:
            raise InputError(f"{name} has not armed Wake-on-LAN; see `stallscope policy apply --hold wake_on_lan`")
        adapter, host = self._known[name]
        try:
            packet = b"\xff" * 6 + bytes.fromhex(adapter.replace(":", "")) * 16
            with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as sender:
                sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
                sender.sendto(packet, _everyone_beside(host))
        except (OSError, ValueError) as error:
            raise InputError(f"cannot send the packet that wakes {name}: {error}") from error

    def _learn(self) -> None:
        if not (mesh := self._peers.mesh):
            return
        known = self._known.copy()
        with mesh.lock:
            for name, peer in mesh.members.peers.items():
                if adapter := peer.last.condition.wake_address:
                    known[name] = adapter, peer.address[0]
                else:
                    known.pop(name, None)
        if known != self._known:
            self._known = known
            with suppress(OSError):
                self._path.write_bytes(msgspec.json.encode(_Saved(peers=known)))


def _everyone_beside(host: str) -> tuple[str, int] | tuple[str, int, int, int]:
    """A node that sleeps answers no ARP, so the packet goes to its whole subnet. Beyond a router, only to itself."""
    import psutil

    from .routes import interface_towards

    if ":" in host:
        return "ff02::1", _PORT, 0, socket.if_nametoindex(interface_towards(host) or "")
    for own in psutil.net_if_addrs().get(interface_towards(host) or "", ()):
        if own.family == socket.AF_INET and own.netmask:
            subnet = ipaddress.IPv4Network(f"{own.address}/{own.netmask}", strict=False)
            if ipaddress.IPv4Address(host) in subnet and subnet.prefixlen < 31 and not subnet.is_loopback:
                return str(subnet.broadcast_address), _PORT
    return host, _PORT
