"""Gated DeltaNet for many decodes, and for verifying drafts, in two launches.

`_prepare` does all that needs no matrix, for every token at once. That leaves `_advance` few registers, so that an SM
has several programs' state in flight.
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
    convolve_window,
    log_decay,
    matrix_rows,
    narrow_to,
    store_snapshot,
    window_at,
)
from shardline.kernels.layouts import Batch, GdnWeights, Norm, StateCache
from shardline.kernels.runtime.launcher import (
    Launcher,
    arrives_last,
    await_inputs,
    ceil_div,
    launch_dependents,
    power_of_two,
)

_L2_EPS = tl.constexpr(reference.L2_EPS)
_GATE_TOKENS, _GATE_ROWS = tl.constexpr(16), tl.constexpr(32)  # A tile of the gates' split-K GEMM.
_MIXED_STEP_PROGRAMS = 16  # For each tile. A graph for mixed steps has hundreds of entries, which are mostly padding.
_VALUES = 32  # The columns of a head's matrix that one program takes.


class _Prepared(NamedTuple):
    """For each entry, in float32."""

    mixed: Tensor  # [channels]: after the convolution and the L2 norms.
    overlaps: Tensor  # [key heads]: query times key.
    gates: Tensor  # [b, a and the squares that x's norm needs, splits]: partial sums.
    results: Tensor  # [values]: before the gated norm.


def decode_batch(
    gpu: Launcher, shape: PagedShape, qkvz: Tensor, x: Tensor, norm: Norm | None, batch: Batch, states: States,
    cache: StateCache, weights: GdnWeights, out: Tensor,
) -> None:  # fmt: skip
    """Fills `out` for the entries of one token. A batch that verifies is recorded, and leaves the state as it was."""
    count, hidden, heads = len(batch.context_lens), x.shape[1], shape.value_heads
    share, values = 256 if x.itemsize == 2 else 64, min(_VALUES, shape.value_dim)
    splits = ceil_div(hidden, share)
    widths = shape.channels, shape.key_heads, (2 * heads + 1) * splits, shape.values
    prepared = _Prepared(*(qkvz.new_empty(count, width, dtype=torch.float32) for width in widths))
    common = (
        qkvz, qkvz.stride(0), batch.entries, batch.context_lens, count, states, cache.first_row,
        cache.records if batch.width > 1 else None, cache.records.stride(0), prepared,
    )  # fmt: skip
    constants = {"S": shape, "HIDDEN": hidden, "SPLITS": splits, "WIDTH": batch.width, "num_stages": 1}
    gate_programs = ceil_div(count, _GATE_TOKENS.value) * ceil_div(2 * heads, _GATE_ROWS.value) * splits
    gpu.launch(
        _prepare, (gate_programs + count * shape.key_heads,), *common, x, x.stride(0), norm and norm.weight, weights.ba,
        weights.conv, **constants, SHARE=share, GROUP=power_of_two(shape.group),
    )  # fmt: skip
    programs = min(count, _MIXED_STEP_PROGRAMS) if batch.max_chunks else count // batch.width
    gpu.launch(
        _advance, (shape.values // values, programs), *common, norm and norm.eps, weights.a_log, weights.dt_bias,
        *weights.norm, gpu.counters, out, **constants, SPLIT_SPAN=power_of_two(splits),
        PLACES=power_of_two(batch.width), VALUES=values, num_warps=2,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count", "first_row"])
def _prepare(
    qkvz: tl.tensor, stride: tl.tensor, entries: tl.tuple, context_lens: tl.tensor, count: tl.tensor, states: tl.tuple,
    first_row: tl.tensor, records: tl.tensor, record_stride: tl.tensor, prepared: tl.tuple, x: tl.tensor,
    x_stride: tl.tensor, norm_weight: tl.tensor, ba: tl.tensor, conv: tl.tensor, S: tl.constexpr, HIDDEN: tl.constexpr,
    SPLITS: tl.constexpr, WIDTH: tl.constexpr, SHARE: tl.constexpr, GROUP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs project the gates. Each of the others convolves an entry's key head and its value heads."""
    launch_dependents(PDL)
    program = tl.program_id(0) - (tl.num_programs(0) - count * S.key_heads)
    if program < 0:
        _project_gates(
            x, x_stride, norm_weight, ba, entries, context_lens, count, prepared.gates, S, HIDDEN, SPLITS, SHARE, PDL
        )
        return
    entry, key_head = program // S.key_heads, program % S.key_heads
    token, row = tl.load(entries.starts + entry).to(tl.int64), tl.load(entries.rows + entry)
    position, place = tl.load(context_lens + entry) - 1, entry % WIDTH
    if (position >= 0) & (tl.load(entries.starts + entry + 1) == token + 1):
        blocks, key = states.state_blocks + row * S.state_blocks, key_head * S.key_dim + tl.arange(0, S.key_dim)
        head = key_head * S.group + tl.minimum(tl.arange(0, GROUP), S.group - 1)
        channels = (key, S.keys + key, 2 * S.keys + head[:, None] * S.value_dim + tl.arange(0, S.value_dim)[None, :])
        windows: tl.tuple = ()
        for part in tl.static_range(3):
            windows += (convolve_window(conv, states.memory, blocks, first_row, position, place, channels[part], S),)
        await_inputs(PDL)

        inputs: tl.tuple = ()
        outputs: tl.tuple = ()
        for part in tl.static_range(3):
            taps, total = windows[part]
            at = qkvz + token * stride + channels[part]
            inputs += (tl.load(at).to(tl.float32),)
            for back in tl.static_range(1, min(WIDTH, len(taps))):
                total += taps[back] * tl.load(at - back * stride, back <= place, other=0.0).to(tl.float32)
            outputs += (activate(total + taps[0] * inputs[part], 1.0, "silu"),)
        q, k, v = outputs
        q_q, k_k, q_k = tl.reduce((q * q, k * k, q * k), 0, add_three)
        q_scale, k_scale = tl.rsqrt(q_q + _L2_EPS) * S.key_dim**-0.5, tl.rsqrt(k_k + _L2_EPS)
        outputs = (q * q_scale, k * k_scale, v)
        tl.store(prepared.overlaps + program, q_k * q_scale * k_scale)
        for part in tl.static_range(3):
            tl.store(prepared.mixed + entry * S.channels + channels[part], outputs[part])
            if records is None:
                tl.store(window_at(states.memory, blocks, first_row, position, channels[part], S), inputs[part])
            else:
                tl.store(records + token * record_stride + channels[part], inputs[part])
        if records is not None:
            tl.store(records + token * record_stride + S.channels + key, outputs[1])
    if program == 0:
        await_inputs(PDL)


@triton.jit
def _project_gates(
    x: tl.tensor, stride: tl.tensor, norm_weight: tl.tensor, ba: tl.tensor, entries: tl.tuple, context_lens: tl.tensor,
    count: tl.tensor, gates: tl.tensor, S: tl.constexpr, HIDDEN: tl.constexpr, SPLITS: tl.constexpr,
    SHARE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    split, tile = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS
    row_tiles, column = tl.cdiv(2 * S.value_heads, _GATE_ROWS), split * SHARE + tl.arange(0, SHARE)[None, :]
    entry = tile // row_tiles * _GATE_TOKENS + tl.arange(0, _GATE_TOKENS)
    gate = tile % row_tiles * _GATE_ROWS + tl.arange(0, _GATE_ROWS)
    live = tl.load(context_lens + entry, entry < count, other=0) > 0
    if tl.max(live.to(tl.int32)) > 0:
        token, inside = tl.load(entries.starts + entry, live, other=0).to(tl.int64), column < HIDDEN
        rows = tl.load(ba + gate[:, None] * HIDDEN + column, (gate[:, None] < 2 * S.value_heads) & inside, other=0.0)
        if norm_weight is not None:
            scales = tl.load(norm_weight + column, inside, other=0.0)
        await_inputs(PDL)
        inputs = tl.load(x + token[:, None] * stride + column, live[:, None] & inside, other=0.0)
        at = gates + entry * (2 * S.value_heads + 1) * SPLITS + split
        if norm_weight is not None:
            wide = inputs.to(tl.float32)
            inputs = narrow_to(wide * scales, inputs.dtype)
            tl.store(at + 2 * S.value_heads * SPLITS, tl.sum(wide * wide, 1), live & (tile % row_tiles == 0))
        sums = tl.dot(inputs, rows.T, input_precision="ieee")
        tl.store(at[:, None] + gate[None, :] * SPLITS, sums, live[:, None] & (gate[None, :] < 2 * S.value_heads))


@triton.jit(do_not_specialize=["count", "first_row"])
def _advance(
    qkvz: tl.tensor, stride: tl.tensor, entries: tl.tuple, context_lens: tl.tensor, count: tl.tensor, states: tl.tuple,
    first_row: tl.tensor, records: tl.tensor, record_stride: tl.tensor, prepared: tl.tuple, eps: tl.tensor,
    a_log: tl.tensor, dt_bias: tl.tensor, out_weight: tl.tensor, out_eps: tl.tensor, counters: tl.tensor,
    out: tl.tensor, S: tl.constexpr, HIDDEN: tl.constexpr, SPLITS: tl.constexpr, WIDTH: tl.constexpr,
    SPLIT_SPAN: tl.constexpr, PLACES: tl.constexpr, VALUES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Takes WIDTH entries in a row through some columns of a head's matrix. The head's last program takes the norm."""
    launch_dependents(PDL)
    tiles: tl.constexpr = S.value_dim // VALUES
    head, entry = tl.program_id(0) // tiles, tl.program_id(1) * WIDTH
    end = tl.load(entries.starts + count)
    while tl.load(entries.starts + tl.minimum(entry, count)) < end:  # Padding has no tokens.
        first, row = tl.load(entries.starts + entry).to(tl.int64), tl.load(entries.rows + entry)
        position = tl.load(context_lens + entry) - 1
        if (position >= 0) & (tl.load(entries.starts + entry + 1) == first + 1):
            value = tl.program_id(0) % tiles * VALUES + tl.arange(0, VALUES)
            column, blocks = head * S.value_dim + value, states.state_blocks + row * S.state_blocks
            matrix_at = matrix_rows(states.memory, blocks, first_row, head, S)[:, None] + value[None, :]
            matrix = tl.load(matrix_at, position > 0, other=0.0, eviction_policy="evict_first")
            rate, bias, snapshot_at = tl.load(a_log + head), tl.load(dt_bias + head), tl.load(states.snapshot_at + row)
            places = 1
            for place in tl.static_range(1, WIDTH):
                places += (tl.load(context_lens + entry + place) > 0).to(tl.int32)
            await_inputs(PDL)

            # No load may pass a store, so all come first. Unused places repeat the last that is used.
            tokens: tl.tuple = ()
            for place in tl.static_range(WIDTH):
                own = entry + tl.minimum(place, places - 1)
                tokens += (_load_prepared(prepared, own, head, column, eps, rate, bias, S, HIDDEN, SPLITS, SPLIT_SPAN),)
            for place in tl.static_range(WIDTH):
                q, k, v, q_k, strength, decay = tokens[place]
                # The old matrix is read with the query too, so that both reductions share their barriers.
                by_q, by_k = tl.split(tl.sum(tl.join(matrix * q[:, None], matrix * k[:, None]), 0))
                update = strength * (v - decay * by_k)
                tl.store(prepared.results + (entry + place) * S.values + column, decay * by_q + q_k * update)
                matrix = decay * matrix + k[:, None] * update[None, :]
                if records is not None:
                    record = records + (first + place) * record_stride + S.channels + S.keys
                    tl.store(record + column, update)
                    tl.store(record + S.values + head, decay)

            # Before the matrix is stored, or the arrival would wait for that too.
            is_last = arrives_last(counters + entry * S.value_heads + head, tiles)
            if records is None:
                tl.store(matrix_at, matrix)
                if position + 1 == snapshot_at:
                    store_snapshot(states, row, first_row, head, value, matrix, qkvz + first * stride, position, S)
            if is_last:
                index, whole = tl.arange(0, PLACES)[:, None], tl.arange(0, S.value_dim)[None, :]
                at, live = head * S.value_dim + whole, index < places
                result = tl.load(prepared.results + (entry + index) * S.values + at, live, 0.0, cache_modifier=".cg")
                z = tl.load(qkvz + (first + index) * stride + S.channels + at, live, other=0.0).to(tl.float32)
                scales = tl.load(out_weight + whole).to(tl.float32)
                result *= tl.rsqrt(tl.sum(result * result, 1, keep_dims=True) / S.value_dim + out_eps) * scales
                tl.store(out + (first + index) * S.values + at, activate(z, result, "silu"), live)
        entry += tl.num_programs(1) * WIDTH
    if tl.program_id(0) + tl.program_id(1) == 0:
        await_inputs(PDL)


@triton.jit
def _load_prepared(
    prepared: tl.tuple, entry: tl.tensor, head: tl.tensor, column: tl.tensor, eps: tl.tensor, rate: tl.tensor,
    bias: tl.tensor, S: tl.constexpr, HIDDEN: tl.constexpr, SPLITS: tl.constexpr, SPLIT_SPAN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The query, the key, the values at `column`, query times key, the update's strength, and the decay."""
    mixed, split = prepared.mixed + entry * S.channels, tl.arange(0, SPLIT_SPAN)
    query_at = mixed + head // S.group * S.key_dim + tl.arange(0, S.key_dim)
    q, k, v = tl.load(query_at), tl.load(query_at + S.keys), tl.load(mixed + 2 * S.keys + column)
    q_k = tl.load(prepared.overlaps + entry * S.key_heads + head // S.group)
    partials, inside = prepared.gates + entry * (2 * S.value_heads + 1) * SPLITS + split, split < SPLITS
    b = tl.load(partials + head * SPLITS, inside, other=0.0)
    a = tl.load(partials + (S.value_heads + head) * SPLITS, inside, other=0.0)
    squares = tl.load(partials + 2 * S.value_heads * SPLITS, inside & (eps is not None), other=0.0)
    b, a, squares = tl.reduce((b, a, squares), 0, add_three)
    scale = 1.0 if eps is None else tl.rsqrt(squares / HIDDEN + eps)
    return q, k, v, q_k, tl.sigmoid(b * scale), tl.exp(log_decay(a * scale, rate, bias))
