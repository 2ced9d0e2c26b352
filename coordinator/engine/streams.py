"""Handing tokens to readers without ever making the next step wait behind them."""

import asyncio
from collections import deque
from collections.abc import Callable

from shardline.coordinator.engine.interface import TokenChunk
from shardline.coordinator.scheduling.request import Request
from shardline.errors import ShardlineError, UnavailableError

# A reader over gRPC costs about 0.1 ms, mostly to write to its client, and the workers' messages share gRPC's one
# completion queue with those writes. At 256 streams and 6 ms steps, a simulated device sat idle for
# 5 to 20% of the time with no pause between turns, and not at all with one.
READERS_PER_TURN = 4  # Of that cost; more of those that cost less.
_PAUSE_SECONDS = 0.001
# With more readers than this the pauses thin out, or each further gang would add their time to every stream's gaps.
_READERS_AT_FULL_PAUSE = 256
MAX_CHUNK_TOKENS = 512  # A backlog is detokenised on the event loop, so it comes in parts.
_URGENT_BURST = 32  # While more replies than this begin or end, one stream under way goes ahead of them in each turn.


class WakeQueue:
    """Wakes readers in order, a few at a time. Those whose reply begins or ends go first."""

    def __init__(self, device_is_busy: Callable[[], bool]) -> None:
        self._loop = asyncio.get_running_loop()
        self._device_is_busy = device_is_busy
        self._urgent: deque[tuple[asyncio.Future[None], float]] = deque()
        self._others: deque[tuple[asyncio.Future[None], float]] = deque()
        self._pause_due = 0.0

    def push(self, reader: asyncio.Future[None], is_urgent: bool, cost: float = 1.0) -> None:
        """A reader may be pushed again, to make it urgent."""
        if not self._urgent and not self._others:
            self._loop.call_soon(self._wake_some)
        if is_urgent:
            self._urgent.append((reader, 1.0))  # Beginning or ending a reply is not cheap for any reader.
        else:
            self._others.append((reader, cost))

    def _wake_some(self) -> None:
        spent = 0.0
        if self._others and len(self._urgent) > _URGENT_BURST:
            self._urgent.appendleft(self._others.popleft())
        while spent < READERS_PER_TURN and (queue := self._urgent or self._others):
            reader, cost = queue.popleft()
            if not reader.done():
                reader.set_result(None)
                spent += cost
        if not (backlog := len(self._urgent) + len(self._others)):
            return
        self._pause_due += min(1, _READERS_AT_FULL_PAUSE / backlog)
        pauses, self._pause_due = divmod(self._pause_due, 1)
        self._loop.call_later(_PAUSE_SECONDS if pauses and self._device_is_busy() else 0, self._wake_some)


class RequestStream:
    """A TokenStream. It keeps no copy of the tokens, only its place in the request's."""

    def __init__(self, request: Request, wake_queue: WakeQueue, on_close: Callable[[Request], None]) -> None:
        self._request = request
        self._wake_queue = wake_queue
        self._on_close = on_close
        self._position = request.prompt_length
        self._error: ShardlineError | None = None
        self._reader: asyncio.Future[None] | None = None
        self._is_asleep = False  # The reader waits, and is not yet in the wake queue.
        self._cost = 1.0

    @property
    def unread(self) -> int:
        return len(self._request.tokens) - self._position

    async def read(self, cost: float = 1.0) -> TokenChunk:
        request, self._cost = self._request, cost
        reader = self._reader = asyncio.get_running_loop().create_future()
        self._is_asleep = True
        if self._error or self.unread:
            self.notify()  # Even so it takes its turn, or busy readers would bypass the queue for good.
        await reader
        tokens = request.tokens[self._position : self._position + MAX_CHUNK_TOKENS].tolist()
        if not tokens:
            assert self._error is not None
            raise self._error
        self._position += len(tokens)
        logprobs = None
        if request.logprobs is not None:
            logprobs = request.logprobs[: len(tokens)]
            del request.logprobs[: len(tokens)]
        finish_reason = None if self.unread else request.finish_reason
        chunk = TokenChunk(tokens, logprobs, finish_reason, request.cached_tokens or 0, request.scheduled_at)
        chunk.prompt_logprobs, request.prompt_logprobs = request.prompt_logprobs, None  # Whole, by the first token.
        return chunk

    def close(self) -> None:
        self._on_close(self._request)
        for held in (self._request.logprobs, self._request.prompt_logprobs):
            if held:
                held.clear()  # A stalled call may outlive its stream.
        self.fail(UnavailableError("The stream was closed."))

    def notify(self) -> None:
        """There is something to read."""
        # A client sends its next request only once it has the end of this one.
        has_ended = self._request.finish_reason is not None
        if (self._is_asleep or has_ended) and self._reader is not None and not self._reader.done():
            self._wake_queue.push(self._reader, has_ended or self._position == self._request.prompt_length, self._cost)
            self._is_asleep = False

    def fail(self, error: ShardlineError) -> None:
        self._error = self._error or error
        self.notify()
