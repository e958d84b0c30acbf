"""Which interface the kernel would send by, and the part that records this for each peer."""

import ipaddress
import socket
import struct
import threading
import time
from contextlib import closing
from typing import Any

from stallscope.core.records import KEYFRAME_NS, Incident

from .netlink import Netlink, attribute, attributes, unpack
from .node import Node

_GET_ROUTE, _DESTINATION, _OUT_INTERFACE = 26, 1, 4
_ROUTE_HEADER = struct.Struct("BB10x")  # family, prefix length
_INDEX = struct.Struct("=I")
_ACTIVE_PERIOD_S, _IDLE_PERIOD_S = 1.0, 5.0


def interface_towards(host: str) -> str | None:
    """The interface for an IP address, or None if there is no route. Nothing is sent to the address."""
    address = ipaddress.ip_address(host)
    family = socket.AF_INET
    try:
        if isinstance(address, ipaddress.IPv6Address):
            if scope := address.scope_id:
                return socket.if_indextoname(int(scope)) if scope.isdigit() else scope
            address, family = (address.ipv4_mapped, family) if address.ipv4_mapped else (address, socket.AF_INET6)
        question = _ROUTE_HEADER.pack(family, address.max_prefixlen) + attribute(_DESTINATION, address.packed)
        with closing(Netlink(socket.NETLINK_ROUTE)) as netlink:
            (answer,) = netlink.request(_GET_ROUTE, question)
        name = socket.if_indextoname(*unpack(_INDEX, attributes(answer[_ROUTE_HEADER.size :])[_OUT_INTERFACE]))
    except OSError:
        return None
    return name if name.isprintable() else None


class Routes:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._routes: dict[str, str] = {}
        self._stopped = False

    def start(self) -> None:
        threading.Thread(target=self._watch, name="routes", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True

    def status(self) -> dict[str, Any]:
        return {"routes": self._routes}

    def _watch(self) -> None:
        node, keyframe_boot_ns = self._node, 0
        while not self._stopped:
            routes = {peer: name for peer, host in node.peer_addresses.items() if (name := interface_towards(host))}
            node.peer_interfaces = routes
            keyframe = node.clock.boot_ns() - keyframe_boot_ns >= KEYFRAME_NS - 2e9 * _IDLE_PERIOD_S
            if keyframe:
                keyframe_boot_ns = node.clock.boot_ns()
            for peer, name in routes.items():
                if keyframe or self._routes.get(peer) != name:
                    node.spool.add_incident(Incident.PEER_ROUTE, f"{peer}={name}")
            self._routes = routes
            if node.active.is_set():
                time.sleep(_ACTIVE_PERIOD_S)
            else:
                node.active.wait(_IDLE_PERIOD_S)
