"""What every HTTP API shares: the way from a body to a Reply, and from a Reply to server-sent events."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from aiohttp import web

from shardline.coordinator.front.call import CURRENT_CALL
from shardline.coordinator.front.choice import Delta
from shardline.coordinator.front.http.errors import read_body
from shardline.coordinator.front.http.writer import begin, send_body, write
from shardline.coordinator.front.json_text import json_pieces, to_json
from shardline.coordinator.front.limits import KEEP_ALIVE_SECONDS
from shardline.coordinator.front.openai.logprobs import Json
from shardline.coordinator.front.openai.request import open_body
from shardline.coordinator.front.reply import Reply
from shardline.coordinator.front.request import GenerationRequest
from shardline.coordinator.front.service import Backend, Service

_Rest = TypeVar("_Rest")

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Keeps nginx from holding tokens back.
}


class EventWriter(ABC):
    """Formats a reply of one choice as events, each of which is named by its "type"."""

    @abstractmethod
    def opening(self) -> list[Json]:
        """Called once the first delta has been read, so the reply knows its cached tokens."""

    @abstractmethod
    async def events(self, delta: Delta) -> list[Json]:
        """Those of a delta with a finish reason end the stream."""

    @abstractmethod
    def keep_alive(self) -> list[Json]:
        """Not a comment: Codex drops a stream that has no event for five minutes."""

    @abstractmethod
    def failure(self, error: Exception, message: str) -> list[Json]:
        """Ends a stream whose status has been sent."""

    def encode(self, event: Json) -> str:
        return to_json(event)


async def generate(
    http: web.Request, service: Service, read: Callable[[bytes, list[str]], tuple[GenerationRequest, _Rest]]
) -> tuple[GenerationRequest, _Rest, Reply]:
    """Read a request and submit it. Enter the reply's `with` block at once.

    `read` takes the body and the served names. It and what it returns must pickle.
    """
    call = CURRENT_CALL.get()
    service.backend()
    async with service.preparing() as hold:
        body = await read_body(http, hold)
        generation, rest, jobs = await service.prepare(len(body), partial(read, body, service.model_names))
        del body  # It may be large, and the wait long.
    call.log_prompts(generation.prompts)
    return generation, rest, await service.submit(generation, jobs, call)


async def answer_aside(
    http: web.Request, service: Service, answer: Callable[[Json, Backend], Json]
) -> web.StreamResponse:
    """Answer a request that generates nothing. `answer` takes its fields, and must pickle."""
    service.backend()
    async with service.preparing(for_queue=False) as hold:
        body = await read_body(http, hold)
        answered = await service.answer_aside(len(body), partial(_answer, answer, body, service.model_names))
        hold(len(answered))  # Until it has been read.
        return await send_body(http, answered)


async def begin_stream(http: web.Request, reply: Reply) -> tuple[web.StreamResponse, Delta | None]:
    """Under a grammar, also reads the first delta: only the workers find some faults, which should still be a 400."""
    delta = await reply.read() if reply.choices[0].job.sampling.grammar else None
    return await begin(http, _STREAM_HEADERS), delta


async def send_events(http: web.Request, reply: Reply, writer: EventWriter) -> web.StreamResponse:
    response, delta = await begin_stream(http, reply)
    with suppress(ConnectionError):  # The client has gone, so there is nobody to tell.
        try:
            delta = delta or await reply.read()
            await write(http, response, _named(writer, writer.opening()))
            written_at = time.monotonic()
            while reply.unfinished:
                events, now = await writer.events(delta), time.monotonic()
                if events or now - written_at > KEEP_ALIVE_SECONDS:
                    await write(http, response, _named(writer, events or writer.keep_alive()))
                    written_at = now
                delta = await reply.read()
            last = await writer.events(delta)
        except ConnectionError:
            raise
        except Exception as error:
            last = writer.failure(error, CURRENT_CALL.get().explain(error))
        await write(http, response, _named(writer, last), last=True)
    return response


def _named(writer: EventWriter, events: list[Json]) -> bytes:
    return "".join(f"event: {event['type']}\ndata: {writer.encode(event)}\n\n" for event in events).encode()


def _answer(answer: Callable[[Json, Backend], Json], body: bytes, names: list[str], backend: Backend) -> bytes:
    return "".join(json_pieces(answer(open_body(body, names), backend))).encode()
