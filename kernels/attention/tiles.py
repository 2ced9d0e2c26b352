"""Tile sizes of the attention kernels."""

from dataclasses import dataclass, replace

from shardline.kernels.platform import Platform


@dataclass(frozen=True)
class AttentionTiles:
    queries: int  # Rows of (token, head) a program.
    keys: int
    warps: int
    stages: int
    programs_per_sm: int = 1  # Not for prefill.
    tma: bool = False  # Load keys and values by TMA. A tile must then lie within a block.


def prefill_tiles(
    platform: Platform, head_bytes: int, itemsize: int, block_size: int, plain_pages: bool
) -> AttentionTiles:
    """`plain_pages`: keys and values are in the queries' 16-bit dtype, and their widths are powers of two."""
    if platform.is_hopper and head_bytes <= 256:
        if block_size >= 64 and plain_pages and head_bytes == 256:
            return AttentionTiles(128, 64, 4, 2, tma=True)
        return AttentionTiles(128, 64, 8, 5)
    if platform.is_hopper and head_bytes <= 1024 and itemsize == 2:  # Half of the registers hold the outputs.
        queries = 65536 // head_bytes
        return AttentionTiles(queries, queries // 2, 8, 2, tma=block_size >= 64 and plain_pages)
    roomy = platform.shared_memory_bytes >= 160 * 1024
    return _fit_heads(AttentionTiles(128, 64, 8, 3) if roomy else AttentionTiles(64, 32, 4, 2), head_bytes)


def decode_tiles(platform: Platform, head_bytes: int, itemsize: int, tokens: int) -> AttentionTiles:
    if platform.is_hopper and head_bytes <= 256:
        # A lone context is cut into fewer, deeper KV splits, which leaves less to merge.
        return AttentionTiles(16, 128, 4, 5) if tokens == 1 else AttentionTiles(16, 128, 4, 3, 2)
    if platform.is_hopper and head_bytes <= 1024 and itemsize == 2:
        return AttentionTiles(16, 32768 // head_bytes, 4, 5)
    return _fit_heads(AttentionTiles(16, 64, 4, 2 if platform.vendor == "amd" else 3, 2), head_bytes)


def verify_tiles(platform: Platform, head_bytes: int) -> AttentionTiles:
    excess, roomy = max(1, head_bytes // 256), platform.shared_memory_bytes >= 160 * 1024
    return AttentionTiles(64 if excess <= 1 + roomy else 16, max(16, 64 // excess), 4, 2 + roomy - (excess > 4), 2)


def _fit_heads(tiles: AttentionTiles, head_bytes: int) -> AttentionTiles:
    """Tiles are sized for 16-bit heads of 128. Shrink them for larger ones, so that they still fit shared memory."""
    excess = head_bytes // 256
    if excess <= 1:
        return tiles
    queries, keys = max(16, tiles.queries // excess), max(16, tiles.keys // excess)
    return replace(tiles, queries=queries, keys=keys, warps=4, stages=2 if excess < 4 else 1)
