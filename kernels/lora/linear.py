"""LoRA's two ops on a GPU. A few rows each take GEMVs; more are grouped by adapter, for GEMMs."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.elementwise.activation import activate
from shardline.kernels.elementwise.rms_norm import add_residual, add_rms_norm, parts_options, plan_residual
from shardline.kernels.layouts import Norm
from shardline.kernels.lora_layouts import MOST_SEGMENTS, TILE_ROWS, Lora, LoraRows
from shardline.kernels.runtime.launcher import (
    Launcher,
    arrives_last,
    await_inputs,
    ceil_div,
    launch_dependents,
    power_of_two,
)
from shardline.models.activations import Activation
from shardline.models.lora import RANK_BLOCK

_RANKS, _TILE = tl.constexpr(RANK_BLOCK), tl.constexpr(TILE_ROWS)
# A GEMV holds its weights in registers before its inputs are ready, so its programs must fit beside the base GEMM's.
_SHRINK_WEIGHTS, _SHRINK_WEIGHTS_A_WARP = 16384, 2048
_EXPAND_OUTPUTS, _EXPAND_WARPS = 512, 4
_GEMM_OUTPUTS, _GEMM_WARPS = 128, 8
_MOST_SPLITS = 16


def lora_shrink(
    gpu: Launcher, x: Tensor, residual: Tensor | None, norm: Norm | None, lora: Lora, rows: LoraRows
) -> tuple[Tensor, Tensor, Tensor]:
    assert x.stride(-1) == 1 and (norm or x.dim() == 2)
    count, (_, most, experts, segments, inputs) = len(x), lora.a.shape
    shrunk = x.new_empty(count, segments, most, dtype=torch.float32)
    factors = lora.a, lora.a.stride(1), lora.ranks
    sizes = {"MOST": most, "EXPERTS": experts, "SEGMENTS": segments, "INPUTS": inputs}
    if rows.tiles is None:
        normed, (added, summed) = x.new_empty(count, inputs) if norm else x, plan_residual(x, residual, norm)
        span = power_of_two(inputs)
        together = max(1, min(RANK_BLOCK // 2, _SHRINK_WEIGHTS // span))
        gpu.launch(
            _shrink_gemv, (segments * most // together, count), x, x.stride(0) - inputs, added, *(norm or (None, 0.0)),
            normed, summed, *factors, rows.groups, shrunk, **sizes, LEVELS=together.bit_length() - 1, SPAN=span,
            num_warps=max(1, min(16, together * span // _SHRINK_WEIGHTS_A_WARP)), **parts_options(gpu, x, 128),
        )  # fmt: skip
        return normed, summed, shrunk
    normed, summed = add_rms_norm(gpu, x, residual, norm) if norm else (x, plan_residual(x, residual, None)[1])
    tiles, blocks, step = len(rows.tiles), most // RANK_BLOCK, 128 // x.itemsize
    splits = max(1, min(_MOST_SPLITS, 4 * gpu.platform.sms // tiles, inputs // (4 * step)))
    assert splits == 1 or tiles * blocks <= len(gpu.counters)
    partials = shrunk.new_empty(splits, *shrunk.shape) if splits > 1 else shrunk
    gpu.launch(
        _shrink_gemm, (blocks, splits, tiles), normed, normed.stride(0), *factors, rows, count, shrunk, partials,
        gpu.counters, **sizes, COLUMNS=RANK_BLOCK * power_of_two(segments), STEP=step, num_warps=4,
        num_stages=min(4, gpu.platform.max_stages),
    )  # fmt: skip
    return normed, summed, shrunk


def lora_expand(
    gpu: Launcher, y: Tensor, shrunk: Tensor, lora: Lora, rows: LoraRows, activation: Activation | None = None
) -> Tensor:
    assert y.stride(-1) == 1 and len(lora.edges) <= MOST_SEGMENTS
    _, most, experts, outputs = lora.b.shape
    # A gated program takes the same outputs of both segments.
    edges = lora.edges[:1] if activation else lora.edges
    out = y.new_empty(len(y), edges[0]) if activation else y
    span = _EXPAND_OUTPUTS if rows.tiles is None else _GEMM_OUTPUTS
    programs = sum(ceil_div(stop - start, span) for start, stop in zip((0, *edges), edges, strict=False))
    args = y, y.stride(0), out, out.stride(0), shrunk, lora.b, lora.b.stride(1), lora.ranks
    constants: dict[str, Any] = dict(zip(("FIRST", "SECOND", "END"), (*edges, edges[-1], edges[-1]), strict=False))
    constants |= {"MOST": most, "EXPERTS": experts, "SEGMENTS": len(lora.edges), "OUTPUTS": outputs}
    constants |= {"ACTIVATION": activation, "SPAN": span, "num_stages": 1}
    if rows.tiles is None:
        gpu.launch(_expand_gemv, (programs, len(y)), *args, rows.groups, **constants, num_warps=_EXPAND_WARPS)
    else:
        gpu.launch(_expand_gemm, (programs, len(rows.tiles)), *args, rows, len(y), **constants, num_warps=_GEMM_WARPS)
    return out


@triton.jit
def _shrink_gemv(
    x: tl.tensor, gap: tl.tensor, residual: tl.tensor, norm_weight: tl.tensor, eps: tl.tensor, normed: tl.tensor,
    summed: tl.tensor, a: tl.tensor, rank_stride: tl.tensor, ranks: tl.tensor, groups: tl.tensor, shrunk: tl.tensor,
    MOST: tl.constexpr, EXPERTS: tl.constexpr, SEGMENTS: tl.constexpr, INPUTS: tl.constexpr, LEVELS: tl.constexpr,
    SPAN: tl.constexpr, PARTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a few ranks of one row. Each repeats the row's norm, which saves that a launch of its own."""
    TOGETHER: tl.constexpr = 1 << LEVELS
    launch_dependents(PDL)
    row, is_first = tl.program_id(1).to(tl.int64), tl.program_id(0) == 0
    segment, first = tl.program_id(0) * TOGETHER // MOST, tl.program_id(0) * TOGETHER % MOST
    a, rank = _find_factor(a, rank_stride, ranks, tl.load(groups + row), MOST, EXPERTS, SEGMENTS * INPUTS)
    if (first >= rank) & (tl.program_id(0) > 0):
        return
    column = tl.arange(0, SPAN)
    inside, at = column < INPUTS, row * INPUTS + column
    weights = _load_ranks(a + segment * INPUTS + column, rank_stride, first, rank, inside, TOGETHER)
    norm_weights = None if norm_weight is None else tl.load(norm_weight + column, inside, other=0.0)
    await_inputs(PDL)
    wide = add_residual(x + row * gap, residual, at, inside, PARTS, INPUTS)
    if residual is not None:
        tl.store(summed + at, wide, inside & is_first)
    weighted = wide if norm_weights is None else wide * norm_weights.to(tl.float32)
    products: tl.tuple = ()
    for index in tl.static_range(TOGETHER):
        products += (weighted * weights[index].to(tl.float32),)
    for _ in tl.static_range(LEVELS):  # Stacked, so that threads exchange their sums once.
        halves, products = products, ()
        for index in tl.static_range(len(halves) // 2):
            products += (tl.join(halves[index], halves[index + len(halves) // 2]),)
    totals = tl.sum(tl.reshape(products[0], (SPAN, TOGETHER)), 0)
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(wide * wide) / INPUTS + eps)
        totals *= scale
        tl.store(normed + at, weighted * scale, inside & is_first)
    tl.store(shrunk + (row * SEGMENTS + segment) * MOST + first + tl.arange(0, TOGETHER), totals)


@triton.jit
def _expand_gemv(
    y: tl.tensor, y_stride: tl.tensor, out: tl.tensor, out_stride: tl.tensor, shrunk: tl.tensor, b: tl.tensor,
    rank_stride: tl.tensor, ranks: tl.tensor, groups: tl.tensor, FIRST: tl.constexpr, SECOND: tl.constexpr,
    END: tl.constexpr, MOST: tl.constexpr, EXPERTS: tl.constexpr, SEGMENTS: tl.constexpr, OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A thread has all ranks of its few outputs, so threads exchange nothing."""
    launch_dependents(PDL)
    row = tl.program_id(1).to(tl.int64)
    segment, column, inside = _own_outputs(FIRST, SECOND, END, SPAN)
    b, rank = _find_factor(b, rank_stride, ranks, tl.load(groups + row), MOST, EXPERTS, OUTPUTS)
    y, shrunk, b = y + row * y_stride + column, shrunk + (row * SEGMENTS + segment) * MOST, b + column
    weights = _load_ranks(b, rank_stride, 0, rank, inside, _RANKS)
    if ACTIVATION is not None:
        up_weights = _load_ranks(b + END, rank_stride, 0, rank, inside, _RANKS)
    await_inputs(PDL)
    total = _add_ranks(tl.load(y, inside, other=0.0).to(tl.float32), shrunk, 0, rank, weights)
    if ACTIVATION is not None:
        up = _add_ranks(tl.load(y + END, inside, other=0.0).to(tl.float32), shrunk + MOST, 0, rank, up_weights)
    if MOST > _RANKS:
        for first in range(_RANKS, rank, _RANKS):
            total = _add_ranks(total, shrunk, first, rank, _load_ranks(b, rank_stride, first, rank, inside, _RANKS))
            if ACTIVATION is not None:
                more = _load_ranks(b + END, rank_stride, first, rank, inside, _RANKS)
                up = _add_ranks(up, shrunk + MOST, first, rank, more)
    if ACTIVATION is not None:
        total = activate(total, up, ACTIVATION)
    tl.store(out + row * out_stride + column, total, inside)


@triton.jit(do_not_specialize=["count"])
def _shrink_gemm(
    x: tl.tensor, x_stride: tl.tensor, a: tl.tensor, rank_stride: tl.tensor, ranks: tl.tensor, rows: tl.tuple,
    count: tl.tensor, shrunk: tl.tensor, partials: tl.tensor, arrivals: tl.tensor, MOST: tl.constexpr,
    EXPERTS: tl.constexpr, SEGMENTS: tl.constexpr, INPUTS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a tile of rows, a block of ranks of all segments, and one split-K range."""
    block, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    group, row, real = _own_rows(rows, tl.program_id(2), count)
    a, rank = _find_factor(a, rank_stride, ranks, group, MOST, EXPERTS, SEGMENTS * INPUTS)
    await_inputs(PDL)
    if block * _RANKS >= rank:
        return
    segment, own = tl.arange(0, COLUMNS) // _RANKS, block * _RANKS + tl.arange(0, COLUMNS) % _RANKS
    wanted, column = (segment < SEGMENTS) & (own < rank), tl.arange(0, STEP)[None, :]
    x, a = (
        x + row[:, None] * x_stride + column,
        a + (own.to(tl.int64) * rank_stride + segment * INPUTS)[:, None] + column,
    )
    total, steps = tl.zeros((_TILE, COLUMNS), tl.float32), tl.cdiv(INPUTS, STEP)
    for step in range(split * steps // splits, (split + 1) * steps // splits):
        inside = step * STEP + column < INPUTS
        values = tl.load(x + step * STEP, real[:, None] & inside, other=0.0)
        weights = tl.load(a + step * STEP, wanted[:, None] & inside, other=0.0)
        total = tl.dot(values, weights.T, total, input_precision="ieee")
    at = (row[:, None] * SEGMENTS + segment[None, :]) * MOST + own[None, :]
    kept, size = real[:, None] & (segment < SEGMENTS)[None, :], count.to(tl.int64) * SEGMENTS * MOST
    if splits > 1:
        tl.store(partials + split * size + at, total, kept)
        if not arrives_last(arrivals + tl.program_id(2) * (MOST // _RANKS) + block, splits):
            return
        total = tl.zeros((_TILE, COLUMNS), tl.float32)
        for first in range(0, splits, 4):
            for part in tl.static_range(4):  # So that their loads overlap.
                exists = kept & (first + part < splits)
                total += tl.load(partials + (first + part) * size + at, exists, other=0.0, cache_modifier=".cg")
    tl.store(shrunk + at, total, kept)


@triton.jit(do_not_specialize=["count"])
def _expand_gemm(
    y: tl.tensor, y_stride: tl.tensor, out: tl.tensor, out_stride: tl.tensor, shrunk: tl.tensor, b: tl.tensor,
    rank_stride: tl.tensor, ranks: tl.tensor, rows: tl.tuple, count: tl.tensor, FIRST: tl.constexpr,
    SECOND: tl.constexpr, END: tl.constexpr, MOST: tl.constexpr, EXPERTS: tl.constexpr, SEGMENTS: tl.constexpr,
    OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    group, row, real = _own_rows(rows, tl.program_id(1), count)
    segment, column, inside = _own_outputs(FIRST, SECOND, END, SPAN)
    b, rank = _find_factor(b, rank_stride, ranks, group, MOST, EXPERTS, OUTPUTS)
    await_inputs(PDL)
    if group < (0 if ACTIVATION is None else -1):
        return
    y, kept = y + row[:, None] * y_stride + column[None, :], real[:, None] & inside[None, :]
    shrunk, b = shrunk + (row * SEGMENTS + segment) * MOST, b + column
    base = tl.load(y, kept, other=0.0)
    if ACTIVATION is not None:
        up = tl.load(y + END, kept, other=0.0)
    total = _expand_tile(shrunk, real, b, rank_stride, rank, inside, MOST) + base.to(tl.float32)
    if ACTIVATION is not None:
        change = _expand_tile(shrunk + MOST, real, b + END, rank_stride, rank, inside, MOST)
        total = activate(total, change + up.to(tl.float32), ACTIVATION)
    tl.store(out + row[:, None] * out_stride + column[None, :], total, kept)


@triton.jit
def _expand_tile(
    shrunk: tl.tensor, real: tl.tensor, b: tl.tensor, rank_stride: tl.tensor, rank: tl.tensor, inside: tl.tensor,
    MOST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros((real.shape[0], inside.shape[0]), tl.float32)
    for first in range(0, rank if MOST > _RANKS else _RANKS, _RANKS):
        own = first + tl.arange(0, _RANKS)
        # The shrink wrote zeros up to the end of a block of ranks, so these loads can be wide.
        values = tl.load(shrunk[:, None] + own[None, :], real[:, None] & (first < rank), other=0.0)
        at = b[None, :] + own[:, None].to(tl.int64) * rank_stride
        weights = tl.load(at, (own < rank)[:, None] & inside[None, :], other=0.0)
        total = tl.dot(values.to(weights.dtype), weights, total, input_precision="ieee")
    return total


@triton.jit
def _find_factor(
    factor: tl.tensor, rank_stride: tl.tensor, ranks: tl.tensor, group: tl.tensor, MOST: tl.constexpr,
    EXPERTS: tl.constexpr, EXPERT_STRIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Where a group's A or B starts, and its rank: 0 without an adapter."""
    slot, expert = tl.maximum(group, 0).to(tl.int64) // EXPERTS, tl.maximum(group, 0).to(tl.int64) % EXPERTS
    return factor + slot * MOST * rank_stride + expert * EXPERT_STRIDE, tl.load(ranks + slot, group >= 0, other=0)


@triton.jit
def _own_rows(rows: tl.tuple, tile: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's group, which is -2 for a spare one, its rows and their mask."""
    begin = tl.load(rows.tiles + tile)
    place, group = begin + tl.arange(0, _TILE), tl.load(rows.groups + begin, begin < count, other=-2)
    real = tl.load(rows.groups + place, place < count, other=-3) == group
    return group, tl.load(rows.order + place, place < count, other=0), real


@triton.jit
def _own_outputs(
    FIRST: tl.constexpr, SECOND: tl.constexpr, END: tl.constexpr, SPAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A program's segment, its outputs and their mask. The segments' runs of SPAN outputs are laid end to end."""
    IN_FIRST: tl.constexpr = (FIRST + SPAN - 1) // SPAN
    IN_SECOND: tl.constexpr = (SECOND - FIRST + SPAN - 1) // SPAN
    run = tl.program_id(0)
    past_first, past_second = (run >= IN_FIRST).to(tl.int32), (run >= IN_FIRST + IN_SECOND).to(tl.int32)
    # As products of constants, so that Triton knows their alignment.
    start = run * SPAN - past_first * (IN_FIRST * SPAN - FIRST) - past_second * (IN_SECOND * SPAN - SECOND + FIRST)
    column = start + tl.arange(0, SPAN)
    return (
        past_first + past_second,
        column,
        column < FIRST + past_first * (SECOND - FIRST) + past_second * (END - SECOND),
    )


@triton.jit
def _load_ranks(
    factor: tl.tensor, rank_stride: tl.tensor, first: tl.tensor, rank: tl.tensor, inside: tl.tensor, COUNT: tl.constexpr
) -> tl.tuple:
    loaded: tl.tuple = ()
    for index in tl.static_range(COUNT):
        at = factor + tl.cast(first + index, tl.int64) * rank_stride
        loaded += (tl.load(at, inside & (first + index < rank), other=0.0),)
    return loaded


@triton.jit
def _add_ranks(total: tl.tensor, shrunk: tl.tensor, first: tl.tensor, rank: tl.tensor, weights: tl.tuple) -> tl.tensor:
    for index in tl.static_range(_RANKS):
        total += tl.load(shrunk + first + index, first + index < rank, other=0.0) * weights[index].to(tl.float32)
    return total
