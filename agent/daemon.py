"""Builds the agent from its parts, and keeps the spool flushed until a signal ends it."""

import fcntl
import functools
import logging
import os
import resource
import select
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stallscope.core.config import Config
from stallscope.core.errors import InputError
from stallscope.core.records import WALL, Incident

from .clock import Clock
from .control import Control
from .engines.attach import Attach
from .holds import Holds
from .jobs import Jobs
from .local import LocalSocket
from .memory import keep_large_buffers_apart
from .node import Caller, Node, Part
from .peers import Peers
from .routes import Routes
from .sensors import Sensors
from .sleep import SleepWatch
from .spool import Spool
from .systemd import Notifier

ACTIVE_FLUSH_PERIOD_S = 0.25
IDLE_FLUSH_PERIOD_S = 0.8
"""So that `kill -9` loses less than a second."""
_WALL_PERIOD_NS = 5_000_000_000
_WALL_TOLERANCE_NS = 1_000_000
_STOP_PATIENCE_S = 5.0

_log = logging.getLogger(__name__)


def _part_builders(node: Node, jobs: Jobs) -> Iterator[tuple[str, Callable[[], Part]]]:
    """Every part, in the order of starting. A part that the config does not need is not even imported."""
    if node.config.otlp_endpoint or any(name.startswith("OTEL_EXPORTER_OTLP_") for name in os.environ):
        from .export import Exporter

        # First, and so stopped last: it sends what the others record as they stop.
        yield "export", lambda: Exporter(node)
    peers = functools.cache(lambda: Peers(node))
    yield "peers", peers
    yield "sensors", lambda: Sensors(node)
    yield "sleep", lambda: SleepWatch(node)
    yield "jobs", lambda: jobs
    yield "attach", lambda: Attach(node, jobs)
    if node.config.otlp_listen:
        from .engines.spans import EngineSpans

        yield "engine spans", lambda: EngineSpans(node)
    if node.config.listen or node.config.peer:
        yield "routes", lambda: Routes(node)
    holds = functools.cache(lambda: Holds(node, jobs, peers()))
    yield "holds", holds
    yield "control", lambda: Control(node, peers(), holds())
    # Last, so that an answer means that the agent is ready.
    yield "local socket", lambda: LocalSocket(node, jobs.take_ring)


def run_agent(config: Config, clock: Clock | None = None) -> None:
    """Record until SIGTERM or SIGINT. Call it on the main thread. Raises InputError for a bad setting."""
    logging.basicConfig(format="stallscope: %(message)s")
    logging.getLogger("stallscope").setLevel(logging.INFO)
    # Each followed thread keeps a file open.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    keep_large_buffers_apart()
    clock = clock or Clock()
    with _claim(config.state_dir):
        _Agent(Node(config, clock, Spool(config, clock))).run()


@contextmanager
def _claim(state_dir: Path) -> Iterator[None]:
    """Lock the folder itself: that needs no room on the disk, and ends with the process."""
    try:
        state_dir.mkdir(parents=True, exist_ok=True)
        fd = os.open(state_dir, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise InputError(f"cannot use {state_dir} as the state folder: {error.strerror}") from error
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"an agent is running in {state_dir} already; each needs its own --state-dir") from None
        yield
    finally:
        os.close(fd)


class _Agent:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._jobs = Jobs(node)
        self._notifier = Notifier()
        self._started: dict[str, Part] = {}
        self._crashes: list[str] = []
        self._stopping = False
        self._started_boot_ns = node.clock.boot_ns()
        self._last_wall = (-_WALL_PERIOD_NS, 0, 0)
        node.requests["status"] = self._status
        node.before_sleep.append(self._notifier.excuse_sleep)

    def run(self) -> None:
        node = self._node
        threading.excepthook = lambda crash: self._crashed(crash.thread.name if crash.thread else "", crash.exc_value)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        node.spool.add_incident(Incident.AGENT_START)
        parts = self._build()
        self._record_wall_if_due()
        try:
            self._start(parts)
            self._notifier.send("READY=1")
            _log.info("recording node %s into %s", node.config.node, node.config.state_dir)
            self._keep_flushing()
        finally:
            self._notifier.send("STOPPING=1")
            self._stop()
            node.record_wall()
            node.spool.add_incident(Incident.AGENT_STOP)
            node.spool.close()

    def _build(self) -> dict[str, Part]:
        parts = {}
        for name, build in _part_builders(self._node, self._jobs):
            with self._surviving(name):
                parts[name] = build()
        return parts

    def _start(self, parts: dict[str, Part]) -> None:
        for name, part in parts.items():
            with self._surviving(name):
                part.start()
                self._started[name] = part

    def _stop(self) -> None:
        for name, part in reversed(self._started.items()):
            # On a thread, since a part that is stuck in a driver must not keep the spool from being flushed.
            stopper = threading.Thread(target=part.stop, name=name, daemon=True)
            stopper.start()
            stopper.join(_STOP_PATIENCE_S)
            if stopper.is_alive():
                self._node.fault(f"the {name} part did not stop within {_STOP_PATIENCE_S:.0f} s")

    @contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        """A bug in one part costs what that part records, and no more."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            self._crashed(name, error)

    def _crashed(self, name: str, error: BaseException | None) -> None:
        sentence = f"the {name} part crashed, and stays off until the agent restarts: {error!r}"
        self._crashes.append(sentence)
        self._node.fault(sentence, error)
        self._node.spool.add_incident(Incident.PART_CRASHED, name)
        self._notifier.send(f"STATUS={sentence}")

    def _keep_flushing(self) -> None:
        node = self._node
        signalled_fd, wakeup_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup_fd)
        signalled = select.poll()
        signalled.register(signalled_fd, select.POLLIN)
        while not self._stopping:
            self._notifier.keep_alive(node.clock.boot_ns())
            self._record_wall_if_due()
            self._jobs.drain()
            node.spool.flush()
            signalled.poll(1000 * (ACTIVE_FLUSH_PERIOD_S if node.active.is_set() else IDLE_FLUSH_PERIOD_S))

    def _record_wall_if_due(self) -> None:
        wall = self._node.read_clocks()
        passed_ns, *others_ns = (now_ns - then_ns for now_ns, then_ns in zip(wall, self._last_wall, strict=True))
        if passed_ns >= _WALL_PERIOD_NS or any(
            abs(other_ns - passed_ns) > _WALL_TOLERANCE_NS for other_ns in others_ns
        ):
            self._node.spool.add(WALL, *wall)
            self._last_wall = wall

    def _status(self, request: dict[str, Any], caller: Caller) -> dict[str, Any]:
        node = self._node
        status: dict[str, Any] = {
            "ready": not self._stopping,
            "node": node.config.node,
            "pid": os.getpid(),
            "state_dir": str(node.config.state_dir),
            "listen": node.config.listen,
            "uptime_ns": node.clock.boot_ns() - self._started_boot_ns,
            "peers": [],
        }
        problems = self._crashes + node.faults.recent()
        tellers = {"spool": node.spool.status} | {name: part.status for name, part in self._started.copy().items()}
        for name, tell in tellers.items():
            try:
                keys = dict(tell())
            except Exception as error:
                keys = {"problems": [f"the {name} part cannot tell its status: {error!r}"]}
            problems += keys.pop("problems", [])
            status |= keys
        return status | {"problems": list(dict.fromkeys(problems))}
