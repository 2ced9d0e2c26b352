"""A gang that serves, with its scheduler: the loop of planning steps and recording their results."""

import asyncio
from collections.abc import Callable, Iterable

from shardline.contracts.sampling import Adapter
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from shardline.v1 import worker_pb2


class Replica:
    send_transfer: Callable[[worker_pb2.Transfer], None]  # To be set at once, if there is a host KV cache.

    def __init__(
        self,
        limits: Limits,
        context: int,
        dtype: str,
        send_step: Callable[[worker_pb2.Step], None],
        send_compile: Callable[[worker_pb2.Compile], None],
        on_bug: Callable[[Exception], None],
        send_load: Callable[[worker_pb2.LoadAdapter], None] | None = None,
    ) -> None:
        self.scheduler = Scheduler(limits)
        self.context, self.dtype = context, dtype
        self.max_length = context + limits.pools  # A pooling request's one token takes no place in the context.
        self.kv_tokens = 0 if limits.whole_prompts else limits.groups.kv_tokens(limits.num_blocks, limits.block_size)
        self.draining = False
        self.has_finished_a_request = False
        self._send_step, self._send_compile, self._on_bug = send_step, send_compile, on_bug
        self._send_load = send_load
        self._limits = limits
        self._loop = asyncio.get_running_loop()
        self._due_plan: asyncio.Handle | None = None
        self._is_settling = False
        if limits.host:
            self._plan_soon()  # Pinning may start before any request.

    @property
    def load(self) -> int:
        return self.scheduler.running + self.scheduler.waiting

    @property
    def host_kv(self) -> tuple[int, float]:
        """The tokens that the host KV cache can hold by now, and the fraction of them that it does."""
        if not (host := self.scheduler.host):
            return 0, 0.0
        slots = host.pool.host
        return self._limits.groups.kv_tokens(slots.size, self._limits.block_size), slots.used / max(1, slots.size)

    def add(self, request: Request) -> None:
        # A context that was fitted to memory differs a little from gang to gang.
        request.max_length = min(request.max_length, self.max_length)
        self.scheduler.add(request)
        self._plan_soon()

    def remove(self, request: Request) -> None:
        self.scheduler.abort(request)
        self._plan_soon()

    def settle(self) -> None:
        """Plan nothing until the steps in flight have ended."""
        self._is_settling = True

    def record(self, result: worker_pb2.StepResult) -> list[Request]:
        """Returns the requests that grew or ended."""
        changed = self.scheduler.record(result)
        self._plan()  # The device first, then the readers.
        return changed

    def record_compiled(self, compiled: worker_pb2.Compiled) -> Request | None:
        """Returns the request that has ended by it, if any."""
        self._plan_soon()
        return self.scheduler.record_compiled(compiled)

    def preload(self, adapters: Iterable[Adapter]) -> None:
        for adapter in adapters:
            self.scheduler.adapters.preload(adapter)
            self._plan_soon()

    def record_loaded(self, loaded: worker_pb2.AdapterLoaded) -> list[Request]:
        """Returns the requests that have ended by it."""
        self._plan_soon()
        return self.scheduler.adapters.note_loaded(loaded.digest, failed=bool(loaded.error))

    def record_transfer(self, transfer_id: int) -> None:
        assert self.scheduler.host
        self.scheduler.host.record(transfer_id)
        self._plan_soon()

    def record_pinned(self, blocks: int) -> None:
        if self.scheduler.host and blocks > self.scheduler.host.pool.host.size:
            self.scheduler.host.grow(blocks)
            self._plan_soon()

    def _plan(self) -> None:
        if self._due_plan:
            self._due_plan.cancel()
            self._due_plan = None
        if self._is_settling and self.scheduler.requests_in_flight():
            return
        self._is_settling = False
        try:
            if self._send_load:
                for load in self.scheduler.plan_loads():
                    self._send_load(load)
            for order in self.scheduler.plan_compiles():
                self._send_compile(order)
            step = self.scheduler.plan()
            transfers = self.scheduler.host.plan_transfers() if self.scheduler.host else ()
        except Exception as error:  # The loop would only log it, and every request would hang.
            self._on_bug(error)
            return
        if step is not None:
            self._send_step(step)
            self._plan_soon(self.scheduler.gathering_seconds())  # Never now: this step should leave first.
        for transfer in transfers:
            self.send_transfer(transfer)

    def _plan_soon(self, seconds: float = 0) -> None:
        """Plan on the loop's next turn at the earliest, so that requests which arrive together share a step."""
        if self._due_plan is None:
            self._due_plan = self._loop.call_later(seconds, self._plan) if seconds else self._loop.call_soon(self._plan)
