"""The replicas together: the scheduling core, and everything that happens by the clock."""

import asyncio
import contextlib
import logging
import math
from collections import deque
from collections.abc import AsyncIterator, Mapping
from statistics import fmean
from typing import Any, Protocol

import aiohttp

from stallscope import tracer
from stallscope.core.control.advice import Advisor, report_serving_pressure

from ..inference import Refused, Work
from ..inference.core import Batch, Core, Job
from ..inference.memory import SAVE_PERIOD_S, Memory
from ..inference.power import PRESSURE_PERIOD_S
from .catalogue import having
from .clock import now
from .protocol import Question
from .replica import Replica
from .settings import Settings

_TICK_S, _IDLE_TICK_S = 0.025, 0.5
_SPARE_AFTER_S = 2.0  # of queueing, before a sleeping replica is woken to help the others
_LISTING_PATIENCE_S = 1.0
_HEDGES_PER_REQUEST, _MOST_HEDGES = 0.1, 5.0
_USUAL_TOKENS = 256
_PROMPT_TOKEN_COST = 0.1  # in generated tokens
_log = logging.getLogger(__name__)


class Ticket(Protocol):
    def start(self, batch: Batch["Ticket"], replica: Replica) -> None: ...
    def refuse(self, refusal: Refused) -> None: ...
    def review(self, now_s: float) -> None: ...


class Fleet:
    session: aiohttp.ClientSession

    def __init__(self, settings: Settings, advisor: Advisor) -> None:
        self.settings, self._advisor = settings, advisor
        self.replicas = [Replica(each, n, advisor, settings.wake_timeout_s) for n, each in enumerate(settings.replicas)]
        self.core: Core[Ticket] = Core(settings.max_waiting)
        self.tickets: set[Ticket] = set()
        self.recording = False
        self._by_device = {replica.device: replica for replica in self.replicas}
        self._memory = Memory(settings.memory, {replica.url: replica.device.predictor for replica in self.replicas})
        self._lengths: deque[int] = deque(maxlen=32)  # of answers that ended by themselves
        self._states = dict.fromkeys(self.replicas, "ready")
        self._stirred = asyncio.Event()
        self._pressure, self._told_s, self._queue_since_s, self._advised_s = 0.0, -math.inf, math.inf, -math.inf
        self._planning: asyncio.Handle | None = None
        self._hedges = _MOST_HEDGES
        self._warned = False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        # Without a jar, one client's cookies cannot reach the replica in another's name.
        options: dict[str, Any] = {"cookie_jar": aiohttp.DummyCookieJar(), "skip_auto_headers": ["Accept-Encoding"]}
        timeout = aiohttp.ClientTimeout(sock_connect=5)
        # Engines close a connection that has rested for 5 s, and a request must not cross that.
        pool = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)
        async with (
            aiohttp.ClientSession(connector=pool, timeout=timeout, **options) as self.session,
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True), **options) as checks,
            asyncio.TaskGroup() as group,
        ):
            chores = [group.create_task(self._tick(checks)), group.create_task(self._save())]
            yield
            for chore in chores:
                chore.cancel()
            await asyncio.gather(*(replica.close() for replica in self.replicas))
            self._memory.save(self._memory.snapshot())
            report_serving_pressure(0.0, self.settings.state_dir)

    async def serving(self, question: Question, headers: Mapping[str, str]) -> list[Replica]:
        """The replicas that have the question's model. Raises Failure."""
        if len(self.replicas) > 1 and question.model:
            awake = [replica.catalogue for replica in self.replicas if not replica.troubled]
            for catalogue in awake:
                catalogue.renew(self.session, headers)
            if awaited := [each.asking for each in awake if each.in_doubt and each.asking]:
                await asyncio.wait(awaited, timeout=_LISTING_PATIENCE_S)
        chosen = having(question.model, [replica.catalogue for replica in self.replicas])
        return [replica for replica in self.replicas if replica.catalogue in chosen]

    def job(self, ticket: Ticket, question: Question, deadline_s: float, replicas: list[Replica]) -> Job[Ticket]:
        """A stream's work is its prompt, and its tail the other tokens. Any other answer is all work."""
        tokens = fmean(min(length, question.max_tokens) for length in self._lengths or [_USUAL_TOKENS])
        # Only a name that a replica has, or clients could make the predictor grow.
        model = f" of {question.model}" if any(question.model in each.catalogue.names for each in replicas) else ""
        kind = "prompt" if question.stream else "answer" if question.generates else "other"
        sizes = {replica.device: size(question, replica, tokens) for replica in replicas}
        tail = Work(f"tokens{model}", tokens) if question.stream else None
        return Job(ticket, Work(kind + model, max(sizes.values())), deadline_s, tuple(sizes), tail=tail, sizes=sizes)

    def submit(self, job: Job[Ticket]) -> None:
        """Raises Refused. The ticket may be started before this returns."""
        self.refresh(now_s := now())
        self.core.submit(job, now_s)
        if len(self.core.waiting) == 1:
            self._dispatch(now_s)
        self.dispatch()
        self._stirred.set()

    def dispatch(self) -> None:
        """Once for all that happens in this turn of the loop, so that planning takes less as the loop falls behind."""
        if self.core.waiting and not self._planning:
            self._planning = asyncio.get_running_loop().call_soon(self._plan)

    def note_request(self) -> None:
        self._hedges = min(self._hedges + _HEDGES_PER_REQUEST, _MOST_HEDGES)

    def take_hedge(self) -> bool:
        """Where every request is late, the replicas are busy, and sending each twice would make that worse."""
        allowed = self._hedges >= 1
        self._hedges -= allowed
        return allowed

    def note_length(self, question: Question, tokens: int) -> None:
        if 0 < tokens < question.max_tokens:
            self._lengths.append(tokens)

    def status(self) -> dict[str, Any]:
        self.refresh(now())
        replicas = [
            {
                "url": replica.url,
                "nodes": replica.nodes,
                "models": sorted(replica.catalogue.names),
                "state": replica.state,
                "running": len(replica.device.predictor.runs),
                "slots": replica.device.predictor.slots,
            }
            for replica in self.replicas
        ]
        return {"replicas": replicas, "waiting": len(self.core.waiting), "pressure": self._pressure}

    def _plan(self) -> None:
        self._planning = None
        self.refresh(now_s := now())
        self._dispatch(now_s)

    def _dispatch(self, now_s: float) -> None:
        batches, refused = self.core.dispatch(now_s)
        for batch in batches:
            batch.jobs[0].ticket.start(batch, self._by_device[batch.device])
        for job, refusal in refused:
            job.ticket.refuse(refusal)

    def refresh(self, now_s: float) -> None:
        if self._advisor.wait_for_change(0) or now_s > self._advised_s + _IDLE_TICK_S:
            self._advised_s, advice = now_s, self._advisor.nodes()
            for replica in self.replicas:
                replica.take_advice(advice, now_s)
        for replica in self.replicas:
            replica.refresh(now_s)

    async def _tick(self, checks: aiohttp.ClientSession) -> None:
        began_s = now()
        while True:
            self.refresh(now_s := now())
            for ticket in list(self.tickets):
                ticket.review(now_s)
            self.dispatch()
            wanted = self._wanted(now_s)
            for replica in self.replicas:
                replica.tend(checks, replica.device in wanted, now_s)
                # A clock may come and go many times a minute.
                if self._states[replica] != (state := replica.state.replace("slowed", "ready")):
                    self._states[replica] = state
                    _log.info("%s is %s", replica.url, state.replace("_", " "))
            self._report(now_s)
            if now_s > began_s + 5:
                self._warn_of_strangers()
            if not (self.tickets or self._pressure):
                self._stirred.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._stirred.wait(), _IDLE_TICK_S)
            await asyncio.sleep(_TICK_S)

    def _wanted(self, now_s: float) -> set[object]:
        self._queue_since_s = min(self._queue_since_s, now_s) if self.core.waiting else math.inf
        spare = now_s > self._queue_since_s + _SPARE_AFTER_S
        choices = {job.devices for job in self.core.waiting}
        return {each for devices in choices if spare or all(each.opens_in_s for each in devices) for each in devices}

    def _report(self, now_s: float) -> None:
        pressure = 1.0 if self.core.waiting else max(each.device.predictor.load(now_s) for each in self.replicas)
        if now_s > self._told_s + PRESSURE_PERIOD_S or abs(pressure - self._pressure) >= 0.2:
            self._pressure, self._told_s = pressure, now_s
            report_serving_pressure(pressure, self.settings.state_dir)
            self.recording = self.recording or tracer.connect(self.settings.state_dir, client=True)

    def _warn_of_strangers(self) -> None:
        if self._warned or not (known := self._advisor.nodes()):
            return
        self._warned = True
        for replica in self.replicas:
            if strangers := [node for node in replica.nodes or ["its node"] if node not in known]:
                _log.warning("%s: no advice on %s; nodes= takes %s", replica.url, strangers[0], ", ".join(known))

    async def _save(self) -> None:
        while True:
            await asyncio.sleep(SAVE_PERIOD_S)
            await asyncio.to_thread(self._memory.save, self._memory.snapshot())


def size(question: Question, replica: Replica, tokens: float) -> float:
    """Of a request's work on that replica, if its answer has so many tokens."""
    prompt = max(question.prompt_tokens - replica.cached_tokens(question), 1)
    return prompt * _PROMPT_TOKEN_COST + tokens if question.generates and not question.stream else prompt
