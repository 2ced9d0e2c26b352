"""A sublayer's post-norm, the residual add and the next sublayer's RMSNorm as one Triton kernel."""

import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.elementwise.rms_norm import load_sum
from shardline.kernels.layouts import Norm, PostNorm
from shardline.kernels.runtime.launcher import Launcher, await_inputs, power_of_two


def sandwich_norm(
    gpu: Launcher, x: Tensor, parallel: Tensor | None, residual: Tensor, post: PostNorm, norm: Norm
) -> tuple[Tensor, Tensor]:
    assert x.is_contiguous() and residual.is_contiguous() and (parallel is None or parallel.is_contiguous())
    (tokens, hidden), (first, second) = residual.shape, post.branches or ((None, 0.0),) * 2
    normed, summed, span = x.new_empty(tokens, hidden), x.new_empty(tokens, hidden), power_of_two(hidden)
    gpu.launch(
        _sandwich_norm, (tokens,), x, parallel, residual, *first, *second, *post.norm, post.scale, *norm, normed,
        summed, HIDDEN=hidden, PARTS=x.shape[1] if x.dim() == 3 else 1, SPAN=span,
        num_warps=min(16, max(1, span // 512)),
    )  # fmt: skip
    return normed, summed


@triton.jit
def _sandwich_norm(
    x: tl.tensor, parallel: tl.tensor, residual: tl.tensor, first_weight: tl.tensor, first_eps: tl.tensor,
    second_weight: tl.tensor, second_eps: tl.tensor, post_weight: tl.tensor, post_eps: tl.tensor, scale: tl.tensor,
    norm_weight: tl.tensor, eps: tl.tensor, normed: tl.tensor, summed: tl.tensor, HIDDEN: tl.constexpr,
    PARTS: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    inside, at = column < HIDDEN, token * HIDDEN + column
    post_weights = tl.load(post_weight + column, inside, other=0.0)
    norm_weights = tl.load(norm_weight + column, inside, other=0.0)
    factor = 1.0 if scale is None else tl.load(scale).to(tl.float32)
    if parallel is not None:
        first_weights = tl.load(first_weight + column, inside, other=0.0)
        second_weights = tl.load(second_weight + column, inside, other=0.0)
    await_inputs(PDL)
    stream = tl.load(residual + at, inside, other=0.0)
    wide = load_sum(x + token * PARTS * HIDDEN + column, inside, PARTS, HIDDEN)
    if parallel is not None:
        second = tl.load(parallel + at, inside, other=0.0).to(tl.float32)
        wide = _rms_norm(wide, first_weights, first_eps, HIDDEN) + _rms_norm(second, second_weights, second_eps, HIDDEN)
    stream = ((stream.to(tl.float32) + _rms_norm(wide, post_weights, post_eps, HIDDEN)) * factor).to(stream.dtype)
    tl.store(summed + at, stream, inside)
    tl.store(normed + at, _rms_norm(stream.to(tl.float32), norm_weights, eps, HIDDEN), inside)


@triton.jit
def _rms_norm(wide: tl.tensor, weights: tl.tensor, eps: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    return wide * tl.rsqrt(tl.sum(wide * wide) / HIDDEN + eps) * weights.to(tl.float32)
