"""Gated DeltaNet for prompt chunks, on tensor cores, a tile of tokens at a time.

Let g be the sum of the log decays from a tile's start, D[i, j] = exp(g[i] - g[j]) for j <= i, and S the state before
the tile. With A the part of diag(beta) (D * K K^T) below the diagonal, the tile's updates, outputs and next state are

    U = (I + A)^-1 diag(beta) (V - diag(exp g) K S)
    O = diag(exp g) Q S + (D * Q K^T) U
    S' = exp(g[last]) S + K^T diag(exp(g[last] - g)) U

Only `_scan` goes from tile to tile. An entry's tiles start anew at its snapshot, so that the state there is whole.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.elementwise.activation import activate
from shardline.kernels.gdn import reference
from shardline.kernels.gdn.state import (
    PagedShape,
    States,
    add_three,
    log_decay,
    matrix_rows,
    narrow_to,
    store_window,
    window_at,
)
from shardline.kernels.layouts import Batch, GdnWeights, Norm
from shardline.kernels.platform import Platform
from shardline.kernels.runtime.launcher import Launcher, await_inputs, ceil_div, find_owner, power_of_two

_L2_EPS = tl.constexpr(reference.L2_EPS)
_TILE_FIELDS = tl.constexpr(5)  # See _read_tile.
_SCANS_AT_ONCE = 4  # Entries. A program that finds none still takes an SM's shared memory for a moment.


class PrefillTiles(NamedTuple):
    tokens: int = 64
    scan_values: int = 64  # The columns of a head's matrix that one program of the scan takes.
    scan_warps: int = 4
    scan_stages: int = 3
    solve_warps: int = 4
    conv_tokens: int = 32
    conv_warps: int = 4
    gate_splits: int = 4  # Split-K: a short prompt has few tiles.
    gate_stages: int = 3


def prefill_tiles(platform: Platform, itemsize: int) -> PrefillTiles:
    if itemsize == 4:
        return PrefillTiles(16, 32, scan_stages=1, conv_tokens=16, gate_stages=1)
    if platform.vendor == "amd":  # Triton 3.8 fails to pipeline the loads of small vectors there.
        return PrefillTiles(scan_stages=1, gate_stages=1)
    # Only Hopper's MMA takes an operand straight from shared memory. Elsewhere, tiles of 64 overflow the registers.
    return PrefillTiles() if platform.is_hopper else PrefillTiles(32)


def prefill(
    gpu: Launcher, shape: PagedShape, qkvz: Tensor, x: Tensor, norm: Norm | None, batch: Batch, states: States,
    first_row: int, weights: GdnWeights, out: Tensor,
) -> None:  # fmt: skip
    """Fills `out` for the entries of several tokens."""
    sizes, tokens, heads = prefill_tiles(gpu.platform, qkvz.itemsize), len(qkvz), shape.value_heads
    most_tiles, hidden, stride = tokens // sizes.tokens + 2 * batch.max_chunks, x.shape[1], qkvz.stride(0)
    padded = ceil_div(tokens, 16) * 16  # So that a stride has the same alignment in every step.
    tiles = batch.context_lens.new_empty(most_tiles, _TILE_FIELDS.value)
    gates = qkvz.new_empty((sizes.gate_splits, 2 * heads + 1, padded), dtype=torch.float32)
    decays = qkvz.new_empty((heads, padded, 2), dtype=torch.float32)
    mixed, solved = qkvz.new_empty(tokens, shape.channels), qkvz.new_empty(tokens, heads, 2, sizes.tokens)
    entries, constants = (
        (batch.entries, batch.context_lens, len(batch.context_lens)),
        {"S": shape, "TILE": sizes.tokens},
    )
    entry_span, scan_values = power_of_two(len(states.snapshot_at)), min(sizes.scan_values, shape.value_dim)
    gpu.launch(
        _gates, (most_tiles, sizes.gate_splits), x, x.stride(0), norm and norm.weight, weights.ba, *entries,
        states.snapshot_at, tiles, gates, padded, **constants, ENTRY_SPAN=entry_span, HIDDEN=hidden,
        SHARE=ceil_div(hidden, 64 * sizes.gate_splits) * 64, GATE_SPAN=max(16, power_of_two(2 * heads)),
        num_stages=sizes.gate_stages,
    )  # fmt: skip
    pieces = (ceil_div(shape.channels, shape.key_dim) * (sizes.tokens // sizes.conv_tokens), most_tiles)
    gpu.launch(
        _convolve_tile, pieces, qkvz, stride, weights.conv, tiles, states, first_row, mixed, **constants,
        ROWS=sizes.conv_tokens, num_warps=sizes.conv_warps,
    )  # fmt: skip
    gpu.launch(
        _solve, (heads, most_tiles), mixed, gates, norm and norm.eps, weights.a_log, weights.dt_bias, tiles, solved,
        decays, padded, **constants, HIDDEN=hidden, SPLITS=sizes.gate_splits, LEVELS=sizes.tokens.bit_length() - 1,
        num_warps=sizes.solve_warps, num_stages=1,
    )  # fmt: skip
    gpu.launch(
        _scan, (shape.values // scan_values, min(batch.max_chunks, _SCANS_AT_ONCE)), qkvz, stride, mixed, solved,
        decays, padded, *entries, states, first_row, out, **constants, ENTRY_SPAN=entry_span, VALUES=scan_values,
        STAGES=sizes.scan_stages, num_warps=sizes.scan_warps, num_stages=1,
    )  # fmt: skip
    gpu.launch(_gated_norm, (heads, most_tiles), out, qkvz, stride, *weights.norm, tiles, **constants, num_warps=8)


@triton.jit
def _read_chunks(
    entries: tl.tuple, context_lens: tl.tensor, snapshot_at: tl.tensor, entry: tl.tensor, count: tl.tensor
) -> tl.tuple:
    """Each entry's first token, tokens (0 if it is no chunk), position, row, and tokens up to its snapshot (or 0)."""
    listed = entry < count
    first, row = tl.load(entries.starts + entry, listed, other=0), tl.load(entries.rows + entry, listed, other=0)
    tokens = tl.load(entries.starts + entry + 1, listed, other=0) - first
    context = tl.load(context_lens + entry, listed, other=0)
    tokens = tl.where((tokens > 1) & (context > 0), tokens, 0)
    cut = tl.load(snapshot_at + row) - (context - tokens)
    return first, tokens, context - tokens, row, tl.where((cut > 0) & (cut <= tokens), cut, 0)


@triton.jit
def _read_tile(tiles: tl.tensor, tile: tl.tensor) -> tl.tuple:
    """Its first token, tokens (none if it is spare), place in its entry, position, and row."""
    fields: tl.tuple = ()
    for field in tl.static_range(_TILE_FIELDS):
        fields += (tl.load(tiles + tile * _TILE_FIELDS + field),)
    return fields


@triton.jit(do_not_specialize=["count"])
def _gates(
    x: tl.tensor, stride: tl.tensor, norm_weight: tl.tensor, ba: tl.tensor, entries: tl.tuple, context_lens: tl.tensor,
    count: tl.tensor, snapshot_at: tl.tensor, tiles: tl.tensor, gates: tl.tensor, padded: tl.tensor, S: tl.constexpr,
    TILE: tl.constexpr, ENTRY_SPAN: tl.constexpr, HIDDEN: tl.constexpr, SHARE: tl.constexpr, GATE_SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Lists the tiles, and gives split-K partial sums of b, of a and of the squares that x's norm needs."""
    tile, split = tl.program_id(0), tl.program_id(1)
    _, sizes, _, _, cuts = _read_chunks(entries, context_lens, snapshot_at, tl.arange(0, ENTRY_SPAN), count)
    entry, first_tile = find_owner(tl.cdiv(cuts, TILE) + tl.cdiv(sizes - cuts, TILE), tile)
    first, size, position, row, cut = _read_chunks(entries, context_lens, snapshot_at, entry, count)
    place = (tile - first_tile) * TILE
    if place >= cut:
        place += cut - tl.cdiv(cut, TILE) * TILE
    tokens = tl.minimum(tl.where(place < cut, cut, size) - place, TILE)
    await_inputs(PDL)
    fields = (first + place, tokens, place, position + place, row)
    for field in tl.static_range(_TILE_FIELDS):
        tl.store(tiles + tile * _TILE_FIELDS + field, fields[field], split == 0)
    if tokens <= 0:
        return

    token, live, gate = first + place + tl.arange(0, TILE), tl.arange(0, TILE) < tokens, tl.arange(0, GATE_SPAN)
    sums, squares = tl.zeros((TILE, GATE_SPAN), tl.float32), tl.zeros((TILE, 64), tl.float32)
    for start in range(0, SHARE, 64):
        column = split * SHARE + start + tl.arange(0, 64)[None, :]
        inputs = tl.load(
            x + token[:, None].to(tl.int64) * stride + column, live[:, None] & (column < HIDDEN), other=0.0
        )
        if norm_weight is not None:
            wide = inputs.to(tl.float32)
            squares += wide * wide
            inputs = narrow_to(wide * tl.load(norm_weight + column, column < HIDDEN, other=0.0), inputs.dtype)
        rows = tl.load(
            ba + gate[:, None] * HIDDEN + column, (gate[:, None] < 2 * S.value_heads) & (column < HIDDEN), 0.0
        )
        sums = tl.dot(inputs, rows.T, sums, input_precision="ieee")
    gates += split * (2 * S.value_heads + 1) * padded
    tl.store(gates + gate[None, :] * padded + token[:, None], sums, live[:, None] & (gate[None, :] < 2 * S.value_heads))
    tl.store(gates + 2 * S.value_heads * padded + token, tl.sum(squares, 1), live)


@triton.jit(do_not_specialize=["first_row"])
def _convolve_tile(
    qkvz: tl.tensor, stride: tl.tensor, conv: tl.tensor, tiles: tl.tensor, states: tl.tuple, first_row: tl.tensor,
    mixed: tl.tensor, S: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The convolution and SiLU of one key width of channels, and the L2 norm if they are a query or a key."""
    head, skipped = tl.program_id(0) // (TILE // ROWS), tl.program_id(0) % (TILE // ROWS) * ROWS
    channel, index = head * S.key_dim + tl.arange(0, S.key_dim), skipped + tl.arange(0, ROWS)[:, None]
    await_inputs(PDL)
    first, tokens, place, position, row = _read_tile(tiles, tl.program_id(1))
    if tokens <= skipped:
        return
    inside, token = channel < S.channels, (first + index).to(tl.int64)
    live, total = (index < tokens) & inside[None, :], tl.zeros((ROWS, channel.shape[0]), tl.float32)
    for back in tl.static_range(tl.constexpr(S.taps)):
        inputs = tl.load(qkvz + (token - back) * stride + channel[None, :], live & (place + index >= back), other=0.0)
        weights = tl.load(conv + (S.taps - 1 - back) * S.channels + channel, inside, other=0.0)
        total += inputs.to(tl.float32) * weights.to(tl.float32)[None, :]
    # What the entry's first tokens take from the state's window.
    blocks, start = states.state_blocks + row * S.state_blocks, position - place
    for past in range(tl.maximum(position + skipped + 1 - S.taps, 0), start):
        kept = tl.load(window_at(states.memory, blocks, first_row, past, tl.minimum(channel, S.channels - 1), S))
        tap = past + S.taps - 1 - (position + index)
        total += kept[None, :] * tl.load(conv + tap * S.channels + channel[None, :], live & (tap >= 0), other=0.0)
    total = activate(total, 1.0, "silu")
    if head < 2 * S.key_heads:
        scale = tl.where(head < S.key_heads, S.key_dim**-0.5, 1.0)
        total *= scale * tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + _L2_EPS)
    tl.store(mixed + token * S.channels + channel[None, :], total, live)


@triton.jit
def _solve(
    mixed: tl.tensor, gates: tl.tensor, eps: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, tiles: tl.tensor,
    solved: tl.tensor, decays: tl.tensor, padded: tl.tensor, S: tl.constexpr, TILE: tl.constexpr, HIDDEN: tl.constexpr,
    SPLITS: tl.constexpr, LEVELS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`solved` gets a tile's (I + A)^-1 diag(beta) and D * Q K^T, and `decays` its exp(g) and exp(g[last] - g)."""
    head, index = tl.program_id(0), tl.arange(0, TILE)
    rate, bias = tl.load(a_log + head), tl.load(dt_bias + head)
    await_inputs(PDL)
    first, tokens, _, _, _ = _read_tile(tiles, tl.program_id(1))
    if tokens <= 0:
        return
    token, live, i, j = (first + index).to(tl.int64), index < tokens, index[:, None], index[None, :]
    queries = mixed + token[:, None] * S.channels + head // S.group * S.key_dim + tl.arange(0, S.key_dim)[None, :]
    q, k = tl.load(queries, live[:, None], other=0.0), tl.load(queries + S.keys, live[:, None], other=0.0)
    partials = gates + tl.arange(0, SPLITS)[:, None] * (2 * S.value_heads + 1) * padded + token[None, :]
    b = tl.load(partials + head * padded, live[None, :], other=0.0)
    a = tl.load(partials + (S.value_heads + head) * padded, live[None, :], other=0.0)
    squares = tl.load(partials + 2 * S.value_heads * padded, live[None, :], other=0.0)
    b, a, squares = tl.reduce((b, a, squares), 0, add_three)
    scale = 1.0 if eps is None else tl.rsqrt(squares / HIDDEN + eps)
    beta, steps = tl.sigmoid(b * scale), tl.where(live, log_decay(a * scale, rate, bias), 0.0)
    g = tl.cumsum(steps, 0)
    tl.store(decays + 2 * (head * padded + token), tl.exp(g), live)
    tl.store(decays + 2 * (head * padded + token) + 1, tl.exp(tl.min(g) - g), live)  # g only falls.
    between = tl.exp(tl.where(j <= i, g[:, None] - g[None, :], float("-inf")))
    solved += (token[:, None] * S.value_heads + head) * 2 * TILE + j
    tl.store(solved + TILE, tl.dot(q, k.T, input_precision="ieee") * between, live[:, None])

    # Block forward substitution: each level doubles the diagonal blocks that are inverted. A series in powers of A
    # would cancel badly where keys are alike. No entry here exceeds 1, so float16 serves bfloat16 models too.
    dtype: tl.constexpr = tl.float32 if q.dtype == tl.float32 else tl.float16
    lower = tl.where(j < i, tl.dot(k, k.T, input_precision="ieee") * between * beta[:, None], 0.0).to(dtype)
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0)).to(dtype)
    for level in range(1, LEVELS):
        joining = tl.where((i ^ j) >> level == 1, lower, 0.0).to(dtype)
        left = tl.dot(inverse, joining, input_precision="ieee").to(dtype)
        inverse -= tl.dot(left, inverse, input_precision="ieee").to(dtype)
    tl.store(solved, inverse * beta[None, :], live[:, None])


@triton.jit(do_not_specialize=["count", "first_row"])
def _scan(
    qkvz: tl.tensor, stride: tl.tensor, mixed: tl.tensor, solved: tl.tensor, decays: tl.tensor, padded: tl.tensor,
    entries: tl.tuple, context_lens: tl.tensor, count: tl.tensor, states: tl.tuple, first_row: tl.tensor,
    out: tl.tensor, S: tl.constexpr, TILE: tl.constexpr, ENTRY_SPAN: tl.constexpr, VALUES: tl.constexpr,
    STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Everything is transposed, so that each product is the next one's left operand and stays in registers."""
    head, index = tl.program_id(0) // (S.value_dim // VALUES), tl.arange(0, TILE)[:, None]
    value = tl.program_id(0) % (S.value_dim // VALUES) * VALUES + tl.arange(0, VALUES)
    # Offsets from a tile's first token.
    q_at = index * S.channels + head // S.group * S.key_dim + tl.arange(0, S.key_dim)[None, :]
    v_at = index * S.channels + 2 * S.keys + head * S.value_dim + value[None, :]
    out_at = index * S.values + head * S.value_dim + value[None, :]
    solved_at = (index * S.value_heads + head) * 2 * TILE + tl.arange(0, TILE)[None, :]
    decays_at = 2 * index + tl.arange(0, 2)[None, :]
    dtype: tl.constexpr = mixed.dtype.element_ty
    decays += 2 * head * padded
    sizes = _read_chunks(entries, context_lens, states.snapshot_at, tl.arange(0, ENTRY_SPAN), count)[1]
    is_chunk = (sizes > 0).to(tl.int32)
    await_inputs(PDL)
    for chunk in range(tl.program_id(1), tl.sum(is_chunk), tl.num_programs(1)):
        entry = find_owner(is_chunk, chunk)[0]
        first, size, position, row, cut = _read_chunks(entries, context_lens, states.snapshot_at, entry, count)
        blocks = states.state_blocks + row * S.state_blocks
        matrix_at = matrix_rows(states.memory, blocks, first_row, head, S)[None, :] + value[:, None]
        matrix = tl.load(matrix_at, position > 0, other=0.0)
        for is_last in range((cut == 0).to(tl.int32), 2):  # Up to the snapshot, if there is one, and then the rest.
            end = first + tl.where(is_last == 1, size, cut)
            for begin in tl.range(first + is_last * cut, end, TILE, num_stages=STAGES):
                token, live = begin + tl.zeros((), tl.int64), index < end - begin
                q = tl.load(mixed + token * S.channels + q_at, live, other=0.0)
                k = tl.load(mixed + token * S.channels + S.keys + q_at, live, other=0.0)
                v = tl.load(mixed + token * S.channels + v_at, live, other=0.0)
                inverse = tl.load(solved + token * S.value_heads * 2 * TILE + solved_at, live, other=0.0)
                scores = tl.load(solved + token * S.value_heads * 2 * TILE + TILE + solved_at, live, other=0.0)
                since_start, until_end = tl.split(tl.load(decays + 2 * token + decays_at, live, other=0.0))
                whole = tl.load(decays + 2 * (tl.minimum(begin + TILE, end) - 1))

                # V has a product of its own: as an addend, it would be prefetched into registers, which are full.
                narrow = matrix.to(dtype)
                recalled = tl.dot(narrow, k.T, input_precision="ieee") * -since_start[None, :]
                update = tl.dot(v.T, inverse.T, input_precision="ieee")
                update = tl.dot(recalled.to(dtype), inverse.T, update, input_precision="ieee")
                result = tl.dot(narrow, q.T, input_precision="ieee") * since_start[None, :]
                result = tl.dot(update.to(dtype), scores.T, result, input_precision="ieee")
                tl.store(out + token * S.values + out_at, result.to(dtype).T, live)
                matrix = tl.dot((update * until_end[None, :]).to(dtype), k, matrix * whole, input_precision="ieee")
            target = tl.where(is_last == 1, states.state_blocks, states.snapshot_blocks) + row * S.state_blocks
            tl.store(matrix_rows(states.memory, target, first_row, head, S)[None, :] + value[:, None], matrix)
            inputs = qkvz + first.to(tl.int64) * stride
            store_window(states.memory, blocks, target, first_row, inputs, stride, position, position + end - first, S)


@triton.jit
def _gated_norm(
    out: tl.tensor, qkvz: tl.tensor, stride: tl.tensor, weight: tl.tensor, eps: tl.tensor, tiles: tl.tensor,
    S: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    index, value = tl.arange(0, TILE)[:, None], tl.arange(0, S.value_dim)[None, :]
    column, scales = tl.program_id(0) * S.value_dim + value, tl.load(weight + value).to(tl.float32)
    await_inputs(PDL)
    first, tokens, _, _, _ = _read_tile(tiles, tl.program_id(1))
    if tokens <= 0:
        return
    token, live = (first + index).to(tl.int64), index < tokens
    result = tl.load(out + token * S.values + column, live, other=0.0).to(tl.float32)
    z = tl.load(qkvz + token * stride + S.channels + column, live, other=0.0).to(tl.float32)
    result *= tl.rsqrt(tl.sum(result * result, 1, keep_dims=True) / S.value_dim + eps) * scales
    tl.store(out + token * S.values + column, activate(z, result, "silu"), live)
