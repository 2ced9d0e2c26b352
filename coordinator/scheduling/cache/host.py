"""The host KV cache: when blocks are stored in host memory, and loaded back for a request."""

import secrets
from array import array
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

from shardline.coordinator.engine.interface import EngineStats
from shardline.coordinator.scheduling.cache.index import GPU, HOST
from shardline.coordinator.scheduling.cache.manager import CacheManager, Hit
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.tiered_pool import Copy, TieredPool
from shardline.v1.worker_pb2 import Transfer

_AHEAD_SHARE = 8  # Stores keep this part of the pool ready for eviction,
_DUPLICATE_SHARE = 4  # unless that would take more than this part of the host's.
_GROWTH_SHARE = 4  # By default, pinning starts once this part of the pool has been used.
# Admission waits for stores only within so many admissions of one that found this part of its prompt in the cache.
_REUSE_ADMISSIONS, _REUSE_SHARE = 64, 8


class HostLimits(NamedTuple):
    blocks: int
    block_bytes: int = 0  # Over all ranks.
    grows_at_once: bool = True


class _Load(NamedTuple):
    request: Request
    copies: list[Copy]
    held: list[int]
    reserved: int  # The free blocks that the request will need besides.


class HostCache:
    def __init__(
        self, pool: TieredPool, cache: CacheManager, limits: HostLimits, prefill_blocks: int, totals: EngineStats
    ) -> None:
        self.pool, self._cache, self._limits, self._totals = pool, cache, limits, totals
        self._prefill_blocks = prefill_blocks
        self._ids = count(secrets.randbits(62))  # A rank may still answer an earlier coordinator.
        self._stores: dict[int, list[Copy]] = {}
        self._loads: dict[int, _Load] = {}
        self._outbox: list[Transfer] = []
        self._is_growing, self._ahead = False, 0
        self._since_reuse = _REUSE_ADMISSIONS

    def grow(self, blocks: int) -> None:
        """Every rank has pinned so many."""
        self.pool.host.grow(blocks)
        self._ahead = min(self.pool.size // _AHEAD_SHARE, blocks // _DUPLICATE_SHARE)

    def reserved(self) -> tuple[int, int]:
        """The rows and the free blocks that are kept for requests whose blocks are being loaded."""
        return len(self._loads), sum(load.reserved for load in self._loads.values())

    def must_load(self, hit: Hit) -> bool:
        return max(hit.blocks, default=0) >= self.pool.size

    def must_wait(self, hit: Hit) -> bool:
        """Whether starting now would evict blocks that are yet to be stored. They then are. Without reuse, never."""
        pool = self.pool
        needed = min(hit.needed + self._prefill_blocks, pool.free)
        if needed <= pool.saved or not pool.host.size:
            return False
        if self._since_reuse >= _REUSE_ADMISSIONS and not self.must_load(hit):
            return False
        resident = [block for block in hit.blocks if block < pool.size]
        evicted = needed - pool.count_idle(resident)
        for tier, blocks in (
            (pool, resident),
            (pool.host, [each - pool.size for each in hit.blocks if each >= pool.size]),
        ):
            tier.share(blocks)  # This and the release make them the last to be evicted.
            tier.release(blocks)
        if evicted > pool.offered:
            self._store(evicted + self._ahead)
        return evicted > pool.saved

    def load(self, request: Request, hit: Hit) -> None:
        """The request waits in the queue until its hit is on the GPU."""
        free, found = self.pool.free, hit.blocks
        copies, held = self.pool.begin_loads(found)
        request.loads += 1
        request.loaded_tokens += hit.tokens * len(copies) // len(found)
        request.load_id = self._send(copies, to_host=False)
        reserved = hit.needed - (free - self.pool.free) - (len(found) - len(held))
        self._loads[request.load_id] = _Load(request, copies, held, reserved)

    def note_start(self, request: Request) -> None:
        self._since_reuse = 0 if request.computed * _REUSE_SHARE > len(request.tokens) else self._since_reuse + 1
        if request.cached_tokens is None:
            self._totals.host_hit_tokens += min(request.loaded_tokens, request.computed)

    def note_preemption(self) -> None:
        self._since_reuse = 0

    def plan_transfers(self) -> list[Transfer]:
        pool, limits = self.pool, self._limits
        if not self._is_growing and (limits.grows_at_once or pool.used * _GROWTH_SHARE >= pool.size):
            self._is_growing = True
            self._outbox.append(Transfer(host_blocks=limits.blocks))
        if pool.offered < self._ahead * 7 / 8:  # Not for every single block.
            self._store(self._ahead)
        transfers, self._outbox = self._outbox, []
        return transfers

    def record(self, transfer_id: int) -> None:
        """The transfer has ended on every rank."""
        if (copies := self._stores.pop(transfer_id, None)) is not None:
            self.pool.end_stores(copies, partial(self._cache.note_copied, medium=HOST))
            self._totals.host_stored_bytes += len(copies) * self._limits.block_bytes
            return
        request, copies, held, _ = self._loads.pop(transfer_id)
        self.pool.end_loads(copies, held, partial(self._cache.note_copied, medium=GPU))
        self._totals.host_loaded_bytes += len(copies) * self._limits.block_bytes
        if request.load_id == transfer_id:  # Or it has left since.
            request.load_id = None

    def check(self, waiting: Sequence[Request]) -> list[int]:
        """Assert that every slot is accounted for. Returns the blocks that loads hold."""
        loads = self._loads.values()
        self.pool.check_copies([copy for each in (*self._stores.values(), *(x.copies for x in loads)) for copy in each])
        assert all(self._loads[each.load_id].request is each for each in waiting if each.load_id is not None)
        return [block for load in loads for block in load.held]

    def _store(self, goal: int) -> None:
        """Bring the pool's `offered` up to `goal`, as far as it has idle blocks."""
        if copies := self.pool.begin_stores(goal - self.pool.offered):
            self._stores[self._send(copies, to_host=True)] = copies

    def _send(self, copies: list[Copy], to_host: bool) -> int:
        blocks, slots = array("i", [copy.block for copy in copies]), array("i", [copy.slot for copy in copies])
        transfer = Transfer(id=next(self._ids), to_host=to_host, blocks=blocks.tobytes(), slots=slots.tobytes())
        transfer.after_step = self.pool.last_step(copies)
        self._outbox.append(transfer)
        return transfer.id
