"""Prefix caching: finding a request's cached blocks, and publishing its own for others."""

from shardline.coordinator.scheduling.block_pool import BlockPool
from shardline.coordinator.scheduling.request import Request


class PrefixCache:
    def __init__(self, pool: BlockPool, block_size: int, lookahead: int, enabled: bool) -> None:
        """A block's KV depends on the tokens up to `lookahead` past its end."""
        self._pool, self._block_size, self._lookahead, self._enabled = pool, block_size, lookahead, enabled
        self._unpublished: list[Request] = []  # Their latest prompt chunks are not in the cache yet.

    def find(self, request: Request) -> list[int]:
        # The last token is always computed, for its logits. So are those that prompt logprobs still need.
        reusable = min(len(request.tokens) - 1, request.first_unscored) // self._block_size if self._enabled else 0
        return self._pool.find_prefix(request.block_keys(0, reusable, self._block_size, self._lookahead))

    def note_chunk(self, request: Request) -> None:
        """Defer a prompt chunk to `publish_chunks`, so that hashing a long prompt does not delay its step."""
        self._unpublished.append(request)

    def publish_chunks(self) -> None:
        while self._unpublished:
            self._publish(self._unpublished.pop())

    def release(self, request: Request) -> None:
        """Give the request's blocks back to the pool, where those worth keeping can be found again."""
        if request.not_finite:
            self._pool.uncache(request.blocks)  # Their NaNs would fail other requests too.
        else:
            self._publish(request)
        if request in self._unpublished:  # By the time of publishing, its blocks could be another pool's.
            self._unpublished.remove(request)
        self._pool.release(request.blocks)

    def _publish(self, request: Request) -> None:
        """Cache the full blocks whose tokens are confirmed and whose KV a planned step is sure to write."""
        if not self._enabled:
            return
        # A finished row froze on its last token, which therefore has no KV.
        written = min(request.computed, len(request.tokens) - (request.ended or self._lookahead))
        start, stop = request.published_blocks, written // self._block_size
        for index, key in enumerate(request.block_keys(start, stop, self._block_size, self._lookahead), start):
            self._pool.cache(request.blocks[index], key)
        request.published_blocks = stop
