"""The embedding look-up, residual add + RMSNorm, and SiLU-and-multiply."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.fused.launcher import Launcher, await_inputs, ceil_div, power_of_two
from shardline.kernels.layouts import Norm


def embed(gpu: Launcher, token_ids: Tensor, weight: Tensor, first_id: int) -> Tensor:
    run, hidden = weight.shape
    out = weight.new_empty(len(token_ids), hidden)
    grid = (len(token_ids), ceil_div(hidden, 1024))
    # No OVERLAP: it waits for prepare_batch to end, which is why later kernels may read the batch early.
    gpu.launch(_embed, grid, token_ids, weight, out, first_id, run, HIDDEN=hidden, SPAN=1024)
    return out


@triton.jit
def _embed(
    token_ids: tl.tensor, weight: tl.tensor, out: tl.tensor, first_id: tl.tensor, run: tl.tensor,
    HIDDEN: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    row = tl.load(token_ids + token).to(tl.int64) - first_id
    held = (row >= 0) & (row < run) & (column < HIDDEN)
    tl.store(
        out + token * HIDDEN + column,
        tl.load(weight + row * HIDDEN + column, held, other=0.0),
        column < HIDDEN,
    )


def norm_options(gpu: Launcher, x: Tensor, span: int) -> dict[str, int]:
    """For a kernel whose programs each take `span` values of x."""
    options = {"SPAN": span, "num_warps": min(16, max(1, span // 256))}
    return options | parts_options(gpu, x, 64 if span <= 8192 else 128)


def parts_options(gpu: Launcher, x: Tensor, registers: int) -> dict[str, int]:
    """For a kernel that calls load_sum. Unless it is offered registers, the assembler fetches part after part."""
    if x.dim() == 2:
        return {"PARTS": 1}
    return {"PARTS": x.shape[1]} | ({"maxnreg": registers} if gpu.platform.vendor == "nvidia" else {})


def plan_residual(x: Tensor, residual: Tensor | None, norm: Norm | None) -> tuple[Tensor | None, Tensor]:
    """For kernels that do the reference's enter_block: what to add to x, and where the residual stream will be."""
    if residual is None:
        return None, x
    return (residual, torch.empty_like(residual)) if norm else (None, residual)


def add_rms_norm(gpu: Launcher, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    assert x.stride(-1) == 1 and (residual is None or residual.is_contiguous())
    tokens, hidden = len(x), x.shape[-1]
    normed = x.new_empty(tokens, hidden)
    _, summed = plan_residual(x, residual, norm)
    args = (x, x.stride(0) - hidden, residual, norm.gain, normed, summed, norm.eps)
    gpu.launch(_add_rms_norm, (tokens,), *args, HIDDEN=hidden, **norm_options(gpu, x, power_of_two(hidden)))
    return normed, summed


@triton.jit
def _add_rms_norm(
    x: tl.tensor, gap: tl.tensor, residual: tl.tensor, gain: tl.tensor, normed: tl.tensor, summed: tl.tensor,
    eps: tl.tensor, HIDDEN: tl.constexpr, PARTS: tl.constexpr, SPAN: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, SPAN)
    inside = column < HIDDEN
    at = tl.program_id(0).to(tl.int64) * HIDDEN + column
    gains = tl.load(gain + column, inside).to(tl.float32)
    await_inputs(OVERLAP)
    wide = add_residual(x + tl.program_id(0).to(tl.int64) * gap, residual, at, inside, PARTS, HIDDEN)
    if residual is not None:
        tl.store(summed + at, wide, inside)
    tl.store(normed + at, wide * tl.rsqrt(tl.sum(wide * wide) / HIDDEN + eps) * gains, inside)


@triton.jit
def load_sum(x: tl.tensor, inside: tl.tensor, PARTS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Of parts that lie WIDTH apart, in float32. See Matrix.in_parts."""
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


def silu_and_multiply(gpu: Launcher, gate_up: Tensor) -> Tensor:
    assert gate_up.is_contiguous()
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    gpu.launch(_silu_and_multiply, (tokens * ceil_div(width, 1024),), gate_up, out, WIDTH=width, SPAN=1024)
    return out


@triton.jit
def _silu_and_multiply(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    spans = (WIDTH + SPAN - 1) // SPAN
    token = (tl.program_id(0) // spans).to(tl.int64)
    column = tl.program_id(0) % spans * SPAN + tl.arange(0, SPAN)
    inside = column < WIDTH
    await_inputs(OVERLAP)
    gate = tl.load(gate_up + token * 2 * WIDTH + column, inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + column, inside, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, silu_times(gate, up), inside)


@triton.jit
def silu_times(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up
