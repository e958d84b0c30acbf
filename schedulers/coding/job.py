"""Gradient coding around the user's own model, loss and optimizer."""

import contextlib
import copy
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Self

import torch
import torch.distributed as dist
from torch import nn

from stallscope import tracer
from stallscope.core.control.advice import Advisor, NodeState
from stallscope.core.errors import InputError

from ..training.agreement import agree, own_group, share_first_model, world_size
from ..training.flat import trainable
from .codes import Code, Scheme
from .frames import Frame, Layout
from .line import PARTING_S, Line
from .master import Master, Step
from .worker import REPLY_FIGURES, Loss, Worker

_AWAY = (NodeState.ABOUT_TO_SLEEP, NodeState.ASLEEP)


class GradientCoding:
    """A context manager that every rank enters. Each rank is a worker, and rank 0 is the master as well.

    `loss(model, partition, step)` gives the mean loss of one batch of a partition, from 0 to the world size less 1.
    It must use the model that it is passed: rank 0 works on a copy, in a thread, so that it may straggle too.
    On leaving, every rank has the weights of rank 0, which waits `linger_s` for a rank that does not take them.

    `balance` corrects pipelined CR for workers that are late more often than others; the paper's rule is False.
    `timeout_s` bounds the wait for one step. `first_step` resumes a run, and counts on rank 0 only.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        *,
        scheme: Scheme | str = Scheme.PIPELINED_CR,
        stragglers: int = 1,
        balance: bool = True,
        first_step: int = 0,
        advisor: Advisor | None = None,
        timeout_s: float = 1800,
        linger_s: float = 60,
    ) -> None:
        if scheme not in list(Scheme):
            raise InputError(f"scheme must be one of {', '.join(Scheme)}; it is {scheme!r}")
        if first_step < 0:
            raise InputError(f"first_step must not be negative; it is {first_step}")
        self.code = Code(Scheme(scheme), world_size(), stragglers)
        self._rank, self._model, self._loss, self._balance = dist.get_rank(), model, loss, balance
        self._next_step, self._advisor, self._timeout_s, self._linger_s = first_step, advisor, timeout_s, linger_s
        self._lines: list[Line] = []

    def __enter__(self) -> Self:
        code, parameters = self.code, trainable(self._model)
        self._group = everyone = own_group(self._timeout_s)
        settings = {"scheme": str(code.scheme), "stragglers": code.stragglers}
        self._nodes = agree(everyone, self._model, settings, self._advisor)
        share_first_model(everyone, self._model)

        size = sum(parameter.numel() for parameter in parameters)
        dtype = functools.reduce(torch.promote_types, (parameter.dtype for parameter in parameters), torch.float32)
        orders = Layout(code.workers, size, dtype)
        self._replies = Layout(REPLY_FIGURES, size, torch.float64 if code.needs_float64 else dtype)
        if self._rank:
            self._worker = Worker(code, self._rank, self._model, self._loss, self._replies)
            self._lines = [self._line(0, orders, self._worker.deliver)]
            self._serving = self._worker.serve(self._lines[0].post)
            return self
        self._master = Master(code, parameters, orders, self._balance, self._timeout_s)
        self._worker = Worker(code, 0, copy.deepcopy(self._model), self._loss, self._replies)
        self._lines = [
            self._line(rank, self._replies, functools.partial(self._master.deliver, rank))
            for rank in range(1, code.workers)
        ]
        self._thread = threading.Thread(target=self._work_beside_master, name="stallscope-worker", daemon=True)
        self._thread.start()
        # As for an engine whose transfers pass no hook, `explain` then goes by how steadily the steps come.
        self._request = tracer.request()
        return self

    def steps(self, until: int | None = None) -> Iterator[Step]:
        """On rank 0, yields each step below `until` with the gradient in `.grad`, ready for `optimizer.step()`.

        On other ranks it yields nothing, and works until rank 0 leaves the `with` block.
        """
        if self._rank:
            for _ in self._serving:
                pass
            return
        while until is None or self._next_step < until:
            with tracer.step(number=self._next_step):
                step = self._master.run(self._master.order(self._next_step, away=self._away()), self._send)
            for own, worked_on in zip(self._model.buffers(), self._worker.model.buffers(), strict=True):
                if own.shape == worked_on.shape:  # some models grow a cache
                    own.detach().copy_(worked_on)
            self._request.token()
            self._next_step += 1
            yield step

    def work(self) -> Iterator[tuple[int, float]]:
        """For ranks other than 0, in place of `steps`: yields each step that this rank worked on, and its loss."""
        return self._serving

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if failure is None:
                self._say_goodbye()
        finally:
            for line in self._lines:
                line.close()
            if not self._rank:
                self._worker.deliver(None)
                self._thread.join(None if failure is None else PARTING_S)
                self._request.end()
            dist.destroy_process_group(self._group)

    def _line(self, peer: int, incoming: Layout, deliver: Callable[[Frame | None], None]) -> Line:
        store = dist.PrefixStore(f"line{peer or self._rank}", self._group.get_group_store())  # type: ignore[attr-defined]
        return Line(store, int(self._rank > 0), f"rank {peer}", incoming, deliver, self._timeout_s)

    def _say_goodbye(self) -> None:
        if self._rank:
            for _ in self._serving:
                pass
            self._lines[0].say_left()
            self._lines[0].post(Frame(self._replies, last=True))
        else:
            self._send(self._master.order(self._next_step, last=True))
        deadline_s = time.monotonic() + self._linger_s
        for line in self._lines:
            line.wait_for_end(max(0, deadline_s - time.monotonic()))

    def _send(self, order: Frame) -> None:
        for line in self._lines:
            line.post(order)
        self._worker.deliver(order)

    def _away(self) -> list[int]:
        advice = self._advisor.nodes() if self._advisor else {}
        return [rank for rank, node in enumerate(self._nodes) if node in advice and advice[node].state in _AWAY]

    def _work_beside_master(self) -> None:
        device = next(self._model.parameters()).device
        try:
            with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():  # one per thread
                for _ in self._worker.serve(functools.partial(self._master.deliver, 0)):
                    pass
        except BaseException as failure:
            self._master.fail(failure)
