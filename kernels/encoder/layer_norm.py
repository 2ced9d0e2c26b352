"""Residual add + LayerNorm, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.layouts import Norm
from shardline.kernels.runtime.launcher import Launcher, power_of_two


def add_layer_norm(gpu: Launcher, x: Tensor, residual: Tensor, norm: Norm, bias: Tensor) -> Tensor:
    assert x.is_contiguous() and residual.is_contiguous()
    (tokens, hidden), out = x.shape, x.new_empty(x.shape)
    span = power_of_two(hidden)
    args = (x, residual, norm.weight, bias, out, norm.eps)
    gpu.launch(_add_layer_norm, (tokens,), *args, HIDDEN=hidden, SPAN=span, num_warps=min(16, max(1, span // 256)))
    return out


@triton.jit
def _add_layer_norm(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, eps: tl.tensor,
    HIDDEN: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, SPAN)
    inside = column < HIDDEN
    at = tl.program_id(0).to(tl.int64) * HIDDEN + column
    wide = tl.load(x + at, inside, other=0.0).to(tl.float32) + tl.load(residual + at, inside, other=0.0).to(tl.float32)
    centred = tl.where(inside, wide - tl.sum(wide) / HIDDEN, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / HIDDEN + eps)
    scaled = normed * tl.load(weight + column, inside).to(tl.float32)
    tl.store(out + at, scaled + tl.load(bias + column, inside).to(tl.float32), inside)
