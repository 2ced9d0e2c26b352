"""How the CUDA GEMM for 4-bit weights cuts a matmul among the SMs. The figures are an H100's."""

from functools import cache
from typing import NamedTuple

from shardline.kernels.matmul.shapes import Matmul

_SHARED_BYTES = 226 * 1024
# Tiles as (tokens, consumer warpgroups), for steps of more tokens than one tile holds.
_LARGE_TILES = ((256, 2), (192, 2), (128, 3), (128, 2))
_SORTED_FROM = 128  # Tokens for each expert. With so many, gathering them cannot keep up with the tensor cores.


class W4Tiles(NamedTuple):
    """Each is a variant of gemm_w4_sm90.cu."""

    tokens: int
    consumers: int  # Warpgroups, of 64 rows each.
    inputs: int  # Of a stage.
    stages: int
    shared_bytes: int
    sorted: bool = False  # The tokens are first copied into the experts' order, so that TMA can read them.


@cache
def gemm_variants(matmul: Matmul) -> tuple[W4Tiles, ...]:
    """Those that a step in the matmul's bucket of tokens may take."""
    if matmul.grouped:
        expected = matmul.tokens * matmul.top_k / matmul.experts
        tokens = next((size for size in (16, 32, 64) if size >= expected + 2 * expected**0.5), 128)
        return (sized_tiles(matmul, tokens, 3)._replace(sorted=expected >= _SORTED_FROM),)
    if matmul.tokens > 256:
        return tuple(sized_tiles(matmul, *shape) for shape in _LARGE_TILES)
    return tuple(sized_tiles(matmul, matmul.tokens, each) for each in ((2, 3) if matmul.tokens <= 128 else (2,)))


def wgmma_widths(matmul: Matmul, tiles: W4Tiles) -> range:
    """An expert's tile takes the narrowest that holds its tokens. With 128, registers run out at a third width."""
    if not matmul.grouped:
        return range(tiles.tokens, tiles.tokens + 1)
    return range(80, 129, 48) if tiles.tokens == 128 else range(min(32, tiles.tokens), tiles.tokens + 1, 16)


def sized_tiles(matmul: Matmul, tokens: int, consumers: int, most_stages: int = 4) -> W4Tiles:
    inputs, rows = 256 if tokens <= 64 else 128, 64 * consumers
    boxes = 3 * (inputs // matmul.group * rows + 256)  # Of scales and zero points, each aligned.
    stage_bytes, fixed_bytes = 2 * tokens * inputs + rows * inputs // 2 + boxes, 1024 + 12 * matmul.experts
    stages = min(most_stages, (_SHARED_BYTES - fixed_bytes) // stage_bytes)
    return W4Tiles(tokens, consumers, inputs, stages, fixed_bytes + stages * stage_bytes)


def count_tiles(matmul: Matmul, tiles: W4Tiles, tokens: int) -> int:
    return -(-tokens // tiles.tokens) * -(-matmul.rows // (64 * tiles.consumers))


@cache
def choose_gemm(matmul: Matmul, tokens: int, sms: int) -> tuple[W4Tiles, int]:
    """The variant and the split-K count that should take the fewest cycles."""
    if matmul.grouped:
        return gemm_variants(matmul)[0], 1

    def cycles(choice: tuple[W4Tiles, int]) -> float:
        tiles, splits = choice
        waves = -(-count_tiles(matmul, tiles, tokens) * splits // sms)
        steps = -(-matmul.inputs // (tiles.inputs * splits))
        # For one input of a tile: WGMMA with the dequantising that it does not hide, and reading the operands from L2.
        wgmma = tiles.tokens / 32 * (1.12 if tiles.tokens == 256 else 1)  # The widest measures that much slower.
        each = max(tiles.consumers * max(1.6, wgmma + 0.4), tiles.tokens / 20 + tiles.consumers)
        reduction = 0 if splits == 1 else 150 * splits if matmul.partials else 2000 + 10 * tiles.tokens * splits
        return waves * (steps * tiles.inputs * each + 500 + 6 * tiles.tokens + reduction)

    most_splits = min(8, -(-matmul.inputs // 512))
    return min(((each, splits) for each in gemm_variants(matmul) for splits in range(1, most_splits + 1)), key=cycles)
