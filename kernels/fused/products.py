"""Matrix products with their norm and activation.

One token is bound by reading the weights, and a kernel that starts on them while its predecessor still runs
beats the BLAS library. More tokens go to the library, between the elementwise kernels.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.fused.elementwise import add_residual, add_rms_norm, silu_and_multiply
from shardline.kernels.fused.launcher import Launcher, await_inputs, ceil_div, power_of_two
from shardline.kernels.layouts import Norm


def linear(gpu: Launcher, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if len(x) == 1 and weight.numel():
        return _one_row_product(gpu, x, None, None, weight, bias, gated=False)[0]
    return F.linear(x, weight, bias)


def norm_linear(
    gpu: Launcher,
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    weight: Tensor,
    bias: Tensor | None,
    gated: bool,
) -> tuple[Tensor, Tensor]:
    if len(x) == 1 and weight.numel():
        return _one_row_product(gpu, x, residual, norm, weight, bias, gated)
    normed, summed = add_rms_norm(gpu, x, residual, norm)
    product = F.linear(normed, weight, bias)
    return silu_and_multiply(gpu, product) if gated else product, summed


def _one_row_product(
    gpu: Launcher, x: Tensor, residual: Tensor | None, norm: Norm | None, weight: Tensor, bias: Tensor | None,
    gated: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    assert x.is_contiguous() and weight.is_contiguous()
    outputs, inputs = weight.shape[0] // (1 + gated), weight.shape[1]
    tiles = gpu.tiles.one_row if norm is None else gpu.tiles.one_row_normed
    rows = max(1, tiles.outputs // (1 + gated))
    out = x.new_empty(1, outputs)
    summed = x if residual is None else torch.empty_like(x)
    gain, eps = norm or (None, 0.0)
    gpu.launch(
        _one_row, (ceil_div(outputs, rows),), x, residual, gain, weight, bias, out, summed, eps,
        OUTPUTS=outputs, INPUTS=inputs, GATED=gated, ROWS=rows, SPAN=min(tiles.inputs, power_of_two(inputs)),
        num_warps=tiles.warps, num_stages=1,
    )  # fmt: skip
    return out, summed


@triton.jit
def _one_row(
    x: tl.tensor, residual: tl.tensor, gain: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor,
    summed: tl.tensor, eps: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The norm's scale is one number, so it is gathered beside the products and applied at the end."""
    output = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(output, OUTPUTS - 1)
    if GATED:
        row = tl.interleave(row, row + OUTPUTS)
    column = tl.arange(0, SPAN)[None, :]
    weights = weight + row[:, None].to(tl.int64) * INPUTS + column
    tile = _weight_tile(weights, column, 0, INPUTS)
    await_inputs(OVERLAP)

    products = tl.zeros(tile.shape, tl.float32)
    squares = tl.zeros(column.shape, tl.float32)
    for start in tl.static_range(0, INPUTS, SPAN):
        current = tile
        if start + SPAN < INPUTS:
            tile = _weight_tile(weights, column, start + SPAN, INPUTS)
        inside = start + column < INPUTS
        vector = add_residual(x, residual, start + column, inside)
        if residual is not None:
            tl.store(summed + start + column, vector, inside & (tl.program_id(0) == 0))
        if gain is not None:
            squares += vector * vector
            vector *= tl.load(gain + start + column, inside, other=0.0).to(tl.float32)
        products += current.to(tl.float32) * vector

    result = tl.sum(products, 1)
    if gain is not None:
        result *= tl.rsqrt(tl.sum(squares, 1) / INPUTS + eps)
    if bias is not None:
        result += tl.load(bias + row).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(result, (ROWS, 2)))
        result = gate * tl.sigmoid(gate) * up
    tl.store(out + output, result, output < OUTPUTS)


@triton.jit
def _weight_tile(
    weights: tl.tensor, column: tl.tensor, START: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    # Each weight is read once a step; it should not push activations out of the cache.
    return tl.load(weights + START, START + column < INPUTS, other=0.0, eviction_policy="evict_first")
