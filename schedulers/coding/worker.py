"""A worker: it evaluates partitions at the newest weights that it has, and keeps their gradients."""

import threading
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from stallscope.core.errors import InputError

from ..training.flat import flatten, flatten_into, trainable, unflatten_into
from .codes import Code, age_limit, next_slot
from .frames import Frame, Layout

Loss = Callable[[nn.Module, int, int], Tensor]
"""Of a model, a partition and a step."""

REPLY_FIGURES = 3  # the latest loss, the oldest gradient's age in steps, and the seconds of work


class Worker:
    def __init__(self, code: Code, rank: int, model: nn.Module, loss: Loss, replies: Layout) -> None:
        self.model = model
        self._code, self._rank, self._loss, self._replies = code, rank, loss, replies
        self._parameters, self._partitions = trainable(model), code.partitions(rank)
        self._gradients: dict[int, Tensor] = {}
        self._evaluated_at: dict[int, int] = {}
        self._changed = threading.Condition()
        self._order: Frame | None = None
        self._abandoned = False

    def deliver(self, order: Frame | None) -> None:
        """From any thread. None says that no more will come."""
        with self._changed:
            if order:
                self._order = order
            else:
                self._abandoned = True
            self._changed.notify()

    def serve(self, reply: Callable[[Frame], None]) -> Iterator[tuple[int, float]]:
        """Yields each step that it worked on, and its loss. At the end, the model has the final weights."""
        step = -1
        while True:
            order = self._order_after(step)
            began_s, step = time.monotonic(), order.step
            unflatten_into(order.body, self._parameters)
            if order.last:
                return
            loss = self._evaluate(step)
            # Classic coding, the first step, or a return from sleep. Once the master has gone on, so does the worker.
            while not self._fresh(step) and self._is_current(order):
                loss = self._evaluate(step)
            if self._fresh(step) and self._is_current(order):
                frame = self._encode(order)
                frame.figures[:] = loss, step - min(self._evaluated_at.values()), time.monotonic() - began_s
                reply(frame)
            yield step, loss

    def _order_after(self, step: int) -> Frame:
        with self._changed:
            while True:
                if (order := self._order) and (order.last or (order.step > step and not self._abandoned)):
                    return order
                if self._abandoned:
                    raise ConnectionError("rank 0 has gone, and its final weights did not reach this rank")
                self._changed.wait()

    def _is_current(self, order: Frame) -> bool:
        latest = self._order or order  # a new connection repeats the order
        return latest.step == order.step and not latest.last

    def _fresh(self, step: int) -> bool:
        whole = len(self._evaluated_at) == self._code.copies
        return whole and step - min(self._evaluated_at.values()) <= age_limit(self._code)

    def _evaluate(self, step: int) -> float:
        slot = next_slot(self._evaluated_at, self._code.copies)
        loss = self._loss(self.model, self._partitions[slot], step)
        found = torch.autograd.grad(loss, self._parameters, allow_unused=True) if loss.requires_grad else ()
        if all(gradient is None for gradient in found):
            raise InputError("the loss does not depend on the model that is passed to it; use that one")
        parts = [
            torch.zeros_like(p) if g is None else g.to_dense() for g, p in zip(found, self._parameters, strict=True)
        ]
        self._gradients[slot] = (
            flatten_into(self._gradients[slot], parts) if slot in self._gradients else flatten(parts)
        )
        self._evaluated_at[slot] = step
        return loss.item()

    def _encode(self, order: Frame) -> Frame:
        frame, device = Frame(self._replies, order.step), self._parameters[0].device
        weights = self._code.encoding[self._rank] * order.figures
        total = frame.body if device.type == "cpu" else torch.empty_like(frame.body, device=device)
        total.copy_(self._gradients[0]).mul_(float(weights[self._partitions[0]]))  # in the message's own precision
        for slot, partition in enumerate(self._partitions[1:], start=1):
            total.add_(self._gradients[slot], alpha=float(weights[partition]))
        frame.body.copy_(total)
        return frame
