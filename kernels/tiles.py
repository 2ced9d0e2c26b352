"""Tile sizes: measured ones from `tiles.json` where it knows the GPU, sound defaults for the rest."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from shardline.kernels.selection import Platform


@dataclass(frozen=True)
class AttentionTiles:
    queries: int  # Rows of (token, head) a program.
    keys: int
    warps: int
    stages: int
    programs_per_processor: int = 1  # Decode only.
    least_keys: int = 0  # Decode only: a shorter share of the context is not worth a program.
    copy_engine: bool = False


@dataclass(frozen=True)
class ProductTiles:
    outputs: int
    inputs: int
    warps: int
    stages: int = 1


@dataclass(frozen=True)
class Tiles:
    """For 16-bit heads of 128. The defaults fit 64 KiB of shared memory."""

    decode: AttentionTiles = AttentionTiles(16, 32, 4, 2, programs_per_processor=4, least_keys=128)
    prefill: AttentionTiles = AttentionTiles(64, 32, 4, 2)
    one_row: ProductTiles = ProductTiles(2, 1024, 4)
    one_row_normed: ProductTiles = ProductTiles(4, 1024, 4)


def tiles_for(platform: Platform) -> Tiles:
    tiles = Tiles()
    measured = json.loads(Path(__file__).with_suffix(".json").read_text())
    for kernel, sizes in measured.get(f"{platform.vendor}-{platform.capability}", {}).items():
        tiles = replace(tiles, **{kernel: replace(getattr(tiles, kernel), **sizes)})
    return tiles


def fit_heads(tiles: AttentionTiles, head_bytes: int) -> AttentionTiles:
    """Shrink tiles for wider or 32-bit heads, so that they take no more shared memory."""
    excess = max(1, head_bytes // 256)
    if excess == 1:
        return tiles
    keys = max(16, tiles.keys // excess)
    return replace(
        tiles, queries=max(16, tiles.queries // excess), keys=keys, warps=4, stages=2 if excess < 4 else 1
    )
