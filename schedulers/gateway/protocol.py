"""The little of OpenAI's protocol that scheduling needs. Bodies and events are passed on byte for byte."""

import codecs
import enum
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
from aiohttp import web
from multidict import CIMultiDict

from ..inference import Refused

DEADLINE_HEADER = "X-Stallscope-Deadline"
_BYTES_PER_TOKEN = 4
_PICTURE_BYTES = 4096  # what a message with a picture counts as, however long its encoding
_MOST_COMMAS = 1 << 16
_NOT_PASSED_ON = frozenset(
    (
        *("connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "trailer", "upgrade", "expect"),
        *("host", "content-length", "transfer-encoding", "content-encoding", "accept-encoding", "date", "server"),
        DEADLINE_HEADER.lower(),
    )
)


class Failure(Exception):
    """What the client is told, in OpenAI's form."""

    def __init__(self, status: int, code: str, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.status, self._retry_after_s = status, retry_after_s
        kind = "invalid_request_error" if status < 429 else "server_error"
        self._body = msgspec.json.encode({"error": {"message": message, "type": kind, "param": None, "code": code}})

    @classmethod
    def of(cls, refusal: Refused) -> "Failure":
        status = 503 if refusal.reason == "unavailable" else 429
        return cls(status, refusal.reason, str(refusal), refusal.retry_after_s)

    def as_response(self) -> web.Response:
        headers = {} if self._retry_after_s is None else {"Retry-After": str(math.ceil(min(self._retry_after_s, 60)))}
        return web.Response(status=self.status, body=self._body, content_type="application/json", headers=headers)

    def as_event(self) -> bytes:
        return b"data: %b\n\n" % self._body


class _Body(msgspec.Struct):
    model: str | None = None
    stream: bool | None = None
    max_tokens: float | None = None
    max_completion_tokens: float | None = None
    max_output_tokens: float | None = None


class _Chat(_Body):
    messages: list[msgspec.Raw] | None = None


class Question(NamedTuple):
    model: str | None = None
    stream: bool = False
    generates: bool = False
    prompt_tokens: int = 1  # estimated from the length
    max_tokens: float = math.inf
    prefixes: tuple[tuple[int, int], ...] = ()  # for each message: a hash of the chat so far, and its tokens


def read_question(path: str, data: bytes | bytearray) -> Question:
    # Taking millions of messages apart would pause every stream for seconds, and only serves to find a cached chat.
    kind = _Chat if data.count(b",") <= _MOST_COMMAS else _Body
    text = memoryview(data)[len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0 :]
    try:
        body = msgspec.json.decode(text, type=kind, strict=False)
    except ValueError as error:
        raise Failure(400, "invalid_json", f"the body is not a request in JSON, in UTF-8: {error}") from error
    except RecursionError:
        raise Failure(400, "invalid_json", "the body's lists and objects are nested too deeply") from None
    prefixes, digest, counted, rest = [], 0, 0, len(data)
    for message in map(bytes, body.messages or ()) if isinstance(body, _Chat) else ():
        digest = hash((digest, message))
        counted += min(len(message), _PICTURE_BYTES) if b";base64," in message else len(message)
        rest -= len(message)
        prefixes.append((digest, counted // _BYTES_PER_TOKEN))
    limit = body.max_completion_tokens or body.max_output_tokens or body.max_tokens or 0
    generates = not path.endswith("/embeddings")
    tokens = max((counted + rest) // _BYTES_PER_TOKEN, 1)
    most = min(max(limit, 1), 1 << 30) if limit > 0 else math.inf
    return Question(body.model, generates and bool(body.stream), generates, tokens, most, tuple(prefixes[-64:]))


def passed_on(headers: Mapping[str, str]) -> CIMultiDict[str]:
    own = _NOT_PASSED_ON | {name.strip() for name in headers.get("Connection", "").lower().split(",")}
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in own)


class Sign(enum.Enum):
    TOKEN = enum.auto()
    END = enum.auto()
    ERROR = enum.auto()


class _Choice(msgspec.Struct):
    delta: dict[str, Any] | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int | None = None
    output_tokens: int | None = None


class _Answer(msgspec.Struct):
    choices: list[_Choice] | None = None
    type: str | None = None  # in the Responses API
    error: Any = None


class _Whole(msgspec.Struct):
    usage: _Usage


_decode_answer = msgspec.json.Decoder(_Answer).decode
_LAST_RESPONSE_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def whole_events(data: bytes) -> int:
    """How many of the bytes make up events that are complete."""
    return max((place + len(end) for end in (b"\n\n", b"\n\r\n") if (place := data.rfind(end)) >= 0), default=0)


def signs(events: bytes) -> Iterator[Sign]:
    """An event of a form that is not known counts as a token, so that it is neither held back nor repeated."""
    for line in events.splitlines():
        if line.startswith(b"error:"):  # as older llama.cpp has it
            yield Sign.ERROR
        if not line.startswith(b"data:") or not (data := line[5:].strip()):
            continue
        try:
            answer = _decode_answer(data)
        except (ValueError, RecursionError):
            yield Sign.END if data == b"[DONE]" else Sign.TOKEN
            continue
        if answer.error or answer.type == "error":
            yield Sign.ERROR
        elif answer.type in _LAST_RESPONSE_EVENTS:
            yield Sign.END
        elif answer.choices is None and (answer.type or ".delta").endswith(".delta"):
            yield Sign.TOKEN
        for choice in answer.choices or ():
            if choice.text or any(value for key, value in (choice.delta or {}).items() if key != "role"):
                yield Sign.TOKEN
            if choice.finish_reason:
                yield Sign.END


def tokens_used(body: bytes) -> int:
    """Of an answer that came whole; 0 if it does not say."""
    try:
        usage = msgspec.json.decode(body, type=_Whole).usage
    except (ValueError, RecursionError):
        return 0
    return min(max(usage.completion_tokens or usage.output_tokens or 0, 0), 1 << 30)
