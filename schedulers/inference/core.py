"""The scheduling core: admission, placement and batching. It has no clock, thread or socket of its own."""

import bisect
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from .features import Work
from .predictor import Forecast, Predictor, Run

Ticket = TypeVar("Ticket")

_LOOKAHEAD = 16  # waiting jobs that are planned for, among those with the same choice of devices
_SAMPLED, _SAMPLED_PER_SLOT = 64, 16  # waiting jobs that stand for a longer queue, in an admission
_GOLDEN = (math.sqrt(5) - 1) / 2
_HELD_BACK = 3  # of those, how many are offered a free slot in vain before it is left free
_RETEST_S = 10.0
_LEAST_RETRY_S = 0.05


class Refused(Exception):
    """The request was not run. `reason` is "deadline", "overloaded" or "unavailable"."""

    def __init__(self, reason: str, message: str, retry_after_s: float) -> None:
        super().__init__(message)
        self.reason, self.retry_after_s = reason, max(retry_after_s, _LEAST_RETRY_S)


@dataclass(eq=False)
class Device:
    """Where batches run: a processor, or a replica. Its owner keeps the fields up to date."""

    name: str
    predictor: Predictor
    opens_in_s: float = 0.0  # above 0 it starts nothing; infinite if waiting for it is of no use
    doubt_s: float = 0.0  # counts against it in placement, and never towards a refusal
    deadlines_s: dict[Run, float] = field(default_factory=dict)
    tails_s: dict[Run, float] = field(default_factory=dict)  # still to come, after these runs
    refusing_since_s: float = math.inf  # while idle

    @property
    def has_room(self) -> bool:
        return not self.opens_in_s and len(self.predictor.runs) < self.predictor.slots


@dataclass(eq=False)
class Job(Generic[Ticket]):
    """The deadline is for `work`. A `tail`, such as the tokens after the first, keeps the slot beyond that."""

    ticket: Ticket
    work: Work
    deadline_s: float
    devices: tuple[Device, ...]
    max_batch: int = 1
    shape: Hashable = None  # only jobs of one model and shape share a batch
    tail: Work | None = None
    sizes: Mapping[Device, float] = field(default_factory=dict)  # where a device has less to do, thanks to a cache
    slot_s: Mapping[Device, float] = field(default_factory=dict)  # its share of a slot's time, under full load
    least_s: float = 0.0  # with less time left, it is not worth starting

    def work_on(self, device: Device) -> Work:
        return Work(self.work.model, self.sizes.get(device, self.work.size))


@dataclass(eq=False)
class Batch(Generic[Ticket]):
    jobs: list[Job[Ticket]]
    device: Device
    run: Run
    following: list[Work]  # what was left waiting for the device


class _Option(NamedTuple):
    device: Device
    wait_s: float
    forecast: Forecast


class _Slots(dict[Device, list[float]]):
    """For each device, a heap of the times from now at which its slots come free."""

    def __init__(self, now_s: float) -> None:
        self._now_s = now_s

    def __missing__(self, device: Device) -> list[float]:
        predictor = device.predictor
        busy_s = [
            max(left_s, 1e-6) + device.tails_s.get(run, 0.0)
            for run, left_s in predictor.remaining_s(self._now_s).items()
        ]
        times_s = busy_s + [0.0] * (predictor.slots - len(busy_s))
        self[device] = sorted(max(time_s, device.opens_in_s) for time_s in times_s)
        return self[device]

    def wait_s(self, device: Device) -> float:
        return 0.0 if device.has_room and device not in self else self[device][0]

    def take(self, device: Device, job: Job[Ticket], times: float = 1) -> None:
        heapq.heapreplace(self[device], self[device][0] + times * job.slot_s.get(device, 0.0))


class Core(Generic[Ticket]):
    """Earliest deadline first. Call `dispatch` after every change, and now and then while jobs wait."""

    def __init__(self, max_waiting: int) -> None:
        self.waiting: list[Job[Ticket]] = []
        self._max_waiting = max_waiting
        # The last admission's, for a dispatch in the same instant. It is half the work of an unqueued request.
        self._fresh: tuple[Job[Ticket], float, list[_Option]] | None = None

    def submit(self, job: Job[Ticket], now_s: float) -> None:
        """Raises Refused if even a lucky run would be late."""
        slots = _Slots(now_s)
        if all(device.opens_in_s == math.inf for device in job.devices):
            raise _unavailable()
        if len(self.waiting) >= self._max_waiting:
            wait_s = min(map(slots.wait_s, job.devices))
            raise Refused("overloaded", f"{len(self.waiting)} requests are waiting already", wait_s)
        place = bisect.bisect(self.waiting, job.deadline_s, key=lambda other: other.deadline_s)
        if place and job.deadline_s < math.inf:
            count = min(place, _SAMPLED + _SAMPLED_PER_SLOT * sum(device.predictor.slots for device in job.devices))
            for number in range(count):
                # One from each stretch of the queue, at places that no rhythm in the requests can follow.
                ahead = self.waiting[int((number + number * _GOLDEN % 1) * place / count)]
                slots.take(min(ahead.devices, key=slots.wait_s), ahead, place / count)
        options = _options(job, slots, now_s)
        wait_s = min(option.wait_s for option in options)
        soonest_s = min(option.wait_s + option.forecast.lower_s for option in options)
        if now_s + soonest_s <= job.deadline_s:
            # Behind others it needs an even chance: long shots would fill the slots with work that ends up late.
            job.least_s = min(each.forecast.expected_s if place else each.forecast.lower_s for each in options)
        elif not _due_for_retest(options, now_s):
            raise _late(soonest_s, job.deadline_s - now_s, wait_s)
        job.slot_s = {option.device: _slot_s(job, option.device) for option in options}
        self.waiting.insert(place, job)
        self._fresh = (job, now_s, options) if len(self.waiting) == 1 else None

    def withdraw(self, job: Job[Ticket]) -> None:
        if job in self.waiting:
            self.waiting.remove(job)

    def dispatch(self, now_s: float) -> tuple[list[Batch[Ticket]], list[tuple[Job[Ticket], Refused]]]:
        """The batches that have begun, for the caller to run, and the waiting jobs that have lost their chance."""
        opens_in_s = {each: min(device.opens_in_s for device in each) for each in {job.devices for job in self.waiting}}
        refused = [
            (job, _unavailable() if wait_s == math.inf else _late(wait_s + job.least_s, job.deadline_s - now_s, wait_s))
            for job in self.waiting
            if (wait_s := opens_in_s[job.devices]) == math.inf or now_s + wait_s + job.least_s > job.deadline_s
        ]
        for job, _ in refused:
            self.waiting.remove(job)
        batches = []
        while any(device.has_room for each in opens_in_s for device in each) and (batch := self._next_batch(now_s)):
            batches.append(batch)
        self._fresh = None
        return batches, refused

    def answered(self, batch: Batch[Ticket], now_s: float, *, learn: bool = True) -> None:
        """The work of a job with a tail is done, and the tail begins."""
        tail = batch.jobs[0].tail
        assert tail is not None
        self.finish(batch, now_s, learn=learn)
        batch.run = batch.device.predictor.begin(tail, now_s)

    def finish(self, batch: Batch[Ticket], now_s: float, *, learn: bool = True, size: float | None = None) -> None:
        batch.device.deadlines_s.pop(batch.run, None)
        batch.device.tails_s.pop(batch.run, None)
        self._fresh = None
        batch.device.predictor.end(batch.run, now_s, learn=learn, size=size)

    def _next_batch(self, now_s: float) -> Batch[Ticket] | None:
        slots = _Slots(now_s)
        planned: Counter[tuple[Device, ...]] = Counter()
        held_back: Counter[Device] = Counter()
        for job in self.waiting:
            planned[job.devices] += 1
            hopeful = (device.has_room and held_back[device] < _HELD_BACK for device in job.devices)
            if planned[job.devices] > _LOOKAHEAD or not any(hopeful):
                continue
            fresh, self._fresh = self._fresh, None
            options = fresh[2] if fresh and fresh[:2] == (job, now_s) else _options(job, slots, now_s)
            for option in sorted(options, key=lambda option: _cost(job, option, now_s)):
                if option.wait_s:
                    # A quick device that is busy may still beat a slow one that is free.
                    slots.take(option.device, job)
                    break
                if batch := self._begin(job, option, now_s):
                    return batch
                held_back[option.device] += 1
        return None

    def _begin(self, first: Job[Ticket], option: _Option, now_s: float) -> Batch[Ticket] | None:
        """The largest batch that makes neither its own jobs late nor one that is running. None if there is none."""
        device, predictor = option.device, option.device.predictor
        fellows = (job for job in self.waiting if job is not first and _match(job, first) and device in job.devices)
        jobs = [first, *itertools.islice(fellows, first.max_batch - 1)]
        while jobs:
            work = Work(first.work.model, sum(job.work_on(device).size for job in jobs))
            following = _as_batches(job for job in self.waiting if job not in jobs and device in job.devices)
            plain = len(jobs) == 1 and not following
            forecast = option.forecast if plain else predictor.forecast(work, now_s, following)
            left_s = min(job.deadline_s for job in jobs) - now_s
            # Where even one job alone is not safe, small batches would only lengthen the queue.
            takes_s = forecast.upper_s if option.forecast.upper_s <= left_s else forecast.expected_s
            if (len(jobs) == 1 or takes_s <= left_s) and not _harms(device, work, forecast, left_s, now_s):
                tail_s = _tail_s(first, device)
                run = predictor.begin(work, now_s, forecast)
                device.deadlines_s[run], device.tails_s[run], device.refusing_since_s = now_s + left_s, tail_s, math.inf
                for job in jobs:
                    self.waiting.remove(job)
                return Batch(jobs, device, run, following)
            del jobs[len(jobs) * 7 // 8 :]
        return None


def _harms(device: Device, work: Work, forecast: Forecast, left_s: float, now_s: float) -> bool:
    if not device.deadlines_s:
        return False
    without_s = device.predictor.remaining_s(now_s)
    with_s = device.predictor.remaining_s(now_s, (work, forecast.expected_s))
    for run, deadline_s in device.deadlines_s.items():
        expected_s, _, upper_s = run.forecast
        for margin in (1.0, min(upper_s / expected_s, 2.0)):
            if without_s[run] * margin <= deadline_s - now_s < with_s[run] * margin:
                return True
        age_s = now_s - run.began_s
        # A batch that is far past its forecast anyway may be stuck, and must not keep the others out.
        on_course = upper_s < math.inf and age_s + without_s[run] < 2 * expected_s
        pushed = with_s[run] > max((1 + device.predictor.tolerance) * expected_s - age_s, 1.02 * without_s[run])
        if on_course and pushed and without_s[run] + forecast.upper_s <= left_s:
            return True
    return False


def _options(job: Job[Ticket], slots: _Slots, now_s: float) -> list[_Option]:
    options = []
    for device in job.devices:
        if device.opens_in_s < math.inf:
            options.append(_Option(device, slots.wait_s(device), device.predictor.forecast(job.work_on(device), now_s)))
    return options


def _cost(job: Job[Ticket], option: _Option, now_s: float) -> tuple[bool, bool, float]:
    """An open device before one that has to wake, then one that is in time, then the soonest end."""
    device = option.device
    answer_s = option.wait_s + option.forecast.expected_s + device.doubt_s
    return device.opens_in_s > 0, now_s + answer_s > job.deadline_s, answer_s + _tail_s(job, device)


def _tail_s(job: Job[Ticket], device: Device) -> float:
    predictor = device.predictor
    return predictor.crowded_s(job.tail, min(len(predictor.runs) + 1, predictor.slots)) if job.tail else 0.0


def _slot_s(job: Job[Ticket], device: Device) -> float:
    predictor, (model, size) = device.predictor, job.work_on(device)
    own_s = predictor.crowded_s(Work(model, size * job.max_batch), 1 if job.tail else predictor.slots) / job.max_batch
    return own_s + (predictor.crowded_s(job.tail, predictor.slots) if job.tail else 0.0)


def _match(job: Job[Ticket], other: Job[Ticket]) -> bool:
    return other.max_batch > 1 and (job.work.model, job.shape) == (other.work.model, other.shape)


def _as_batches(jobs: Iterable[Job[Ticket]]) -> list[Work]:
    batches: list[list[Job[Ticket]]] = []
    for job in jobs:
        if batch := next((each for each in batches if len(each) < job.max_batch and _match(job, each[0])), None):
            batch.append(job)
        elif len(batches) < 4:
            batches.append([job])
        else:
            break
    return [Work(batch[0].work.model, sum(job.work.size for job in batch)) for batch in batches]


def _due_for_retest(options: Sequence[_Option], now_s: float) -> bool:
    """A forecast that is too dark refuses everything, and so would never be corrected."""
    for device, wait_s, _ in options:
        if not wait_s and not device.predictor.runs:
            device.refusing_since_s = min(device.refusing_since_s, now_s)
            if now_s >= device.refusing_since_s + _RETEST_S:
                return True
    return False


def _unavailable() -> Refused:
    return Refused("unavailable", "nothing that could run the request is available", 5.0)


def _late(needs_s: float, left_s: float, wait_s: float) -> Refused:
    message = f"the request would need {needs_s:.3g} s or more, and {max(left_s, 0):.3g} s are left until its deadline"
    return Refused("deadline", message, wait_s)
