"""RoPE as Triton functions. Rows are read and written whole, and split into pairs in registers."""

import triton
import triton.language as tl

from shardline.kernels.quant.fp8 import to_fp8


@triton.jit
def load_pairs(
    rows: tl.tensor, PAIRS: tl.constexpr, SPAN: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The pairs' first and second members, in float32. `rows` is one pointer, or a column of them."""
    if INTERLEAVED:
        column = tl.arange(0, 2 * SPAN)[None, :]
        both = tl.load(rows + column, column < 2 * PAIRS, other=0.0)
        first, second = tl.split(tl.reshape(both, (both.shape[0], SPAN, 2)))
    else:
        pair = tl.arange(0, SPAN)[None, :]
        first, second = tl.load(rows + pair, pair < PAIRS, 0.0), tl.load(rows + PAIRS + pair, pair < PAIRS, 0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def store_rotated(
    rows: tl.tensor, members: tl.tuple, cos: tl.tensor, sin: tl.tensor, real: tl.tensor, fp8_factor: tl.tensor,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    first, second = members[0] * cos - members[1] * sin, members[0] * sin + members[1] * cos
    if INTERLEAVED:
        column = tl.arange(0, 2 * first.shape[1])[None, :]
        store_scaled(rows + column, tl.interleave(first, second), real & (column < 2 * PAIRS), fp8_factor)
    else:
        pair = tl.arange(0, first.shape[1])[None, :]
        store_scaled(rows + pair, first, real & (pair < PAIRS), fp8_factor)
        store_scaled(rows + PAIRS + pair, second, real & (pair < PAIRS), fp8_factor)


@triton.jit
def store_scaled(target: tl.tensor, x: tl.tensor, inside: tl.tensor, fp8_factor: tl.tensor) -> None:
    if target.dtype.element_ty.primitive_bitwidth == 8:
        x = to_fp8(x.to(tl.float32) * fp8_factor, target.dtype.element_ty)
    tl.store(target, x, inside)
