"""All of a model's cache groups as one cache: a hit is the longest prefix that every group can serve."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, cycle
from typing import NamedTuple

from shardline.config.cache_groups import CacheGroups
from shardline.coordinator.scheduling.block_pool import BlockPool
from shardline.coordinator.scheduling.cache.group import Found, Group
from shardline.coordinator.scheduling.cache.index import GPU, HOST, CacheIndex, Medium, ReplicaIndex
from shardline.coordinator.scheduling.cache.paged import Paged, Windowed
from shardline.coordinator.scheduling.cache.recurrent import Recurrent
from shardline.coordinator.scheduling.messages import StepPlan
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.tiered_pool import TieredPool

# A prompt ends by opening the reply, often with `<think>`, and many templates write that otherwise in the next turn.
_UNSTABLE_TOKENS = 16


class Hit(NamedTuple):
    tokens: int
    found: dict[Group, Found]
    parting: int  # Where the request parts from those cached, as far as the whole context's blocks show.
    needed: int  # The free blocks that starting from it takes.

    @property
    def blocks(self) -> list[int]:
        return [block for found in self.found.values() for block in chain(found.shared, found.copied)]


class CacheManager:
    def __init__(
        self, pool: BlockPool, groups: CacheGroups, block_size: int, lookahead: int, caching: bool,
        charge: Callable[[Request, int], None],
    ) -> None:  # fmt: skip
        """`charge` is told of each change in the distinct blocks that running requests hold, except by `release`."""
        self._pool, self._block_size, self._caching, self._charge = pool, block_size, caching, charge
        common, self.tables = (pool, block_size, lookahead, caching), len(groups.windows)
        self._paged: list[Paged] = []
        for window in sorted(set(groups.windows)):
            own = (*common, [table for table, each in enumerate(groups.windows) if each == window], self.tables)
            self._paged.append(Windowed(*own, window) if window else Paged(*own))
        self._windowed = [group for group in self._paged if isinstance(group, Windowed)]
        self._recurrent = Recurrent(*common, groups.state_blocks, self._paged) if groups.state_blocks else None
        self._groups: list[Group] = [*self._paged, *filter(None, [self._recurrent])]
        self._tiers: dict[Medium, BlockPool] = {
            GPU: pool,
            **({HOST: pool.host} if isinstance(pool, TieredPool) else {}),
        }
        self._index: ReplicaIndex | None = None
        # Of the last step planned:
        self._chunks: list[Request] = []
        self._unpublished: list[tuple[Request, Found | None]] = []  # Its chunks and their snapshots.
        self._lent: list[int] = []  # What it copies from or saves snapshots in, which nothing else in it may write.
        self._unwritten: set[int] = set()  # Its snapshots' blocks.

    def report_to(self, index: CacheIndex | None) -> None:
        """Routers match prefixes, so they are told of the group that sees furthest back. It bounds any hit."""
        for group in self._windowed[-1:] if self._windowed == self._paged else self._paged[:1]:
            self._index = group.report_to(index)
        for medium, tier in self._tiers.items():
            tier.on_uncached = partial(self._index.remove, medium=medium) if self._index else None

    def note_copied(self, key: bytes, medium: Medium) -> None:
        if self._index:
            self._index.copy(key, medium, self._tiers[medium].has_own)

    def medium_of(self, request: Request) -> Medium | None:
        """The nearest tier that has half of the request's tokens. It is a guess from one block, so that it is quick."""
        if self._caching and (key := self._paged[0].middle_key(request)):
            for medium, tier in self._tiers.items():
                if tier.has_own(key):
                    return medium
        return None

    def could_hold(self, requests: Sequence[Request]) -> bool:
        """Whether the free blocks would hold all their tokens, if they shared none."""
        return sum(len(request.tokens) for request in requests) * self.tables <= self._pool.free * self._block_size

    def find(self, request: Request) -> Hit:
        # The last token is always computed, for its logits. So are those that prompt logprobs still need.
        hit = self._find(request, min(len(request.tokens) - 1, request.first_unscored) if self._caching else 0)
        if self._recurrent and hit.tokens:
            size = sum(
                len(each.shared) + len(each.copied) + group.needs_to_start(request, each)
                for group, each in hit.found.items()
            )
            if size > self._pool.size:  # The snapshot and its copy would never both fit.
                return self._find(request, 0)
        return hit

    def is_unwritten(self, hit: Hit) -> bool:
        """Whether the step that is being planned writes the hit's snapshot. Its copies come too early for that."""
        return any(each.copied[0] in self._unwritten for each in hit.found.values() if each.copied)

    def start(self, plan: StepPlan, request: Request, hit: Hit) -> None:
        """The request must be the plan's latest new row."""
        for found in hit.found.values():
            self._pool.share(found.copied)
            self._lent += found.copied
        unclaimed = self._pool.unclaimed
        for found in hit.found.values():  # All of them before any block is evicted.
            self._pool.share(found.shared)
        for group in self._paged:
            group.start(plan, request, hit.found[group])
            group.reserve(plan, request, hit.tokens + 1 if group in self._windowed else len(request.tokens))
        if self._recurrent:
            self._recurrent.start(plan, request, hit.found[self._recurrent])
        tokens = hit.tokens + 1 if self._windowed else len(request.tokens)
        request.reserved = tokens + -tokens % self._block_size
        request.resume_points = self._resume_points(request, hit)
        self._charge(request, unclaimed - self._pool.unclaimed)

    def needs(self, request: Request, tokens: int) -> int:
        """The blocks that growing to `tokens` takes, after releasing those behind the request's windows."""
        if self._windowed:
            self._slide(request)
            return sum(group.needs(request, tokens) for group in self._paged)
        return max(0, -((request.reserved - tokens) // self._block_size)) * self.tables

    def reserve(self, plan: StepPlan, request: Request, tokens: int) -> None:
        for group in self._paged:
            self._charge(request, group.reserve(plan, request, tokens))
        request.reserved = tokens + -tokens % self._block_size

    def reserve_chunk(self, plan: StepPlan, request: Request, tokens: int) -> int:
        """Prepare for the request's next prompt tokens. Returns how many of them the step can take, perhaps none."""
        if self._recurrent:
            tokens = min(tokens, self._recurrent.longest_chunk(request))
        if request.computed + tokens > request.reserved:
            columns = self._pool.free // sum(len(group.tables) for group in self._windowed)
            tokens = min(tokens, request.reserved + columns * self._block_size - request.computed)
            tokens = request.without_cut_image(request.computed, tokens) if request.images else tokens
            self.reserve(plan, request, max(request.reserved, request.computed + tokens))
        if snapshot := self._recurrent.plan_snapshot(plan, request, tokens) if self._recurrent else None:
            self._lent += snapshot.copied
            self._unwritten.update(snapshot.copied)
        self._chunks.append(request)
        self._unpublished.append((request, snapshot))
        return tokens

    def publish_chunks(self) -> None:
        """Make the planned chunks findable. It is deferred, so that hashing a long prompt does not delay its step."""
        while self._unpublished:
            request, snapshot = self._unpublished.pop()
            for group in self._paged:
                group.publish(request)
            if snapshot and self._recurrent:
                self._recurrent.publish(request, snapshot.tokens, snapshot.copied)

    def settle(self) -> None:
        """Release what only the last step needed. Never while a step that has chunks is being planned."""
        if self._chunks:
            self.publish_chunks()
            for request in self._chunks if self._windowed else ():
                self._slide(request)
            self._pool.release(self._lent)
            self._chunks, self._lent, self._unwritten = [], [], set()

    def release(self, request: Request) -> int:
        """Take back all of a request's blocks. Returns how many no other request holds."""
        self.settle()
        unclaimed = self._pool.unclaimed
        for group in reversed(self._groups):
            group.release(request)
        request.holdings, request.reserved = {}, 0
        return self._pool.unclaimed - unclaimed

    def check(self, running: Sequence[Request], loading: Sequence[int] = ()) -> None:
        self._pool.check([self._lent, loading, *(request.blocks for request in running)])
        for request in running:
            for group in self._groups:
                group.check(request)

    def _find(self, request: Request, tokens: int) -> Hit:
        found: dict[Group, Found] = {}
        parting = 0
        for turn, group in enumerate(cycle(self._groups)):
            if group in found:
                break
            own = group.find(request, tokens)
            if not self._recurrent:  # Only a snapshot brings partial blocks.
                own = Found(own.tokens - own.tokens % self._block_size, own.shared)
            if own.tokens < tokens:
                tokens, found = own.tokens, {}  # The others must find again.
            found[group] = own
            if turn == 0 and group not in self._windowed:
                parting = tokens - tokens % self._block_size
        needed = sum(
            group.needs_to_start(request, own) + self._pool.count_idle(own.shared) + self._pool.count_idle(own.copied)
            for group, own in found.items()
        )
        return Hit(tokens, found, parting, needed)

    def _resume_points(self, request: Request, hit: Hit) -> list[int]:
        if not (self._caching and (self._recurrent or self._windowed)):
            return []
        points = {hit.tokens, request.prompt_length - _UNSTABLE_TOKENS}
        if hit.parting > hit.tokens + self._block_size:  # One block more is not worth a snapshot.
            points.add(hit.parting)
        return sorted({point - point % self._block_size for point in points if point >= self._block_size})

    def _slide(self, request: Request) -> None:
        unclaimed = self._pool.unclaimed
        for group in self._windowed:
            group.slide(request)
        self._charge(request, unclaimed - self._pool.unclaimed)
