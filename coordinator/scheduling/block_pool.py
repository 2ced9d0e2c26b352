"""The KV block allocator: each block's reference count, and the prefix cache's index of blocks by content hash."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence


class BlockPool:
    """A block is held by requests, or idle in the prefix cache, or blank. The last two count as free."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._ref_counts = [0] * size
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}
        self.on_uncached: Callable[[bytes], None] | None = None  # Told of each key that can no longer be found.
        self.notes: dict[int, tuple[int, bytes]] = {}  # By block: what its cache group knows of it besides its key.

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_by_key

    def has_own(self, key: bytes) -> bool:
        """As `in`, but leaving out any tier behind this one."""
        return key in self._block_by_key

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def unclaimed(self) -> int:
        """The blocks that count against no client's share."""
        return self.free

    @property
    def used(self) -> int:
        """The blocks that are held or cached."""
        return self.size - len(self._blank)

    def grow(self, size: int) -> None:
        self._ref_counts += [0] * (size - self.size)
        self._blank += reversed(range(self.size, size))
        self.size = size

    def allocate(self) -> int:
        """Hold a free block, evicting a cached one only when no blank one is left."""
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_by_key[key := self._key_by_block.pop(block)]
            if self.on_uncached:
                self.on_uncached(key)
        self._ref_counts[block] = 1
        return block

    def find_prefix(self, keys: Iterable[bytes]) -> list[int]:
        """The cached blocks of `keys`, up to the first miss. They are not held until `share` is called."""
        blocks = []
        for key in keys:
            block = self._block_by_key.get(key)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def count_idle(self, blocks: Iterable[int]) -> int:
        """How many free blocks sharing these would use up."""
        return sum(block in self._idle for block in blocks)

    def count_freed(self, blocks: Sequence[int], released: Counter[int]) -> int:
        """How many blocks releasing these would free, after the releases in `released`, to which they are added."""
        released.update(blocks)
        return sum(released[block] == self._ref_counts[block] for block in blocks)

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._ref_counts[block] += 1

    def release(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        # Backwards, so that a prefix is evicted from its end and what remains can still be found.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._key_by_block:
                self._idle[block] = None
                if evict_first:
                    self._idle.move_to_end(block, last=False)
            else:
                self._blank.append(block)

    def cache(self, block: int, key: bytes) -> None:
        """Make a held block findable, unless another held one with the same content already is."""
        found = self._block_by_key.setdefault(key, block)
        if found == block:
            self._key_by_block[block] = key
        elif found in self._idle:
            self.forget([key])
            self.cache(block, key)

    def uncache(self, blocks: Iterable[int]) -> None:
        """Make held blocks unfindable."""
        self.forget([self._key_by_block[block] for block in blocks if block in self._key_by_block])

    def forget(self, keys: Iterable[bytes]) -> None:
        """Make the blocks of these keys unfindable, held or not."""
        for key in keys:
            if (block := self._block_by_key.pop(key, None)) is not None:
                del self._key_by_block[block]
                if self.on_uncached:
                    self.on_uncached(key)
                if block in self._idle:
                    del self._idle[block]
                    self._blank.append(block)

    def refresh(self, keys: Iterable[bytes]) -> None:
        """Count the idle blocks of these keys as just used."""
        for key in keys:
            if (block := self._block_by_key.get(key, -1)) in self._idle:
                self._idle.move_to_end(block)

    def check(self, block_tables: Iterable[Sequence[int]]) -> None:
        """Assert that the reference counts and free lists are right, given the blocks of every request."""
        held = Counter(block for table in block_tables for block in table)
        assert self._ref_counts == [held[block] for block in range(self.size)]
        assert sorted([*held, *self._idle, *self._blank]) == list(range(self.size))
        assert self._block_by_key == {key: block for block, key in self._key_by_block.items()}
        assert self._key_by_block.keys() - held.keys() == self._idle.keys()
