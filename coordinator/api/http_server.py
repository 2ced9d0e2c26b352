"""The HTTP server: OpenAI's routes, and what surrounds every route."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from shardline.coordinator.api.call import Call
from shardline.coordinator.api.fields import brief
from shardline.coordinator.api.openai_request import (
    OpenAIRequest,
    UnknownFieldLog,
    UnknownModelError,
    check_model,
    read_openai_request,
)
from shardline.coordinator.api.openai_response import ChatFormat, CompletionFormat, Json, ResponseFormat
from shardline.coordinator.api.operator_routes import OperatorRoutes, ProfilerOffError
from shardline.coordinator.api.reply import Delta, Reply
from shardline.coordinator.api.served_model import Job
from shardline.coordinator.api.service import Backend, Service
from shardline.errors import AuthenticationError, InvalidRequestError, QueueFullError, UnavailableError
from shardline.rpc_contract import MAX_REQUEST_BYTES, REQUEST_ID_HEADER

log = logging.getLogger(__name__)

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

_PROBES = ("/health", "/ready")  # The only routes that need no key.
_ROUTINE = ("/metrics", "/status")
BODY_SECONDS = 60  # A stalled upload must not keep its place among the requests being prepared.
_CALL: ContextVar[Call] = ContextVar("call")

# Status, type and code, with subclasses before their bases.
_ERROR_SHAPES: tuple[tuple[type[Exception], int, str, str | None], ...] = (
    (UnknownModelError, 404, "invalid_request_error", "model_not_found"),
    (ProfilerOffError, 403, "invalid_request_error", "profiler_off"),
    (InvalidRequestError, 400, "invalid_request_error", None),
    (AuthenticationError, 401, "invalid_request_error", "invalid_api_key"),
    (QueueFullError, 429, "rate_limit_error", "queue_full"),
    (UnavailableError, 503, "server_error", "unavailable"),
    (Exception, 500, "server_error", None),
)
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_PROTOCOL_ERRORS = (web.RequestPayloadError, HttpProcessingError)
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Keeps nginx from holding tokens back.
}


def create_runner(service: Service, grace_seconds: float) -> web.AppRunner:
    routes, operator = _Routes(service), OperatorRoutes(service)
    app = web.Application(middlewares=[_around_routes(service)])
    app.add_routes(
        [
            web.post("/v1/chat/completions", routes.chat_completions),
            web.post("/v1/completions", routes.completions),
            web.get("/v1/models", routes.models),
            web.get("/v1/models/{name:.+}", routes.model),
            web.get("/health", operator.health),
            web.get("/ready", operator.ready),
            web.get("/metrics", operator.metrics),
            web.get("/status", operator.status),
            web.post("/profile", operator.profile),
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

    def _model_card(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._service.created,
            "owned_by": "shardline",
            "max_model_len": self._service.backend().context,
        }

    async def _generate(self, http: web.Request, chat: bool) -> web.StreamResponse:
        call, backend = _CALL.get(), self._service.backend()
        request, job = await self._prepare(http, chat, backend)
        self._unknown_fields.note(request.unknown_fields)
        call.log_prompt(request.generation.prompt)
        with self._service.submit(job, call) as reply:
            format = (ChatFormat if chat else CompletionFormat)(
                request, reply, backend.model.tokenizer, call.request_id
            )
            if request.stream:
                return await self._stream(http, reply, format, request.include_usage)
            whole = await reply.read_all()
        return web.json_response(text=await self._encode(format.whole, whole))

    async def _prepare(self, http: web.Request, chat: bool, backend: Backend) -> tuple[OpenAIRequest, Job]:
        def prepare() -> tuple[OpenAIRequest, Job]:
            request = read_openai_request(body, chat, self._service.model_names)
            return request, backend.model.prepare(request.generation, backend.context)

        with self._service.preparing() as hold:
            body = await _read_body(http, hold)
            return await self._service.prepare(len(body), prepare)

    async def _stream(
        self, http: web.Request, reply: Reply, format: ResponseFormat, include_usage: bool
    ) -> web.StreamResponse:
        call = _CALL.get()
        response = web.StreamResponse(headers={**_STREAM_HEADERS, REQUEST_ID_HEADER: call.request_id})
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
                last = [_to_json(_describe(error, call.explain(error))[1])]
            await response.write_eof(_events(*last, "[DONE]"))
        return response

    def _encode(self, shape: Callable[[Delta], Json], delta: Delta) -> Awaitable[str]:
        return self._service.encode(delta, lambda delta: _to_json(shape(delta)))


def _events(*payloads: str) -> bytes:
    return "".join(f"data: {payload}\n\n" for payload in payloads).encode()


async def _read_body(http: web.Request, hold: Callable[[int], None]) -> bytes:
    parts: list[bytes] = []
    size = 0
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while max(size, http.content_length or 0) <= MAX_REQUEST_BYTES:
                if not (part := await http.content.readany()):
                    return b"".join(parts)
                hold(len(part))
                parts.append(part)
                size += len(part)
    except TimeoutError:
        raise web.HTTPRequestTimeout from None
    except (*_PROTOCOL_ERRORS, ConnectionError):
        raise InvalidRequestError("The request body is cut short, or is not encoded as its headers say.") from None
    raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES, size)


def _around_routes(service: Service) -> Middleware:
    """Every request passes through this, whether or not it has a route, before any of its body is read."""

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        route = resource.canonical if resource else "unknown"  # Not the path, which is the client's text.
        with service.open_call(route, request.headers.get(REQUEST_ID_HEADER, "")) as call:
            _CALL.set(call)
            try:
                if route not in _PROBES:
                    service.authenticate(call, request.headers.get("Authorization", ""))
                response = await handler(request)
            except Exception as error:
                response = _error_response(request, error, call)
            if not response.prepared:
                response.headers[REQUEST_ID_HEADER] = call.request_id
            call.status = response.status
            call.is_routine = route in _PROBES or (route in _ROUTINE and response.status == 200)
            return response

    return middleware


def _error_response(http: web.Request, error: Exception, call: Call) -> web.Response:
    if isinstance(error, web.HTTPException):
        message = {
            404: f"There is no route {brief(http.path)}. OpenAI clients need a base URL that ends in /v1.",
            405: f"{brief(http.path)} takes {error.headers.get('Allow')}, not {brief(http.method)}.",
            408: f"The request body did not arrive within {BODY_SECONDS} seconds.",
            413: f"The request body is over the limit of {MAX_REQUEST_BYTES} bytes.",
        }.get(error.status, error.reason)
        status, body = error.status, _describe(InvalidRequestError(message), message)[1]
        headers = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
    else:
        status, body = _describe(error, call.explain(error))
        headers = _ERROR_HEADERS.get(status)
    response = web.json_response(body, status=status, headers=headers)
    if http.content.exception():  # aiohttp will drop the connection, so the client must not reuse it.
        response.force_close()
    return response


def _describe(error: Exception, message: str) -> tuple[int, Json]:
    """An error's status and body."""
    status, kind, code = next(shape[1:] for shape in _ERROR_SHAPES if isinstance(error, shape[0]))
    param = error.field if isinstance(error, InvalidRequestError) else None
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
