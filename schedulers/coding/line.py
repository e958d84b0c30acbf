"""The connection between the master and one worker. It never makes its user wait, and it redials after a long sleep."""

import contextlib
import logging
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .frames import Frame, Layout

_log = logging.getLogger(__name__)

PARTING_S = 10
"""The longest wait for a thread at the end. Ctrl-C can leave a lock held that the thread needs."""

_POLL_S = 0.5
_DIAL = timedelta(seconds=60)
_FRAME_TAG, _UNUSED_TAG = 0, 1


class Line:
    """Each line has a two-rank group, because gloo closes all of a group's connections when one times out.

    The group is a bare back end, which two ranks can make again without the rest, and which the tracer leaves alone:
    these threads wait all the time, whether or not the job does. Making a line waits for the other `side`, 0 or 1.

    The store tells each end what a dead connection cannot: that the other has dropped it, is ready for the next, or
    has left. `deliver` is called on the line's own threads with each frame, and with None when the line has ended.
    """

    def __init__(
        self,
        store: Any,
        side: int,
        peer: str,
        incoming: Layout,
        deliver: Callable[[Frame | None], None],
        timeout_s: float,
    ) -> None:
        self._store, self._side = store, side
        self._peer, self._incoming, self._deliver, self._timeout_s = peer, incoming, deliver, timeout_s
        self._changed = threading.Condition()
        self._group: Any = self._connect(0)  # None between connections
        self._latest: Frame | None = None
        self._unsent = self._broken = self._closed = self._heard_last = False
        self._keeper = threading.Thread(target=self._keep, name="stallscope-line", daemon=True)
        self._keeper.start()

    def post(self, frame: Frame) -> None:
        """Takes the place of a frame that has not left yet."""
        with self._changed:
            self._latest, self._unsent = frame, True
            self._changed.notify_all()

    def wait_for_end(self, timeout_s: float) -> None:
        """Until a last frame has gone each way, or the connection is down."""
        with self._changed:
            self._changed.wait_for(lambda: self._group is None, timeout_s)

    def say_left(self) -> None:
        """The other end will not wait for a new connection."""
        with contextlib.suppress(RuntimeError):  # the store may have gone with rank 0
            self._store.add("left", 1)

    def close(self) -> None:
        self.say_left()
        with self._changed:
            self._closed, group = True, self._group
            self._changed.notify_all()
        if group is not None:
            self._cut(group)
        self._keeper.join(2 * _POLL_S if group is None else PARTING_S)  # dialling cannot be interrupted

    def _keep(self) -> None:
        call = 0
        try:
            while not self._converse(call) and not self._closed and not self._store.check(["left"]):
                _log.warning("the connection to %s is lost; waiting for it to return", self._peer)
                while (group := self._dial(call := call + 1)) is None:
                    if self._closed or self._store.check(["left"]):
                        return
                with self._changed:
                    self._group, self._broken, self._unsent = group, False, self._latest is not None
        except RuntimeError as error:
            _log.debug("the store has gone: %s", error)
        finally:
            self._deliver(None)

    def _dial(self, call: int) -> Any:
        self._store.add(f"{call}/{self._side}", 1)
        while not self._store.check([f"{call}/{1 - self._side}"]):
            with self._changed:
                self._changed.wait_for(lambda: self._closed, _POLL_S)
            if self._closed or self._store.check(["left"]):
                return None
        try:
            return self._connect(call)
        except RuntimeError:
            return None

    def _connect(self, call: int) -> Any:
        # A clone, because a wait in the store keeps the other lines from using it.
        store = dist.PrefixStore(f"{call}/gloo", self._store.clone())  # type: ignore[attr-defined]
        return dist.ProcessGroupGloo(store, self._side, 2, _DIAL)

    def _converse(self, call: int) -> bool:
        """Whether it came to its proper end."""
        group, said_last = self._group, False
        receiver = threading.Thread(target=self._receive, args=(group,), name="stallscope-line", daemon=True)
        receiver.start()

        def over() -> bool:
            return self._broken or self._closed or (said_last and self._heard_last)

        with contextlib.suppress(RuntimeError):
            while not over():
                with self._changed:
                    woken = self._changed.wait_for(lambda: self._unsent or over(), _POLL_S)
                    frame, self._unsent = self._latest if self._unsent else None, False
                if frame:
                    self._wait(group.send([frame.buffer], 1 - self._side, _FRAME_TAG))
                    said_last = frame.last
                # A node that slept through the other end's giving up hears nothing of it on the wire.
                elif not woken and self._store.check([f"{call + 1}/{1 - self._side}"]):
                    break
        if not (ended := said_last and self._heard_last):
            self._cut(group)
        receiver.join()
        with self._changed:
            self._group = None
            self._changed.notify_all()
        return ended

    def _receive(self, group: Any) -> None:
        broken = False
        try:
            while True:
                frame = Frame(self._incoming)
                self._wait(group.recv([frame.buffer], 1 - self._side, _FRAME_TAG))
                self._deliver(frame)
                if frame.last:
                    break
        except RuntimeError:
            broken = True
        with self._changed:
            self._broken, self._heard_last = broken, self._heard_last or not broken
            self._changed.notify_all()

    def _wait(self, work: dist.Work) -> None:
        work.wait(timedelta(seconds=self._timeout_s))

    def _cut(self, group: Any) -> None:
        # gloo has no abort, but a time-out closes the connection and fails whatever waits on it.
        with contextlib.suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], 1 - self._side, _UNUSED_TAG).wait(timedelta(milliseconds=1))
