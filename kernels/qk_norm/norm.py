"""The Q and K norms that span all heads, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.elementwise.rms_norm import load_sum, norm_options
from shardline.kernels.layouts import Norm
from shardline.kernels.runtime.launcher import Launcher, await_inputs, ceil_div, power_of_two

_SPAN = 1024


def qk_squares(gpu: Launcher, qkv: Tensor, q_width: int, k_width: int) -> Tensor:
    assert qkv.is_contiguous()
    squares, options = qkv.new_empty(len(qkv), 2, dtype=torch.float32), norm_options(gpu, qkv, power_of_two(q_width))
    gpu.launch(_qk_squares, (len(qkv), 2), qkv, squares, Q=q_width, K=k_width, ROW=qkv.shape[-1], **options)
    return squares


def qk_norm(
    gpu: Launcher, qkv: Tensor, squares: Tensor, q_norm: Norm, k_norm: Norm, whole_widths: tuple[int, int]
) -> Tensor:
    assert qkv.is_contiguous() and q_norm.eps == k_norm.eps
    out = qkv.new_empty(len(qkv), row := qkv.shape[-1])
    gpu.launch(
        _qk_norm, (len(qkv), ceil_div(row, _SPAN)), qkv, squares, q_norm.weight, k_norm.weight, out, q_norm.eps,
        Q=len(q_norm.weight), K=len(k_norm.weight), WHOLE_Q=whole_widths[0], WHOLE_K=whole_widths[1], ROW=row,
        **norm_options(gpu, qkv, _SPAN),
    )  # fmt: skip
    return out


@triton.jit
def _qk_squares(
    qkv: tl.tensor, squares: tl.tensor, Q: tl.constexpr, K: tl.constexpr, ROW: tl.constexpr, PARTS: tl.constexpr,
    SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a token's queries, or its keys, which are no wider."""
    token, is_key, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, SPAN)
    await_inputs(PDL)
    x = load_sum(qkv + token * PARTS * ROW + is_key * Q + column, column < Q + is_key * (K - Q), PARTS, ROW)
    tl.store(squares + 2 * token + is_key, tl.sum(x * x))


@triton.jit
def _qk_norm(
    qkv: tl.tensor, squares: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, out: tl.tensor, eps: tl.tensor,
    Q: tl.constexpr, K: tl.constexpr, WHOLE_Q: tl.constexpr, WHOLE_K: tl.constexpr, ROW: tl.constexpr,
    PARTS: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    is_query, is_key = column < Q, (column >= Q) & (column < Q + K)
    q_weights, k_weights = tl.load(q_weight + column, is_query), tl.load(k_weight + column - Q, is_key)
    await_inputs(PDL)
    x = load_sum(qkv + token * PARTS * ROW + column, column < ROW, PARTS, ROW)
    q_scale = tl.rsqrt(tl.load(squares + 2 * token) / WHOLE_Q + eps) * q_weights.to(tl.float32)
    k_scale = tl.rsqrt(tl.load(squares + 2 * token + 1) / WHOLE_K + eps) * k_weights.to(tl.float32)
    tl.store(out + token * ROW + column, x * tl.where(is_query, q_scale, tl.where(is_key, k_scale, 1.0)), column < ROW)
