"""The gRPC server behind control.proto."""

import dataclasses
import hmac
import os
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc
import msgspec

from stallscope.core.control import control_pb2 as api
from stallscope.core.control.connect import explain_failure, remote_channel
from stallscope.core.control.control_pb2_grpc import ControlServicer, ControlStub, add_ControlServicer_to_server
from stallscope.core.control.power_messages import Describe, Request
from stallscope.core.control.states import KEY_FILE_VARIABLE, PASS_METADATA, NodeAdvice, NodeState
from stallscope.core.errors import InputError

from .control_slices import slice_spool
from .holds import Holds
from .node import Caller, Node
from .peers import Peers

_MAX_CALLS = 64
_MAX_SUBSCRIBERS = 32
_ADVICE_PERIOD_S = 0.5
_PATIENCE_S = 30.0  # a first call imports gRPC, which takes long on a small or starved node
_SILENT_PATIENCE_S = 1.5  # for a peer whose heartbeats do not come either
_OPTIONS = (
    ("grpc.server_handshake_timeout_ms", 5000),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
)


class Server:
    """Listens on two sockets in the state folder that only the agent's user may open: one with TLS, one without."""

    def __init__(self, node: Node, peers: Peers, holds: Holds, own_pass: str) -> None:
        self._folder = os.open(node.config.state_dir, os.O_PATH | os.O_DIRECTORY)
        self._service = _Service(node, peers, holds, own_pass)
        self._pool = ThreadPoolExecutor(_MAX_CALLS, "control call")
        self._server = grpc.server(self._pool, options=_OPTIONS, maximum_concurrent_rpcs=_MAX_CALLS)
        add_ControlServicer_to_server(self._service, self._server)
        self._server.add_insecure_port(f"unix:{self._address(tls=False)}")
        if key := peers.credentials:
            pair = (key.private_key_pem, key.certificate_pem)
            mutual = grpc.ssl_server_credentials([pair], key.certificate_pem, require_client_auth=True)
            self._server.add_secure_port(f"unix:{self._address(tls=True)}", mutual)
        self._server.start()

    def connect(self, *, tls: bool) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(self._address(tls))
        return connection

    def stop(self) -> None:
        self._server.stop(grace=None).wait()
        self._service.close()
        self._pool.shutdown(wait=False)
        os.close(self._folder)

    def _address(self, tls: bool) -> str:
        return f"/proc/self/fd/{self._folder}/.grpc-{'tls' if tls else 'plain'}.sock"


class _Service(ControlServicer):
    def __init__(self, node: Node, peers: Peers, holds: Holds, own_pass: str) -> None:
        self._node, self._peers, self._holds = node, peers, holds
        self._passes = [own_pass, *([peers.credentials.local_pass] if peers.credentials else [])]
        self._channels: dict[str, grpc.Channel] = {}  # kept, since `watch` calls twice a second
        self._subscriptions = threading.BoundedSemaphore(_MAX_SUBSCRIBERS)

    def close(self) -> None:
        for channel in list(self._channels.values()):
            channel.close()

    def Status(self, request: api.StatusRequest, context: grpc.ServicerContext) -> api.StatusReply:
        status = self._node.requests["status"]({}, Caller(os.getpid(), os.getuid()))
        return api.StatusReply(
            node=status["node"],
            peers=[peer["name"] for peer in status["peers"]],
            json=msgspec.json.encode(status, enc_hook=str).decode(),
        )

    def Collect(self, request: api.CollectRequest, context: grpc.ServicerContext) -> Iterator[api.SegmentPiece]:
        if request.peer:
            yield from self._collect_from_peer(request, context)
            return
        self._node.spool.flush()
        try:
            yield from slice_spool(self._node.spool.folder, self._node.clock, request)
        except OSError as error:
            context.abort(grpc.StatusCode.INTERNAL, f"it cannot read its spool: {error.strerror}")

    def Advise(self, request: api.AdviceRequest, context: grpc.ServicerContext) -> Iterator[api.Advice]:
        if not self._subscriptions.acquire(blocking=False):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"{_MAX_SUBSCRIBERS} subscribers are the most")
        news = threading.Event()
        context.add_callback(news.set)
        try:
            with self._peers.subscription(news.set):
                while context.is_active():
                    news.clear()
                    yield api.Advice(nodes=map(_to_message, self._peers.advice()))
                    news.wait(_ADVICE_PERIOD_S)
        finally:
            self._subscriptions.release()

    def Power(self, request: api.PowerRequest, context: grpc.ServicerContext) -> api.PowerReply:
        try:
            asked: Request = msgspec.json.decode(request.json, type=Request)
        except (ValueError, RecursionError) as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"a bad request: {error}")
        if not isinstance(asked, Describe) and not self._has_key(context):
            how = f"be root, or name the cluster's key file with --key-file or {KEY_FILE_VARIABLE}"
            context.abort(grpc.StatusCode.PERMISSION_DENIED, f"to change anything, {how}")
        if request.node not in ("", self._node.config.node):
            with self._peer(request.node, context) as (agent, patience_s):
                timeout_s = min(patience_s, context.time_remaining() or patience_s)
                return agent.Power(api.PowerRequest(json=request.json), timeout=timeout_s)
        try:
            return api.PowerReply(json=msgspec.json.encode(self._holds.answer(asked)))
        except InputError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except OSError:
            context.abort(grpc.StatusCode.UNAVAILABLE, "its privileged part does not answer")

    def _has_key(self, context: grpc.ServicerContext) -> bool:
        if context.peer_identities():  # only the TLS port has any, and it lets in no other certificate
            return True
        shown = str(dict(context.invocation_metadata()).get(PASS_METADATA, "")).encode()
        return any(hmac.compare_digest(shown, each.encode()) for each in self._passes)

    def _collect_from_peer(
        self, request: api.CollectRequest, context: grpc.ServicerContext
    ) -> Iterator[api.SegmentPiece]:
        with self._peer(request.peer, context) as (agent, patience_s):
            request.peer = ""
            agent.Status(api.StatusRequest(), timeout=patience_s)
            pieces = agent.Collect(request)
            context.add_callback(pieces.cancel)  # type: ignore[arg-type]
            yield from pieces

    @contextmanager
    def _peer(self, name: str, context: grpc.ServicerContext) -> Iterator[tuple[ControlStub, float]]:
        """Its agent, and how long to wait for that. A failure inside the block ends the call."""
        # Only to a node of this cluster: a local user must not get to aim the agent, and its key, anywhere else.
        peers = {peer["name"]: peer for peer in self._peers.status().get("peers", ())}
        if not (peer := peers.get(name)) or not self._peers.credentials:
            context.abort(grpc.StatusCode.NOT_FOUND, "it is not a peer of this agent")
        if peer["state"] == NodeState.ASLEEP:
            context.abort(grpc.StatusCode.UNAVAILABLE, "it is asleep")
        address = peer["address"]
        channel = self._channels.get(address) or remote_channel(address, self._peers.credentials)
        self._channels[address] = channel
        silent = peer["state"] in (NodeState.LOST, NodeState.UNKNOWN)
        try:
            yield ControlStub(channel), _SILENT_PATIENCE_S if silent else _PATIENCE_S
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.FAILED_PRECONDITION:
                context.abort(error.code(), error.details() or "")
            self._channels.pop(address, None)
            context.abort(grpc.StatusCode.UNAVAILABLE, explain_failure(error))


def _to_message(advice: NodeAdvice) -> api.NodeAdvice:
    fields: dict[str, Any] = dataclasses.asdict(advice) | {"state": advice.state.name}
    return api.NodeAdvice(**fields)
