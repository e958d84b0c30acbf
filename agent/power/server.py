"""`stallscope power`: its folder, its socket, and the ways in which everything is put back when it ends."""

import fcntl
import logging
import os
import signal
import socket
import socketserver
import struct
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from stallscope.core.config import Config
from stallscope.core.control.power_messages import Begin, Describe, Follow, Hold, allowed_operations
from stallscope.core.errors import InputError

from ..clock import Clock
from ..probes.files import Files, check_sysfs
from ..systemd import Notifier
from .heat import Heat
from .journal import Journal
from .leases import Leases
from .settings import Settings
from .wire import MAX_BYTES, SOCKET_NAME, Energy, Order, Reply

_CREDENTIALS = struct.Struct("iII")
_LOCK_PATIENCE_S = 3.0
_IDLE_S = 5.0
# Energy is a side channel when it is read finely, which is why the kernel keeps it for root.
_ENERGY_PERIOD_S, _ENERGY_STEP_UJ = 0.1, 10_000

_log = logging.getLogger(__name__)


def run_power(config: Config) -> None:
    """Serve until SIGTERM or SIGINT, and then restore everything. Call it on the main thread, before any other."""
    check_sysfs(config.sysfs)
    if Files(config.sysfs).live and os.geteuid() != 0:
        raise InputError("changing power settings needs root; `sudo stallscope service install --allow-power holds`")
    folder, allowed = _claim(config.power_folder), allowed_operations(config.allow_power)
    journal = Journal(folder)
    journal.load()  # a bad one is reported once, and not by the guard as well
    _fork_guard(journal)
    clock, notifier, stopping = Clock(), Notifier(), threading.Event()
    leases = Leases(Settings(journal, config.sysfs), Heat(config.sysfs), allowed, clock.boot_ns)
    ending = {signal.SIGTERM, signal.SIGINT} | (
        {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else set()
    )
    signal.pthread_sigmask(signal.SIG_BLOCK, ending)

    def wait_for_signal() -> None:
        signal.sigwait(ending)
        with leases.news:
            stopping.set()
            leases.news.notify_all()

    (folder / SOCKET_NAME).unlink(missing_ok=True)
    server = _Server(folder / SOCKET_NAME, config, leases)
    for target in (wait_for_signal, lambda: server.serve_forever(3600)):
        threading.Thread(target=target, daemon=True).start()
    notifier.send("READY=1")
    _log.info("may change: %s", ", ".join(sorted(allowed)) or "nothing, since allow_power is empty")
    leases.news.acquire()  # and never released, so that no request comes after the last restore
    try:
        while not stopping.is_set():
            notifier.keep_alive(clock.boot_ns())
            if (rest_s := leases.rest_s()) == 0:
                leases.tick()
                rest_s = 0.001
            leases.news.wait(min(rest_s or _IDLE_S, _IDLE_S))
    finally:
        (folder / SOCKET_NAME).unlink(missing_ok=True)
        leases.end_all()


def restore(folder: Path) -> dict[str, str]:
    """Put back what the journal lists. Returns why each setting that is not back is not."""
    return Settings(Journal(_claim(folder))).problems if folder.exists() else {}


def _claim(folder: Path) -> Path:
    """Lock the folder for good, and return a path to it that nobody can swap."""
    logging.basicConfig(format="stallscope power: %(message)s", level=logging.INFO)
    try:
        if not folder.exists():
            folder.mkdir(parents=True)
            folder.chmod(0o755)
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError as error:
        raise InputError(f"cannot use {folder} as the power folder: {error.strerror}") from error
    if (found := os.fstat(fd)).st_uid != os.geteuid() or found.st_mode & 0o022:
        raise InputError(f"others can write to {folder}, and so to the journal; name another with --power-dir")
    deadline_s = time.monotonic() + _LOCK_PATIENCE_S  # the last run's guard may still be at work
    while time.monotonic() < deadline_s:
        with suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return Path(f"/proc/self/fd/{fd}")
        time.sleep(0.02)
    raise InputError(f"`stallscope power` is running in {folder} already")


def _fork_guard(journal: Journal) -> None:
    """A child that shares the lock and restores once we are gone, for where no systemd runs ExecStopPost."""
    gone, alive = os.pipe()
    if os.fork():
        os.close(gone)
        return
    try:
        os.setsid()
        os.close(alive)
        os.read(gone, 1)
        Settings(journal)
    finally:
        os._exit(0)


def _decode(line: bytes) -> Order:
    try:
        return msgspec.json.decode(line, type=Order)
    except (ValueError, RecursionError) as error:
        raise InputError(str(error)) from error


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, path: Path, config: Config, leases: Leases) -> None:
        super().__init__(str(path), socketserver.BaseRequestHandler)
        path.chmod(0o666)
        self._state_dir, self._leases, self._files = config.state_dir, leases, Files(config.sysfs)
        self._energy: tuple[float, dict[str, int]] = (-_ENERGY_PERIOD_S, {})

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """The agent is known by owning its state folder. Anybody else is hung up on, unread."""
        _, uid, _ = _CREDENTIALS.unpack(request.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
        with suppress(OSError):
            return uid in (0, os.geteuid()) or uid == self._state_dir.stat().st_uid
        return False

    def finish_request(self, request: Any, client_address: Any) -> None:
        request.settimeout(_IDLE_S)
        with suppress(OSError), request.makefile("rb") as lines:
            try:
                reply = Reply(msgspec.Raw(self._answer(_decode(lines.readline(MAX_BYTES)))))
            except InputError as error:
                reply = Reply(refusal=str(error))
            request.sendall(msgspec.json.encode(reply) + b"\n")

    def _answer(self, order: Order) -> bytes:
        leases, request, encode = self._leases, order.request, msgspec.json.encode
        if isinstance(request, Energy):
            return encode(self._read_energy())
        with leases.news:
            match request:
                case Describe():
                    return encode(leases.describe(order.via))
                case Begin():
                    return encode(leases.begin(request, order.via))
                case Follow():
                    return encode(leases.follow(request))
                case Hold():
                    return encode(leases.hold(request, order.via, order.busy))
            leases.reclaim()
            return encode(None)

    def _read_energy(self) -> dict[str, int]:
        if (now_s := time.monotonic()) >= self._energy[0] + _ENERGY_PERIOD_S:
            counters = {
                os.path.basename(zone): int(raw_uj) // _ENERGY_STEP_UJ * _ENERGY_STEP_UJ
                for zone in self._files.find("class/powercap/intel-rapl:*")
                if (raw_uj := self._files.number(f"{zone}/energy_uj")) is not None
            }
            self._energy = now_s, counters
        return self._energy[1]
