"""The TokenEngine: it drives the scheduler with requests from the front doors and results from the gang."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

from shardline.coordinator.interface import ClusterStatus, EngineStats, Phase, TokenStream
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Scheduler
from shardline.coordinator.streams import RequestStream, WakeQueue
from shardline.errors import GenerationError, QueueFullError, UnavailableError
from shardline.sampling import Sampling
from shardline.v1 import worker_pb2


class StepRunner(Protocol):
    """What the engine needs of a gang. Results come back through `Engine.on_result`."""

    def send_step(self, step: worker_pb2.Step) -> None: ...

    def abandon(self, error: Exception) -> None:
        """End the service, because a bug has left the coordinator's books in doubt."""


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        gang: StepRunner,
        *,
        max_model_len: int,
        max_queued_requests: int,
        dtype: str,
    ) -> None:
        self.max_model_len = max_model_len
        self.failure: str | None = None
        self._scheduler = scheduler
        self._gang = gang
        self._max_queued_requests = max_queued_requests
        self._dtype = dtype
        self._loop = asyncio.get_running_loop()
        self._streams: dict[Request, RequestStream] = {}  # Of the requests that the scheduler holds.
        self._wake_queue = WakeQueue(device_is_busy=lambda: bool(self._streams))
        self._plan_is_due = False

    @property
    def phase(self) -> Phase:
        return "serving" if self.failure is None else "stopped"

    @property
    def refusal(self) -> str | None:
        return self.failure

    def status(self) -> ClusterStatus:
        return ClusterStatus([], 0, None)

    async def profile(self, gang: int | None, rank: int, seconds: float) -> bytes:
        raise UnavailableError("No worker can be profiled.")

    def check_room(self) -> None:
        if self.failure is not None:
            raise UnavailableError(self.failure)
        if self._scheduler.waiting >= self._max_queued_requests:
            raise QueueFullError(
                f"The queue is full ({self._max_queued_requests} requests are waiting). "
                "Retry later, or raise --max-queued-requests."
            )

    def submit(
        self, prompt: Sequence[int], sampling: Sampling, *, request_id: str = "", cache_salt: bytes = b""
    ) -> TokenStream:
        self.check_room()
        request = Request(prompt, sampling, cache_salt)
        self._scheduler.add(request)
        stream = self._streams[request] = RequestStream(request, self._wake_queue, self._abort)
        self._plan_soon()
        return stream

    def stats(self) -> EngineStats:
        return self._scheduler.stats()

    def on_result(self, result: worker_pb2.StepResult) -> None:
        if self.failure is not None:
            return
        changed = self._scheduler.record(result)
        self._plan()  # The device first, then the readers.
        streams = self._streams
        for request in changed:
            if request.not_finite:
                streams.pop(request).fail(self._not_finite_error())
            elif request.finish_reason:
                streams.pop(request).notify()
            else:
                streams[request].notify()

    def shut_down(self, reason: str) -> None:
        """Fail every unfinished request, and refuse new ones."""
        self.failure = self.failure or reason
        for request, stream in list(self._streams.items()):
            self._abort(request)
            stream.fail(UnavailableError(self.failure))

    def _abort(self, request: Request) -> None:
        if self._streams.pop(request, None):
            self._scheduler.abort(request)
            self._plan_soon()

    def _plan(self) -> None:
        try:
            step = self._scheduler.plan()
        except Exception as error:  # The loop would only log it, and every request would hang.
            self._gang.abandon(error)
            return
        if step is not None:
            self._gang.send_step(step)
            self._plan_soon()  # Not now: this step should leave before the next is worked on.

    def _plan_soon(self) -> None:
        """Plan on the loop's next turn, so that requests which arrive together share a step."""
        if not self._plan_is_due:
            self._plan_is_due = True
            self._loop.call_soon(self._plan_when_due)

    def _plan_when_due(self) -> None:
        self._plan_is_due = False
        self._plan()

    def _not_finite_error(self) -> GenerationError:
        advice = " float16 overflows easily: serve with --dtype bfloat16." if self._dtype == "float16" else ""
        return GenerationError(f"The model's logits for this request held NaN or infinity.{advice}")
