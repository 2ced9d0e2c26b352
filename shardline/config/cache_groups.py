"""A model's cache as the scheduler sees it: how many blocks of the one pool a request takes, and for what."""

from bisect import bisect_right
from typing import NamedTuple

from shardline.config.speculation import MAX_DRAFTS

_MOST_AHEAD = 2 * (
    1 + MAX_DRAFTS
)  # The positions that one pass writes: a token and its drafts, then a draft model's next.


class CacheGroups(NamedTuple):
    windows: tuple[int, ...] = (0,)  # Of each block table's layers, or 0 if they attend to the whole context.
    state_blocks: int = 0  # Those of one recurrent state.

    @property
    def growing_tables(self) -> int:
        """Those by which the pool's size is stated in tokens: of the whole context, or else all."""
        return self.windows.count(0) or len(self.windows)

    def kv_tokens(self, blocks: int, block_size: int) -> int:
        return blocks // self.growing_tables * block_size

    def describe_request(self, block_size: int) -> str:
        """A sentence on how many of the `kv_tokens` a request takes, unless that is simply its length."""
        windows = sum(window_blocks(window, block_size) for window in self.windows if window)
        tokens = self.kv_tokens(self.state_blocks + windows, block_size)
        if not tokens:
            return ""
        if all(self.windows):
            return f"A request takes at most {tokens:,} of them, since all attention has a sliding window."
        parts = " and ".join(["recurrent state"] * bool(self.state_blocks) + ["sliding windows"] * bool(windows))
        return f"Besides its length, a request takes {'up to ' * bool(windows)}{tokens:,} of them for its {parts}."

    def blocks_for(self, tokens: int, block_size: int) -> int:
        """The fewest with which a request can grow to this length."""
        paged = -(-tokens // block_size)
        tables = (min(paged, window_blocks(window, block_size)) if window else paged for window in self.windows)
        return self.state_blocks + sum(tables)

    def prefill_blocks(self, step_tokens: int, block_size: int) -> int:
        """Those that a prompt may take on its way, besides `blocks_for`: a chunk's windows, and two snapshots."""
        return sum(map(bool, self.windows)) * -(-step_tokens // block_size) + 2 * self.state_blocks

    def longest_context(self, blocks: int, block_size: int, most: int) -> int:
        """Of one request that has the pool to itself."""
        return bisect_right(range(1, most + 1), blocks, key=lambda tokens: self.blocks_for(tokens, block_size))


def window_blocks(window: int, block_size: int) -> int:
    """A table keeps the window of the last block edge, from which another request could resume, and all after it."""
    return -(-(window - 1) // block_size) + -(-(block_size - 1 + _MOST_AHEAD) // block_size)
