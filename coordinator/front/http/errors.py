"""How an HTTP request fails, from the reading of its body on, and what its client is then told."""

import asyncio
import logging
import time
import zlib
from collections.abc import Callable
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from shardline.contracts.rpc import MAX_REQUEST_BYTES
from shardline.coordinator.front import limits
from shardline.coordinator.front.anthropic.errors import describe_for_anthropic, is_anthropic_route
from shardline.coordinator.front.call import Call
from shardline.coordinator.front.fields import brief
from shardline.coordinator.front.http.cors import ForeignPageError
from shardline.coordinator.front.http.missing_routes import MissingRouteError, explain_missing
from shardline.coordinator.front.http.operator_routes import ProfilerOffError
from shardline.coordinator.front.openai.request import UnknownModelError
from shardline.errors import (
    AuthenticationError,
    ContextLengthError,
    InvalidRequestError,
    PermissionDeniedError,
    QueueFullError,
    RateLimitError,
    UnavailableError,
)


class UnknownResponseError(InvalidRequestError):
    """No response of that id is stored for the request's API key."""


class LoraUpdatesOffError(InvalidRequestError):
    """An adapter was to be loaded or unloaded, and the operator has not allowed that."""


class PreviousResponseError(InvalidRequestError):
    """The same, for the response that a request continues."""


# Status, type and code, with subclasses before their bases.
_ERROR_SHAPES: tuple[tuple[type[Exception], int, str, str | None], ...] = (
    (UnknownModelError, 404, "invalid_request_error", "model_not_found"),
    (MissingRouteError, 404, "invalid_request_error", "route_not_supported"),
    (UnknownResponseError, 404, "invalid_request_error", "response_not_found"),
    (PreviousResponseError, 400, "invalid_request_error", "previous_response_not_found"),
    (ProfilerOffError, 403, "invalid_request_error", "profiler_off"),
    (LoraUpdatesOffError, 403, "invalid_request_error", "lora_updates_off"),
    (ForeignPageError, 403, "invalid_request_error", "origin_not_allowed"),
    (ContextLengthError, 400, "invalid_request_error", "context_length_exceeded"),
    (InvalidRequestError, 400, "invalid_request_error", None),
    (PermissionDeniedError, 403, "invalid_request_error", "permission_denied"),
    (AuthenticationError, 401, "invalid_request_error", "invalid_api_key"),
    (RateLimitError, 429, "rate_limit_error", "rate_limit_exceeded"),
    (QueueFullError, 429, "rate_limit_error", "queue_full"),
    (UnavailableError, 503, "server_error", "unavailable"),
    (Exception, 500, "server_error", None),
)
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_BASE_URLS = "OpenAI clients need a base URL that ends in /v1, and Anthropic's one that does not."
_PROTOCOL_ERRORS = (web.RequestPayloadError, HttpProcessingError)


async def read_body(http: web.Request, hold: Callable[[int], None]) -> bytes:
    """Decompressed here, since aiohttp would go on inflating a body that has been refused."""
    encoding = http.headers.get("Content-Encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise InvalidRequestError(f"Content-Encoding is {brief(encoding)}; it must be gzip or deflate, or be left out.")
    inflater = None if encoding == "identity" else zlib.decompressobj(zlib.MAX_WBITS | 32)  # Either header.
    parts: list[bytes] = []
    size = 0
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            while max(size, http.content.total_bytes, http.content_length or 0) <= MAX_REQUEST_BYTES:
                part = await http.content.readany()
                if inflater and (inflater.unused_data or not (part or inflater.eof)):
                    raise zlib.error
                if not part:
                    return b"".join(parts)
                if inflater:
                    part = await asyncio.to_thread(inflater.decompress, part, MAX_REQUEST_BYTES + 1 - size)
                hold(len(part))
                parts.append(part)
                size += len(part)
    except TimeoutError:
        raise web.HTTPRequestTimeout from None
    except (*_PROTOCOL_ERRORS, ConnectionError, zlib.error):
        raise InvalidRequestError("The request body is cut short, or is not encoded as its headers say.") from None
    raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES, size)


class ShortProtocolErrors(logging.Filter):
    """aiohttp logs a client's bad HTTP as an error, with a traceback that quotes the client's bytes."""

    _quiet_until = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if not (record.exc_info and isinstance(record.exc_info[1], _PROTOCOL_ERRORS)):
            return True
        if time.monotonic() < self._quiet_until:  # Such clients try again without end.
            return False
        self._quiet_until = time.monotonic() + 60
        record.msg = "Refused a request that was not valid HTTP. Is a gRPC or TLS client using this port?"
        record.args, record.exc_info = (), None
        record.levelno, record.levelname = logging.WARNING, "WARNING"
        return True


def error_response(http: web.Request, error: Exception, call: Call) -> web.Response:
    if isinstance(error, web.HTTPNotFound) and (reason := explain_missing(http.path)):
        error = MissingRouteError(reason)
    if isinstance(error, web.HTTPException):
        message = {
            404: f"There is no route {brief(http.path)}. {_BASE_URLS}",
            405: f"{brief(http.path)} takes {error.headers.get('Allow')}, not {brief(http.method)}.",
            408: f"The request body did not arrive within {limits.BODY_SECONDS} seconds.",
            413: f"The request body is over the limit of {MAX_REQUEST_BYTES} bytes.",
        }.get(error.status, error.reason)
        status, body = error.status, describe(InvalidRequestError(message), message)[1]
        headers = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
    else:
        status, body = describe(error, call.explain(error))
        headers = _ERROR_HEADERS.get(status)
        if isinstance(error, RateLimitError):
            headers = {"Retry-After": str(error.retry_after)}
    if is_anthropic_route(http.path):
        body = describe_for_anthropic(status, body, call.request_id)
    response = web.json_response(body, status=status, headers=headers)
    if http.content.exception():  # aiohttp will drop the connection, so the client must not reuse it.
        response.force_close()
    return response


def describe(error: Exception, message: str) -> tuple[int, dict[str, Any]]:
    """An error's status and body."""
    status, kind, code = next(shape[1:] for shape in _ERROR_SHAPES if isinstance(error, shape[0]))
    param = error.field if isinstance(error, InvalidRequestError) else None
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
