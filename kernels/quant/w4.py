"""Dequantising 4-bit weights inside Triton's GEMV and GEMM."""

import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.formats import Matrix, W4Matrix


def w4_tensors(matrix: Matrix) -> tuple[Tensor | None, Tensor | None]:
    """Zero points and row scales."""
    return (matrix.zeros, matrix.row_scales) if isinstance(matrix, W4Matrix) else (None, None)


@triton.jit
def scale_offset(row: tl.tensor, rows: tl.tensor, inputs: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Of the first group of a `row`, which counts through a stack of matrices with `rows` each."""
    return row // rows * ((inputs + GROUP - 1) // GROUP * rows) + row % rows


@triton.jit
def dequantise(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, at: tl.tensor, inside: tl.tensor, rows: tl.tensor,
    GROUP: tl.constexpr, dtype: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[a, b, 4] words to [a, b, 32] weights, without their row scales. `at` is [a, b, 1], into scales and zeros.

    Codes are decoded in pairs, as float16, which holds them and FP4's scaled values exactly.
    """
    FP4: tl.constexpr = scales.dtype.element_ty == tl.uint8
    nibbles = words[:, :, None, :] >> (4 * tl.arange(0, 4))[None, None, :, None]
    # 0x6400 is 1024, whose last bit is worth 1.
    pairs = (nibbles & 0x80008) << 12 | (nibbles & 0x70007) << 9 if FP4 else nibbles & 0xF000F | 0x64006400
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
    codes = tl.reshape(halves, (words.shape[0], words.shape[1], 32))
    scale = tl.load(scales + at, inside, other=0)
    if FP4:
        if GROUP == 16:
            scale = tl.where(tl.arange(0, 32)[None, None, :] < 16, scale, tl.load(scales + at + rows, inside, other=0))
        weights = codes * (scale.to(tl.int16) << 7).to(tl.float16, bitcast=True)
    else:
        if zeros is None:
            codes -= 1024 + 8
        else:
            codes -= (tl.load(zeros + at, inside, other=0).to(tl.int16) | 0x6400).to(tl.float16, bitcast=True)
        if dtype == tl.float16 and scale.dtype == tl.float16:
            weights = codes * scale
        else:
            weights = codes.to(tl.float32) * scale.to(tl.float32)
    return weights.to(dtype)
