"""A block pool whose prefix cache goes on in host memory. These are only the books: the ranks hold the bytes."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from shardline.coordinator.scheduling.block_pool import BlockPool


class Copy(NamedTuple):
    key: bytes
    block: int
    slot: int  # A block of the host's pool.


class TieredPool(BlockPool):
    """Lookups cover both tiers, and give a block that only the host has as `size` plus its slot.

    A copy holds its slot until it has ended on every rank, and a load holds its block too. A store does not, so
    eviction never waits: the store of a block that has been reused is discarded.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.host = BlockPool(0)
        self.step = 0  # The last one planned.
        self._last_steps = [0] * size  # For each free block: no later step uses it.
        # An idle block is in one of these, coldest first, or else is being stored.
        self._unsaved: OrderedDict[int, None] = OrderedDict()
        self._saved: OrderedDict[int, None] = OrderedDict()  # The host has them, or will not. They are evicted first.
        self._storing: dict[int, Copy] = {}  # By block.
        self._loading: dict[bytes, Copy] = {}
        self._load_holds = Counter[int]()

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_by_key or key in self.host

    @property
    def unclaimed(self) -> int:
        return self.free + sum(self._ref_counts[block] == holds for block, holds in self._load_holds.items())

    @property
    def offered(self) -> int:
        """How many blocks will be `saved` once the stores have ended."""
        return self.free - len(self._unsaved)

    @property
    def saved(self) -> int:
        """How many blocks can be allocated before the host misses one."""
        return len(self._blank) + len(self._saved)

    def allocate(self) -> int:
        if self._saved and not self._blank:
            self._idle.move_to_end(self._saved.popitem(last=False)[0], last=False)
        block = super().allocate()
        self._unsaved.pop(block, None)
        self._storing.pop(block, None)
        return block

    def find_prefix(self, keys: Iterable[bytes]) -> list[int]:
        blocks, slots = [], self.host._block_by_key
        for key in keys:
            if (block := self._block_by_key.get(key)) is None:
                if key not in slots:
                    break
                block = self.size + slots[key]
            blocks.append(block)
        return blocks

    def count_idle(self, blocks: Iterable[int]) -> int:
        return sum(block in self._idle or block >= self.size for block in blocks)

    def share(self, blocks: Sequence[int]) -> None:
        """The host's copies of blocks that are in use again are the first to go, so that the tiers mostly differ."""
        for block in blocks:
            if block in self._idle:
                self._leave(block)
                if (slot := self.host._block_by_key.get(self._key_by_block[block], -1)) in self.host._idle:
                    self.host._idle.move_to_end(slot, last=False)
        super().share(blocks)

    def release(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        """What is to be evicted first is not worth storing."""
        super().release(blocks, evict_first)
        for block in reversed(blocks):
            self._last_steps[block] = self.step
            if block in self._idle and evict_first:
                self._saved[block] = None
                self._saved.move_to_end(block, last=False)
            elif block in self._idle:
                self._unsaved[block] = None

    def forget(self, keys: Iterable[bytes]) -> None:
        keys = list(keys)
        for key in keys:
            self._leave(self._block_by_key.get(key, -1))
            self._loading.pop(key, None)
        super().forget(keys)
        self.host.forget(keys)

    def refresh(self, keys: Iterable[bytes]) -> None:
        keys = list(keys)
        super().refresh(keys)
        self.host.refresh(keys)
        for key in keys:
            if (block := self._block_by_key.get(key, -1)) in self._idle:
                self._leave(block)
                self._unsaved[block] = None

    def last_step(self, copies: Iterable[Copy]) -> int:
        """The step after which copies that have just been begun may run."""
        return max((self._last_steps[copy.block] for copy in copies), default=0)

    def begin_stores(self, count: int) -> list[Copy]:
        """Offer the host so many more of the coldest blocks. If it cannot take all, it takes the warmest of them."""
        blocks = [self._unsaved.popitem(last=False)[0] for _ in range(min(count, len(self._unsaved)))]
        keys = {block: self._key_by_block[block] for block in blocks if block not in self._storing}
        self.host.refresh(keys.values())
        wanted = [(key, block) for block, key in reversed(keys.items()) if key not in self.host]
        copies = [Copy(*each, self.host.allocate()) for each in wanted[: self.host.free]]
        self._storing |= {copy.block: copy for copy in copies}
        self._saved |= {block: None for block in blocks if block not in self._storing}
        return copies

    def end_stores(self, copies: Sequence[Copy], on_cached: Callable[[bytes], None]) -> None:
        for copy in copies:
            if self._storing.get(copy.block) is copy:
                del self._storing[copy.block]
                if self._key_by_block.get(copy.block) == copy.key:
                    self.host.cache(copy.slot, copy.key)
                    self._copy_note(copy.block, self.size + copy.slot)
                    on_cached(copy.key)
        self.host.release([copy.slot for copy in copies])
        for _, block, _ in reversed(copies):
            if block in self._idle and block not in self._unsaved and block not in self._storing:
                self._saved[block] = None

    def begin_loads(self, found: Sequence[int]) -> tuple[list[Copy], list[int]]:
        """Returns the copies that bring a lookup's blocks here, and the blocks to be held until those have ended."""
        self.share([block for block in found if block < self.size])  # Before any is evicted.
        copies, held = [], []
        for block in found:
            if block < self.size:
                held.append(block)
            elif (key := self.host._key_by_block[block - self.size]) not in self._loading:
                copies.append(copy := Copy(key, self.allocate(), block - self.size))
                self._loading[key] = copy
                held.append(copy.block)
        self.host.share([copy.slot for copy in copies])
        self._load_holds.update(held)
        return copies, held

    def end_loads(self, copies: Sequence[Copy], held: Sequence[int], on_cached: Callable[[bytes], None]) -> None:
        for copy in copies:
            if self._loading.get(copy.key) is copy:
                del self._loading[copy.key]
                if copy.key not in self._block_by_key:
                    self.cache(copy.block, copy.key)
                    self._copy_note(self.size + copy.slot, copy.block)
                    on_cached(copy.key)
        self.release(held)
        self._load_holds -= Counter(held)
        self.host.release([copy.slot for copy in copies], evict_first=True)

    def check_copies(self, copies: Sequence[Copy]) -> None:
        """Assert that the books of both tiers agree with the copies that have not ended."""
        self.host.check([[copy.slot for copy in copies]])
        assert set(chain(self._storing.values(), self._loading.values())) <= set(copies)
        assert not self._saved.keys() & self._unsaved.keys()
        assert (
            self._idle.keys() - self._storing.keys() <= self._saved.keys() | self._unsaved.keys() <= self._idle.keys()
        )

    def _leave(self, block: int) -> None:
        self._saved.pop(block, None)
        self._unsaved.pop(block, None)

    def _copy_note(self, source: int, target: int) -> None:
        if source in self.notes:
            self.notes[target] = self.notes[source]
