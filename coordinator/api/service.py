"""What HTTP and gRPC share: whether the server is up, and the way from a request to the engine."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from shardline.coordinator.api.metrics import Metrics
from shardline.coordinator.api.reply import Delta, Reply
from shardline.coordinator.api.served_model import Job, ServedModel
from shardline.coordinator.interface import TokenEngine
from shardline.errors import QueueFullError, UnavailableError

_Result = TypeVar("_Result")

_INLINE_BYTES = 2048  # Tokenising this much takes under a millisecond.
_HEAVY_BYTES = 256 * 1024
_BYTES_PER_LOGPROB = 10  # Encoding one costs about as much as tokenising this many.


@dataclass(frozen=True, slots=True)
class Backend:
    model: ServedModel
    engine: TokenEngine
    context: int  # The engine's max_model_len, copied because threads may not touch the engine.


class Service:
    def __init__(self, model_names: Sequence[str]) -> None:
        self.model_names = model_names
        self.created = int(time.time())
        self.metrics = Metrics(lambda: self._backend.engine.stats() if self._backend else None)
        self._backend: Backend | None = None
        self._stopping = False
        self._heavy_thread = ThreadPoolExecutor(1, thread_name_prefix="shardline-heavy")

    def start(self, model: ServedModel, engine: TokenEngine) -> None:
        self._backend = Backend(model, engine, engine.max_model_len)

    def stop(self) -> None:
        self._stopping = True

    @property
    def unavailable_reason(self) -> str | None:
        if self._backend is not None and self._backend.engine.refusal is not None:
            return self._backend.engine.refusal
        if self._stopping:
            return "The server is stopping."
        return "The server is still loading the model. Try again shortly." if self._backend is None else None

    def backend(self) -> Backend:
        """Raises UnavailableError unless the server can generate."""
        if (reason := self.unavailable_reason) is not None:
            raise UnavailableError(reason)
        assert self._backend is not None
        return self._backend

    async def run_aside(self, size_bytes: int, work: Callable[[], _Result]) -> _Result:
        """Do work whose cost grows with `size_bytes` without stalling the loop, which also schedules steps.

        The largest take turns in one thread, which bounds their memory and keeps the others from waiting.
        """
        if size_bytes <= _INLINE_BYTES:
            return work()
        executor = self._heavy_thread if size_bytes > _HEAVY_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(executor, work)

    async def encode(self, delta: Delta, encoder: Callable[[Delta], _Result]) -> _Result:
        """Logprobs can run to megabytes, in a whole reply or in the backlog of a slow reader."""
        if not delta.logprobs:
            return encoder(delta)
        entries = len(delta.logprobs) * (1 + len(delta.logprobs[0].top))
        return await self.run_aside(entries * _BYTES_PER_LOGPROB, lambda: encoder(delta))

    def submit(self, job: Job) -> Reply:
        try:
            stream = self.backend().engine.submit(job.prompt, job.sampling)
        except QueueFullError:
            self.metrics.record_queue_full()
            raise
        return Reply(job, stream, self.metrics)
