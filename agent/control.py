"""The part that serves the control API, to peers on the --listen port and to this node's users in the state folder.

gRPC takes 25 MiB, and a quarter of the idle agent's CPU budget just to wait. So this part holds the listening sockets
itself, starts the server at the first call, relays bytes to it, and stops it once nobody has called for a while.
"""

import os
import select
import socket
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from stallscope.core.control.states import PASS_NAME, SOCKET_NAME
from stallscope.core.errors import InputError
from stallscope.tracer.channel import socket_address

from .holds import Holds
from .node import Node
from .peers import Peers
from .peers_addresses import bind

if TYPE_CHECKING:
    from .control_service import Server

_MAX_CONNECTIONS = 64  # on each socket, so that strangers on the network cannot lock local users out
_LINGER_S = 30
_RETRY_S = 2
_STUCK_S = 60


class Control:
    def __init__(self, node: Node, peers: Peers, holds: Holds) -> None:
        self._node, self._peers, self._holds = node, peers, holds
        self._pass = os.urandom(32).hex()
        self._path = node.config.state_dir / SOCKET_NAME
        self._local = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._relays: dict[socket.socket, list[threading.Thread]] = {self._local: []}
        if node.config.listen:
            self._relays[bind(node.config.listen, socket.SOCK_STREAM)] = []
        self._pass_written = False
        self._server: Server | None = None
        self._stop_fd = os.eventfd(0, os.EFD_CLOEXEC)
        self._thread = threading.Thread(target=self._run, name="control", daemon=True)

    def start(self) -> None:
        self._pass_written = self._write_pass()
        try:
            self._path.unlink(missing_ok=True)
            with socket_address(self._path.parent, SOCKET_NAME) as address:
                self._local.bind(address)
            self._path.chmod(0o666)
        except OSError as error:
            raise InputError(f"cannot make the socket {self._path}: {error.strerror}") from error
        for listener in self._relays:
            listener.listen()
        self._thread.start()

    def stop(self) -> None:
        self._path.unlink(missing_ok=True)
        os.eventfd_write(self._stop_fd, 1)
        self._thread.join()
        self._path.with_name(PASS_NAME).unlink(missing_ok=True)
        for listener in self._relays:
            listener.close()
        if self._server:
            self._server.stop()

    def status(self) -> dict[str, Any]:
        return {}

    def _write_pass(self) -> bool:
        path = self._path.with_name(PASS_NAME)
        try:
            path.unlink(missing_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                file.write(self._pass)
        except OSError as error:  # a full disk must not keep the agent from starting
            self._node.fault(f"cannot write {path}, so changing a setting takes the key file: {error.strerror}")
            return False
        return True

    def _run(self) -> None:
        listeners = {listener.fileno(): listener for listener in self._relays}
        poll = select.poll()
        for fd in (*listeners, self._stop_fd):
            poll.register(fd, select.POLLIN)
        while True:
            self._pass_written = self._pass_written or self._write_pass()
            rest_s = _RETRY_S if not self._pass_written else _LINGER_S if self._server else -1
            ready = poll.poll(1000 * rest_s)
            for relays in self._relays.values():
                relays[:] = [relay for relay in relays if relay.is_alive()]
            if self._server and not ready and not any(self._relays.values()):
                self._server.stop()
                self._server = None
            for fd, _ in ready:
                if fd == self._stop_fd:
                    return
                try:
                    self._accept(listeners[fd])
                except (BlockingIOError, ConnectionAbortedError):
                    pass
                except (OSError, RuntimeError) as error:
                    self._node.fault(f"cannot serve the control API: {error}")
                    time.sleep(0.1)  # out of descriptors, most likely, and the listener stays readable

    def _accept(self, listener: socket.socket) -> None:
        outer, _ = listener.accept()
        if len(self._relays[listener]) >= _MAX_CONNECTIONS:
            outer.close()
            self._node.fault(f"refused a call to the control API: {_MAX_CONNECTIONS} are open already")
            return
        if not self._server:
            from .control_service import Server

            self._server = Server(self._node, self._peers, self._holds, self._pass)
        if listener is not self._local:
            outer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        inner = self._server.connect(tls=listener is not self._local)
        relay = threading.Thread(target=_relay, args=(outer, inner), name="control relay", daemon=True)
        self._relays[listener].append(relay)
        relay.start()


def _relay(outer: socket.socket, inner: socket.socket) -> None:
    """Copy bytes both ways until either end closes. TLS is the server's business, and passes through."""
    with outer, inner, suppress(OSError):
        routes = {outer.fileno(): (outer, inner), inner.fileno(): (inner, outer)}
        poll = select.poll()
        for end in (outer, inner):
            end.settimeout(_STUCK_S)
            poll.register(end, select.POLLIN)
        while True:
            for fd, _ in poll.poll():
                source, target = routes[fd]
                if not (data := source.recv(64 << 10)):
                    return
                target.sendall(data)
