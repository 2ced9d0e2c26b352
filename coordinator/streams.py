"""Handing tokens to readers without ever making the next step wait behind them."""

import asyncio
from collections import deque
from collections.abc import Callable

from shardline.coordinator.interface import TokenChunk
from shardline.coordinator.scheduling.request import Request
from shardline.errors import ShardlineError, UnavailableError

# A reader costs about 0.1 ms, mostly to write to its client. Waking 256 at once would hold up the
# workers' messages for several steps.
READERS_PER_TURN = 4


class WakeQueue:
    """Wakes readers first come first served, a few for each turn of the event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._readers: deque[asyncio.Future[None]] = deque()

    def push(self, reader: asyncio.Future[None]) -> None:
        if not self._readers:
            self._loop.call_soon(self._wake_some)
        self._readers.append(reader)

    def _wake_some(self) -> None:
        for _ in range(min(READERS_PER_TURN, len(self._readers))):
            reader = self._readers.popleft()
            if not reader.cancelled():
                reader.set_result(None)
        if self._readers:
            self._loop.call_soon(self._wake_some)


class RequestStream:
    """A TokenStream. It keeps no copy of the tokens, only its place in the request's."""

    def __init__(self, request: Request, wake_queue: WakeQueue, on_close: Callable[[Request], None]) -> None:
        self._request = request
        self._wake_queue = wake_queue
        self._on_close = on_close
        self._position = request.prompt_length
        self._error: ShardlineError | None = None
        self._reader: asyncio.Future[None] | None = None  # Asleep, and not yet in the wake queue.

    async def read(self) -> TokenChunk:
        request = self._request
        reader = self._reader = asyncio.get_running_loop().create_future()
        if self._error or self._position < len(request.tokens):
            self.notify()  # Even so it takes its turn, or busy readers would bypass the queue for good.
        await reader
        tokens = request.tokens[self._position :].tolist()
        if not tokens:
            assert self._error is not None
            raise self._error
        self._position += len(tokens)
        logprobs = request.logprobs
        if logprobs is not None:
            request.logprobs = []
        return TokenChunk(tokens, logprobs, request.finish_reason, request.cached_tokens or 0)

    def close(self) -> None:
        self._on_close(self._request)
        self.fail(UnavailableError("The stream was closed."))

    def notify(self) -> None:
        """There is something to read."""
        if self._reader is not None:
            self._wake_queue.push(self._reader)
            self._reader = None

    def fail(self, error: ShardlineError) -> None:
        self._error = self._error or error
        self.notify()
