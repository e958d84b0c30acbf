"""The scheduling core around torch models in this process."""

import copy
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from stallscope.core.control.advice import Advisor, NodeState, report_serving_pressure

from .core import Batch, Core, Device, Job
from .features import Work
from .memory import SAVE_PERIOD_S, Memory
from .power import PRESSURE_PERIOD_S, PowerWatch
from .predictor import Forecast, Predictor

if TYPE_CHECKING:
    from .lanes import Lane, Model

_TICK_S, _IDLE_TICK_S = 0.01, 0.25
_PROFILE_ROUNDS = 2
_log = logging.getLogger(__name__)


class BatchReport(NamedTuple):
    device: str
    work: Work  # its size counts the numbers in the inputs
    items: int
    forecast: Forecast  # made before it began
    following: Sequence[Work]  # the batches that were waiting then
    began_s: float  # by time.monotonic
    ended_s: float


class _Served(NamedTuple):
    copies: dict[Device, "Model"]
    max_batch: int


class _Request(NamedTuple):
    inputs: Any
    future: Future[Any]


class Scheduler:
    """Batches requests for several models, and runs them so that each meets its deadline. Any thread may call it.

    `concurrency` batches may share each device, as long as that keeps each within the share `tolerance` of its
    forecast or a deadline demands it. `memory` is a file that keeps what was learned across restarts.
    `on_batch` is called after each batch, on the thread that ran it.
    """

    def __init__(
        self,
        devices: str | Sequence[str] = "cpu",
        *,
        concurrency: int = 2,
        tolerance: float = 0.15,
        max_waiting: int = 1024,
        memory: str | Path | None = None,
        state_dir: str | Path | None = None,
        on_batch: Callable[[BatchReport], None] | None = None,
    ) -> None:
        import torch

        from . import lanes

        names = [devices] if isinstance(devices, str) else list(map(str, devices))
        if not names or len(set(names)) < len(names) or concurrency < 1 or max_waiting < 1:
            raise ValueError(
                "it takes at least one device, each named once, and concurrency and max_waiting of 1 or more"
            )
        if not tolerance >= 0:
            raise ValueError(f"tolerance must be 0 or more, and is {tolerance}")
        self._describe, self._on_batch, self._state_dir = lanes.describe, on_batch, state_dir
        self._devices = tuple(Device(name, Predictor(concurrency, tolerance=tolerance)) for name in names)
        self._free = {each: [lanes.Lane(torch.device(each.name)) for _ in range(concurrency)] for each in self._devices}
        self._memory = Memory(memory, {each.name: each.predictor for each in self._devices}) if memory else None
        self._core: Core[_Request] = Core(max_waiting)
        self._models: dict[str, _Served] = {}
        self._changed = threading.Condition()
        self._running = 0
        self._paused = self._closing = False
        self._advisor, self._watch = Advisor(state_dir), PowerWatch()
        self._keeper = threading.Thread(target=self._keep, name="stallscope-scheduler", daemon=True)
        self._keeper.start()

    def add(self, name: str, model: "Model", *, max_batch: int = 8, example: Any = None) -> None:
        """Serve a module, which is moved to the device and put in eval mode, or any function of a batch.

        With an `example` input, it is warmed up and timed at several batch sizes. No other batch runs meanwhile.
        """
        import torch

        if max_batch < 1 or name in self._models:
            raise ValueError(f"{name!r} needs a name of its own, and a max_batch of 1 or more")
        copies = dict.fromkeys(self._devices, model)
        if isinstance(model, torch.nn.Module):
            modules = [model, *(copy.deepcopy(model) for _ in self._devices[1:])]
            copies = {each: module.to(each.name).eval() for each, module in zip(self._devices, modules, strict=True)}
        served = _Served(copies, max_batch)
        if example is not None:
            self._profile(name, served, example)
        self._models[name] = served

    def submit(self, name: str, inputs: Any, deadline_s: float = math.inf) -> Future[Any]:
        """`inputs` is one item without a batch dimension: a tensor, or a tuple or dict of them. Leave it unchanged.

        Raises Refused if the result cannot be there within `deadline_s` from now. The future raises Refused if that
        turns out while the request waits. A request that has begun runs to its end.
        """
        if name not in self._models:
            raise KeyError(f"no model is called {name!r}; there are {sorted(self._models)}")
        if not deadline_s > 0:
            raise ValueError(f"deadline_s must be above 0, and is {deadline_s}")
        (shape, size), request = self._describe(inputs), _Request(inputs, Future())
        with self._changed:
            if self._closing:
                raise RuntimeError("the scheduler is closed")
            now_s, most = time.monotonic(), self._models[name].max_batch
            job = Job(request, Work(name, size), now_s + deadline_s, self._devices, most, shape)
            self._core.submit(job, now_s)
            if len(self._core.waiting) == 1:
                self._changed.notify_all()
            room = any(device.has_room for device in self._devices)
        request.future.add_done_callback(self._withdraw)
        if room:
            self._dispatch()
        return request.future

    def forecast(self, name: str, inputs: Any, items: int = 1) -> Forecast:
        """For a batch of such inputs, from its start, on the device that would be quickest just now."""
        work = Work(name, self._describe(inputs)[1] * items)
        with self._changed:
            return min(device.predictor.forecast(work, time.monotonic()) for device in self._devices)

    def close(self) -> None:
        """Waits for the requests that were accepted."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._keeper.join()
        self._advisor.close()
        for lanes in self._free.values():
            for lane in lanes:
                lane.thread.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _withdraw(self, future: Future[Any]) -> None:
        if future.cancelled():
            with self._changed:
                for job in [job for job in self._core.waiting if job.ticket.future is future]:
                    self._core.withdraw(job)
                    future.set_running_or_notify_cancel()  # for concurrent.futures.wait

    def _dispatch(self) -> None:
        with self._changed:
            if self._paused:
                return
            batches, refused = self._core.dispatch(time.monotonic())
            self._running += len(batches)
            for batch in batches:
                lane = self._free[batch.device].pop()
                lane.thread.submit(self._run, lane, batch)
        # Outside the lock, since a future's callback may submit again.
        for job, refusal in refused:
            if job.ticket.future.set_running_or_notify_cancel():
                job.ticket.future.set_exception(refusal)

    def _run(self, lane: "Lane", batch: Batch[_Request]) -> None:
        requests = [job.ticket for job in batch.jobs if job.ticket.future.set_running_or_notify_cancel()]
        run = batch.run
        outputs, whole = _outputs(lane, self._models[run.work.model].copies[batch.device], requests)
        whole &= len(requests) == len(batch.jobs)
        with self._changed:
            ended_s = time.monotonic()
            self._core.finish(batch, ended_s, learn=whole)
            self._free[batch.device].append(lane)
            self._running -= 1
            if self._paused or self._closing:
                self._changed.notify_all()
        self._dispatch()
        for request, output in zip(requests, outputs, strict=True):
            (request.future.set_exception if isinstance(output, BaseException) else request.future.set_result)(output)
        if self._on_batch and whole:
            report = batch.device.name, run.work, len(requests), run.forecast, batch.following, run.began_s, ended_s
            try:
                self._on_batch(BatchReport(*report))
            except Exception:
                _log.exception("on_batch failed")

    def _profile(self, name: str, served: _Served, example: Any) -> None:
        size = self._describe(example)[1]
        counts = sorted({min(1 << power, served.max_batch) for power in range(served.max_batch.bit_length() + 1)})
        with self._changed:
            self._changed.wait_for(lambda: not self._paused)
            self._paused = True
            self._changed.wait_for(lambda: not self._running)
        try:
            for device, model in served.copies.items():
                lanes = self._free[device]
                for lane in lanes:  # each thread has its own caches to fill
                    for count in counts if lane.device.type == "cuda" else counts[:1]:
                        lane.thread.submit(lane.run, model, [example] * count).result()
                for count in counts * _PROFILE_ROUNDS:
                    with self._changed:
                        run = device.predictor.begin(Work(name, size * count), time.monotonic())
                    outcome = lanes[0].thread.submit(lanes[0].run, model, [example] * count)
                    try:
                        outcome.result()
                    finally:
                        with self._changed:
                            device.predictor.end(
                                run, time.monotonic(), learn=outcome.done() and not outcome.exception()
                            )
        finally:
            with self._changed:
                self._paused = False
                self._changed.notify_all()

    def _keep(self) -> None:
        """What no request sets off: advice, holds, deadlines that pass, and saving."""
        told_s, saved_s, holding = -math.inf, time.monotonic(), False
        with ExitStack() as hold:
            while True:
                with self._changed:
                    self._changed.wait(_TICK_S if self._core.waiting else _IDLE_TICK_S)
                    now_s, load = time.monotonic(), self._running + len(self._core.waiting)
                    self._take_advice(now_s)
                    done = self._closing and not (load or self._paused)
                    due = self._memory and (done or now_s > saved_s + SAVE_PERIOD_S)
                    snapshot = self._memory.snapshot() if self._memory and due else None
                    pressure = max(device.predictor.load(now_s) for device in self._devices)
                self._dispatch()
                wanted = pressure > 0 and (self._running > 0 or self._watch.state is not NodeState.ABOUT_TO_SLEEP)
                if wanted and not holding:
                    hold.enter_context(self._advisor.hold(None, "inference"))
                elif not wanted:
                    hold.close()
                holding = wanted
                if done or now_s > told_s + PRESSURE_PERIOD_S:
                    report_serving_pressure(0.0 if done else pressure, self._state_dir)
                    told_s = now_s
                if self._memory and snapshot:
                    self._memory.save(snapshot)
                    saved_s = now_s
                if done:
                    return

    def _take_advice(self, now_s: float) -> None:
        self._watch.update([self._advisor.local()], now_s)
        for device in self._devices:
            device.predictor.set_power(self._watch.power, now_s)
            # A batch that a sleep cuts in two would be late, and teach nonsense.
            device.opens_in_s = _IDLE_TICK_S if self._watch.state is NodeState.ABOUT_TO_SLEEP else 0.0


def _outputs(lane: "Lane", model: "Model", requests: Sequence[_Request]) -> tuple[list[Any], bool]:
    """Each request's output or error, and whether they came from one batch."""
    try:
        return (lane.run(model, [request.inputs for request in requests]) if requests else []), True
    except BaseException as error:
        if len(requests) == 1:
            return [error], False
    # One bad input, or too little memory for so many, must not fail the others.
    return [_outputs(lane, model, [request])[0][0] for request in requests], False
