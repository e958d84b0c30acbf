"""The master: it hands out the weights, waits for enough replies, and decodes a gradient from them."""

import statistics
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..training.flat import flatten_into, gradients, unflatten_into
from .codes import Code, Scheme, balancing_scales, even_rates, updated_rates
from .frames import Frame, Layout


@dataclass(frozen=True)
class Step:
    number: int
    loss: float  # the mean over the used workers' latest partitions
    ranks: tuple[int, ...]  # whose messages were used
    age: int  # of the oldest gradient in them, in steps
    work_s: float  # the mean time that they took to load the weights, evaluate and encode


class Master:
    def __init__(
        self, code: Code, parameters: Sequence[Tensor], orders: Layout, balance: bool, timeout_s: float
    ) -> None:
        self._code, self._parameters, self._orders, self._timeout_s = code, parameters, orders, timeout_s
        self._rates = even_rates(code) if balance and code.scheme is Scheme.PIPELINED_CR else None
        self._changed = threading.Condition()
        self._open_step: int | None = None
        self._replies: dict[int, Frame] = {}
        self._gone: set[int] = set()
        self._failure: BaseException | None = None

    def deliver(self, rank: int, reply: Frame | None) -> None:
        """From any thread. None says that the rank has left for good."""
        with self._changed:
            if reply is None or reply.last:
                self._gone.add(rank)
            elif reply.step == self._open_step:
                self._replies[rank] = reply
                if self._code.enough(self._replies):
                    self._open_step = None
            self._changed.notify()

    def fail(self, failure: BaseException) -> None:
        """For the worker that shares this process: `run` raises what it did."""
        with self._changed:
            self._failure = failure
            self._changed.notify()

    def order(self, step: int, *, last: bool = False, away: Collection[int] = ()) -> Frame:
        frame = Frame(self._orders, step, last=last)
        frame.figures[:] = 1 if self._rates is None else balancing_scales(self._code, self._rates, {*away, *self._gone})
        flatten_into(frame.body, self._parameters)
        return frame

    def run(self, order: Frame, send: Callable[[Frame], None]) -> Step:
        """Leaves the gradient in the parameters' `.grad`."""
        replies = self._collect(order, send)
        if self._rates is not None:
            self._rates = updated_rates(self._rates, replies)
        weights = self._code.decode(list(replies))
        ranks = tuple(sorted(weights))  # so that the rounding does not depend on who came first
        total = replies[ranks[0]].body.mul_(weights[ranks[0]])  # nobody else holds a reply that has arrived
        for rank in ranks[1:]:
            total.add_(replies[rank].body, alpha=weights[rank])
        unflatten_into(total, gradients(self._parameters))
        losses, ages, work_s = zip(*(replies[rank].figures.tolist() for rank in ranks), strict=True)
        return Step(order.step, sum(losses) / len(ranks), ranks, int(max(ages)), statistics.fmean(work_s))

    def _collect(self, order: Frame, send: Callable[[Frame], None]) -> dict[int, Frame]:
        everyone = set(range(self._code.workers))

        def hopeless() -> bool:
            return not self._code.enough(everyone - self._gone | set(self._replies))

        with self._changed:
            self._open_step, self._replies = order.step, {}
        send(order)
        with self._changed:
            self._changed.wait_for(lambda: self._open_step is None or self._failure or hopeless(), self._timeout_s)
            if self._failure:
                raise self._failure
            if self._open_step is None:
                return self._replies
            if hopeless():
                raise ConnectionError(f"{self._code.scheme} cannot go on: ranks {sorted(self._gone)} have left")
            silent = sorted(everyone - set(self._replies))
            raise TimeoutError(f"step {order.step} has waited {self._timeout_s:g} s for ranks {silent}")
