"""The lives of the gangs: each forms, serves as a replica, and is drained, formed again or given up."""

import asyncio
import logging
import time
import traceback
from collections import deque
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

from shardline.config.settings import Settings
from shardline.coordinator.cluster.capacity import describe_memory, fit_capacity
from shardline.coordinator.cluster.faults import GangError
from shardline.coordinator.cluster.gang import Deadlines, Gang, GangLeft
from shardline.coordinator.cluster.lobby import Lobby, Offer
from shardline.coordinator.cluster.port import Member, WorkerPort
from shardline.coordinator.cluster.restarts import RestartGroup, Restarts, restart_group_of
from shardline.coordinator.engine.engine import Engine
from shardline.coordinator.engine.interface import ClusterStatus, GangStatus
from shardline.coordinator.engine.replica import Replica
from shardline.coordinator.scheduling.scheduler import Limits
from shardline.errors import ConfigError, InvalidRequestError, ShardlineError
from shardline.models.defaults import plan_shards
from shardline.models.spec import ModelSpec
from shardline.models.stages import describe_stages
from shardline.system.supervisor import Supervisor
from shardline.v1.worker_pb2 import Vocabulary

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_PROVEN_SECONDS = 60  # A gang that has served this long, or has finished a request, has a clean record again.
_REMEMBERED_WARNINGS = 32


@dataclass
class _Life:
    index: int
    gang: Gang
    task: asyncio.Task[None] | None = None
    replica: Replica | None = None
    serving_since: float = 0.0


class Cluster:
    """Open `port`, call `offer` once the model is known, and `close` in any case."""

    def __init__(self, settings: Settings, deadlines: Deadlines | None = None) -> None:
        loop = asyncio.get_running_loop()
        self.engine = Engine(settings.queue_limit(pools=False))
        self.started: asyncio.Future[None] = loop.create_future()  # The first gangs serve.
        self.failed: asyncio.Future[ShardlineError] = loop.create_future()  # Nothing can recover.
        self.supervisor: Supervisor | None = None  # Of our own workers, if we have any.
        self._settings = settings
        self._deadlines = deadlines or Deadlines(settings.worker_timeout)
        self._restarts = Restarts()
        self._lobby = Lobby(settings.gang_size, self._restarts, self._form_gangs, self._on_refusal)
        self.port = WorkerPort(settings, self._lobby.admit, self._warn_once, self.abandon)
        self._lives: dict[int, _Life] = {}
        self._last_loss: GangError | None = None
        self._last_left_on_purpose = False  # Of the gangs that have served.
        self._warnings: deque[str] = deque(maxlen=_REMEMBERED_WARNINGS)
        self._disbanded_pids: deque[int] = deque(maxlen=settings.total_ranks)
        self._has_described_a_gang = False
        self._watcher = asyncio.create_task(self._watch())

    @property
    def loaded_bytes(self) -> tuple[int, int]:
        reports = [life.gang.loaded_bytes for life in self._lives.values()]
        return sum(done for done, _ in reports), sum(total for _, total in reports)

    def offer(self, offer: Offer, spec: ModelSpec, vocabulary: Vocabulary) -> None:
        self._spec, self._vocabulary = spec, vocabulary
        self.engine.queue_limit = self._settings.queue_limit(pools=spec.pooler is not None)
        self._lobby.open(offer)

    def status(self) -> ClusterStatus:
        gangs = [_describe(life) for _, life in sorted(self._lives.items())]
        return ClusterStatus(gangs, len(self._lobby), str(self._last_loss) if self._last_loss else None)

    async def profile(self, gang: int | None, rank: int, seconds: float) -> bytes:
        serving = sorted(index for index, life in self._lives.items() if life.replica)
        index = serving[0] if gang is None and serving else gang
        if index is None or index not in serving:
            raise InvalidRequestError(f"'gang' must be one that serves: {serving or 'none does'}.", "gang")
        if not 0 <= rank < self._settings.gang_size:
            raise InvalidRequestError(f"'rank' must be from 0 to {self._settings.gang_size - 1}.", "rank")
        return await self._lives[index].gang.profile(rank, seconds)

    def note_exit(self, slot: int, pid: int, ending: str) -> None:
        """One of our own ranks has died."""
        for life in self._lives.values():
            for member in life.gang.members:
                if member.hello.pid == pid:
                    life.gang.note_death(member, ending)
                    return
        if not self.started.done():
            self.fail(GangError(f"Worker {slot} {ending}"))
        elif pid not in self._disbanded_pids:
            self._warn_once(f"Before it had joined a gang, the worker in slot {slot} {ending}")

    def fail(self, error: ShardlineError) -> None:
        if not self.failed.done():
            self.failed.set_result(error)
            self.engine.close("stopped", str(error))

    def abandon(self, error: Exception) -> None:
        """End the service, because a bug has left the coordinator's books in doubt."""
        self.fail(GangError(f"The coordinator failed: {error!r}", "".join(traceback.format_exception(error))))

    def stop_watching(self) -> None:
        self._watcher.cancel()
        for life in self._lives.values():
            assert life.task is not None
            life.task.cancel()
            life.gang.close()

    async def close(self) -> None:
        self.stop_watching()
        await self.port.close()

    def _form_gangs(self) -> None:
        while not self._watcher.cancelling() and not self.failed.done() and (members := self._lobby.take_gang()):
            index = next(index for index in count() if index not in self._lives)
            life = self._lives[index] = _Life(
                index, Gang(members, self._deadlines, self._settings.pipeline_parallel_size)
            )
            self._restarts.record_forming(self._restart_groups(life))
            life.task = asyncio.create_task(self._live(life))

    async def _live(self, life: _Life) -> None:
        try:
            try:
                await self._bring_up(life)
                await self._serve(life)
            except ConfigError as error:
                self._on_loss(life, GangError(str(error), reported=True))
            except GangLeft:
                log.info("Gang %d has left while loading.", life.index, extra={"gang": life.index})
                self._end(life, None, None)
            except GangError as error:
                if life.gang.hung_up_on_a_pause and not self.supervisor:
                    self._on_hang_up(life)
                else:
                    self._on_loss(life, error)
        except Exception as error:
            self.abandon(error)

    async def _bring_up(self, life: _Life) -> None:
        settings, gang = self._settings, life.gang
        loaded = await gang.load()
        capacity = fit_capacity(settings, self._spec, loaded)
        is_first, self._has_described_a_gang = not self._has_described_a_gang, True
        if is_first:
            log.info("%s", describe_memory(settings, loaded, capacity))
        if is_first and settings.pipeline_parallel_size > 1:
            log.info("%s", describe_stages(self._spec, plan_shards(settings, self._spec)))
        if settings.max_model_len is None and capacity.max_model_len < self._spec.max_context:
            self._warn_once(
                f"The context is fitted to the KV cache: {capacity.max_model_len:,} tokens, "
                f"of the model's {self._spec.max_context:,}."
            )
        summary = await gang.allocate(capacity.num_blocks)
        for line in summary.splitlines() if is_first else ():
            log.info("%s", line)
        limits = Limits(
            num_blocks=capacity.num_blocks,
            block_size=settings.block_size,
            max_rows=settings.max_num_seqs,
            max_step_tokens=min(rank.max_step_tokens for rank in loaded),
            prefix_caching=settings.enable_prefix_caching,
            speculation=settings.speculation,
            global_priority=settings.scheduling_policy == "priority",
            groups=capacity.groups,
            adapter_slots=loaded[0].adapter_slots,
            host_adapters=loaded[0].host_adapters,
            host=capacity.host,
            stages=settings.pipeline_parallel_size,
        )
        send_compile = partial(gang.send_compile, vocabulary=self._vocabulary)
        replica = Replica(
            limits.for_model(self._spec),
            capacity.max_model_len,
            loaded[0].dtype,
            gang.send_step,
            send_compile,
            self.abandon,
            gang.send_load if limits.adapter_slots else None,
        )
        life.replica, replica.send_transfer = replica, gang.send_transfer
        gang.watch_host_cache(replica.record_transfer, replica.record_pinned)
        life.serving_since = time.monotonic()
        gang.start_stepping(partial(self.engine.on_result, replica), partial(self.engine.on_compiled, replica))
        gang.on_adapter_loaded = partial(self.engine.on_adapter_loaded, replica)
        self.engine.add_replica(replica)
        if self.started.done() or not self.supervisor:
            hosts = ", ".join(dict.fromkeys(member.hello.name or "this machine" for member in gang.members))
            kept = ", with the weights that it had kept" if gang.kept_weights else ""
            log.info("Gang %d serves on %s%s.", life.index, hosts, kept, extra={"gang": life.index})
        serving = sum(other.replica is not None for other in self._lives.values())
        if not self.started.done() and serving >= settings.data_parallel_size:
            self.started.set_result(None)

    async def _serve(self, life: _Life) -> None:
        """Returns once the gang has been drained. Raises GangError."""
        gang, replica = life.gang, life.replica
        assert replica is not None
        endings: list[asyncio.Future[Any]] = [gang.lost, gang.leaving]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        if not gang.lost.done():
            self.engine.drain_replica(replica)
            began = time.monotonic()
            while not gang.lost.done() and self._is_needed(replica, time.monotonic() - began):
                await asyncio.sleep(_TICK_SECONDS)
        if gang.lost.done():
            raise gang.lost.result()
        log.info("Gang %d has drained and left.", life.index, extra={"gang": life.index})
        self._last_left_on_purpose = not self.supervisor  # Only `serve`'s own workers could take its place.
        self._end(life, None, None)
        if not self._lives:
            self._last_loss = None  # It is not why requests now wait.

    def _is_needed(self, replica: Replica, seconds: float) -> bool:
        """Whether a gang that asked to leave so many seconds ago must still serve."""
        delay, timeout = self._settings.drain_delay, self._settings.drain_timeout
        if self.engine.is_leaving or (self.engine.phase == "draining" and seconds < delay):
            return True  # Requests may still arrive, and no other gang would stay for them.
        return bool(replica.load) and seconds < delay + timeout

    def _on_hang_up(self, life: _Life) -> None:
        """Neither the workers nor their requests are at fault, so nothing is counted against them."""
        text = "Gang %d hung up while the coordinator was paused, and will join again."
        log.warning(text, life.index, extra={"gang": life.index})
        del self._lives[life.index]
        life.gang.close()
        for member in life.gang.members:
            member.hang_up()
        if life.replica:
            self.engine.remove_replica(life.replica, None)

    def _on_loss(self, life: _Life, error: GangError) -> None:
        settings, replica = self._settings, life.replica
        had_worked = replica is not None and (
            replica.has_finished_a_request or time.monotonic() - life.serving_since > _PROVEN_SECONDS
        )
        was_known = self._restarts.has_losses(self._restart_groups(life))
        losses = self._restarts.record_loss(self._restart_groups(life), had_worked)
        is_news = losses == 1 or self._last_loss is None or error.cause != self._last_loss.cause
        self._last_loss = error
        self._last_left_on_purpose &= replica is None
        self.engine.count_restart()
        # What fails at the first attempt to load will fail again, unless it was a remote rank's death or its link.
        is_hopeless = self._is_starting_own_workers() or (not replica and not was_known and error.reported)
        if not is_hopeless and losses <= settings.max_restarts:
            if is_news:
                lost = f"Gang {life.index} is lost, and will be formed again. {error}\n{error.traceback}"
                log.warning("%s", lost.rstrip(), extra={"gang": life.index})
            self._end(life, error, None)
            return
        if losses > 1:
            error = GangError(f"Gang {life.index} was lost {losses} times in a row. {error}", error.traceback * is_news)
        self._lobby.give_up(self._restart_groups(life), str(error))
        if self._is_starting_own_workers() or not self._has_hope(besides=life):
            self.fail(error)
        else:
            log.warning("Gang %d is given up. %s", life.index, error, extra={"gang": life.index})
        self._end(life, error, str(error))

    def _end(self, life: _Life, cause: GangError | None, refusal: str | None) -> None:
        del self._lives[life.index]
        life.gang.disband(refusal)
        self._disbanded_pids += [member.hello.pid for member in life.gang.members]
        if life.replica:
            self.engine.remove_replica(life.replica, str(cause) if cause else None)
        if self.supervisor and cause:
            for member in life.gang.members:  # A frozen rank would not read its dismissal.
                self.supervisor.kill(member.hello.pid)

    def _on_refusal(self, member: Member, error: GangError) -> None:
        if self._is_starting_own_workers() or (self.supervisor and not self._has_hope()):
            self.fail(error)
            return
        refusal = f"Refused the worker {member.hello.name or 'on this machine'}: {error}"
        self._warn_once(refusal)
        was_lost = self._restarts.has_losses([restart_group_of(member.hello, self._settings.gang_size)])
        if was_lost or (self._last_left_on_purpose and not self._lives):
            self._last_loss = GangError(refusal)  # Why no gang comes back.

    def _has_hope(self, besides: _Life | None = None) -> bool:
        others = any(life is not besides for life in self._lives.values()) or len(self._lobby) > 0
        return others or self._last_left_on_purpose or self._restarts.any_expected(self._settings.recovery_timeout)

    def _is_starting_own_workers(self) -> bool:
        return self.supervisor is not None and not self.started.done()

    def _restart_groups(self, life: _Life) -> set[RestartGroup]:
        return {restart_group_of(member.hello, self._settings.gang_size) for member in life.gang.members}

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.append(text)
            log.warning("%s", text)

    async def _watch(self) -> None:
        timeout, empty_seconds = self._settings.recovery_timeout, 0.0
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            try:
                self._form_gangs()  # A back-off may have ended.
            except Exception as error:
                self.abandon(error)
            if self.engine.phase != "recovering":
                empty_seconds = 0
            elif not self._lives:  # Loading only pauses the count, or a worker that keeps failing would hold it off.
                empty_seconds += _TICK_SECONDS
            if empty_seconds > timeout:
                self._stop_waiting(f"No gang has come back in {timeout:g} s (--recovery-timeout).")

    def _stop_waiting(self, problem: str) -> None:
        if self._last_left_on_purpose:
            cause = self._last_loss or "All workers have left. Start `shardline worker` to go on serving."
            self.engine.close("vacant", f"{problem} {cause}")
            log.warning("%s Requests are refused until one does. %s", problem, cause)
        else:
            self.fail(GangError(f"{problem} {self._last_loss or 'The last was stopped by SIGTERM.'}"))


def _describe(life: _Life) -> GangStatus:
    done, total = life.gang.loaded_bytes
    status = GangStatus(life.index, "loading", life.gang.rank_statuses(), done / max(1, total))
    if (replica := life.replica) is None:
        return status
    stats, (host_tokens, host_usage) = replica.scheduler.stats(), replica.host_kv
    return replace(
        status,
        state="draining" if replica.draining else "serving",
        loaded_fraction=1.0,
        running=stats.running,
        waiting=stats.waiting,
        kv_usage=stats.kv_usage,
        kv_tokens=replica.kv_tokens,
        host_kv_tokens=host_tokens,
        host_kv_usage=host_usage,
    )
