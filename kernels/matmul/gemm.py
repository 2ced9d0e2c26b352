"""The Triton GEMM: dense or grouped by expert, in any format, with the activation and quantisation as its epilogue."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.elementwise.activation import activate
from shardline.kernels.formats import Fp8Matrix, Matrix
from shardline.kernels.matmul import MATMUL
from shardline.kernels.matmul.shapes import SMALL_M_TOKENS, Matmul
from shardline.kernels.quant.fp8 import Activations, empty_inputs, quantise_rows, scales_of, upcast
from shardline.kernels.quant.w4 import dequantise, load_groups, w4_tensors
from shardline.kernels.runtime.launcher import (
    Launcher,
    arrives_last,
    await_inputs,
    ceil_div,
    find_owner,
    power_of_two,
    prefetch,
)

# Each expert's count has a cache line to itself, so that routing's atomics do not queue behind each other.
COUNT_STRIDE = tl.constexpr(32)
_TOKEN_TILES_TOGETHER = tl.constexpr(8)  # Programs in flight cover a square of the output, which keeps L2 warm.
_PREFETCH_BYTES = 64 * 1024  # Of a program's weights, while it waits for its inputs.


class Assignment(NamedTuple):
    """Each expert's tokens. A pair is a token and one of its choices, numbered token * choices + choice."""

    counts: Tensor  # [experts * COUNT_STRIDE]
    pairs: Tensor  # [experts, tokens]: an expert's pairs, in no fixed order; that does not change their results.
    held: Tensor  # Router.held


def new_outputs(
    matmul: Matmul, x: Activations, then: Matrix | None, rows: int, splits: int = 1
) -> tuple[Activations, Tensor | None, bool]:
    """A GEMM's output tensors. If it quantises them, also `then`'s static scale and whether to round scales up."""
    if matmul.output_group:
        assert isinstance(then, Fp8Matrix)
        return empty_inputs(then, rows), then.input_scale, then.power_of_two_scales
    dtype = torch.float32 if matmul.role == "router" else getattr(torch, matmul.dtype)
    return Activations(x.values.new_empty((rows, splits, matmul.outputs), dtype=dtype).squeeze(1)), None, False


def gemm(
    gpu: Launcher, matmul: Matmul, x: Activations, matrix: Matrix, then: Matrix | None,
    assignment: Assignment | None = None,
) -> Activations:  # fmt: skip
    """Returns [tokens, outputs] or split-K partials of that, quantised for `then` if the matmul has an output group.

    A grouped GEMM takes an `assignment`. It has a row for each pair, and writes only those of the experts held here.
    """
    assert x.values.is_contiguous() and matrix.values.is_contiguous()
    tiles, scales, choices = gpu.dispatcher.resolve(MATMUL, matmul).tiles, scales_of(matrix), matmul.top_k
    assert matmul.fp8_group in (0, tiles.inputs) and matmul.output_group in (0, tiles.outputs)
    tokens = len(x.values) if assignment is None else assignment.pairs.shape[1]
    rows, experts = tokens * choices, 1 if assignment is None else len(assignment.held)
    parts = tiles.splits if matmul.partials else 1
    out, input_scale, round_up = new_outputs(matmul, x, then, rows, parts)
    # Each expert may end in a partly filled tile.
    token_tiles = ceil_div(rows, tiles.tokens) + min(rows, experts, len(matrix.values)) - 1
    programs = token_tiles * ceil_div(matmul.outputs, tiles.outputs)
    partials = None
    if tiles.splits > parts:
        assert not matmul.gated and programs <= len(gpu.counters)
        partials = x.values.new_empty((programs, tiles.splits, tiles.tokens, tiles.outputs), dtype=torch.float32)
    prefetches = gpu.pdl and matmul.tokens <= SMALL_M_TOKENS and not matmul.is_w4
    # When nearly every expert has a tile, the first programs can guess which weights they or their neighbours need.
    guessers = 0
    if assignment and rows >= 2 * experts:
        guessers = min(gpu.platform.sms, len(matrix.values) * ceil_div(matmul.outputs, tiles.outputs))
    row_bytes = _PREFETCH_BYTES // (tiles.outputs * (1 + matmul.gated))
    gpu.launch(
        _gemm, (programs, tiles.splits), *x, gpu.loadable(matrix.values), scales, *w4_tensors(matrix), matrix.bias,
        *out, input_scale, assignment, partials, gpu.counters, tokens, experts, guessers, matmul.outputs, matmul.inputs,
        *((0, 0) if scales is None else scales.stride()[-2:]),
        GATED=matmul.gated, CHOICES=choices, EXPERT_SPAN=power_of_two(experts), ACTIVATION=matmul.activation,
        TOKENS=tiles.tokens, OUTPUTS=tiles.outputs, INPUTS=tiles.inputs, SPLITS=tiles.splits // parts,
        STAGES=tiles.stages, RAGGED=matmul.inputs % tiles.inputs != 0,
        BLOCK_ROWS=matrix.block_rows if isinstance(matrix, Fp8Matrix) else 1, ROUND_UP=round_up,
        PREFETCH_LINES=row_bytes // 128 if prefetches else 0, W4_GROUP=matmul.group * matmul.is_w4,
        # Triton cannot pipeline the dequantiser's inline PTX ahead of a tcgen05 MMA.
        PTX=gpu.platform.vendor == "nvidia" and gpu.platform.capability not in range(100, 120),
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens", "experts", "guessers", "row_stride", "column_stride"])
def _gemm(
    x: tl.tensor, x_scales: tl.tensor, values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, row_scales: tl.tensor,
    bias: tl.tensor, out: tl.tensor,
    out_scales: tl.tensor, input_scale: tl.tensor, assignment: tl.tuple, partials: tl.tensor, arrivals: tl.tensor,
    tokens: tl.tensor, experts: tl.tensor, guessers: tl.tensor, outputs: tl.tensor, inputs: tl.tensor,
    row_stride: tl.tensor, column_stride: tl.tensor, GATED: tl.constexpr, CHOICES: tl.constexpr,
    EXPERT_SPAN: tl.constexpr, BLOCK_ROWS: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr, SPLITS: tl.constexpr, STAGES: tl.constexpr, RAGGED: tl.constexpr, ROUND_UP: tl.constexpr,
    ACTIVATION: tl.constexpr, PREFETCH_LINES: tl.constexpr, W4_GROUP: tl.constexpr,
    PTX: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    program, output_tiles = tl.program_id(0), tl.cdiv(outputs, OUTPUTS)
    steps = tl.cdiv(tl.cdiv(inputs, INPUTS), tl.num_programs(1))
    first_step = tl.program_id(1) * steps
    if assignment is None:
        first_tile = program // (_TOKEN_TILES_TOGETHER * output_tiles) * _TOKEN_TILES_TOGETHER
        together = tl.minimum(tl.cdiv(tokens, TOKENS) - first_tile, _TOKEN_TILES_TOGETHER)
        within = program - first_tile * output_tiles
        first_output, first_row = within // together * OUTPUTS, 0
        out_row = (first_tile + within % together) * TOKENS + tl.arange(0, TOKENS)
        real = out_row < tokens
        x_row, x_rows = tl.minimum(out_row, tokens - 1), tokens
        if PREFETCH_LINES > 0:
            begin, end = first_step * INPUTS, tl.minimum((first_step + steps) * INPUTS, inputs)
            _prefetch_tile(values, first_output, outputs, inputs, begin, end, GATED, OUTPUTS, PREFETCH_LINES)
        await_inputs(PDL)
    else:
        first_output = program % output_tiles * OUTPUTS
        if PREFETCH_LINES > 0:  # noqa: SIM102 (the outer test is settled when compiling)
            if program < guessers:
                guess = values + (program // output_tiles * (1 + GATED) * outputs).to(tl.int64) * inputs
                _prefetch_tile(guess, first_output, outputs, inputs, 0, inputs, GATED, OUTPUTS, PREFETCH_LINES)
        await_inputs(PDL)
        place, out_row, real = _assigned_pairs(
            assignment, program // output_tiles, tokens, experts, EXPERT_SPAN, TOKENS
        )
        if place < 0:
            return
        first_row = place * (1 + GATED) * outputs
        # The gate-up GEMM reads tokens; the down GEMM reads (token, choice) pairs.
        x_row, x_rows = out_row // CHOICES if GATED else out_row, tokens if GATED else tokens * CHOICES

    output = first_output + tl.arange(0, OUTPUTS)
    row = first_row + tl.minimum(output, outputs - 1)
    # Where a tile lies within one block of rows, its scale is a single number.
    scale_row = first_row + first_output if BLOCK_ROWS >= OUTPUTS else row
    column = tl.arange(0, INPUTS)[None, :]
    x_at = x + x_row[:, None].to(tl.int64) * inputs + column
    weights = values + row[:, None].to(tl.int64) * inputs + column
    # WGMMA takes 64 rows at least, so with fewer tokens the weights are the left operand.
    SWAPPED: tl.constexpr = TOKENS < 64
    result = tl.zeros((OUTPUTS, TOKENS) if SWAPPED else (TOKENS, OUTPUTS), tl.float32)
    up = tl.zeros(result.shape, tl.float32)
    if W4_GROUP:  # Their scales are too narrow for Triton to load ahead, so the loop does that itself.
        w4_row, run = row[:, None, None], 32 * tl.arange(0, INPUTS // 32)[None, :, None]
        ahead = _load_tile_groups(scales, zeros, w4_row, first_step * INPUTS + run, outputs, inputs, GATED, W4_GROUP)
    # Naming the stages here makes Triton load the scales ahead too, not only the operands.
    for step in tl.range(first_step, tl.minimum(first_step + steps, tl.cdiv(inputs, INPUTS)), num_stages=STAGES):
        inside = step * INPUTS + column < inputs if RAGGED else True
        x_tile = tl.load(x_at + step * INPUTS, inside, other=0.0)
        x_scale = None if x_scales is None else tl.load(x_scales + step * x_rows + x_row)
        if W4_GROUP:
            groups, next_run = ahead, (step + 1) * INPUTS + run
            ahead = _load_tile_groups(scales, zeros, w4_row, next_run, outputs, inputs, GATED, W4_GROUP)
        for half in tl.static_range(1 + GATED):
            if W4_GROUP:
                word = (w4_row + half * outputs).to(tl.int64) * (inputs // 32 * 4) + (step * INPUTS + run) // 32 * 4
                has_run = step * INPUTS + run < inputs if RAGGED else True
                words = tl.load(values + word + tl.arange(0, 4)[None, None, :], has_run, other=0)
                scale, tile = None, dequantise(words, groups[half], PTX, x_tile.dtype)
            else:
                tile = tl.load(weights + half * outputs.to(tl.int64) * inputs + step * INPUTS, inside, other=0.0)
                block = (scale_row + half * outputs) // BLOCK_ROWS
                scale = None if scales is None else tl.load(scales + block * row_stride + step * column_stride)
            if half:
                up = _accumulate(up, x_tile, x_scale, tile, scale, SWAPPED)
            else:
                result = _accumulate(result, x_tile, x_scale, tile, scale, SWAPPED)
    if SWAPPED:
        result, up = result.T, up.T
    if row_scales is not None:
        result *= tl.load(row_scales + row)[None, :]
        if GATED:
            up *= tl.load(row_scales + outputs + row)[None, :]

    if partials is None:
        out_row = out_row * tl.num_programs(1) + tl.program_id(1)
    else:
        cell = tl.arange(0, TOKENS)[:, None] * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
        parts = partials + program.to(tl.int64) * SPLITS * TOKENS * OUTPUTS + cell
        tl.store(parts + tl.program_id(1) * TOKENS * OUTPUTS, result, real[:, None])
        if not arrives_last(arrivals + program, SPLITS):
            return
        result = tl.zeros((TOKENS, OUTPUTS), tl.float32)
        for split in tl.static_range(SPLITS):
            result += tl.load(parts + split * TOKENS * OUTPUTS, real[:, None], other=0.0, cache_modifier=".cg")
    if bias is not None:
        result += tl.load(bias + row).to(tl.float32)[None, :]
        if GATED:
            up += tl.load(bias + outputs + row).to(tl.float32)[None, :]
    if GATED:
        result = activate(result, up, ACTIVATION)
    if out_scales is not None:
        result, out_scale = quantise_rows(result, input_scale, ROUND_UP, out.dtype.element_ty)
        tl.store(out_scales + first_output // OUTPUTS * tokens * CHOICES + out_row, out_scale, real)
    tl.store(
        out + out_row[:, None].to(tl.int64) * outputs + output[None, :],
        result,
        real[:, None] & (output < outputs)[None, :],
    )


@triton.jit
def _load_tile_groups(
    scales: tl.tensor, zeros: tl.tensor, row: tl.tensor, run: tl.tensor, outputs: tl.tensor, inputs: tl.tensor,
    GATED: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    groups: tl.tuple = ()
    for half in tl.static_range(1 + GATED):
        groups += (load_groups(scales, zeros, row + half * outputs, run, (1 + GATED) * outputs, inputs, GROUP),)
    return groups


@triton.jit
def _prefetch_tile(
    values: tl.tensor, first_output: tl.tensor, outputs: tl.tensor, inputs: tl.tensor, first_input: tl.tensor,
    end_input: tl.tensor, GATED: tl.constexpr, OUTPUTS: tl.constexpr, LINES: tl.constexpr,
) -> None:  # fmt: skip
    for half in tl.static_range(1 + GATED):
        row = half * outputs + tl.minimum(first_output + tl.arange(0, OUTPUTS), outputs - 1)
        prefetch(values + row.to(tl.int64) * inputs, first_input, end_input, LINES)


@triton.jit
def _accumulate(
    total: tl.tensor, x: tl.tensor, x_scale: tl.tensor, weights: tl.tensor, scale: tl.tensor, SWAPPED: tl.constexpr
) -> tl.tensor:
    """FP8 tensor cores accumulate with few bits, so each group's result is scaled into a float32 total of its own."""
    weights = upcast(weights, x.dtype)
    left, right = weights if SWAPPED else x, x if SWAPPED else weights
    if scale is None:
        return tl.dot(left, right.T, total, input_precision="ieee")
    else:
        if len(scale.shape) > 0:
            scale = tl.expand_dims(scale, 1 if SWAPPED else 0)
        if x_scale is not None:
            scale *= tl.expand_dims(x_scale, 0 if SWAPPED else 1)
        return total + tl.dot(left, right.T, input_precision="ieee") * scale


@triton.jit
def _assigned_pairs(
    assignment: tl.tuple, tile: tl.tensor, tokens: tl.tensor, experts: tl.tensor,
    EXPERT_SPAN: tl.constexpr, TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The held experts' tiles are laid end to end. Returns this one's place (-1 past the end), pairs and mask."""
    every = tl.arange(0, EXPERT_SPAN)
    counts = tl.load(assignment.counts + every * COUNT_STRIDE, every < experts, other=0)
    held = tl.load(assignment.held + every, every < experts, other=-1) >= 0
    expert, first_tile = find_owner(tl.where(held, tl.cdiv(counts, TOKENS), 0), tile)
    index = (tile - first_tile) * TOKENS + tl.arange(0, TOKENS)
    real = index < tl.load(assignment.counts + expert * COUNT_STRIDE, expert < experts, other=0)
    pairs = tl.load(assignment.pairs + expert * tokens + index, real, other=0)
    return tl.load(assignment.held + expert, expert < experts, other=-1), pairs, real


@triton.jit
def count_chosen(counts: tl.tensor, usage: tl.tensor, ROUTED: tl.constexpr, EXPERT_SPAN: tl.constexpr) -> None:
    """Add a routing to Router.usage, and clear its counts."""
    expert = tl.arange(0, EXPERT_SPAN)
    distinct = tl.sum((tl.load(counts + expert * COUNT_STRIDE, expert < ROUTED, other=0) > 0).to(tl.int32))
    tl.atomic_add(usage, distinct.to(tl.int64), sem="relaxed")
    tl.atomic_add(usage + 1, (distinct > 0).to(tl.int64), sem="relaxed")
    tl.debug_barrier()
    tl.store(counts + expert * COUNT_STRIDE, 0)
