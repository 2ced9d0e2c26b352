"""Paged keys and values: of the whole context, or of a sliding window."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from shardline.config.cache_groups import window_blocks
from shardline.coordinator.scheduling.cache.group import Found, Group
from shardline.coordinator.scheduling.cache.index import CacheIndex, ReplicaIndex
from shardline.coordinator.scheduling.messages import StepPlan
from shardline.coordinator.scheduling.request import Holding, Request


@dataclass(eq=False)
class Paged(Group):
    """Its block tables grow together. A *column* is their blocks for one run of `block_size` positions."""

    tables: list[int]
    all_tables: int  # Of all groups.
    _index: ReplicaIndex | None = field(default=None, init=False)

    def report_to(self, index: CacheIndex | None) -> ReplicaIndex | None:
        """Keep `index` told of the group's cached columns, from an empty cache on. None withdraws them.

        The caller passes on what the pool evicts.
        """
        if self._index:
            self._index.clear()
        suffixes = [table.to_bytes(2) for table in self.tables] if self.all_tables > 1 else [b""]
        self._index = ReplicaIndex(index, self.block_size, self.lookahead, suffixes) if index else None
        return self._index

    def find(self, request: Request, most: int) -> Found:
        """A prefix may end inside a column, whose blocks then come with the recurrent state."""
        count, blocks = len(self.tables), self.pool.find_prefix(self._keys(request, 0, most // self.block_size))
        found = len(blocks) // count
        return Found(min(most, (found + 1) * self.block_size - 1), blocks[: found * count])

    def middle_key(self, request: Request) -> bytes | None:
        """That of a block halfway through the request's tokens, if it has one."""
        column = (len(request.tokens) - 1) // self.block_size // 2
        return next(self._keys(request, column, column + 1)) if len(request.tokens) > self.block_size else None

    def needs_to_start(self, request: Request, found: Found) -> int:
        return self._columns(len(request.tokens)) * len(self.tables) - len(found.shared)

    def start(self, plan: StepPlan, request: Request, found: Found) -> None:
        columns = found.tokens // self.block_size
        first = columns - len(found.shared) // len(self.tables)
        request.holdings[self] = Holding(list(found.shared), first, columns)
        triples, step = [request.row] * (3 * len(found.shared)), self.all_tables
        for place, table in enumerate(self.tables):
            triples[3 * place + 1 :: 3 * len(self.tables)] = range(first * step + table, columns * step + table, step)
        triples[2::3] = found.shared
        plan.new_blocks += triples

    def needs(self, request: Request, tokens: int) -> int:
        return max(0, self._columns(tokens) - self._end(request)) * len(self.tables)

    def reserve(self, plan: StepPlan, request: Request, tokens: int) -> int:
        """Returns how many blocks it took."""
        held, tables = request.holdings[self], self.tables
        before = len(blocks := held.blocks)
        for column in range(held.first + before // len(tables), -(-tokens // self.block_size)):
            for table in tables:
                blocks.append(block := self.pool.allocate())
                plan.new_blocks += (request.row, column * self.all_tables + table, block)
        return len(blocks) - before

    def blocks_at(self, request: Request, position: int) -> list[int]:
        held, count = request.holdings[self], len(self.tables)
        start = (position // self.block_size - held.first) * count
        return held.blocks[start : start + count]

    def publish(self, request: Request) -> None:
        """Cache the full blocks whose tokens are confirmed and whose KV a planned step is sure to write."""
        if not self.caching:
            return
        # A finished row froze on its last token, which therefore has no KV.
        written = min(request.computed, len(request.tokens) - (request.ended or self.lookahead))
        held, stop = request.holdings[self], written // self.block_size
        first = (held.published - held.first) * len(self.tables)
        for place, key in enumerate(self._keys(request, held.published, stop), first):
            self.pool.cache(held.blocks[place], key)
        if self._index and stop > held.published:
            self._index.store(request, held.published, stop)
        held.published = stop

    def release(self, request: Request) -> None:
        held = request.holdings[self]
        if request.not_finite:
            self.pool.uncache(held.blocks)  # Their NaNs would fail other requests too.
        else:
            if len(request.holdings) > 1:  # Another group's miss made it compute again what may since be evicted.
                held.published = held.first
            self.publish(request)
        self.pool.release(held.blocks)

    def check(self, request: Request) -> None:
        assert request.computed <= request.reserved <= self._end(request) * self.block_size
        assert request.holdings[self].first <= self._first_kept(min(request.computed, len(request.tokens) - 1))

    def _first_kept(self, tokens: int) -> int:
        """The first column of a request that has computed so many."""
        return 0

    def _end(self, request: Request) -> int:
        held = request.holdings[self]
        return held.first + len(held.blocks) // len(self.tables)

    def _columns(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def _keys(self, request: Request, start: int, stop: int) -> Iterator[bytes]:
        keys = request.block_keys(start, stop, self.block_size, self.lookahead)
        return keys if self.all_tables == 1 else (key + table.to_bytes(2) for key in keys for table in self.tables)


@dataclass(eq=False)
class Windowed(Paged):
    """Blocks behind the window go back to the pool, and are evicted first unless they precede a resume point."""

    window: int

    def find(self, request: Request, most: int) -> Found:
        while True:
            first, stop = self._first_kept(most), most // self.block_size
            blocks = self.pool.find_prefix(self._keys(request, first, stop))
            if len(blocks) == (stop - first) * len(self.tables):
                return Found(most, blocks)
            most = (first + len(blocks) // len(self.tables) + 1) * self.block_size - 1

    def needs_to_start(self, request: Request, found: Found) -> int:
        """Chunks may take more, but shrink to what the pool has."""
        columns = self._columns(len(request.tokens)) - self._first_kept(found.tokens)
        most = window_blocks(self.window + request.longest_whole_run, self.block_size)
        return min(columns, most) * len(self.tables) - len(found.shared)

    def slide(self, request: Request) -> None:
        """Release what no later step reads. The step that is being planned must not list the request yet."""
        held, count = request.holdings[self], len(self.tables)
        first = self._first_kept(min(request.computed, len(request.tokens) - 1))
        if first > held.first:
            self.publish(request)
            wanted = {column for point in request.resume_points for column in self._columns_before(point)}
            for place, column in enumerate(range(held.first, first)):
                self.pool.release(held.blocks[place * count : (place + 1) * count], evict_first=column not in wanted)
            del held.blocks[: (first - held.first) * count]
            held.first = first

    def release(self, request: Request) -> None:
        passed = request.holdings[self].first
        if request.not_finite:
            self.pool.forget(self._keys(request, 0, passed))
        for columns in map(self._columns_before, request.resume_points):
            self.pool.refresh(self._keys(request, columns.start, min(columns.stop, passed)))
        super().release(request)

    def _columns_before(self, tokens: int) -> range:
        return range(self._first_kept(tokens), tokens // self.block_size)

    def _first_kept(self, tokens: int) -> int:
        """From the last block edge, since that is where another request could resume."""
        return max(0, tokens - tokens % self.block_size - self.window + 1) // self.block_size
