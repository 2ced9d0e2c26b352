"""Residual add + RMSNorm, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.layouts import Norm
from shardline.kernels.runtime.launcher import Launcher, await_inputs, power_of_two


def norm_options(gpu: Launcher, x: Tensor, span: int) -> dict[str, int]:
    """Launch options for a kernel whose programs each take `span` values of x."""
    options = {"SPAN": span, "num_warps": min(16, max(1, span // 256))}
    return options | parts_options(gpu, x, 64 if span <= 8192 else 128)


def parts_options(gpu: Launcher, x: Tensor, registers: int) -> dict[str, int]:
    """Launch options for a kernel that calls `load_sum`. With too few registers, ptxas serialises its loads."""
    if x.dim() == 2:
        return {"PARTS": 1}
    return {"PARTS": x.shape[1]} | ({"maxnreg": registers} if gpu.platform.vendor == "nvidia" else {})


def plan_residual(x: Tensor, residual: Tensor | None, norm: Norm | None) -> tuple[Tensor | None, Tensor]:
    """For a kernel that fuses `pre_norm`: returns what to add to x, and where the residual stream will be."""
    if residual is None:
        return None, x
    return (residual, torch.empty_like(residual)) if norm else (None, residual)


def add_rms_norm(gpu: Launcher, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    assert x.stride(-1) == 1 and (residual is None or residual.is_contiguous())
    tokens, hidden = len(x), x.shape[-1]
    normed = x.new_empty(tokens, hidden)
    _, summed = plan_residual(x, residual, norm)
    args = (x, x.stride(0) - hidden, residual, norm.weight, normed, summed, norm.eps)
    gpu.launch(_add_rms_norm, (tokens,), *args, HIDDEN=hidden, **norm_options(gpu, x, power_of_two(hidden)))
    return normed, summed


@triton.jit
def _add_rms_norm(
    x: tl.tensor, gap: tl.tensor, residual: tl.tensor, norm_weight: tl.tensor, normed: tl.tensor, summed: tl.tensor,
    eps: tl.tensor, HIDDEN: tl.constexpr, PARTS: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, SPAN)
    inside = column < HIDDEN
    at = tl.program_id(0).to(tl.int64) * HIDDEN + column
    norm_weights = tl.load(norm_weight + column, inside).to(tl.float32)
    await_inputs(PDL)
    wide = add_residual(x + tl.program_id(0).to(tl.int64) * gap, residual, at, inside, PARTS, HIDDEN)
    if residual is not None:
        tl.store(summed + at, wide, inside)
    tl.store(normed + at, wide * tl.rsqrt(tl.sum(wide * wide) / HIDDEN + eps) * norm_weights, inside)


@triton.jit
def load_sum(x: tl.tensor, inside: tl.tensor, PARTS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The float32 sum of split-K partials that lie WIDTH apart."""
    wide = tl.load(x, inside, other=0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        wide += tl.load(x + part * WIDTH, inside, other=0.0).to(tl.float32)
    return wide


@triton.jit
def add_residual(
    x: tl.tensor, residual: tl.tensor, at: tl.tensor, inside: tl.tensor, PARTS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """The sum in float32, rounded as the residual stream will store it."""
    stream = None if residual is None else tl.load(residual + at, inside, other=0.0)
    wide = load_sum(x + at, inside, PARTS, WIDTH)
    if stream is not None:
        wide = (wide + stream.to(tl.float32)).to(x.dtype.element_ty).to(tl.float32)
    return wide
