"""KV events on ZeroMQ, in the form that llm-d reads. docs/gateways.md describes it.

They are sent from the scheduler's loop, in small batches between its turns, on sockets that never block. A thread
would hold the GIL for longer.
"""

import asyncio
import logging
import secrets
import socket
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from hashlib import blake2b
from typing import Any

import msgpack
import zmq
import zmq.asyncio

from shardline.config.kv_events import KvEvents
from shardline.coordinator.scheduling.cache.index import GPU, HOST, CacheIndex, Entry, Medium
from shardline.errors import ConfigError

log = logging.getLogger(__name__)

_BATCH_BLOCKS, _BATCH_TOKENS = 64, 4096
_GATHER_SECONDS = 0.02
_RESEND_SECONDS = 1.0  # The least time between two sendings of the whole index.
_LINGER_MS = 200
_MOST_REQUEST_BYTES = 4096
_END_OF_REPLAY = [b"", b"\xff" * 8, b""]

Event = dict[str, Any]


class EventSource:
    """The events that take a subscriber from what it was last told to what the index holds now."""

    def __init__(self, index: CacheIndex, block_size: int) -> None:
        self._index, self._block_size = index, block_size
        self._told: set[tuple[bytes, Medium]] = set()
        self._secret = secrets.token_bytes(16)  # Or a subscriber could test its guesses at a private prompt.

    def hash_of(self, key: bytes) -> int:
        """With the top bit set, msgpack always writes a uint64, and it is never the 0 that means no parent."""
        return int.from_bytes(blake2b(key, digest_size=8, key=self._secret).digest()) | 1 << 63

    def start_over(self) -> list[Event]:
        self._told = set()
        self._index.changed = deque(
            (key, each) for key, entry in self._index.entries.items() for each in entry.replicas
        )
        return [{"type": "AllBlocksCleared"}]

    def take(self) -> list[Event]:
        """A bounded amount of work, which may come to no event."""
        entries, changed, told = self._index.entries, self._index.changed, self._told
        events: list[Event] = []
        for _ in range(min(_BATCH_BLOCKS, _BATCH_TOKENS // self._block_size)):
            if not changed:
                break
            key, medium = change = changed.popleft()
            entry = entries.get(key)
            if entry is None or medium not in entry.replicas:
                if change in told:
                    told.remove(change)
                    self._add_removed(events, key, medium)
            elif change not in told:
                parent = entry.parent
                # llm-d drops a block that comes before its parent.
                if parent and parent in entries and (parent, GPU) not in told and (parent, HOST) not in told:
                    changed.extendleft((change, (parent, next(iter(entries[parent].replicas)))))
                else:
                    told.add(change)
                    self._add_stored(events, key, medium, entry)
        return events

    def _add_removed(self, events: list[Event], key: bytes, medium: Medium) -> None:
        if not _ends_with(events, "BlockRemoved", medium):
            events.append({"type": "BlockRemoved", "block_hashes": [], "medium": medium})
        events[-1]["block_hashes"].append(self.hash_of(key))

    def _add_stored(self, events: list[Event], key: bytes, medium: Medium, entry: Entry) -> None:
        parent = self.hash_of(entry.parent) if entry.parent else None
        if not _ends_with(events, "BlockStored", medium) or events[-1]["block_hashes"][-1] != parent:
            event: Event = {"type": "BlockStored", "block_hashes": [], "parent_block_hash": parent, "token_ids": []}
            shape = {"block_size": self._block_size, "lora_id": None, "medium": medium, "lora_name": None}
            events.append(event | shape)
        events[-1]["block_hashes"].append(self.hash_of(key))
        events[-1]["token_ids"] += entry.tokens or ()


def _ends_with(events: list[Event], kind: str, medium: Medium) -> bool:
    return bool(events) and events[-1]["type"] == kind and events[-1]["medium"] == medium


class Publisher:
    def __init__(self, config: KvEvents, block_size: int) -> None:
        self._has_changed = asyncio.Event()
        self.index = CacheIndex(config.publish_keyed_tokens, self._has_changed.set)
        self.source = EventSource(self.index, block_size)
        self._config, self._topic = config, config.topic.encode(errors="replace")
        self._sent: deque[list[bytes]] = deque(maxlen=config.buffer_steps if config.replay_endpoint else 0)
        self._count = 0
        self._must_start_over, self._started_over_at = False, -_RESEND_SECONDS

    @asynccontextmanager
    async def running(self, host: str) -> AsyncIterator[None]:
        """A `*` in an endpoint stands for `host`."""
        config, context = self._config, zmq.asyncio.Context()
        try:
            live = _open(context, zmq.XPUB, config.endpoint, host, config.hwm)
            tasks = []
            if config.replay_endpoint:
                replay = _open(context, zmq.ROUTER, config.replay_endpoint, host, config.buffer_steps + 1)
                tasks.append(asyncio.create_task(self._replay(replay)))
            tasks += [asyncio.create_task(job(live)) for job in (self._follow_index, self._greet_subscribers)]
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()
                await self._send(live, self.source.start_over())
        finally:
            context.destroy(_LINGER_MS)

    async def _follow_index(self, live: zmq.asyncio.Socket) -> None:
        while await self._has_changed.wait():
            await asyncio.sleep(_GATHER_SECONDS)
            self._has_changed.clear()
            while self.index.changed or self._must_start_over:
                events = self.source.start_over() if self._must_start_over else self.source.take()
                self._must_start_over = False
                if events:
                    await self._send(live, events)
                await asyncio.sleep(0)

    async def _greet_subscribers(self, live: zmq.asyncio.Socket) -> None:
        """A new subscriber has missed events, and one that returns may still hold the blocks of an earlier process."""
        while True:
            message = await live.recv()
            if message[:1] == b"\1" and self._topic.startswith(message[1:]):
                self._start_over_soon()
            await asyncio.sleep(0)

    async def _replay(self, replay: zmq.asyncio.Socket) -> None:
        while True:
            *envelope, start = await replay.recv_multipart()
            if len(envelope) == 2 and len(start) == 8:
                missed = list(self._sent)[max(0, int.from_bytes(start) - self._count + len(self._sent)) :]
                if int.from_bytes(start) < self._count - len(self._sent):
                    self._start_over_soon()
                for frames in (*missed, _END_OF_REPLAY):
                    await replay.send_multipart([*envelope, *frames])
                    await asyncio.sleep(0)
            await asyncio.sleep(0)

    def _start_over_soon(self) -> None:
        def start_over() -> None:
            self._must_start_over = True
            self._has_changed.set()

        if (now := time.monotonic()) >= self._started_over_at:  # Or one is already due.
            self._started_over_at = max(now, self._started_over_at + _RESEND_SECONDS)
            asyncio.get_running_loop().call_later(self._started_over_at - now, start_over)

    async def _send(self, live: zmq.asyncio.Socket, events: list[Event]) -> None:
        frames = [self._topic, self._count.to_bytes(8), msgpack.packb([time.time(), events, 0])]
        self._count += 1
        self._sent.append(frames)
        await live.send_multipart(frames)


def _open(context: zmq.asyncio.Context, kind: int, endpoint: str, host: str, most_waiting: int) -> zmq.asyncio.Socket:
    """As in vLLM, a publisher connects to an endpoint that names a host. Any other is listened on."""
    opened = context.socket(kind)
    opened.sndhwm, opened.maxmsgsize = most_waiting, _MOST_REQUEST_BYTES
    if kind == zmq.XPUB:
        opened.xpub_verbose = True  # Report each subscriber, and not only a topic's first.
    listens = kind == zmq.ROUTER or endpoint.startswith(("ipc:", "tcp://*:", "tcp://0.0.0.0:", "tcp://[::]:"))
    try:
        if endpoint.startswith("tcp://*"):
            address = str(socket.getaddrinfo(host.strip("[]") or "0.0.0.0", None)[0][4][0])
            endpoint = endpoint.replace("*", f"[{address}]" if ":" in address else address)
        opened.ipv6 = "[" in endpoint
        (opened.bind if listens else opened.connect)(endpoint)
    except (zmq.ZMQError, OSError) as error:
        cause = zmq.strerror(error.errno or 0) if isinstance(error, zmq.ZMQError) else error.strerror
        raise ConfigError(f"Cannot open {endpoint}: {cause}. Choose another in --kv-events-config.") from error
    if kind == zmq.XPUB:
        log.info("KV events %s %s", "are at" if listens else "go to", endpoint)
    return opened
