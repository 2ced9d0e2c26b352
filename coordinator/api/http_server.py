"""The HTTP routes: OpenAI's, /health and /metrics."""

import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web
from aiohttp.http import HttpProcessingError

from shardline.coordinator.api.fields import brief
from shardline.coordinator.api.openai_request import (
    OpenAIRequest,
    UnknownFieldLog,
    UnknownModelError,
    check_model,
    read_openai_request,
)
from shardline.coordinator.api.openai_response import ChatFormat, CompletionFormat, Json, ResponseFormat
from shardline.coordinator.api.reply import Delta, Reply
from shardline.coordinator.api.served_model import Job
from shardline.coordinator.api.service import Service
from shardline.errors import InvalidRequestError, QueueFullError, ShardlineError, UnavailableError
from shardline.rpc_contract import MAX_REQUEST_BYTES

log = logging.getLogger(__name__)

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

# Status, type and code, with subclasses before their bases.
_ERROR_SHAPES: tuple[tuple[type[Exception], int, str, str | None], ...] = (
    (UnknownModelError, 404, "invalid_request_error", "model_not_found"),
    (InvalidRequestError, 400, "invalid_request_error", None),
    (QueueFullError, 429, "rate_limit_error", "queue_full"),
    (UnavailableError, 503, "server_error", "unavailable"),
    (Exception, 500, "server_error", None),
)
_PROTOCOL_ERRORS = (web.RequestPayloadError, HttpProcessingError)
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Keeps nginx from holding tokens back.
}


def create_runner(service: Service, grace_seconds: float) -> web.AppRunner:
    routes = _Routes(service)
    app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_REQUEST_BYTES)
    app.add_routes(
        [
            web.post("/v1/chat/completions", routes.chat_completions),
            web.post("/v1/completions", routes.completions),
            web.get("/v1/models", routes.models),
            web.get("/v1/models/{name:.+}", routes.model),
            web.get("/health", routes.health),
            web.get("/metrics", routes.metrics),
        ]
    )
    log.addFilter(_shorten_protocol_errors)
    return web.AppRunner(
        app,
        logger=log,
        access_log=None,
        handler_cancellation=True,  # A client that disconnects aborts its request.
        shutdown_timeout=grace_seconds / 2,  # aiohttp waits this long twice.
    )


def _shorten_protocol_errors(record: logging.LogRecord) -> bool:
    """aiohttp logs a client's bad HTTP as an error, with a traceback that quotes the client's bytes."""
    if record.exc_info and isinstance(record.exc_info[1], _PROTOCOL_ERRORS):
        record.msg = "Refused a request that was not valid HTTP. Is a gRPC or TLS client using this port?"
        record.args, record.exc_info = (), None
        record.levelno, record.levelname = logging.WARNING, "WARNING"
    return True


class _Routes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._unknown_fields = UnknownFieldLog()

    async def chat_completions(self, http: web.Request) -> web.StreamResponse:
        return await self._generate(http, chat=True)

    async def completions(self, http: web.Request) -> web.StreamResponse:
        return await self._generate(http, chat=False)

    async def models(self, http: web.Request) -> web.Response:
        cards = [self._model_card(name) for name in self._service.model_names]
        return web.json_response({"object": "list", "data": cards})

    async def model(self, http: web.Request) -> web.Response:
        check_model(http.match_info["name"], self._service.model_names)
        return web.json_response(self._model_card(http.match_info["name"]))

    async def health(self, http: web.Request) -> web.Response:
        self._service.backend()
        return web.json_response({"status": "ok"})

    async def metrics(self, http: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=self._service.metrics.render(), headers=headers)

    def _model_card(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._service.created,
            "owned_by": "shardline",
            "max_model_len": self._service.backend().context,
        }

    async def _generate(self, http: web.Request, chat: bool) -> web.StreamResponse:
        backend = self._service.backend()
        body = await _read_body(http)

        def prepare() -> tuple[OpenAIRequest, Job]:
            request = read_openai_request(body, chat, self._service.model_names)
            return request, backend.model.prepare(request.generation, backend.context)

        request, job = await self._service.run_aside(len(body), prepare)
        self._unknown_fields.note(request.unknown_fields)
        with self._service.submit(job) as reply:
            format = (ChatFormat if chat else CompletionFormat)(request, reply, backend.model.tokenizer)
            if request.stream:
                return await self._stream(http, reply, format, request.include_usage)
            whole = await reply.read_all()
        return web.json_response(text=await self._encode(format.whole, whole))

    async def _stream(
        self, http: web.Request, reply: Reply, format: ResponseFormat, include_usage: bool
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers=_STREAM_HEADERS)
        with suppress(ConnectionError):  # The client has gone, so there is nobody to tell.
            await response.prepare(http)
            try:
                while (delta := await reply.read()).finish_reason is None:
                    await response.write(_events(await self._encode(format.chunk, delta)))
                last = [await self._encode(format.chunk, delta)]
                if include_usage:
                    last.append(_to_json(format.usage_chunk()))
            except ConnectionError:
                raise
            except Exception as error:  # The status has been sent, so the error goes as an event.
                last = [_to_json(_describe(error)[1])]
            await response.write_eof(_events(*last, "[DONE]"))
        return response

    def _encode(self, shape: Callable[[Delta], Json], delta: Delta) -> Awaitable[str]:
        return self._service.encode(delta, lambda delta: _to_json(shape(delta)))


def _events(*payloads: str) -> bytes:
    return "".join(f"data: {payload}\n\n" for payload in payloads).encode()


async def _read_body(http: web.Request) -> bytes:
    if (http.content_length or 0) > MAX_REQUEST_BYTES:  # aiohttp would read up to the limit first.
        raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES, http.content_length or 0)
    try:
        return await http.read()
    except (*_PROTOCOL_ERRORS, ConnectionError):
        raise InvalidRequestError("The request body is cut short, or is not encoded as its headers say.") from None


@web.middleware
async def _errors_as_json(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as refusal:
        message = {
            404: f"There is no route {brief(request.path)}. OpenAI clients need a base URL that ends in /v1.",
            405: f"{brief(request.path)} takes {refusal.headers.get('Allow')}, not {brief(request.method)}.",
            413: f"The request body is over the limit of {MAX_REQUEST_BYTES} bytes.",
        }.get(refusal.status, refusal.reason)
        headers = {"Allow": refusal.headers["Allow"]} if "Allow" in refusal.headers else None
        body = _describe(InvalidRequestError(message))[1]
        return web.json_response(body, status=refusal.status, headers=headers)
    except Exception as error:
        status, body = _describe(error)
        response = web.json_response(body, status=status)
        if request.content.exception():  # aiohttp will drop the connection, so the client must not reuse it.
            response.force_close()
        return response


def _describe(error: Exception) -> tuple[int, Json]:
    """Give an error's status and body, and log it if it is a fault of ours."""
    message = str(error)
    if not isinstance(error, ShardlineError):
        log.error("An HTTP request failed.", exc_info=error)
        message = "The server failed on this request. Its log has the details."
    status, kind, code = next(shape[1:] for shape in _ERROR_SHAPES if isinstance(error, shape[0]))
    param = error.field if isinstance(error, InvalidRequestError) else None
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
