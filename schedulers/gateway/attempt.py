"""One sending of a request to one replica."""

import itertools

import aiohttp
from aiohttp import web

from stallscope import tracer

from ..inference.core import Batch
from .clock import now
from .fleet import Fleet, Ticket, size
from .protocol import Question, Sign, passed_on, signs, tokens_used, whole_events
from .replica import Replica

_MAX_ANSWER_BYTES, _MAX_HELD_BYTES = 256 << 20, 8 << 20
_numbers = itertools.count()


class Broken(Exception):
    """The replica did not see the request through. The message is fit for the client."""


class Attempt:
    response: aiohttp.ClientResponse | None = None

    def __init__(self, fleet: Fleet, batch: Batch[Ticket], replica: Replica, question: Question) -> None:
        self.replica, self.forecast, self.began_s = replica, batch.run.forecast, batch.run.began_s
        self.first = b""  # the events up to the first token, or else the whole answer
        self.streams = self.erred = False
        self._fleet, self._batch, self._question = fleet, batch, question
        self._rest = b""
        self.tokens = 0
        self._mark: tracer.Request | None = None
        self._in_tail = self._ended = self._complete = self._closed = self._broke = False
        replica.enter(question, self.began_s)

    async def open(self, request: web.BaseRequest, body: bytes | bytearray) -> None:
        """Returns at the first token, or with the whole answer. Raises Broken."""
        if self._fleet.recording and body:
            # The number's top byte lets `explain` tell the replicas' requests apart.
            number = self.replica.number << 24 | next(_numbers) % (1 << 24)
            parent = request.headers.get("traceparent")
            self._mark = tracer.request(self._question.prompt_tokens, number=number, traceparent=parent)
        try:
            self.response = response = await self._fleet.session.request(
                request.method,
                self.replica.url + str(request.rel_url),
                data=body or None,
                headers=passed_on(request.headers),
                allow_redirects=False,
            )
            if not (self._question.stream and response.status == 200 and response.content_type != "application/json"):
                await self._read_whole(response)
                return
        except (aiohttp.ClientError, OSError) as error:
            raise self._broken(error) from error
        self.streams = True
        while not (self.tokens or self._ended or self.erred):
            self.first += await self.read()
            if len(self.first) > _MAX_HELD_BYTES:
                raise Broken("the replica's stream holds no token")

    async def read(self) -> bytes:
        """Whole events only, so that an error can follow them. Nothing at the stream's end. Raises Broken."""
        assert self.response is not None
        while not (length := whole_events(self._rest)):
            try:
                more = await self.response.content.readany()
            except (aiohttp.ClientError, OSError) as error:
                raise self._broken(error) from error
            if not more:
                return self._last()
            self._rest += more
            if len(self._rest) > _MAX_HELD_BYTES:
                raise Broken("the replica's answer is not a stream of events")
        events, self._rest = self._rest[:length], self._rest[length:]
        self._note(events)
        return events

    def pass_first_token(self, at_s: float) -> None:
        """Apart from `open`, so that the client has its token before the predictor learns."""
        self._fleet.core.answered(self._batch, at_s, learn=not self.erred)
        self._in_tail = True
        self.replica.remember(self._question)
        self._fleet.dispatch()

    def interrupt(self, why: str) -> None:
        if self.response:
            self.response.content.set_exception(Broken(why))

    def close(self) -> None:
        """Frees the slot. Closing the connection is what makes an engine stop."""
        if self._closed:
            return
        self._closed, now_s = True, now()
        if self.response:
            (self.response.release if self._complete else self.response.close)()
        good = self._complete and not self.erred
        if self._mark:
            self._mark.end(self.tokens or None, failed=self._broke or self.erred)
        if good and self.tokens:
            self._fleet.note_length(self._question, self.tokens)
            actual = self.tokens if self.streams else size(self._question, self.replica, self.tokens)
            self._fleet.core.finish(self._batch, now_s, learn=self._in_tail or not self._question.stream, size=actual)
        else:
            # One that was overtaken shows only that it would have taken longer still, which is news if it was late.
            late = not (self._in_tail or self._broke or self.erred) and now_s > self.began_s + self.forecast.upper_s
            self._fleet.core.finish(self._batch, now_s, learn=late or (good and not self._question.stream))
        if good and not self.streams:
            self.replica.remember(self._question)
        self.replica.leave(self._question, self._complete)

    async def _read_whole(self, response: aiohttp.ClientResponse) -> None:
        body = bytearray()
        async for more in response.content.iter_any():
            body += more
            if len(body) > _MAX_ANSWER_BYTES:
                raise Broken(f"the replica's answer is longer than {_MAX_ANSWER_BYTES >> 20} MiB")
        self.first, self._complete, self.erred = bytes(body), True, response.status != 200
        if not self.erred:
            self.replica.hear(now())
            self.tokens = tokens_used(self.first) if self._question.generates else 0

    def _last(self) -> bytes:
        rest, self._rest = self._rest, b""
        if rest.strip() == b"data: [DONE]":  # without the blank line
            self._ended = True
            return rest + b"\n\n"
        if not (self._ended or self.erred):
            self._broke = True
            raise Broken("the replica ended its stream in mid-answer")
        self._complete = True
        return b""

    def _note(self, events: bytes) -> None:
        found = list(signs(events))
        self._ended |= Sign.END in found
        self.erred |= Sign.ERROR in found
        if found:  # a keep-alive comment shows no progress
            self.replica.hear(now())
        if tokens := found.count(Sign.TOKEN):
            self.tokens += tokens
            if self._mark:
                self._mark.token(tokens)

    def _broken(self, error: Exception) -> Broken:
        self._broke = True
        self.replica.fail(now())
        # Not the error's own words, which may quote the request.
        unreached = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
        return Broken("the replica cannot be reached" if unreached else "the connection to the replica broke")
