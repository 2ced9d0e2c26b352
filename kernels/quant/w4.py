"""4-bit weights inside Triton's GEMV and GEMM."""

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
def load_groups(
    scales: tl.tensor, zeros: tl.tensor, row: tl.tensor, run: tl.tensor, rows: tl.tensor, inputs: tl.tensor,
    GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """For each run of 32 inputs: its scale, and its zero point, or else the scale of its second half."""
    at, inside = scale_offset(row, rows, inputs, GROUP) + run // GROUP * rows, run < inputs
    scale = tl.load(scales + at, inside, other=0)
    if zeros is None and GROUP > 16:
        return scale, scale
    else:
        return scale, tl.load(scales + at + rows if zeros is None else zeros + at, inside, other=0)


@triton.jit
def dequantise(words: tl.tensor, groups: tl.tuple, PTX: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """[rows, runs, 4] words to [rows, runs * 32] weights, without their row scales. `groups` is from load_groups.

    Codes are decoded in pairs, as float16, which holds them and FP4's scaled values exactly.
    """
    scale, second = groups
    FP4: tl.constexpr = scale.dtype == tl.uint8
    nibbles = words[:, :, None, :] >> (4 * tl.arange(0, 4))[None, None, :, None]
    # 0x6400 is 1024, whose last bit is worth 1.
    pairs = (nibbles & 0x80008) << 12 | (nibbles & 0x70007) << 9 if FP4 else nibbles & 0xF000F | 0x64006400
    if PTX:  # LLVM would decode each half on its own.
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), True, 1
        )
    else:
        low, high = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    halves = tl.join(low, high).to(tl.float16, bitcast=True)
    codes = tl.reshape(halves, (words.shape[0], words.shape[1], 32))
    if FP4:
        scale = tl.where(tl.arange(0, 32)[None, None, :] < 16, scale, second)
        weights = codes * (scale.to(tl.int16) << 7).to(tl.float16, bitcast=True)
    else:
        codes -= (second.to(tl.int16) | 0x6400).to(tl.float16, bitcast=True) if second.dtype == tl.uint8 else 1024 + 8
        if dtype == tl.float16 and scale.dtype == tl.float16:
            weights = codes * scale
        else:
            weights = codes.to(tl.float32) * scale.to(tl.float32)
    weights = tl.reshape(weights.to(dtype), (words.shape[0], 32 * words.shape[1]))
    if PTX and dtype != tl.float32:
        # Hides their narrow origin, for which Triton would choose operand layouts that cost a move for every value.
        weights = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [weights], weights.dtype, False, 2)
    return weights


@triton.jit
def dot_runs(
    words: tl.tensor, x: tl.tuple, scales: tl.tensor, zeros: tl.tensor, at: tl.tensor, inside: tl.tensor,
    rows: tl.tensor, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[a, b, 4] words times their runs of 32 inputs, which `x` holds in four pieces of 8. Returns [a, b, 1].

    Codes are used as the float32 bits that take the fewest operations to make. Those are subnormal or nearly so, which
    a factor on x makes up for. Scales and zero points apply to the sums.
    """
    FP4: tl.constexpr = scales.dtype.element_ty == tl.uint8
    halves = tl.reshape(tl.join(words, words >> 16), (words.shape[0], words.shape[1], 8))
    total = tl.zeros((words.shape[0], words.shape[1], 1), tl.float32)
    for n in tl.static_range(4):
        bits = halves & (15 << 4 * n)
        if FP4:  # The multiplication copies the nibble to the sign's place and to the magnitude's.
            bits = bits * (0x10400000 >> 4 * n) & (0x01C00000 - 2**31)
        product = bits.to(tl.float32, bitcast=True) * (x[n] * (2.0**90 if FP4 else 2.0 ** (100 - 4 * n)))
        if 8 * n % min(GROUP, 32) == 0:
            products = product
        else:
            products += product
        if (8 * n + 8) % min(GROUP, 32) == 0:
            partial = tl.sum(products, 2, keep_dims=True)
            scale = tl.load(scales + at + 8 * n // GROUP * rows, inside, other=0)
            if FP4:  # As float32, and times the 2**22 that x left over.
                scale = ((scale.to(tl.int32) << 20) + (112 + 22 << 23)).to(tl.float32, bitcast=True)
            else:
                zero = 8.0 if zeros is None else tl.load(zeros + at, inside, other=0).to(tl.float32)
                partial = partial * 2.0**49 - zero * tl.sum(x[0] + x[1] + x[2] + x[3], 2, keep_dims=True)
            total += partial * scale.to(tl.float32)
    return total
