"""One client's request, from its admission to its last byte.

Until a token has gone to the client, attempts may fail, be repeated and race. After that there is only the one.
"""

import asyncio
import contextlib
import logging
import math

from aiohttp import web

from ..inference import Refused
from ..inference.core import Batch, Job
from .attempt import Attempt, Broken
from .clock import now
from .fleet import Fleet, Ticket
from .protocol import Failure, Question, passed_on
from .replica import Replica

_MAX_ATTEMPTS = 4
_WORTH_ANOTHER_REPLICA = (404, 408, 429, 500, 501, 502, 503, 504)
_LEAST_HEDGE_S, _BLIND_HEDGE_S = 0.2, 5.0
_SILENCE_S = 600.0
_DEAF_CLIENT_S = 60.0
_log = logging.getLogger(__name__)


class Exchange:
    def __init__(
        self, fleet: Fleet, request: web.BaseRequest, body: bytes | bytearray, question: Question, deadline_s: float
    ) -> None:
        self._fleet, self._request, self._body, self._question = fleet, request, body, question
        self._deadline_s = deadline_s
        self._replicas: list[Replica] = []
        self._job: Job[Ticket] | None = None  # while it waits for a slot
        self._racing: dict[Attempt, asyncio.Task[None]] = {}
        self._made = 0
        self._fallback: Attempt | Failure | None = None  # what the last attempt came to
        self._outcome: asyncio.Future[Attempt | Failure] = asyncio.get_running_loop().create_future()
        self._relayed: Attempt | None = None
        self._moved_s, self._writing = math.inf, False

    async def run(self) -> web.StreamResponse:
        """It is cancelled when the client leaves."""
        self._replicas = await self._fleet.serving(self._question, self._request.headers)
        self._fleet.tickets.add(self)
        self._fleet.note_request()
        try:
            self._enqueue(self._replicas)
            outcome = await self._outcome
            if isinstance(outcome, Failure):
                return outcome.as_response()
            assert outcome.response is not None
            headers = passed_on(outcome.response.headers)
            headers["X-Stallscope-Replica"] = str(outcome.replica.number)
            if not outcome.streams:
                return web.Response(status=outcome.response.status, body=outcome.first, headers=headers)
            headers.setdefault("Content-Type", "text/event-stream")
            return await self._relay(outcome, web.StreamResponse(headers=headers))
        finally:
            self._fleet.tickets.discard(self)
            self._drop_all(but=None)
            self._fleet.dispatch()

    def start(self, batch: Batch[Ticket], replica: Replica) -> None:
        self._job, self._made = None, self._made + 1
        attempt = Attempt(self._fleet, batch, replica, self._question)
        self._racing[attempt] = asyncio.create_task(self._race(attempt))

    def refuse(self, refusal: Refused) -> None:
        self._job = None
        if not self._racing:
            self._settle(self._fallback if isinstance(self._fallback, Attempt) else Failure.of(refusal))

    def review(self, now_s: float) -> None:
        if self._relayed:
            self._review_stream(self._relayed, now_s)
        elif self._outcome.done() or not self._racing:
            return
        elif now_s > self._deadline_s:
            self._settle(Failure(504, "deadline", "the deadline passed before a replica answered", 1))
        elif failed := next((each for each in self._racing if each.replica.has_failed(now_s, begun=False)), None):
            self._retry(failed, Failure(502, "replica_failed", f"the replica is {failed.replica.state}", 1))
        elif len(self._racing) == 1 and not self._job and self._made < _MAX_ATTEMPTS:
            self._hedge(next(iter(self._racing)), now_s)

    def _enqueue(self, replicas: list[Replica]) -> None:
        self._job = self._fleet.job(self, self._question, self._deadline_s, replicas)
        try:
            self._fleet.submit(self._job)
        except Refused as refusal:
            self.refuse(refusal)

    async def _race(self, attempt: Attempt) -> None:
        try:
            await attempt.open(self._request, self._body)
        except Exception as error:
            why = str(error) if isinstance(error, Broken) else f"the request cannot be sent: {type(error).__name__}"
            self._retry(attempt, Failure(502, "replica_failed", why, 1))
            return
        assert attempt.response is not None
        status = attempt.response.status
        if status == 503:
            attempt.replica.fail(now(), loading=True)
            self._retry(attempt, attempt)
        elif status in _WORTH_ANOTHER_REPLICA or (attempt.streams and attempt.erred and not attempt.tokens):
            self._replicas = [replica for replica in self._replicas if replica is not attempt.replica]
            self._retry(attempt, attempt)
        else:
            self._settle(attempt)

    def _hedge(self, attempt: Attempt, now_s: float) -> None:
        expected_s, _, upper_s = attempt.forecast
        usual_s = min(upper_s if upper_s < math.inf else _BLIND_HEDGE_S, (self._deadline_s - attempt.began_s) / 2)
        # A whole answer may be late only because it is long.
        late = self._question.stream and now_s > attempt.began_s + max(usual_s, 1.5 * expected_s, _LEAST_HEDGE_S)
        if not (late or attempt.replica.troubled):
            return
        others = [each for each in self._replicas if each is not attempt.replica and not each.troubled]
        if not attempt.replica.troubled:  # a guess must not take a slot from a request that waits
            others = [each for each in others if each.device.has_room and not self._fleet.core.waiting]
        if others and (attempt.replica.troubled or self._fleet.take_hedge()):
            self._enqueue(others)

    def _retry(self, attempt: Attempt, result: Attempt | Failure) -> None:
        self._drop(attempt)
        self._fallback = result
        if not self._racing:
            self._drop_all(but=None)  # a hedge that still waits had fewer replicas to choose from
            if self._replicas and self._made < _MAX_ATTEMPTS and not self._outcome.done():
                self._enqueue(self._replicas)
            else:
                self._settle(result)
        self._fleet.dispatch()

    def _settle(self, outcome: Attempt | Failure) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)
            self._drop_all(but=outcome)

    def _drop_all(self, but: object) -> None:
        if self._job:
            self._fleet.core.withdraw(self._job)
            self._job = None
        for attempt in [attempt for attempt in self._racing if attempt is not but]:
            self._drop(attempt)

    def _drop(self, attempt: Attempt) -> None:
        if (task := self._racing.pop(attempt)) is not asyncio.current_task():
            task.cancel()
        attempt.close()

    async def _relay(self, attempt: Attempt, response: web.StreamResponse) -> web.StreamResponse:
        first_s = now()
        with contextlib.suppress(ConnectionError):
            await response.prepare(self._request)
            self._relayed = attempt
            await self._write(response, attempt.first)
            if attempt in self._racing:  # otherwise it is an error that no other replica could better
                attempt.pass_first_token(first_s)
                try:
                    while events := await attempt.read():
                        await self._write(response, events)
                except Broken as error:
                    _log.warning("%s: a stream was cut short: %s", attempt.replica.url, error)
                    failure = Failure(502, "replica_failed", f"the answer is incomplete: {error}")
                    await self._write(response, failure.as_event())
        return response

    async def _write(self, response: web.StreamResponse, data: bytes) -> None:
        self._moved_s, self._writing = now(), True
        await response.write(data)
        self._writing = False

    def _review_stream(self, attempt: Attempt, now_s: float) -> None:
        if self._writing:
            if now_s > self._moved_s + _DEAF_CLIENT_S and self._request.transport:
                self._request.transport.abort()
        elif attempt.replica.has_failed(now_s, begun=True):
            attempt.interrupt(f"the replica is {attempt.replica.state}")
        elif now_s > self._moved_s + _SILENCE_S:
            attempt.interrupt(f"the replica has been silent for {_SILENCE_S:.0f} s")
