"""Writing HTTP replies under a deadline, so that a client that stops reading cannot hold their memory."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from aiohttp import web

from shardline.contracts.rpc import REQUEST_ID_HEADER
from shardline.coordinator.front import limits
from shardline.coordinator.front.call import CURRENT_CALL
from shardline.coordinator.front.json_text import json_pieces, take_bytes
from shardline.coordinator.front.service import Service

_WRITE_BYTES = 256 * 1024  # The deadline is for each write, so a slow link may take any time over a long reply.
_NEVER_WAITS_BYTES = 4096  # Into an empty buffer, so much stays below the transport's high-water mark.
_JSON_HEADERS = {"Content-Type": "application/json; charset=utf-8"}


async def begin(http: web.Request, headers: dict[str, str]) -> web.StreamResponse:
    response = web.StreamResponse(headers={**headers, REQUEST_ID_HEADER: CURRENT_CALL.get().request_id})
    with suppress(ConnectionError):  # The first write raises it again.
        await response.prepare(http)
    return response


async def write(http: web.Request, response: web.StreamResponse, data: bytes, *, last: bool = False) -> None:
    """Raises ConnectionError if the client has gone, or has stopped reading and is now cut off."""
    if (transport := http.transport) is None:
        raise ConnectionResetError
    if len(data) <= _NEVER_WAITS_BYTES and not transport.get_write_buffer_size():  # Spares each token a timer.
        await (response.write_eof(data) if last else response.write(data))
        return
    try:
        for start in range(0, len(data), _WRITE_BYTES):
            await asyncio.sleep(0)  # A write yields only to a slow reader, and megabytes would stall other streams.
            async with asyncio.timeout(limits.WRITE_SECONDS):
                await response.write(data[start : start + _WRITE_BYTES])
        if last:
            async with asyncio.timeout(limits.WRITE_SECONDS):
                await response.write_eof()
    except TimeoutError:
        transport.abort()
        raise ConnectionResetError from None


async def send_body(http: web.Request, body: bytes) -> web.StreamResponse:
    """A whole reply whose JSON is at hand."""
    if len(body) <= _NEVER_WAITS_BYTES:
        return web.json_response(text=body.decode())
    response = await begin(http, _JSON_HEADERS)
    with suppress(ConnectionError):
        await write(http, response, body, last=True)
    return response


async def send_json(
    http: web.Request, service: Service, size_bytes: int, shape: Callable[[], object]
) -> web.StreamResponse:
    """A whole reply. A long one is encoded only as fast as the client reads it."""
    pieces = json_pieces(await service.run_aside(size_bytes, shape))
    take = partial(take_bytes, pieces, _WRITE_BYTES)
    body = await service.run_aside(size_bytes, take)
    if len(body) < _WRITE_BYTES:
        return await send_body(http, body)
    response = await begin(http, _JSON_HEADERS)
    with suppress(ConnectionError):
        while len(body) >= _WRITE_BYTES:
            await write(http, response, body)
            body = await service.run_aside(max(size_bytes, len(body)), take)
        await write(http, response, body, last=True)
    return response
