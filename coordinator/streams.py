"""Handing tokens to readers without ever making the next step wait behind them."""

import asyncio
from collections import deque
from collections.abc import Callable

from shardline.coordinator.interface import TokenChunk
from shardline.coordinator.scheduling.request import Request
from shardline.errors import ShardlineError, UnavailableError

# A reader costs about 0.1 ms, mostly to write to its client, and the workers' messages share gRPC's one
# completion queue with those writes. At 256 streams and 6 ms steps, a simulated device sat idle for
# 5 to 20% of the time with no pause between turns, and not at all with one.
READERS_PER_TURN = 4
_PAUSE_SECONDS = 0.001


class WakeQueue:
    """Wakes readers in order, a few at a time. Those who have had no token yet go first."""

    def __init__(self, device_is_busy: Callable[[], bool]) -> None:
        self._loop = asyncio.get_running_loop()
        self._device_is_busy = device_is_busy
        self._first_reads: deque[asyncio.Future[None]] = deque()
        self._later_reads: deque[asyncio.Future[None]] = deque()

    def push(self, reader: asyncio.Future[None], is_first_read: bool) -> None:
        if not self._later_reads and not self._first_reads:
            self._loop.call_soon(self._wake_some)
        (self._first_reads if is_first_read else self._later_reads).append(reader)

    def _wake_some(self) -> None:
        for _ in range(READERS_PER_TURN):
            reader = (self._first_reads or self._later_reads).popleft()
            if not reader.cancelled():
                reader.set_result(None)
            if not self._later_reads and not self._first_reads:
                return
        self._loop.call_later(_PAUSE_SECONDS if self._device_is_busy() else 0, self._wake_some)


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
            self._wake_queue.push(self._reader, self._position == self._request.prompt_length)
            self._reader = None

    def fail(self, error: ShardlineError) -> None:
        self._error = self._error or error
        self.notify()
