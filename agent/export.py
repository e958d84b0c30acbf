"""Sends the spool's spans and the sensors' metrics to an OTLP endpoint, if the user has named one."""

import contextlib
import logging
import os
import threading
from collections import Counter
from typing import Any

import msgspec

from stallscope.core.otel.encoding import Request, protobuf_requests
from stallscope.core.otel.metrics import metrics_request
from stallscope.core.otel.settings import Endpoint, find_endpoint, metric_interval_s, node_resource
from stallscope.core.otel.transport import Outcome, Result, connect
from stallscope.core.records import Incident, Tier

from .export_tail import Cursor, Tail
from .node import Node

_PERIOD_S = 2.0
_STOP_TIMEOUT_S = 3.0
_NOT_SERVED_PAUSE_S = 600.0

_log = logging.getLogger(__name__)


class _Sender:
    """One endpoint, and an account of what became of everything meant for it."""

    def __init__(self, node: Node, endpoint: Endpoint, items: str) -> None:
        self.endpoint = endpoint
        self.state = "starting"
        self.problem: str | None = None
        self.sent = self.dropped = 0
        self._node, self._items = node, items
        self._transport = connect(endpoint)

    def send(self, request: Request) -> Outcome:
        outcome = self._transport.send(request)
        if outcome.result is Result.TRY_AGAIN:
            self._become("down", f"cannot export {self._items} to {self.endpoint}: {outcome.reason}")
        elif outcome.result is Result.NOT_SERVED and self.endpoint.kind == "metrics":
            self._become("not served", None)  # Jaeger takes only traces
        elif outcome.rejected:
            self._become("rejecting", f"{self.endpoint} rejects {self._items}: {outcome.reason}")
            self.sent += request.items - outcome.rejected
            self.dropped += outcome.rejected
        else:
            self._become("ok", None)
            self.sent += request.items
        return outcome

    def close(self) -> None:
        self._transport.close()

    def status(self) -> dict[str, Any]:
        where = {"endpoint": str(self.endpoint), "protocol": "grpc" if self.endpoint.grpc else "http/protobuf"}
        return where | {"state": self.state, "sent": self.sent, "dropped": self.dropped}

    def _become(self, state: str, problem: str | None) -> None:
        if state != self.state:
            if problem:
                _log.warning("%s", problem)
                self._node.spool.add_incident(Incident.FAULT, f"export of {self._items} is {state}")
            else:
                _log.info("export of %s to %s: %s", self._items, self.endpoint, state)
        self.state, self.problem = state, problem


class Exporter:
    """The spool is the queue: its cursor moves only past spans that the endpoint has answered for."""

    def __init__(self, node: Node) -> None:
        self._node = node
        named = node.config.otlp_endpoint, node.config.otlp_protocol, os.environ
        traces, metrics = find_endpoint("traces", *named), find_endpoint("metrics", *named)
        self._traces = _Sender(node, traces, "spans") if traces else None
        self._metrics = _Sender(node, metrics, "metrics") if metrics else None
        self._resource = node_resource(node.config.node, os.environ, is_local=True)
        self._metric_interval_s = metric_interval_s(os.environ)
        self._lost: Counter[str] = Counter()
        self._stopping = threading.Event()
        self._cursor_path = node.spool.folder / "export-cursor.json"
        self._threads: list[threading.Thread] = []
        if self._traces:
            saved, exits = self._load_cursors(), dict[str, int]()
            self._tails = {tier: Tail(node, tier, saved.get(tier), exits, self._lost) for tier in Tier}
            self._threads.append(threading.Thread(target=self._export_spans, args=[self._traces], name="export spans"))
        if self._metrics:
            self._threads.append(
                threading.Thread(target=self._export_metrics, args=[self._metrics], name="export metrics")
            )

    def start(self) -> None:
        for thread in self._threads:
            thread.daemon = True  # an endpoint that hangs must not hold up the agent's exit
            thread.start()

    def stop(self) -> None:
        self._node.spool.flush()
        self._stopping.set()
        for thread in self._threads:
            thread.join(_STOP_TIMEOUT_S / len(self._threads))

    def status(self) -> dict[str, Any]:
        senders = [sender for sender in (self._traces, self._metrics) if sender]
        problems = [sender.problem for sender in senders if sender.problem]
        lost = +self._lost.copy()
        if lost:
            counts = ", ".join(f"{count} {what}" for what, count in lost.items())
            problems.append(f"not exported, because they were evicted first or make no sense: {counts}")
        export = {sender.endpoint.kind: sender.status() for sender in senders}
        return {"export": {**export, "unreadable": dict(lost)}, "problems": problems}

    def _export_spans(self, sender: _Sender) -> None:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(sender.close)
            self._save_cursors()
            for tail in self._tails.values():
                cleanup.callback(tail.close)
                tail.recover()
            last = False
            while not last:
                last = self._stopping.wait(_PERIOD_S)
                if not self._catch_up(sender, last):
                    return

    def _catch_up(self, sender: _Sender, last: bool) -> bool:
        """False if the agent is stopping with the endpoint down."""
        while True:
            spans = [span for tail in self._tails.values() for span in tail.read(last=last)]
            for request in protobuf_requests(self._resource, spans):
                failures = 0
                while (outcome := sender.send(request)).result is Result.TRY_AGAIN:
                    failures += 1
                    if self._stopping.wait(outcome.delay_s(failures)):
                        return False
            if spans or last:
                self._save_cursors()
            if all(tail.caught_up for tail in self._tails.values()):
                return True

    def _export_metrics(self, sender: _Sender) -> None:
        """Readings are not queued: the spans, which are, hold the changes that matter."""
        boot_ns, _, unix_ns = self._node.read_clocks()
        booted_unix_ns = unix_ns - boot_ns
        pause_s, last = min(_PERIOD_S, self._metric_interval_s), False
        with contextlib.closing(sender):
            while not last:
                last, pause_s = self._stopping.wait(pause_s), self._metric_interval_s
                request = metrics_request(
                    self._resource, dict(self._node.readings), booted_unix_ns, self._node.read_clocks()[2]
                )
                if not request.items or (last and sender.state == "not served"):
                    continue
                outcome = sender.send(request)
                if outcome.result is Result.TRY_AGAIN:
                    sender.dropped += request.items
                    pause_s = max(pause_s, outcome.delay_s(0))
                elif outcome.result is Result.NOT_SERVED:
                    pause_s = _NOT_SERVED_PAUSE_S

    def _load_cursors(self) -> dict[Tier, Cursor]:
        try:
            return msgspec.json.decode(self._cursor_path.read_bytes(), type=dict[Tier, Cursor])
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, RecursionError) as error:
            self._node.fault(f"export starts afresh, because {self._cursor_path} cannot be read: {error}")
            return {}

    def _save_cursors(self) -> None:
        draft = self._cursor_path.with_suffix(".new")
        try:
            draft.write_bytes(msgspec.json.encode({tier: tail.cursor for tier, tail in self._tails.items()}))
            draft.replace(self._cursor_path)
        except OSError as error:
            self._node.fault(f"spans may be sent twice after a restart: {self._cursor_path}: {error.strerror}")
