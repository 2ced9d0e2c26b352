"""Quantising activations, and converting FP8 on GPUs with and without instructions for it."""

from typing import NamedTuple, TypeGuard

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.elementwise.activation import activate
from shardline.kernels.elementwise.rms_norm import add_residual, norm_options, plan_residual
from shardline.kernels.formats import DenseMatrix, Fp8Matrix, Matrix
from shardline.kernels.layouts import Norm
from shardline.kernels.quant.reference import LEAST_PEAK
from shardline.kernels.runtime.launcher import Launcher, await_inputs, ceil_div, power_of_two
from shardline.models.activations import Activation

_LEAST_PEAK = tl.constexpr(LEAST_PEAK)


class Activations(NamedTuple):
    """A GEMM's input."""

    values: Tensor  # [tokens, inputs]
    scales: Tensor | None = None  # If the values are FP8: [groups of inputs, tokens], float32.


def takes_fp8_inputs(matrix: Matrix | None, gpu: Launcher) -> TypeGuard[Fp8Matrix]:
    return isinstance(matrix, Fp8Matrix) and matrix.quantise_inputs and gpu.has_fp8


def scales_of(matrix: Matrix) -> Tensor | None:
    return None if isinstance(matrix, DenseMatrix) else matrix.scales


def empty_inputs(matrix: Fp8Matrix, tokens: int) -> Activations:
    inputs = matrix.inputs
    scales = matrix.values.new_empty((ceil_div(inputs, matrix.block_columns), tokens), dtype=torch.float32)
    return Activations(matrix.values.new_empty(tokens, inputs), scales)


def quantise(
    gpu: Launcher, x: Tensor, residual: Tensor | None, norm: Norm | None, matrix: Fp8Matrix,
    normed: Tensor | None = None, activation: Activation | None = None,
) -> tuple[Activations, Tensor]:  # fmt: skip
    """`pre_norm`, or the gated `activation` if there is one, then quantise for `matrix`.

    Returns (inputs, summed), and leaves the unquantised inputs in `normed` if that is given.
    """
    assert x.stride(-1) == 1
    inputs, (added, summed) = empty_inputs(matrix, len(x)), plan_residual(x, residual, norm)
    width = inputs.values.shape[1]
    # A norm needs the whole token in one program.
    span = max(power_of_two(width if norm else min(width, 2048)), matrix.block_columns)
    gpu.launch(
        _quantise, (len(x), ceil_div(width, span)), x, x.stride(0) - width, added, *(norm or (None, 0.0)), normed,
        summed, *inputs, matrix.input_scale, ROUND_UP=matrix.power_of_two_scales, ACTIVATION=activation, WIDTH=width,
        GROUP=matrix.block_columns, **(norm_options(gpu, x, span) if norm else {"PARTS": 1, "SPAN": span}),
    )  # fmt: skip
    return inputs, summed


@triton.jit
def _quantise(
    x: tl.tensor, gap: tl.tensor, residual: tl.tensor, norm_weight: tl.tensor, eps: tl.tensor, normed: tl.tensor,
    summed: tl.tensor, values: tl.tensor, scales: tl.tensor, input_scale: tl.tensor, ROUND_UP: tl.constexpr,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * (SPAN // GROUP) + tl.arange(0, SPAN // GROUP)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside, at = column < WIDTH, token * WIDTH + column
    x += token * gap
    norm_weights = None if norm_weight is None else tl.load(norm_weight + column, inside, other=0.0).to(tl.float32)
    await_inputs(PDL)
    if ACTIVATION is not None:
        gate = tl.load(x + at, inside, other=0.0).to(tl.float32)
        wide = activate(gate, tl.load(x + at + WIDTH, inside, other=0.0).to(tl.float32), ACTIVATION)
    else:
        wide = add_residual(x, residual, at, inside, PARTS, WIDTH)
    if residual is not None:
        tl.store(summed + at, wide, inside)
    if norm_weight is not None:
        wide *= tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * norm_weights
    if normed is not None:
        tl.store(normed + at, wide, inside)
    narrowed, scale = quantise_rows(wide, input_scale, ROUND_UP, values.dtype.element_ty)
    tl.store(values + at, narrowed, inside)
    tl.store(scales + group * tl.num_programs(0) + token, scale, group * GROUP < WIDTH)


@triton.jit
def quantise_rows(
    wide: tl.tensor, input_scale: tl.tensor, ROUND_UP: tl.constexpr, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each row is a group with a scale of its own."""
    if input_scale is None:
        limit: tl.constexpr = 224.0 if tl.float8e4b8 == DTYPE else 448.0
        scale = tl.maximum(tl.max(tl.abs(wide), 1), _LEAST_PEAK) / limit
        if ROUND_UP:
            scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    else:
        scale = tl.zeros((wide.shape[0],), tl.float32) + tl.load(input_scale)
    return to_fp8(wide * (1 / scale)[:, None], DTYPE), scale


@triton.jit
def to_fp8(wide: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From float32 to FP8, saturating. uint8 stands for e4m3fn on GPUs that lack the type."""
    limit: tl.constexpr = 224.0 if tl.float8e4b8 == DTYPE else 448.0
    wide = tl.clamp(wide, -limit, limit, tl.PropagateNan.ALL)
    if tl.uint8 == DTYPE:
        # Scaled so that the two formats' exponents agree, subnormals too; then 20 bits are rounded off, to even.
        bits = (wide * 2.0**-120).to(tl.int32, bitcast=True)
        return ((((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) & 0x7F) | ((bits >> 24) & 0x80)).to(tl.uint8)
    else:
        return wide.to(DTYPE)


@triton.jit
def upcast(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if values.dtype == tl.uint8:
        # The same bits in float16's fields mean 1/256 of the value, subnormals too.
        bits = values.to(tl.uint16)
        return ((((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256.0).to(DTYPE)
    else:
        return values.to(DTYPE)
