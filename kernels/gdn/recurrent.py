"""Gated DeltaNet a token at a time: a few decodes in one launch, and replaying the drafts that were accepted.

A program holds one value head's matrix in its registers, so the state crosses the memory bus once each way.
"""

import triton
import triton.language as tl
from torch import Tensor

from shardline.contracts import sampling
from shardline.kernels.elementwise.activation import activate
from shardline.kernels.gdn import GdnShape, reference
from shardline.kernels.gdn.batched import decode_batch
from shardline.kernels.gdn.chunked import prefill
from shardline.kernels.gdn.state import (
    add_three,
    convolve_window,
    locate_states,
    log_decay,
    matrix_rows,
    store_snapshot,
    store_window,
    window_at,
)
from shardline.kernels.layouts import Batch, Entries, GdnWeights, Norm, RowTable, StateCache
from shardline.kernels.runtime.launcher import Launcher, await_inputs, launch_dependents, power_of_two

_L2_EPS, _NOT_FINITE = tl.constexpr(reference.L2_EPS), tl.constexpr(sampling.NOT_FINITE)
_DECODE_REGISTERS = 128  # Two programs fit an SM then, or one and its neighbours' programs.
_CAPPED_GATE_BYTES = 8192  # Of a head's rows of `ba`, which wait in registers. More would spill under that cap.


def gated_delta_net(
    gpu: Launcher, shape: GdnShape, qkvz: Tensor, x: Tensor, norm: Norm | None, batch: Batch, cache: StateCache,
    weights: GdnWeights,
) -> Tensor:  # fmt: skip
    assert qkvz.stride(1) == x.stride(1) == 1
    out, (states, paged) = qkvz.new_empty(len(qkvz), shape.values), locate_states(shape, cache, batch)
    entries, hidden = len(batch.context_lens), x.shape[1]
    is_capped = (
        gpu.platform.vendor == "nvidia" and paged.whole_matrices and 2 * hidden * x.itemsize <= _CAPPED_GATE_BYTES
    )
    if batch.width > 1 or not _fits_one_wave(gpu, shape.value_heads * entries, is_capped):
        decode_batch(gpu, paged, qkvz, x, norm, batch, states, cache, weights, out)
    else:
        gpu.launch(
            _recur, (shape.value_heads, entries), qkvz, qkvz.stride(0), x, x.stride(0), *(norm or (None, 0.0)),
            *weights[:-1], *weights.norm, batch.entries, batch.context_lens, states, cache.first_row, out, S=paged,
            HIDDEN=hidden, SPAN=min(1024, power_of_two(hidden)), num_warps=8, num_stages=1,
            **({"maxnreg": _DECODE_REGISTERS} if is_capped else {}),
        )  # fmt: skip
    if batch.max_chunks:
        prefill(gpu, paged, qkvz, x, norm, batch, states, cache.first_row, weights, out)
    return out


def _fits_one_wave(gpu: Launcher, programs: int, is_capped: bool) -> bool:
    return programs <= gpu.platform.sms * (2 if is_capped else 1)


@triton.jit(do_not_specialize=["first_row"])
def _recur(
    qkvz: tl.tensor, stride: tl.tensor, x: tl.tensor, x_stride: tl.tensor, norm_weight: tl.tensor, eps: tl.tensor,
    ba: tl.tensor, conv: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, out_weight: tl.tensor, out_eps: tl.tensor,
    entries: tl.tuple, context_lens: tl.tensor, states: tl.tuple, first_row: tl.tensor, out: tl.tensor, S: tl.constexpr,
    HIDDEN: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Takes the entries of one token. Only an earlier pass wrote the state, so it is read before await_inputs."""
    launch_dependents(PDL)  # The output projection may start to read its weights.
    head, entry, key, value = tl.program_id(0), tl.program_id(1), tl.arange(0, S.key_dim), tl.arange(0, S.value_dim)
    both = tl.arange(0, 2 * S.key_dim)  # The query, then the key.
    qk_channel = both // S.key_dim * S.keys + head // S.group * S.key_dim + both % S.key_dim
    v_channel = 2 * S.keys + head * S.value_dim + value
    token, row = tl.load(entries.starts + entry).to(tl.int64), tl.load(entries.rows + entry)
    position = tl.load(context_lens + entry) - 1
    if (position >= 0) & (tl.load(entries.starts + entry + 1) == token + 1):
        blocks = states.state_blocks + row * S.state_blocks
        gate_rows = _load_gate_rows(ba + head * HIDDEN, S.value_heads * HIDDEN, HIDDEN, SPAN)
        matrix_at = matrix_rows(states.memory, blocks, first_row, head, S)[:, None] + value[None, :]
        matrix = tl.load(matrix_at, position > 0, other=0.0, eviction_policy="evict_first")
        qk_taps, qk = convolve_window(conv, states.memory, blocks, first_row, position, 0, qk_channel, S)
        v_taps, v = convolve_window(conv, states.memory, blocks, first_row, position, 0, v_channel, S)
        qk_slot = window_at(states.memory, blocks, first_row, position, qk_channel, S)
        v_slot = window_at(states.memory, blocks, first_row, position, v_channel, S)
        rate, bias, scales = tl.load(a_log + head), tl.load(dt_bias + head), tl.load(out_weight + value)
        snapshot_at, inputs = tl.load(states.snapshot_at + row), qkvz + token * stride
        await_inputs(PDL)

        qk_input, v_input = tl.load(inputs + qk_channel).to(tl.float32), tl.load(inputs + v_channel).to(tl.float32)
        z = tl.load(inputs + S.values + v_channel).to(tl.float32)
        b, a = _project_gates(x + token * x_stride, norm_weight, eps, gate_rows, HIDDEN, SPAN)
        qk, v = activate(qk + qk_taps[0] * qk_input, 1.0, "silu"), activate(v + v_taps[0] * v_input, 1.0, "silu")
        q, k = tl.split(tl.reshape(qk, (2, key.shape[0])).T)

        # The old matrix is read with the query too, so that both reductions share their barriers.
        by_q, by_k = tl.split(tl.sum(tl.join(matrix * q[:, None], matrix * k[:, None]), 0))
        q_q, k_k, q_k = tl.reduce((q * q, k * k, q * k), 0, add_three)
        q_scale, k_scale = tl.rsqrt(q_q + _L2_EPS) * S.key_dim**-0.5, tl.rsqrt(k_k + _L2_EPS)
        decay = tl.exp(log_decay(a, rate, bias))
        update = tl.sigmoid(b) * (v - decay * k_scale * by_k)
        result = q_scale * (decay * by_q + q_k * k_scale * update)
        result *= tl.rsqrt(tl.sum(result * result) / S.value_dim + out_eps) * scales.to(tl.float32)
        tl.store(out + token * S.values + head * S.value_dim + value, activate(z, result, "silu"))
        matrix = decay * matrix + (k * k_scale)[:, None] * update[None, :]
        tl.store(qk_slot, qk_input, head % S.group == 0)
        tl.store(v_slot, v_input)
        tl.store(matrix_at, matrix)
        if position + 1 == snapshot_at:
            store_snapshot(states, row, first_row, head, value, matrix, inputs, position, S)
    if head + entry == 0:
        await_inputs(PDL)


@triton.jit
def _load_gate_rows(b_row: tl.tensor, to_a: tl.constexpr, HIDDEN: tl.constexpr, SPAN: tl.constexpr) -> tl.tuple:
    """A head's rows of `ba`, in pieces of SPAN."""
    pieces: tl.tuple = ()
    for start in tl.static_range(0, HIDDEN, SPAN):
        column = start + tl.arange(0, SPAN)
        inside = column < HIDDEN
        pieces += ((tl.load(b_row + column, inside, other=0.0), tl.load(b_row + to_a + column, inside, other=0.0)),)
    return pieces


@triton.jit
def _project_gates(
    x: tl.tensor, norm_weight: tl.tensor, eps: tl.tensor, pieces: tl.tuple, HIDDEN: tl.constexpr, SPAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """b and a. A norm's scale is one number, so it can wait until the end."""
    b, a, squares = tl.zeros((SPAN,), tl.float32), tl.zeros((SPAN,), tl.float32), tl.zeros((SPAN,), tl.float32)
    for piece in tl.static_range(len(pieces)):
        column = piece * SPAN + tl.arange(0, SPAN)
        vector = tl.load(x + column, column < HIDDEN, other=0.0).to(tl.float32)
        if norm_weight is not None:
            squares += vector * vector
            vector *= tl.load(norm_weight + column, column < HIDDEN, other=0.0).to(tl.float32)
        b += vector * pieces[piece][0].to(tl.float32)
        a += vector * pieces[piece][1].to(tl.float32)
    b, a, squares = tl.reduce((b, a, squares), 0, add_three)
    scale = 1.0 if norm_weight is None else tl.rsqrt(squares / HIDDEN + eps)
    return b * scale, a * scale


def replay_gdn(
    gpu: Launcher, shape: GdnShape, cache: StateCache, layer_rows: int, table: RowTable, entries: Entries, drawn: Tensor
) -> None:
    assert drawn.is_contiguous()
    (states, paged), records, width = locate_states(shape, cache, table), cache.records, drawn.shape[1]
    gpu.launch(
        _replay, (shape.value_heads, len(drawn), len(records)), records, *records.stride()[:2], drawn, entries.rows,
        table.computed, states, cache.first_row, layer_rows, S=paged, WIDTH=width, PLACES=power_of_two(width),
        num_warps=8, num_stages=1,
    )  # fmt: skip


@triton.jit
def _replay(
    records: tl.tensor, layer_stride: tl.tensor, stride: tl.tensor, drawn: tl.tensor, rows: tl.tensor,
    computed: tl.tensor, states: tl.tuple, first_row: tl.tensor, layer_rows: tl.tensor, S: tl.constexpr,
    WIDTH: tl.constexpr, PLACES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    head, entry, layer = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    key, value, place = tl.arange(0, S.key_dim), tl.arange(0, S.value_dim), tl.arange(0, PLACES)
    await_inputs(PDL)
    row, draws = tl.load(rows + entry), tl.load(drawn + entry * WIDTH + tl.minimum(place, WIDTH - 1))
    count = tl.sum(((place < WIDTH) & ((draws >= 0) | (draws == _NOT_FINITE))).to(tl.int32))
    if count == 0:
        return
    end, blocks = tl.load(computed + row), states.state_blocks + row * S.state_blocks
    first_row += layer * layer_rows
    records += layer.to(tl.int64) * layer_stride + entry * WIDTH * stride
    matrix_at = matrix_rows(states.memory, blocks, first_row, head, S)[:, None] + value[None, :]
    matrix = tl.load(matrix_at, end > count, other=0.0, eviction_policy="evict_first")
    store_window(states.memory, blocks, blocks, first_row, records, stride, end - count, end, S)
    for index in range(count):
        record = records + index * stride + S.channels
        k = tl.load(record + head // S.group * S.key_dim + key)
        update = tl.load(record + S.keys + head * S.value_dim + value)
        matrix = tl.load(record + S.keys + S.values + head) * matrix + k[:, None] * update[None, :]
    tl.store(matrix_at, matrix)
