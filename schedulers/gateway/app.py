"""The gateway's HTTP server."""

import asyncio
import gc
import logging
import os
import resource
import signal

from aiohttp import web
from aiohttp.http import HttpProcessingError

from stallscope.core.control.advice import Advisor
from stallscope.core.errors import InputError

from .catalogue import entry
from .clock import now
from .exchange import Exchange
from .fleet import Fleet
from .protocol import DEADLINE_HEADER, Failure, Question, read_question
from .settings import Settings, parse_seconds

_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses")
_BODIES_HELD = 16  # of the largest size; small ones share the same room
_UPLOAD_S = 60.0
_FAREWELL_S = 5.0
_log = logging.getLogger(__name__)


class Front:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._settings = fleet, fleet.settings
        self._held_bytes = 0

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            if request.method == "POST" and request.path in _PATHS:
                return await self._complete(request)
            if request.method == "GET" and f"{request.path}/".startswith("/v1/models/"):
                return await self._list_models(request)
            if request.method == "GET" and request.path == "/health":
                return web.json_response(self._fleet.status())
            raise Failure(404, "not_found", f"the gateway serves POST {', '.join(_PATHS)}, and GET /v1/models, /health")
        except Failure as failure:
            return failure.as_response()

    async def _complete(self, request: web.BaseRequest) -> web.StreamResponse:
        deadline_s, body = self._deadline_s(request), bytearray()
        try:
            await self._receive(request, body)
            return await Exchange(self._fleet, request, body, read_question(request.path, body), deadline_s).run()
        finally:
            self._held_bytes -= len(body)

    def _deadline_s(self, request: web.BaseRequest) -> float:
        try:
            text = request.headers.get(DEADLINE_HEADER)
            return now() + (self._settings.deadline_s if text is None else parse_seconds(text, DEADLINE_HEADER))
        except InputError as error:
            raise Failure(400, "invalid_deadline", str(error)) from error

    async def _receive(self, request: web.BaseRequest, body: bytearray) -> None:
        most = self._settings.max_body_bytes
        try:
            async with asyncio.timeout(_UPLOAD_S):
                while max(len(body), request.content_length or 0) <= most:
                    if request.headers.get("Expect", "").lower() == "100-continue" and not body:
                        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                        request.writer.output_size = 0
                    if not (more := await request.content.readany()):
                        return
                    body += more
                    self._held_bytes += len(more)
                    if self._held_bytes > _BODIES_HELD * most:
                        raise Failure(429, "overloaded", "the gateway holds too many large requests already", 1)
        except TimeoutError:
            raise Failure(408, "timeout", f"the body did not arrive within {_UPLOAD_S:.0f} s") from None
        except web.RequestPayloadError:
            raise Failure(400, "invalid_body", "the body is not encoded as its headers say") from None
        raise Failure(413, "too_large", f"the body is larger than {most / (1 << 20):g} MiB; see --max-body-mib")

    async def _list_models(self, request: web.BaseRequest) -> web.StreamResponse:
        """If no replica shows any, it is a request like any other, which may wake one or be told why not."""
        self._fleet.refresh(now())
        awake = [replica.catalogue for replica in self._fleet.replicas if not replica.troubled]
        lists = await asyncio.gather(*(each.ask(self._fleet.session, request.headers) for each in awake))
        models = {name: model for found in lists for name, model in found.items()}
        if models or not awake:  # chat programs ask often, and must not wake a replica whose models are known
            resting = [each.catalogue for each in self._fleet.replicas if each.state in ("draining", "asleep")]
            models = {name: entry(name) for each in resting for name in sorted(each.names)} | models
        wanted = request.path.removeprefix("/v1/models").removeprefix("/")
        if not models and wanted:
            raise Failure(503, "unavailable", "no replica shows its models just now; GET /v1/models says why", 5)
        if not models:
            return await Exchange(self._fleet, request, b"", Question(), self._deadline_s(request)).run()
        if wanted and wanted not in models:
            raise Failure(404, "model_not_found", f"no replica serves that model; they have {', '.join(models)}")
        return web.json_response(models[wanted] if wanted else {"object": "list", "data": list(models.values())})


def serve(settings: Settings) -> None:
    """Until SIGINT or SIGTERM."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    logging.getLogger("aiohttp.server").addFilter(_quotes_no_request)
    with Advisor(settings.state_dir, settings.key_file) as advisor:
        asyncio.run(_serve(settings, advisor))


async def _serve(settings: Settings, advisor: Advisor) -> None:
    fleet, stop = Fleet(settings, advisor), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    server = web.Server(Front(fleet).handle, access_log=None, handler_cancellation=True)
    runner = web.ServerRunner(server, shutdown_timeout=_FAREWELL_S)
    await runner.setup()
    try:
        await web.TCPSite(runner, settings.host, settings.port, backlog=1024).start()
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        why = os.strerror(code) if code > 0 else "this machine has no such address"
        raise InputError(f"cannot listen on {settings.host}:{settings.port}: {why}") from error
    async with fleet.running():
        gc.freeze()  # a full collection of the imports would pause every stream
        host, port = runner.addresses[0][:2]
        _log.info("listening on http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)
        if not advisor.nodes():
            _log.warning("no agent answers in %s, so there is no advice until one does", settings.state_dir)
        await stop.wait()
        await runner.cleanup()


def _quotes_no_request(record: logging.LogRecord) -> bool:
    """aiohttp reports a malformed request by quoting it, credentials and all."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))
