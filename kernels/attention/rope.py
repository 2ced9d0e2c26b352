"""Q-norm, K-norm, RoPE and the KV cache write, in one launch on the packed QKV projection."""

import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.attention.rotation import store_scaled
from shardline.kernels.elementwise.rms_norm import load_sum, parts_options
from shardline.kernels.layouts import PLAIN_QKV, Batch, KVCache, Norm, QkvLayout, Rope
from shardline.kernels.runtime.launcher import Launcher, await_inputs, ceil_div, power_of_two

_HEADS_A_PROGRAM, _VALUES_A_PROGRAM = 8, 1024


def rope_and_cache(
    gpu: Launcher,
    qkv: Tensor,
    batch: Batch,
    cache: KVCache,
    rope: Rope,
    q_norm: Norm | None,
    k_norm: Norm | None,
    layout: QkvLayout = PLAIN_QKV,
) -> Tensor:
    assert qkv.is_contiguous()
    _, kv_heads, block_size, key_width = cache.keys.shape
    value_width, pairs = cache.values.shape[-1], rope.pairs
    query_width = key_width * (1 + layout.gated)
    heads = (qkv.shape[-1] - kv_heads * (key_width + value_width * (not layout.k_eq_v))) // query_width
    q, (cos_sin, positions) = qkv.new_empty(len(qkv), heads, query_width), rope.angles(batch)
    span = max(1, min(_HEADS_A_PROGRAM, _VALUES_A_PROGRAM // power_of_two(key_width)))
    gpu.launch(
        _rope_and_cache, (len(qkv) * (ceil_div(heads, span) + ceil_div(kv_heads, span)),),
        qkv, q, gpu.loadable(cache.keys), gpu.loadable(cache.values), 1 / cache.key_scale, 1 / cache.value_scale,
        positions, batch.slots, cos_sin, *(q_norm or (None, 0.0)), *(k_norm or (None, 0.0)),
        rope.query_scales, layout.v_norm_eps, ROTATED=rope.cos_sin.shape[-1],
        HEADS=heads, KV_HEADS=kv_heads, BLOCK=block_size, KEY=key_width, VALUE=value_width,
        PAIRS=pairs, INTERLEAVED=rope.interleaved, HEAD_SPAN=span, PAIR_SPAN=power_of_two(pairs),
        REST_SPAN=power_of_two(key_width - 2 * pairs), VALUE_SPAN=power_of_two(value_width), num_warps=2,
        BLOCK_STRIDE=cache.block_stride, GATED=layout.gated, K_EQ_V=layout.k_eq_v, **parts_options(gpu, qkv, 128),
    )  # fmt: skip
    return q


@triton.jit
def _rope_and_cache(
    qkv: tl.tensor, q: tl.tensor, keys: tl.tensor, values: tl.tensor, key_factor: tl.tensor, value_factor: tl.tensor,
    positions: tl.tensor, slots: tl.tensor,
    cos_sin: tl.tensor, q_weight: tl.tensor, q_eps: tl.tensor, k_weight: tl.tensor, k_eps: tl.tensor,
    query_scales: tl.tensor, v_eps: tl.tensor, BLOCK_STRIDE: tl.constexpr, GATED: tl.constexpr, K_EQ_V: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, HEAD_SPAN: tl.constexpr, PAIR_SPAN: tl.constexpr,
    REST_SPAN: tl.constexpr, VALUE_SPAN: tl.constexpr, ROTATED: tl.constexpr, PARTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a few of one token's query heads, or a few of its key and value heads."""
    QUERY: tl.constexpr = 2 * KEY if GATED else KEY
    VALUES_AT: tl.constexpr = HEADS * QUERY + (0 if K_EQ_V else KV_HEADS * KEY)
    ROW: tl.constexpr = VALUES_AT + KV_HEADS * VALUE
    query_runs = (HEADS + HEAD_SPAN - 1) // HEAD_SPAN
    runs = query_runs + (KV_HEADS + HEAD_SPAN - 1) // HEAD_SPAN
    token, run = (tl.program_id(0) // runs).to(tl.int64), tl.program_id(0) % runs
    source = qkv + token * PARTS * ROW
    slot = tl.load(slots + token).to(tl.int64)
    # Angles and norm weights are loaded in the heads' shape, or Triton would reshuffle the heads to meet them.
    pair = tl.broadcast_to(tl.arange(0, PAIR_SPAN)[None, :], (HEAD_SPAN, PAIR_SPAN))
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * 2 * ROTATED + pair
    cos, sin = tl.load(angles, pair < ROTATED, other=1.0), tl.load(angles + ROTATED, pair < ROTATED, other=0.0)
    if query_scales is not None:
        scale = tl.where(run < query_runs, tl.load(query_scales + tl.load(positions + token)), 1.0)
        cos, sin = cos * scale, sin * scale
    column = tl.arange(0, VALUE_SPAN)[None, :]
    await_inputs(PDL)

    if run < query_runs:
        head = run * HEAD_SPAN + tl.arange(0, HEAD_SPAN)[:, None]
        query = q + (token * HEADS + head) * QUERY
        if GATED:
            gate = load_sum(source + head * QUERY + KEY + column, (head < HEADS) & (column < KEY), PARTS, ROW)
        _norm_and_rotate(
            source + head * QUERY, query, head < HEADS, q_weight, q_eps, cos, sin, pair,
            1.0, KEY, PAIRS, INTERLEAVED, REST_SPAN, PARTS, ROW,
        )  # fmt: skip
        if GATED:
            tl.store(query + KEY + column, gate, (head < HEADS) & (column < KEY))
    elif slot >= 0:
        kv_head = (run - query_runs) * HEAD_SPAN + tl.arange(0, HEAD_SPAN)[:, None]
        cached = (slot // BLOCK * BLOCK_STRIDE + kv_head) * BLOCK + slot % BLOCK
        inside = (kv_head < KV_HEADS) & (column < VALUE)
        value = load_sum(source + VALUES_AT + kv_head * VALUE + column, inside, PARTS, ROW)
        if v_eps is not None:
            value *= tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / VALUE + v_eps)
        _norm_and_rotate(
            source + HEADS * QUERY + kv_head * KEY, keys + cached * KEY, kv_head < KV_HEADS, k_weight, k_eps, cos, sin,
            pair, key_factor, KEY, PAIRS, INTERLEAVED, REST_SPAN, PARTS, ROW,
        )  # fmt: skip
        store_scaled(values + cached * VALUE + column, value, inside, value_factor)


@triton.jit
def _norm_and_rotate(
    source: tl.tensor, target: tl.tensor, real: tl.tensor, norm_weight: tl.tensor, eps: tl.tensor, cos: tl.tensor,
    sin: tl.tensor, pair: tl.tensor, factor: tl.tensor,
    WIDTH: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, REST_SPAN: tl.constexpr, PARTS: tl.constexpr,
    ROW: tl.constexpr,
) -> None:  # fmt: skip
    """A head is held in three pieces: the two members of each pair, and the rest, which is not rotated."""
    first_at = 2 * pair if INTERLEAVED else pair
    second_at = 2 * pair + 1 if INTERLEAVED else PAIRS + pair
    rest_at = 2 * PAIRS + tl.arange(0, REST_SPAN)[None, :]
    turns = real & (pair < PAIRS)
    first = load_sum(source + first_at, turns, PARTS, ROW)
    second = load_sum(source + second_at, turns, PARTS, ROW)
    if WIDTH > 2 * PAIRS:
        rest = load_sum(source + rest_at, real & (rest_at < WIDTH), PARTS, ROW)
    if norm_weight is not None:
        first_weight = tl.load(norm_weight + first_at, pair < PAIRS, other=0.0).to(tl.float32)
        second_weight = tl.load(norm_weight + second_at, pair < PAIRS, other=0.0).to(tl.float32)
        squares = tl.sum(first * first + second * second, 1, keep_dims=True)
        if WIDTH > 2 * PAIRS:
            squares += tl.sum(rest * rest, 1, keep_dims=True)
        scale = tl.rsqrt(squares / WIDTH + eps)
        first, second = first * scale * first_weight, second * scale * second_weight
        if WIDTH > 2 * PAIRS:
            rest = rest * scale * tl.load(norm_weight + rest_at, rest_at < WIDTH, other=0.0).to(tl.float32)
    store_scaled(target + first_at, first * cos - second * sin, turns, factor)
    store_scaled(target + second_at, first * sin + second * cos, turns, factor)
    if WIDTH > 2 * PAIRS:
        store_scaled(target + rest_at, rest, real & (rest_at < WIDTH), factor)
