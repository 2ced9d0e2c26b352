"""Tile sizes of the MLA kernels."""

from typing import NamedTuple

from shardline.kernels.attention.tiles import AttentionTiles
from shardline.kernels.platform import Platform


def absorbed_tiles(platform: Platform, heads: int, itemsize: int) -> AttentionTiles:
    """A latent row has 576 values, so few fit shared memory."""
    if itemsize > 2:
        return AttentionTiles(16, 16, 4, 1)
    if platform.is_hopper and heads > 16:
        return AttentionTiles(64, 32, 8, 3)
    if platform.shared_memory_bytes >= 160 * 1024:
        return AttentionTiles(16, 64, 8, 2)
    return AttentionTiles(16, 32, 4, 2)


def expanded_tiles(platform: Platform, head_bytes: int) -> AttentionTiles:
    if head_bytes > 512:
        return AttentionTiles(32, 16, 4, 1)
    if platform.is_hopper:
        return AttentionTiles(128, 64, 8, 2)
    return AttentionTiles(64, 32, 4, 2) if platform.vendor == "nvidia" else AttentionTiles(64, 16, 4, 2)


class ProjectionTiles(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    stages: int


def projection_tiles(platform: Platform, tokens: int, inputs: int, itemsize: int) -> ProjectionTiles:
    """For each head's GEMM with its key or value matrix, in absorbed MLA."""
    stages = 2 if platform.vendor == "amd" or itemsize > 2 else 4
    whole = max(16, 1 << (inputs - 1).bit_length())
    if tokens <= 16 and itemsize == 2:
        # Bound by reading the matrices: many small programs each load all of theirs while they wait.
        return ProjectionTiles(16, 64 if platform.is_hopper else 32, whole, stages)
    if 32 < tokens <= 64 and itemsize == 2 and platform.is_hopper:
        return ProjectionTiles(64, 32, whole, stages)
    return ProjectionTiles(32 if tokens <= 64 else 64, 64 if tokens <= 256 else 128, 128 // itemsize, stages)
