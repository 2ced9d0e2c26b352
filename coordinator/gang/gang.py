"""The coordinator's end of worker.proto: it brings the ranks up, feeds them steps and watches them."""

import asyncio
import hmac
import secrets
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from shardline.coordinator.gang.faults import Evidence, Fault, GangError, root_cause
from shardline.coordinator.gang.processes import WorkerProcesses
from shardline.settings import Settings
from shardline.v1 import worker_pb2, worker_pb2_grpc

_Stream = grpc.aio.ServicerContext[worker_pb2.WorkerMessage, worker_pb2.CoordinatorMessage]
_TICK_SECONDS = 0.1
_SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.so_reuseport", 0),
]


@dataclass(frozen=True)
class Deadlines:
    """In seconds."""

    silence_while_starting: float = 300  # Importing torch from a cold network disk takes minutes.
    silence: float = 10
    start_up_phase: float = 1800  # With heartbeats but no progress.
    cuda_step: float = 60
    cpu_step: float = 600
    other_faults: float = 0.5  # After the first fault, for the root cause to show itself.
    exit: float = 2


@dataclass
class _Rank:
    index: int
    outbox: asyncio.Queue[worker_pb2.CoordinatorMessage | None] = field(default_factory=asyncio.Queue)
    heard_at: float = 0.0
    hello: worker_pb2.Hello | None = None
    progress: worker_pb2.LoadProgress = field(default_factory=worker_pb2.LoadProgress)
    loaded: worker_pb2.Loaded | None = None
    ready: worker_pb2.Ready | None = None
    finished_step_id: int = 0


class Gang(worker_pb2_grpc.GangServicer):
    """Call `launch`, `load`, `allocate` and `start_stepping` in turn, and `stop` in any case."""

    def __init__(self, ranks: int, deadlines: Deadlines | None = None) -> None:
        self._ranks = [_Rank(index) for index in range(ranks)]
        self._deadlines = deadlines or Deadlines()
        self._join_token = secrets.token_hex(32)
        self._server = grpc.aio.server(options=_SERVER_OPTIONS)
        self._processes = WorkerProcesses()
        self._watchdog: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._faults: list[Fault] = []
        self._on_progress: Callable[[int, int], None] | None = None
        self._on_result: Callable[[worker_pb2.StepResult], None] | None = None
        self._sent_step_id = 0
        self._answered_step_id = 0
        # Counts the watchdog's ticks, not real time: when this process stalls, no worker is blamed.
        self._clock = 0.0
        self._progressed_at = 0.0
        self.lost: asyncio.Future[GangError] = asyncio.get_running_loop().create_future()

    async def launch(self, command: Sequence[str]) -> None:
        """Start the processes, without waiting for them."""
        worker_pb2_grpc.add_GangServicer_to_server(self, self._server)  # type: ignore[no-untyped-call]
        port = self._server.add_insecure_port("127.0.0.1:0")
        await self._server.start()
        self._processes.spawn(command, f"127.0.0.1:{port}", len(self._ranks), self._join_token)
        self._watchdog = asyncio.create_task(self._watch())

    async def load(
        self, settings: Settings, folder: Path, on_progress: Callable[[int, int], None]
    ) -> list[worker_pb2.Loaded]:
        """Have every rank load its shard. `on_progress` gets the bytes loaded and their total."""
        self._on_progress = on_progress
        await self._wait_for_all(lambda rank: rank.hello, "joining")
        assert self._ranks[0].hello is not None
        setup = worker_pb2.Setup(
            settings_json=settings.to_json(),
            model_folder=str(folder),
            rendezvous=self._ranks[0].hello.rendezvous,
        )
        self._broadcast(worker_pb2.CoordinatorMessage(setup=setup))
        return await self._wait_for_all(lambda rank: rank.loaded, "loading")

    async def allocate(self, num_blocks: int) -> str:
        """Have every rank make its KV pool and warm up. Returns rank 0's summary."""
        self._broadcast(worker_pb2.CoordinatorMessage(allocate=worker_pb2.Allocate(num_blocks=num_blocks)))
        ready: list[worker_pb2.Ready] = await self._wait_for_all(lambda rank: rank.ready, "warming up")
        return ready[0].summary

    def start_stepping(self, on_result: Callable[[worker_pb2.StepResult], None]) -> None:
        self._on_result = on_result

    def send_step(self, step: worker_pb2.Step) -> None:
        if self._sent_step_id == self._answered_step_id:
            self._progressed_at = self._clock
        self._sent_step_id = step.id
        self._broadcast(worker_pb2.CoordinatorMessage(step=step))

    def abandon(self, error: Exception) -> None:
        trace = "".join(traceback.format_exception(error))
        self._lose(GangError(f"The coordinator failed: {error!r}", trace))

    async def stop(self) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
        for rank in self._ranks:
            rank.outbox.put_nowait(None)
            if rank.hello is None:  # It has no stream whose closing would end it.
                self._processes.kill(rank.index)
        await self._processes.end(self._deadlines.exit)
        await self._server.stop(grace=0.5)

    async def Join(self, request_iterator: object, context: _Stream) -> None:
        rank = await self._greet(context)
        reader = asyncio.create_task(self._read(rank, context))
        try:
            while (message := await rank.outbox.get()) is not None:
                await context.write(message)
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            await reader  # The worker is gone, but its last words may still be unread.
        finally:
            reader.cancel()
            self._faults.append(Fault(rank.index, Evidence.DISCONNECTED, "closed its connection."))

    async def _greet(self, context: _Stream) -> _Rank:
        first = await context.read()
        hello = first.hello if isinstance(first, worker_pb2.WorkerMessage) else worker_pb2.Hello()
        if not hmac.compare_digest(hello.join_token.encode(), self._join_token.encode()):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "The join token is wrong.")
        if hello.rank >= len(self._ranks) or self._ranks[hello.rank].hello is not None:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"Rank {hello.rank} is not vacant.")
        rank = self._ranks[hello.rank]
        rank.hello, rank.heard_at = hello, self._clock
        self._changed.set()
        return rank

    async def _read(self, rank: _Rank, context: _Stream) -> None:
        try:
            while isinstance(message := await context.read(), worker_pb2.WorkerMessage):
                rank.heard_at = self._clock
                self._handle(rank, message)
        except grpc.aio.BaseError:
            pass  # As good as the end of the stream.
        except Exception as error:
            self.abandon(error)
        rank.outbox.put_nowait(None)

    def _handle(self, rank: _Rank, message: worker_pb2.WorkerMessage) -> None:
        match message.WhichOneof("kind"):
            case "result":
                assert self._on_result is not None
                self._answered_step_id = rank.finished_step_id = message.result.step_id
                self._progressed_at = self._clock
                self._on_result(message.result)
                return
            case "heartbeat":
                rank.finished_step_id = max(rank.finished_step_id, message.heartbeat.finished_step_id)
                return
            case "failure":
                failure = message.failure
                evidence = Evidence.SECONDARY if failure.secondary else Evidence.REPORTED
                self._faults.append(Fault(rank.index, evidence, failure.message, failure.traceback))
            case "load_progress":
                assert self._on_progress is not None
                rank.progress = message.load_progress
                self._on_progress(
                    sum(each.progress.loaded_bytes for each in self._ranks),
                    sum(each.progress.total_bytes for each in self._ranks),
                )
            case "loaded":
                rank.loaded = message.loaded
            case "ready":
                rank.ready = message.ready
        self._changed.set()

    def _broadcast(self, message: worker_pb2.CoordinatorMessage) -> None:
        for rank in self._ranks:
            rank.outbox.put_nowait(message)

    async def _wait_for_all(self, reply: Callable[[_Rank], Any], activity: str) -> list[Any]:
        while not self.lost.done():
            late = [rank for rank in self._ranks if reply(rank) is None]
            if not late:
                return [reply(rank) for rank in self._ranks]
            self._changed.clear()
            try:
                await asyncio.wait_for(self._changed.wait(), self._deadlines.start_up_phase)
            except TimeoutError:
                message = f"made no progress {activity} for {self._deadlines.start_up_phase:g} s."
                self._faults.append(Fault(late[0].index, Evidence.STALLED, message))
        raise self.lost.result()

    async def _watch(self) -> None:
        while not self._faults:
            await asyncio.sleep(_TICK_SECONDS)
            self._clock += _TICK_SECONDS
            self._note_exits()
            self._note_stalls()
        await asyncio.sleep(self._deadlines.other_faults)
        self._note_exits()
        self._lose(root_cause(self._faults, len(self._ranks)))

    def _note_exits(self) -> None:
        for rank in self._ranks:
            if ending := self._processes.describe_exit(rank.index):
                self._faults.append(Fault(rank.index, Evidence.DIED, ending))

    def _note_stalls(self) -> None:
        deadlines = self._deadlines
        silence = deadlines.silence if self._on_result else deadlines.silence_while_starting
        for rank in self._ranks:
            if self._clock - rank.heard_at > silence:
                message = f"is frozen: it has sent nothing for {silence:g} s."
                self._faults.append(Fault(rank.index, Evidence.STALLED, message))
        if self._sent_step_id > self._answered_step_id:
            slowest = min(self._ranks, key=lambda rank: rank.finished_step_id)
            assert slowest.loaded is not None
            limit = deadlines.cuda_step if slowest.loaded.device == "cuda" else deadlines.cpu_step
            if self._clock - self._progressed_at > limit:
                message = f"is stuck: step {slowest.finished_step_id + 1} has not finished after {limit:g} s."
                self._faults.append(Fault(slowest.index, Evidence.STALLED, message))

    def _lose(self, error: GangError) -> None:
        if not self.lost.done():
            self.lost.set_result(error)
            self._changed.set()
