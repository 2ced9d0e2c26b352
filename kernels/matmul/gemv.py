"""The Triton GEMV, for steps of one to four tokens, which are bound by reading the weights.

It fuses the norm and the activation, dequantises in registers, and starts to read its weights while the kernel
before it still runs. Tokens that choose the same expert each read it, but at the same moment, so L2 serves them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.elementwise.activation import activate
from shardline.kernels.elementwise.rms_norm import add_residual, plan_residual
from shardline.kernels.formats import Fp8Matrix, Matrix, W4Matrix
from shardline.kernels.layouts import Norm, Router
from shardline.kernels.matmul import MATMUL
from shardline.kernels.matmul.gemm import count_chosen
from shardline.kernels.matmul.shapes import Matmul
from shardline.kernels.quant.fp8 import scales_of, upcast
from shardline.kernels.quant.w4 import dot_runs, scale_offset, w4_tensors
from shardline.kernels.runtime.launcher import Launcher, await_inputs, ceil_div, power_of_two

# A tile's axes are runs, rows and the run itself. Triton must deal the runs out to threads, each of which then keeps
# all the rows; of two equally contiguous axes it deals out the first up to 3.6, and the last since.
_RUNS_AXIS = tl.constexpr(0 if triton.__version__.startswith("3.6.") else 1)


def gemv(
    gpu: Launcher, matmul: Matmul, x: Tensor, residual: Tensor | None, norm: Norm | None, matrix: Matrix,
    places: Tensor | None = None, weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns (output, summed). With experts, `places` and `weights` are from routing, and each place gets a row."""
    assert x.stride(1) == 1 and matrix.values.is_contiguous()
    tiles, choices = gpu.dispatcher.resolve(MATMUL, matmul).tiles, 1 if places is None else places.shape[1]
    dtype = torch.float32 if matmul.role == "router" else x.dtype
    out = x.new_empty((len(x) * choices, matmul.outputs), dtype=dtype)
    added, summed = plan_residual(x, residual, norm)
    assert added is None or x.is_contiguous()
    # Several tokens may choose the same expert, so their programs are neighbours. One token's take expert after expert.
    pairs = len(out) if places is not None and len(x) > 1 else 1
    gpu.launch(
        _gemv, (ceil_div(matmul.outputs, tiles.outputs) * pairs, choices if pairs == 1 else 1), x, added,
        *(norm or (None, 0.0)), summed, gpu.loadable(matrix.values), scales_of(matrix), *w4_tensors(matrix),
        matrix.bias, places, weights, out, GATED=matmul.gated, ROWS=tiles.outputs, TOKENS=len(x), CHOICES=choices,
        PAIRS=pairs, STRIDE=x.stride(0) if len(x) > 1 else 0, ACTIVATION=matmul.activation,
        **_constants(gpu, matmul, matrix),
    )  # fmt: skip
    return out, summed


def gemv_experts_down(
    gpu: Launcher, matmul: Matmul, hidden: Tensor, matrix: Matrix, places: Tensor, weights: Tensor, router: Router
) -> Tensor:
    """hidden: [tokens * choices, inputs], already weighted. Returns the sums over the choices, [tokens, outputs]."""
    (tokens, choices), rows = places.shape, gpu.dispatcher.resolve(MATMUL, matmul).tiles.outputs
    out = hidden.new_empty(tokens, matmul.outputs)
    gpu.launch(
        _gemv_experts_down, (1 + tokens * ceil_div(matmul.outputs, rows),), hidden, gpu.loadable(matrix.values),
        scales_of(matrix), *w4_tensors(matrix), matrix.bias, None if matrix.bias is None else weights, places, out,
        gpu.expert_counts, router.usage, TOKENS=tokens, CHOICES=choices, CHOICE_SPAN=power_of_two(choices), ROWS=rows,
        ROUTED=len(router.weight), EXPERT_SPAN=power_of_two(len(router.held)), **_constants(gpu, matmul, matrix),
    )  # fmt: skip
    return out


def _constants(gpu: Launcher, matmul: Matmul, matrix: Matrix) -> dict[str, object]:
    tiles = gpu.dispatcher.resolve(MATMUL, matmul).tiles
    block, strides = (1, 128), (0, 0)
    if isinstance(matrix, Fp8Matrix):
        block, strides = (matrix.block_rows, matrix.block_columns), (matrix.scales.stride(-2), matrix.scales.stride(-1))
    if isinstance(matrix, W4Matrix):
        block, strides = (1, matrix.group), (1, matrix.outputs)
    return {
        "OUTPUTS": matmul.outputs, "INPUTS": matmul.inputs,
        "SPAN": max(32 if matmul.is_w4 else 8, min(tiles.inputs, power_of_two(matmul.inputs))),
        "BLOCK_ROWS": block[0], "BLOCK_COLUMNS": block[1], "ROW_STRIDE": strides[0], "COLUMN_STRIDE": strides[1],
        "num_warps": tiles.warps, "num_stages": 1,
    }  # fmt: skip


@triton.jit
def _gemv(
    x: tl.tensor, residual: tl.tensor, norm_weight: tl.tensor, eps: tl.tensor, summed: tl.tensor, values: tl.tensor,
    scales: tl.tensor, zeros: tl.tensor, row_scales: tl.tensor, bias: tl.tensor, places: tl.tensor, weights: tl.tensor,
    out: tl.tensor, GATED: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, CHOICES: tl.constexpr,
    PAIRS: tl.constexpr, STRIDE: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SPAN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, ROW_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a few rows for all the tokens, or for one token's choice of an expert."""
    TOGETHER: tl.constexpr = TOKENS if places is None else 1
    first, pair = tl.program_id(0) // PAIRS * ROWS, tl.program_id(0) % PAIRS
    if PAIRS < CHOICES:
        pair = tl.program_id(1)
    output = first + tl.arange(0, ROWS)
    row = tl.minimum(output, OUTPUTS - 1)
    if GATED:
        index = tl.arange(0, 2 * ROWS)
        row = tl.minimum(first + index // 2, OUTPUTS - 1) + index % 2 * OUTPUTS
    if places is not None:
        await_inputs(PDL, THEN_LAUNCH=True)  # The down projection may read the routing as soon as it starts.
        place = tl.load(places + pair)
        if place < 0:
            return
        row += place * 2 * OUTPUTS
        weight = tl.load(weights + pair)
    results = _dot_rows(
        x + pair // CHOICES * STRIDE, residual, norm_weight, eps, summed, values, scales, zeros, row_scales, row, None,
        TOGETHER, STRIDE, INPUTS, SPAN, BLOCK_ROWS, BLOCK_COLUMNS, ROW_STRIDE, COLUMN_STRIDE, PDL and places is None,
    )  # fmt: skip
    for token in tl.static_range(TOGETHER):
        result = results[token]
        if bias is not None:
            result += tl.load(bias + row).to(tl.float32)
        if GATED:
            gate, up = tl.split(tl.reshape(result, (ROWS, 2)))
            result = activate(gate, up, ACTIVATION)
        if places is not None:
            result *= weight
        tl.store(out + (pair + token) * OUTPUTS + output, result, output < OUTPUTS)


@triton.jit
def _gemv_experts_down(
    hidden: tl.tensor, values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, row_scales: tl.tensor, bias: tl.tensor,
    weights: tl.tensor, places: tl.tensor, out: tl.tensor, counts: tl.tensor, usage: tl.tensor, TOKENS: tl.constexpr,
    CHOICES: tl.constexpr, CHOICE_SPAN: tl.constexpr, ROWS: tl.constexpr, ROUTED: tl.constexpr,
    EXPERT_SPAN: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SPAN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, ROW_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes the same few outputs of all one token's experts, so it can also sum them.

    Program 0 only updates the usage counters: all run in one wave, which is as slow as its slowest program.
    """
    first, token = (tl.program_id(0) - 1) // TOKENS * ROWS, (tl.program_id(0) - 1) % TOKENS
    index = tl.arange(0, ROWS * CHOICE_SPAN)
    pair = token * CHOICES + index % CHOICE_SPAN
    await_inputs(PDL)
    if tl.program_id(0) == 0:
        count_chosen(counts, usage, ROUTED, EXPERT_SPAN)
        return
    place = tl.load(places + pair, index % CHOICE_SPAN < CHOICES, other=-1)
    row = place * OUTPUTS + tl.minimum(first + index // CHOICE_SPAN, OUTPUTS - 1)
    result = _dot_rows(
        hidden + _along_rows(pair) * INPUTS, None, None, 0.0, None, values, scales, zeros, row_scales, row, place >= 0,
        1, 0, INPUTS, SPAN, BLOCK_ROWS, BLOCK_COLUMNS, ROW_STRIDE, COLUMN_STRIDE, False,
    )[0]  # fmt: skip
    if bias is not None:
        result += tl.load(bias + row, place >= 0, other=0.0) * tl.load(weights + pair, place >= 0, other=0.0)
    output = first + tl.arange(0, ROWS)
    tl.store(out + token * OUTPUTS + output, tl.sum(tl.reshape(result, (ROWS, CHOICE_SPAN)), 1), output < OUTPUTS)


@triton.jit
def _dot_rows(
    x: tl.tensor, residual: tl.tensor, norm_weight: tl.tensor, eps: tl.tensor, summed: tl.tensor, values: tl.tensor,
    scales: tl.tensor, zeros: tl.tensor, row_scales: tl.tensor, row: tl.tensor, live: tl.tensor, TOKENS: tl.constexpr,
    STRIDE: tl.constexpr, INPUTS: tl.constexpr, SPAN: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, ROW_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr, PDL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Some rows of the matrix times each token of x. A norm's scale is one number, so it can wait until the end."""
    W4: tl.constexpr = values.dtype.element_ty == tl.int32
    RUN: tl.constexpr = 32 if W4 else 8  # Inputs that one thread loads together.
    run = tl.expand_dims(tl.arange(0, SPAN // RUN), 1 - _RUNS_AXIS)[:, :, None] * RUN
    column = run + tl.arange(0, 8)[None, None, :]
    row_scale = None if row_scales is None else tl.load(row_scales + row, True if live is None else live, other=0.0)
    row = _along_rows(row).to(tl.int64)
    wanted = True if live is None else _along_rows(live)
    if W4:
        weights, first = values + row * (INPUTS // 8) + (run // 32 * 4 + tl.arange(0, 4)[None, None, :]), run
    else:
        weights, first = values + row * INPUTS + column, column
    # Each weight is read once a step; it should not push activations out of the cache.
    tile = tl.load(weights, wanted & (first < INPUTS), other=0.0, eviction_policy="evict_first")
    await_inputs(PDL)

    sums: tl.tuple = ()  # For each token: its products, and its squares.
    for _ in tl.static_range(TOKENS):
        sums += ((tl.zeros((tile.shape[0], tile.shape[1], 1), tl.float32), tl.zeros(run.shape, tl.float32)),)
    if W4:  # Not unrolled: a step is thousands of instructions.
        first_scale = scale_offset(row.to(tl.int32), COLUMN_STRIDE, INPUTS, BLOCK_COLUMNS)
        for begin in range(0, INPUTS, SPAN):
            words, has_run = tile, wanted & (begin + run < INPUTS)
            ahead = wanted & (begin + SPAN + run < INPUTS)
            tile = tl.load(weights + (begin + SPAN) // 32 * 4, ahead, other=0, eviction_policy="evict_first")
            scale_at = first_scale + (begin + run) // BLOCK_COLUMNS * COLUMN_STRIDE
            sums = _add_w4(
                sums, x, residual, norm_weight, summed, begin + column, has_run, words, scales, zeros, scale_at, STRIDE,
                INPUTS, BLOCK_COLUMNS, COLUMN_STRIDE,
            )  # fmt: skip
    else:
        for start in tl.static_range(0, INPUTS, SPAN):
            current = tile
            if start + SPAN < INPUTS:
                ahead = wanted & (start + SPAN + column < INPUTS)
                tile = tl.load(weights + start + SPAN, ahead, other=0.0, eviction_policy="evict_first")
            inside = wanted & (start + column < INPUTS)
            earlier, sums = sums, ()
            for token in tl.static_range(TOKENS):
                products, squares = earlier[token]
                vector, squares = _load_inputs(
                    x, residual, norm_weight, summed, token * STRIDE, start + column, inside, squares, INPUTS
                )
                partial = tl.sum(upcast(current, tl.float32) * vector, 2, keep_dims=True)
                if scales is not None and token == 0:  # No sooner: the registers would cost programs their one wave.
                    at = row // BLOCK_ROWS * ROW_STRIDE + (start + run) // BLOCK_COLUMNS * COLUMN_STRIDE
                    scale = tl.load(scales + at, wanted & (start + run < INPUTS), other=0.0)
                sums += ((products + (partial if scales is None else partial * scale), squares),)

    results: tl.tuple = ()
    for token in tl.static_range(TOKENS):
        products, squares = sums[token]
        result = tl.sum(tl.sum(products, 2), _RUNS_AXIS)
        if norm_weight is not None:
            result *= tl.rsqrt(tl.sum(tl.sum(squares, 2), _RUNS_AXIS) / INPUTS + eps)
        results += (result if row_scale is None else result * row_scale,)
    return results


@triton.jit
def _add_w4(
    earlier: tl.tuple, x: tl.tensor, residual: tl.tensor, norm_weight: tl.tensor, summed: tl.tensor, column: tl.tensor,
    inside: tl.tensor, words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, scale_at: tl.tensor, STRIDE: tl.constexpr,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    sums: tl.tuple = ()
    for token in tl.static_range(len(earlier)):
        products, squares = earlier[token]
        pieces: tl.tuple = ()
        for piece in tl.static_range(0, 32, 8):
            vector, squares = _load_inputs(
                x, residual, norm_weight, summed, token * STRIDE, piece + column, inside, squares, INPUTS
            )
            pieces += (vector,)
        sums += ((products + dot_runs(words, pieces, scales, zeros, scale_at, inside, ROWS, GROUP), squares),)
    return sums


@triton.jit
def _load_inputs(
    x: tl.tensor, residual: tl.tensor, norm_weight: tl.tensor, summed: tl.tensor, first: tl.tensor, column: tl.tensor,
    inside: tl.tensor, squares: tl.tensor, INPUTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A token's columns, with the residual added and times the norm's weight. Their squares join `squares`."""
    vector = add_residual(x, residual, first + column, inside, 1, INPUTS)
    if residual is not None:
        tl.store(summed + first + column, vector, inside & (tl.program_id(0) == 0))
    if norm_weight is not None:
        squares += tl.sum(vector * vector, 2, keep_dims=True)
        vector *= tl.load(norm_weight + column, inside, other=0.0).to(tl.float32)
    return vector, squares


@triton.jit
def _along_rows(vector: tl.tensor) -> tl.tensor:
    return tl.expand_dims(vector, _RUNS_AXIS)[:, :, None]
