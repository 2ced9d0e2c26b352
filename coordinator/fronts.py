"""The coordinator's fronts: it keeps their processes alive, and serves them the engine."""

import asyncio
import logging
import socket
import subprocess
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from random import Random
from typing import TYPE_CHECKING

from shardline.config.tenants import Tenant, read_tenants
from shardline.contracts.sampling import Adapter
from shardline.coordinator.cluster.cluster import Cluster
from shardline.coordinator.engine.channel import Channel
from shardline.coordinator.engine.interface import EngineState, Submission
from shardline.coordinator.engine.ledger import Ledger
from shardline.coordinator.engine.response_store import ResponseStore
from shardline.coordinator.engine.streams import Outbox
from shardline.coordinator.front.access import ApiKeys
from shardline.coordinator.front.launch import Launch, read_certificate
from shardline.errors import ConfigError, ShardlineError
from shardline.system.process import spawn
from shardline.system.reloading import watch
from shardline.system.supervisor import describe_exit, is_stopped
from shardline.system.tls import KeyPair
from shardline.v1.worker_pb2 import FoundResponse, ResponseQuery

if TYPE_CHECKING:
    from shardline.coordinator.adapters import AdapterRegistry

log = logging.getLogger(__name__)

_MOST_FALSE_STARTS = 5
_EXIT_SECONDS = 3  # For a front to deliver its last errors.


class Fronts:
    """Call `load` once the model is known, and `close` in any case."""

    def __init__(self, launch: Launch, cluster: Cluster) -> None:
        self.launch = launch
        self.loaded = asyncio.Event()  # By every front. Until then none takes requests, so that all probes agree.
        self.fingerprint: Callable[[], str | None] = lambda: None
        self.adapters: AdapterRegistry | None = None  # Set before `load`, if any are served or may be.
        self._cluster, self._engine = cluster, cluster.engine
        self._seeds = None if launch.settings.seed is None else Random(launch.settings.seed)
        self._model: asyncio.Future[bytes] = asyncio.Future()
        self._loading = set(range(len(launch.http_fds)))
        self._outboxes: dict[Channel, Outbox] = {}
        self._state = EngineState()
        self._responses = ResponseStore()
        cluster.port.answer_peer = self._answer_peer
        self._ledger = Ledger(launch.keys.tenants)
        self._is_closing = False
        self._keepers = [asyncio.create_task(self._keep_alive(index)) for index in self._loading]
        watchers = self._watch_engine(), self._watch_keys(), self._watch_certificate()
        self._watchers = [asyncio.create_task(watcher) for watcher in watchers]

    def load(self, model: bytes) -> None:
        """From any thread. Every front gets this pickled ServedModel, so none depends on files that may change."""
        self._model.get_loop().call_soon_threadsafe(self._model.set_result, model)

    async def idle(self) -> None:
        """Return once no request is being prepared, generated or delivered."""
        await asyncio.gather(*(channel.ask("idle") for channel in self._outboxes), return_exceptions=True)

    async def close(self) -> None:
        self._is_closing = True
        for watcher in self._watchers:
            watcher.cancel()
        self._publish()
        for channel, outbox in self._outboxes.items():
            outbox.flush()
            channel.close()
        await asyncio.wait(self._keepers, timeout=_EXIT_SECONDS if self.loaded.is_set() else 0)
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.wait(self._keepers)

    async def _keep_alive(self, index: int) -> None:
        false_starts = 0
        try:
            while not self._is_closing:
                had_started, code = await self._run_process(index)
                false_starts = 0 if had_started else false_starts + 1
                if false_starts == _MOST_FALSE_STARTS:
                    ending = f"failed to start {false_starts} times in a row. The last time it {describe_exit(code)}"
                    raise ShardlineError(f"Front {index} {ending}")
                if not self._is_closing:
                    log.warning(
                        "Front %d %s Its requests are aborted, and it starts again.", index, describe_exit(code)
                    )
        except ShardlineError as error:
            self._cluster.fail(error)
        except Exception as error:
            self._cluster.abandon(error)

    async def _run_process(self, index: int) -> tuple[bool, int]:
        """Returns whether it got as far as serving, and its exit status."""
        ours, theirs = socket.socketpair()
        with theirs:
            fds = self.launch.http_fds[index], self.launch.counts_fd
            process = spawn("shardline.coordinator.front", stdin=theirs, pass_fds=fds)
        try:
            channel = await Channel.open(ours)
            serving = asyncio.create_task(self._serve(channel))
            starting = asyncio.create_task(self._start(channel, index))
            stopped_seconds = 0
            while not serving.done() and stopped_seconds <= self.launch.settings.worker_timeout:
                await asyncio.wait([serving], timeout=1)
                stopped_seconds = stopped_seconds + 1 if is_stopped(process.pid) else 0
            if serving.done():
                with suppress(subprocess.TimeoutExpired):
                    await asyncio.to_thread(process.wait, _EXIT_SECONDS)
        finally:
            process.kill()
            code = await asyncio.to_thread(process.wait)
        await serving
        return not starting.cancel() and starting.result(), code

    async def _start(self, channel: Channel, index: int) -> bool:
        """A first front answers probes while it loads. A later one listens only once it can serve."""
        is_restart = self.loaded.is_set()
        try:
            channel.tell("launch", self.launch, index)
            channel.tell("state", self._state)
            if not is_restart:
                await channel.ask("listen")
            await channel.ask("load", await asyncio.shield(self._model))
            if is_restart:
                await channel.ask("listen")
        except ShardlineError as error:
            if isinstance(error, ConfigError):  # Any other means that the front has died.
                self._cluster.fail(error)
            return False
        self._loading.discard(index)
        if not self._loading:
            self.loaded.set()
            self._publish()
        return True

    async def _serve(self, channel: Channel) -> None:
        """Until the front has gone. Its unfinished requests go with it."""
        outbox = self._outboxes[channel] = Outbox(partial(channel.tell, "news"))
        if self._is_closing:
            channel.close()
        await channel.serve(
            {
                "submit": partial(self._submit, outbox),
                "abort": partial(self._engine.abort, outbox),
                "check_room": self._check_room,
                "report": lambda: (self._engine.stats(), self._cluster.status()),
                "record_usage": self._ledger.record,
                "tenant_usage": self._tenant_usage,
                "store_response": self._responses.put,
                "find_response": self._responses.find,
                "profile": self._cluster.profile,
                "load_adapter": lambda *args: self.adapters and self.adapters.load(self._serve_adapters, *args),
                "unload_adapter": lambda name: self.adapters and self.adapters.unload(self._serve_adapters, name),
                "adapter_usage": lambda: self.adapters and (self.adapters.slots, *self._engine.adapters_in_use()),
            }
        )
        del self._outboxes[channel]
        for number in list(outbox.requests):
            self._engine.abort(outbox, number)

    def _submit(self, outbox: Outbox, submission: Submission, numbers: list[int]) -> None:
        if tenant := submission.tenant:
            self._ledger.check(tenant, len(numbers), lambda: self._in_flight(submission.client))
        if (seeds := self._seeds) and not submission.is_seeded:  # --seed is one sequence for all fronts.
            choices = [(prompt, replace(each, seed=seeds.getrandbits(64))) for prompt, each in submission.choices]
            submission = replace(submission, choices=choices)
        self._engine.submit(submission, outbox, numbers)
        if tenant:
            self._ledger.admit(tenant, submission.prompt_tokens)
        self._publish()

    def _serve_adapters(self, adapters: Mapping[str, Adapter]) -> None:
        self._engine.serve_adapters(adapters)
        self._publish()  # Before the answer, so that the operator's next request finds the change.

    def _answer_peer(self, query: ResponseQuery) -> FoundResponse:
        client = self.launch.keys.client_of(query.tenant, query.key_digests)
        found = "unknown" if client is None else self._responses.find(client, query.id, query.delete)
        if isinstance(found, str):
            return FoundResponse(expired=found == "expired")
        return FoundResponse(body=found.body, conversation=found.conversation)

    def _in_flight(self, client: int) -> int:
        return sum(outbox.by_client[client] for outbox in self._outboxes.values())

    def _tenant_usage(self) -> dict[str, Counter[str]]:
        totals = self._ledger.totals()
        for name, client in self.launch.keys.clients.items():
            totals[name]["requests_in_flight"] = self._in_flight(client)
        return totals

    def _check_room(self, client: int) -> None:
        self._publish()  # Once the queue has room, fronts stop asking.
        self._engine.check_room(client)

    async def _watch_engine(self) -> None:
        while await self._engine.changed.wait():
            self._engine.changed.clear()
            self._publish()

    async def _watch_keys(self) -> None:
        def use(tenants: Sequence[Tenant]) -> None:
            self._ledger.configure(tenants)
            self.launch = replace(self.launch, keys=ApiKeys(tenants, self.launch.keys))  # For fronts that start later.
            self._tell_all("keys", self.launch.keys)

        settings = self.launch.settings
        read = partial(read_tenants, settings.api_key, settings.api_key_file)
        await watch("the API keys", [settings.api_key_file], self.launch.keys.tenants, read, use)

    async def _watch_certificate(self) -> None:
        def use(pair: KeyPair | None) -> None:
            self.launch = replace(self.launch, key_pair=pair)
            self._tell_all("certificate", pair)

        settings = self.launch.settings
        files = settings.ssl_certfile, settings.ssl_keyfile
        await watch("the TLS certificate", files, self.launch.key_pair, partial(read_certificate, settings), use)

    def _tell_all(self, name: str, value: object) -> None:
        for channel in self._outboxes:
            channel.tell(name, value)

    def _publish(self) -> None:
        if self.loaded.is_set() and (state := self._engine.state(self.fingerprint())) != self._state:
            self._state = state
            self._tell_all("state", state)
