"""A request's tokens on their way to a front: a Feed in the coordinator, and a RequestStream in the front."""

import asyncio
from array import array
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from shardline.coordinator.engine.interface import FinishReason, TokenChunk, TokenLogprobs
from shardline.coordinator.scheduling.request import Request
from shardline.errors import ShardlineError, UnavailableError

MAX_CHUNK_TOKENS = 512  # A backlog is unpacked and detokenised on the event loop, so it comes in parts.

_PackedLogprobs = tuple[list[float], bytes, bytes]  # The tokens' logprobs, and their alternatives' ids and logprobs.


class _Update(NamedTuple):
    token_ids: list[int]
    logprobs: _PackedLogprobs | None
    prompt_logprobs: list[_PackedLogprobs] | None
    finish_reason: FinishReason | None
    cached_tokens: int
    scheduled_at: float
    seed: int
    pooled: bytes = b""


News = int | list[int] | _Update | ShardlineError  # Nearly always one token id, which is the cheapest to send.
Batch = list[Any]  # Flat pairs of a stream's number and its News. Tuples would take twice as long to pickle.


class Outbox:
    """One front's unfinished requests, by stream number. A step's news of them leaves in one message."""

    def __init__(self, send: Callable[[Batch], None]) -> None:
        self.requests: dict[int, Request] = {}
        self.by_client = Counter[int]()  # How many of them each has.
        self._send = send
        self._news: Batch = []

    def open(self, number: int, request: Request) -> None:
        self.requests[number] = request
        self.by_client[request.client] += 1

    def close(self, number: int) -> Request | None:
        if request := self.requests.pop(number, None):
            self.by_client[request.client] -= 1
        return request

    def add(self, number: int, news: News) -> None:
        if not self._news:
            asyncio.get_running_loop().call_soon(self.flush)
        self._news += number, news

    def flush(self) -> None:
        news, self._news = self._news, []
        self._send(news)


class Feed:
    __slots__ = ("_is_plain", "_number", "_outbox", "_request", "_sent")

    def __init__(self, request: Request, outbox: Outbox, number: int) -> None:
        self._request, self._outbox, self._number = request, outbox, number
        self._sent, self._is_plain = len(request.tokens), False
        outbox.open(number, request)

    def notify(self) -> None:
        """The request has grown, and may have finished."""
        request = self._request
        tokens, start, self._sent = request.tokens, self._sent, len(request.tokens)
        if self._is_plain and not request.finish_reason:
            self._outbox.add(self._number, tokens[start] if self._sent == start + 1 else tokens[start:].tolist())
            return
        drawn = prompt = None
        if request.logprobs is not None:
            drawn, request.logprobs = _pack(request.logprobs), []
        if (scored := request.prompt_logprobs) is not None:  # Whole, by the first token.
            prompt = [_pack(scored[at : at + MAX_CHUNK_TOKENS]) for at in range(0, len(scored), MAX_CHUNK_TOKENS)]
        request.prompt_logprobs, self._is_plain = None, drawn is None
        cached = min(request.cached_tokens or 0, request.prompt_length)  # Resumed tokens may have been cached too.
        facts = request.finish_reason, cached, request.scheduled_at, request.sampling.seed, request.pooled
        self._outbox.add(self._number, _Update(tokens[start:].tolist(), drawn, prompt, *facts))
        if request.finish_reason:
            self._outbox.close(self._number)

    def fail(self, error: ShardlineError) -> None:
        if len(self._request.tokens) > self._sent:  # Drawn earlier in the same run of steps.
            self.notify()
        self._outbox.add(self._number, error)
        self._outbox.close(self._number)


class RequestStream:
    """Tokens wait here for a slow reader, so that it holds up nobody else."""

    def __init__(self, on_close: Callable[[bool], None]) -> None:
        """`on_close` is told whether the engine may still have the request."""
        self._on_close = on_close
        self._tokens = array("I")
        self._logprobs: list[TokenLogprobs] = []
        self._prompt_logprobs: list[TokenLogprobs] | None = None
        self._packed_prompt_logprobs: list[_PackedLogprobs] = []
        self._latest = _Update([], None, None, None, 0, 0.0, 0)
        self._error: ShardlineError | None = None
        self._reader: asyncio.Future[None] | None = None

    @property
    def unread(self) -> int:
        return len(self._tokens)

    def receive(self, news: News) -> None:
        if isinstance(news, int):
            self._tokens.append(news)
        elif isinstance(news, list):
            self._tokens.fromlist(news)
        elif isinstance(news, _Update):
            self._latest = news
            self._tokens.fromlist(news.token_ids)
            self._logprobs += _unpack(news.logprobs) if news.logprobs else ()
            if news.prompt_logprobs is not None:
                self._prompt_logprobs, self._packed_prompt_logprobs = [], news.prompt_logprobs
        else:
            self._error = self._error or news
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    async def read(self) -> TokenChunk:
        """Wait for more tokens. A failure is raised once the tokens before it have been read."""
        if self._tokens or self._error:
            await asyncio.sleep(0)  # Or a reader with a backlog would keep the loop to itself.
        else:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        while self._packed_prompt_logprobs and self._prompt_logprobs is not None:
            self._prompt_logprobs += _unpack(self._packed_prompt_logprobs.pop(0))
            await asyncio.sleep(0)
        if not (tokens := self._tokens[:MAX_CHUNK_TOKENS].tolist()):
            assert self._error is not None
            raise self._error
        logprobs = self._logprobs[:MAX_CHUNK_TOKENS] or None
        del self._tokens[:MAX_CHUNK_TOKENS], self._logprobs[:MAX_CHUNK_TOKENS]
        latest, of_prompt, self._prompt_logprobs = self._latest, self._prompt_logprobs, None
        finish_reason = None if self._tokens else latest.finish_reason
        return TokenChunk(
            tokens,
            logprobs,
            finish_reason,
            latest.cached_tokens,
            latest.scheduled_at,
            of_prompt,
            latest.seed,
            latest.pooled,
        )

    def close(self) -> None:
        """Abort the request if it is unfinished. Every stream must be closed; twice is harmless."""
        self._on_close(not (self._error or self._latest.finish_reason))
        self._logprobs, self._prompt_logprobs = [], None  # A stalled call may outlive its stream.
        self._packed_prompt_logprobs.clear()
        self.receive(UnavailableError("The stream was closed."))


def _pack(entries: list[TokenLogprobs]) -> _PackedLogprobs:
    top_ids, top_logprobs = array("i"), array("f")
    for entry in entries:
        top_ids.extend(entry.top_ids)
        top_logprobs.extend(entry.top_logprobs)
    return [entry.logprob for entry in entries], top_ids.tobytes(), top_logprobs.tobytes()


def _unpack(packed: _PackedLogprobs) -> list[TokenLogprobs]:
    logprobs, top_ids, top_logprobs = packed[0], array("i", packed[1]), array("f", packed[2])
    width = len(top_ids) // len(logprobs)
    tops = (slice(index * width, (index + 1) * width) for index in range(len(logprobs)))
    return [
        TokenLogprobs(logprob, top_ids[top] or (), top_logprobs[top] or ())
        for logprob, top in zip(logprobs, tops, strict=True)
    ]
