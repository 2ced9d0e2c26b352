"""The blocks of gemv_sm90.cu. The figures are an H100's."""

from functools import cache
from typing import NamedTuple

from shardline.kernels.matmul.shapes import Matmul


class GemvTiles(NamedTuple):
    threads: int
    registers: int  # Of a thread.
    warps: int  # Those that multiply.
    stages: int  # Of each of them.
    least_shared_bytes: int = 0


# A GEMV should start beside the one before it, and load weights while it waits. But if two of its own blocks fit an SM,
# the GPU may put them there and leave another SM idle. So a sublayer's first matmul takes over half of the shared
# memory, its last over half of the registers, and only one of each fit together.
_FIRST, _LAST = GemvTiles(384, 72, 8, 3, 113 * 1024 + 128), GemvTiles(512, 72, 8, 2)
_LAST_BYTES = 226 * 1024 - _FIRST.least_shared_bytes


def weight_bits(matmul: Matmul) -> int:
    return 4 if matmul.is_w4 else 8 * matmul.weight_itemsize


@cache
def choose_gemv(matmul: Matmul, sms: int) -> GemvTiles:
    block = _LAST if matmul.role in ("linear", "experts_down") else _FIRST
    if matmul.is_w4:
        return block
    narrow, wide = (block._replace(warps=warps, stages=2) for warps in (8, 12))
    holds_all = _slabs(matmul, sms) * _chunks(matmul) <= narrow.warps * narrow.stages
    fits = gemv_shared_bytes(matmul, wide, sms) <= max(block.least_shared_bytes, _LAST_BYTES)
    return wide if fits and not holds_all else narrow


def gemv_shared_bytes(matmul: Matmul, block: GemvTiles, sms: int) -> int:
    """At least the kernel's struct Shared."""
    steps, chunks, is_fp8 = -(-matmul.inputs // 128), _chunks(matmul), weight_bits(matmul) == 8
    sums = 64 * min(chunks, block.warps) * (1 if matmul.grouped else matmul.tokens)
    slab_bytes = 128 + sums + is_fp8 * 4 * steps
    x_rows = matmul.tokens * (matmul.top_k if matmul.role == "experts_down" else 1)
    x_bytes = x_rows * ((516 * chunks if is_fp8 else 272 * steps) + 72) + 8 * matmul.tokens * matmul.top_k
    stage_bytes = 4096 + 8
    if matmul.is_w4:
        scale_bytes = 512 // matmul.group * 16 * (1 if matmul.scale_dtype == "uint8" else 2)
        stage_bytes += scale_bytes + matmul.zero_points * max(128, scale_bytes // 2)
    rest = 2048 if matmul.is_w4 else 448 + 64 * matmul.tokens
    needed = block.warps * block.stages * stage_bytes + x_bytes + _slabs(matmul, sms) * slab_bytes + rest
    return max(block.least_shared_bytes, needed)


def _chunks(matmul: Matmul) -> int:
    """Of a slab."""
    return -(-matmul.inputs * weight_bits(matmul) // 2048)


def _slabs(matmul: Matmul, sms: int) -> int:
    """The most that one block takes."""
    if matmul.role == "experts_down":
        return -(-matmul.outputs // 16 * matmul.tokens // sms) * matmul.top_k
    tiles = matmul.outputs // 16 * (matmul.tokens * matmul.top_k if matmul.grouped else 1)
    return -(-tiles // sms) * (1 + matmul.gated)
