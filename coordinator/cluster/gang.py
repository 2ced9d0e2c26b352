"""One forming of a gang: it brings the ranks up, feeds them steps and watches them until it is lost or disbanded."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardline.contracts.worker import HANG_UP_SECONDS, HEARTBEAT_SECONDS, PROFILING_SECONDS
from shardline.coordinator.cluster.faults import Evidence, Fault, GangError, root_cause
from shardline.coordinator.cluster.port import Member
from shardline.coordinator.engine.interface import RankStatus
from shardline.errors import UnavailableError
from shardline.v1 import worker_pb2
from shardline.v1.worker_pb2 import CoordinatorMessage

_TICK_SECONDS = 0.1
_LONGEST_TICK_SECONDS = 0.5
_TRANSFER_PATIENCE = 6  # In --worker-timeouts: a load may be as large as the pool, on a link that ranks share.
_WAKING_SECONDS = 3.0  # After a pause of this process, to read of the streams that ended during it.


class GangLeft(Exception):
    """A worker asked to leave before its gang served."""


@dataclass(frozen=True)
class Deadlines:
    """In seconds."""

    noticing: float = 10  # From a rank's freezing or sticking to the loss of its gang.
    silence_while_starting: float = 300  # Loading a library from a cold network disk holds the GIL for minutes.
    start_up_phase: float = 1800  # With heartbeats but no progress.
    adapter_load: float = 600  # It may be downloaded, behind others.
    other_faults: float = 0.5  # After the first fault, for the root cause to show itself.
    hang_up: float = HANG_UP_SECONDS - 1  # A pause of the coordinator this long may make remote workers hang up.

    @property
    def stall(self) -> float:
        return self.noticing - self.other_faults - 2 * HEARTBEAT_SECONDS


@dataclass
class _Rank:
    index: int
    member: Member
    heard_at: float = 0.0
    heartbeat: worker_pb2.Heartbeat = field(default_factory=worker_pb2.Heartbeat)
    progress: worker_pb2.LoadProgress = field(default_factory=worker_pb2.LoadProgress)
    loaded: worker_pb2.Loaded | None = None
    ready: worker_pb2.Ready | None = None


class Gang:
    """Call `load`, `allocate` and `start_stepping` in turn, and `disband` or `close` in any case."""

    def __init__(self, members: Sequence[Member], deadlines: Deadlines, stages: int = 1) -> None:
        loop = asyncio.get_running_loop()
        self.members = members
        self.lost: asyncio.Future[GangError] = loop.create_future()
        self.leaving: asyncio.Future[None] = loop.create_future()  # One of its workers would like to exit.
        self.kept_weights = members[0].hello.HasField("holding")
        self._ranks = {member: _Rank(index, member) for index, member in enumerate(members)}
        self._deadlines, self._stage_size = deadlines, len(members) // stages
        self._changed = asyncio.Event()
        self._faults: list[Fault] = []
        self._on_result: Callable[[worker_pb2.StepResult], None] | None = None
        self._on_compiled: Callable[[worker_pb2.Compiled], None] | None = None
        self._compiles: dict[int, dict[Member, str]] = {}  # By slot: the error, or "", of each rank that has answered.
        self.on_adapter_loaded: Callable[[worker_pb2.AdapterLoaded], None] | None = None
        self._adapter_loads: dict[bytes, dict[Member, str]] = {}  # Likewise, by digest.
        self._has_vocabulary = False
        self._on_transferred: Callable[[int], None] | None = None
        self._on_pinned: Callable[[int], None] | None = None
        self._transfers: dict[
            int, tuple[int, set[Member]]
        ] = {}  # By id: the last step before it, and who is to answer.
        self._transferred_at = 0.0
        self._trace: asyncio.Future[worker_pb2.Trace] | None = None
        self._sent_step_id = self._answered_step_id = 0
        # Leaves out the times when this process stalls, so that no worker is blamed for them.
        self._clock = self._progressed_at = 0.0
        self._woke_at = -math.inf  # From the last pause that workers may have hung up on.
        self._watchdog = asyncio.create_task(self._watch())
        for member in members:
            member.listener = self

    @property
    def loaded_bytes(self) -> tuple[int, int]:
        """So far, and in all."""
        reports = [rank.progress for rank in self._ranks.values()]
        return sum(each.loaded_bytes for each in reports), sum(each.total_bytes for each in reports)

    @property
    def hung_up_on_a_pause(self) -> bool:
        """Whether it is lost only because this process was paused."""
        has_just_woken = self._clock - self._woke_at < _WAKING_SECONDS
        return has_just_woken and all(fault.evidence == Evidence.DISCONNECTED for fault in self._faults)

    def rank_statuses(self) -> list[RankStatus]:
        return [
            RankStatus(
                member.hello.name or "local",
                rank.loaded.device_name if rank.loaded else "",
                rank.heartbeat.finished_step_id,
                rank.heartbeat.busy_seconds,
            )
            for member, rank in self._ranks.items()
        ]

    async def load(self) -> list[worker_pb2.Loaded]:
        """Have every rank load its shard."""
        first, gang_id = self.members[0].prepared, secrets.token_hex(8)
        assert first is not None
        hosts = [member.prepared and member.prepared.host for member in self.members]
        for member, rank in self._ranks.items():
            if self.kept_weights:
                rank.loaded, rank.ready = member.hello.holding.loaded, member.hello.holding.ready
            else:
                setup = worker_pb2.Setup(gang_id=gang_id, rank=rank.index, rendezvous=first.rendezvous)
                setup.host_ranks = hosts.count(hosts[rank.index])
                member.send(CoordinatorMessage(setup=setup))
        return await self._wait_for_all(lambda rank: rank.loaded, "loading")

    async def allocate(self, num_blocks: int) -> str:
        """Have every rank make its KV pool and warm up. Returns rank 0's summary."""
        if self.kept_weights:
            assert num_blocks == self.members[0].hello.holding.allocate.num_blocks, "it follows from the same figures"
            self._broadcast(CoordinatorMessage(resume=worker_pb2.Resume()))
        else:
            self._broadcast(CoordinatorMessage(allocate=worker_pb2.Allocate(num_blocks=num_blocks)))
        ready: list[worker_pb2.Ready] = await self._wait_for_all(lambda rank: rank.ready, "warming up")
        return ready[0].summary

    def start_stepping(
        self,
        on_result: Callable[[worker_pb2.StepResult], None],
        on_compiled: Callable[[worker_pb2.Compiled], None] | None = None,
    ) -> None:
        self._on_result, self._on_compiled = on_result, on_compiled
        for rank in self._ranks.values():
            rank.heard_at = self._clock

    def watch_host_cache(self, on_transferred: Callable[[int], None], on_pinned: Callable[[int], None]) -> None:
        """They get the id of a transfer that has ended on all ranks, and the slots that all have pinned."""
        self._on_transferred, self._on_pinned = on_transferred, on_pinned

    def send_transfer(self, transfer: worker_pb2.Transfer) -> None:
        if not transfer.host_blocks:
            self._transfers[transfer.id] = self._sent_step_id, set(self.members)
        self._broadcast(CoordinatorMessage(transfer=transfer))

    def send_step(self, step: worker_pb2.Step) -> None:
        if self._sent_step_id == self._answered_step_id:
            self._progressed_at = self._clock
        self._sent_step_id = step.id
        message = CoordinatorMessage()
        message.step.CopyFrom(step)  # The constructor would serialise the step, with any pixels, and parse it again.
        self._broadcast(message)

    def send_compile(self, order: worker_pb2.Compile, vocabulary: worker_pb2.Vocabulary) -> None:
        """`on_compiled` gets one answer for all ranks."""
        message = CoordinatorMessage(compile=order)
        if not self._has_vocabulary:
            message.compile.vocabulary.CopyFrom(vocabulary)
        self._has_vocabulary, self._compiles[order.slot] = True, {}
        for member in self.members[-self._stage_size :]:  # Only the last stage samples.
            member.send(message)

    def send_load(self, order: worker_pb2.LoadAdapter) -> None:
        """`on_adapter_loaded` gets one answer for all ranks."""
        errors = self._adapter_loads[order.digest] = {}
        seconds = self._deadlines.adapter_load
        late = f"It has not read {order.source} in {seconds:g} s."
        asyncio.get_running_loop().call_later(seconds, self._end_adapter_load, order.digest, errors, late)
        self._broadcast(CoordinatorMessage(load_adapter=order))

    async def profile(self, rank: int, seconds: float) -> bytes:
        if self._trace is not None:
            raise UnavailableError("This gang is being profiled already. Try again when that has finished.")
        loop = asyncio.get_running_loop()
        trace: asyncio.Future[worker_pb2.Trace] = loop.create_future()
        self._trace = trace
        self.members[rank].send(CoordinatorMessage(profile=worker_pb2.Profile(seconds=seconds)))
        # The trace and its deadline outlast a caller who hangs up, since the rank goes on profiling.
        late = worker_pb2.Trace(error="the worker sent no trace in time.")
        deadline = loop.call_later(seconds + PROFILING_SECONDS, self._end_trace, late)
        trace.add_done_callback(lambda _: deadline.cancel())
        if (await asyncio.shield(trace)).error:
            raise UnavailableError(f"Profiling failed: {trace.result().error}")
        return trace.result().content

    def note_death(self, member: Member, ending: str) -> None:
        self._faults.append(Fault(self._ranks[member].index, Evidence.DIED, ending))

    def close(self) -> None:
        """Stop watching and listening. The ranks are told nothing."""
        self._watchdog.cancel()
        self._on_result = self._on_compiled = self.on_adapter_loaded = self._on_transferred = self._on_pinned = None
        self._end_trace(worker_pb2.Trace(error="the gang is gone."))

    def disband(self, refusal: str | None = None) -> None:
        self.close()
        for member in self.members:
            if refusal:
                member.refuse(refusal)
            else:
                member.dismiss()

    def part(self, member: Member) -> None:
        self._faults.append(Fault(self._ranks[member].index, Evidence.DISCONNECTED, "closed its connection."))

    def hear(self, member: Member, message: worker_pb2.WorkerMessage) -> None:
        rank = self._ranks[member]
        rank.heard_at = self._clock
        match message.WhichOneof("kind"):
            case "result":
                self._answered_step_id, self._progressed_at = message.result.step_id, self._clock
                if self._on_result:
                    self._on_result(message.result)
                return
            case "heartbeat":
                if message.heartbeat.progress != rank.heartbeat.progress:
                    self._progressed_at = self._clock
                rank.heartbeat = message.heartbeat
                if self._on_pinned:
                    self._on_pinned(min(each.heartbeat.host_blocks for each in self._ranks.values()))
                return
            case "transferred" if message.transferred.id in self._transfers:  # Or it answers an earlier coordinator.
                self._note_transferred(member, message.transferred.id)
                return
            case "failure":
                failure = message.failure
                evidence = Evidence.SECONDARY if failure.secondary else Evidence.REPORTED
                self._faults.append(Fault(rank.index, evidence, failure.message, failure.traceback))
            case "load_progress":
                rank.progress = message.load_progress
            case "loaded":
                rank.loaded = message.loaded
            case "ready":
                rank.ready = message.ready
            case "leave" if not self.leaving.done():
                self.leaving.set_result(None)
            case "trace":
                self._end_trace(message.trace)
            case "compiled" if message.compiled.slot in self._compiles:  # Or else it answers an earlier coordinator.
                self._note_compiled(member, message.compiled)
            case "adapter_loaded" if message.adapter_loaded.digest in self._adapter_loads:
                self._note_adapter_loaded(member, message.adapter_loaded)
        self._changed.set()

    def _note_compiled(self, member: Member, compiled: worker_pb2.Compiled) -> None:
        errors = self._compiles[compiled.slot]
        errors[member] = compiled.error
        if len(errors) == self._stage_size and self._on_compiled:
            del self._compiles[compiled.slot]
            self._on_compiled(worker_pb2.Compiled(slot=compiled.slot, error=max(errors.values())))

    def _note_adapter_loaded(self, member: Member, loaded: worker_pb2.AdapterLoaded) -> None:
        errors = self._adapter_loads[loaded.digest]
        errors[member] = loaded.error
        if len(errors) == len(self.members):
            self._end_adapter_load(loaded.digest, errors, max(errors.values()))

    def _end_adapter_load(self, digest: bytes, answers: dict[Member, str], error: str) -> None:
        """Does nothing if the load with these `answers` has ended."""
        if self._adapter_loads.get(digest) is answers and self.on_adapter_loaded:
            del self._adapter_loads[digest]
            self.on_adapter_loaded(worker_pb2.AdapterLoaded(digest=digest, error=error))

    def _note_transferred(self, member: Member, transfer_id: int) -> None:
        late, self._transferred_at = self._transfers[transfer_id][1], self._clock
        late.discard(member)
        if not late and self._on_transferred:
            del self._transfers[transfer_id]
            self._on_transferred(transfer_id)

    def _note_stuck_transfer(self) -> None:
        step_id, late = next(iter(self._transfers.values()), (math.inf, set()))
        limit = _TRANSFER_PATIENCE * self._deadlines.noticing
        if step_id > self._answered_step_id or self._trace:
            self._transferred_at = self._clock
        elif self._clock - self._transferred_at > limit:
            message = f"is stuck: a copy of KV blocks to or from host memory has not ended in {limit:.0f} s."
            self._faults.append(Fault(min(self._ranks[member].index for member in late), Evidence.STALLED, message))

    def _end_trace(self, trace: worker_pb2.Trace) -> None:
        if self._trace is not None:
            self._trace.set_result(trace)
            self._trace, self._progressed_at = None, self._clock
            for rank in self._ranks.values():
                rank.heard_at = self._clock

    def _broadcast(self, message: CoordinatorMessage) -> None:
        for member in self.members:
            member.send(message)

    async def _wait_for_all(self, reply: Callable[[_Rank], Any], activity: str) -> list[Any]:
        while not self.lost.done():
            if self.leaving.done():
                raise GangLeft
            late = [rank for rank in self._ranks.values() if reply(rank) is None]
            if not late:
                return [reply(rank) for rank in self._ranks.values()]
            self._changed.clear()
            try:
                await asyncio.wait_for(self._changed.wait(), self._deadlines.start_up_phase)
            except TimeoutError:
                message = f"made no progress {activity} for {self._deadlines.start_up_phase:g} s."
                self._faults.append(Fault(late[0].index, Evidence.STALLED, message))
        raise self.lost.result()

    async def _watch(self) -> None:
        while not self._faults:
            before = time.monotonic()
            await asyncio.sleep(_TICK_SECONDS)
            elapsed = time.monotonic() - before
            self._clock += min(elapsed, _LONGEST_TICK_SECONDS)
            if elapsed > self._deadlines.hang_up:
                self._woke_at = self._clock
            self._note_stalls()
            self._note_stuck_transfer()
        await asyncio.sleep(self._deadlines.other_faults)
        self.lost.set_result(root_cause(self._faults, [member.hello.name for member in self.members]))
        self._changed.set()

    def _how_far(self, rank: _Rank) -> tuple[int, int, int]:
        """Of stages that are at one step, the first holds up the others."""
        return rank.heartbeat.finished_step_id, rank.index // self._stage_size, rank.heartbeat.progress

    def _note_stalls(self) -> None:
        limit = self._deadlines.stall if self._on_result else self._deadlines.silence_while_starting
        limit += PROFILING_SECONDS if self._trace else 0
        quietest = min(self._ranks.values(), key=lambda rank: rank.heard_at)
        silence = self._clock - quietest.heard_at
        is_stuck = self._sent_step_id > self._answered_step_id and self._clock - self._progressed_at > limit
        # A frozen rank also stops the step, perhaps a moment before its silence is long enough.
        if silence > limit or (is_stuck and silence > limit * 2 / 3):
            message = f"is frozen or cut off: it has sent nothing for {silence:.0f} s."
            self._faults.append(Fault(quietest.index, Evidence.STALLED, message))
        elif is_stuck:
            slowest = min(self._ranks.values(), key=self._how_far)
            message = (
                f"is stuck: step {self._answered_step_id + 1} has made no progress for {limit:.0f} s. "
                "If steps can take that long here, raise --worker-timeout."
            )
            self._faults.append(Fault(slowest.index, Evidence.STALLED, message))
