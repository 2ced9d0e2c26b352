"""Latent attention, in whichever of its two forms is cheaper for each part of a step.

The absorbed form moves each head's key and value matrices to the query's side, and attends to the cached rows as they
are. The expanded form first makes ordinary keys and values of them, which halves the arithmetic of a long prompt.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.fused.latent_absorbed import attend_absorbed
from shardline.kernels.fused.latent_expanded import attend_expanded, expansion_pays
from shardline.kernels.fused.launcher import Launcher, await_inputs, ceil_div, power_of_two, prefetch
from shardline.kernels.fused.rope import _norm_and_rotate, _store
from shardline.kernels.layouts import Batch, Latent, LatentCache, Rope


def latent_attention(
    gpu: Launcher, q: Tensor, kv: Tensor, batch: Batch, cache: LatentCache, latent: Latent, rope: Rope,
    chosen: Tensor | None,
) -> Tensor:  # fmt: skip
    assert q.stride(1) == kv.stride(1) == 1 and latent.up.is_contiguous()
    tokens, (heads, up_rows, rank), pairs = len(q), latent.up.shape, rope.cos_sin.shape[2]
    plain, value = latent.plain, up_rows - latent.plain
    prompts = batch.prompts if chosen is None and expansion_pays(batch, latent, q) else None
    absorbing = prompts.first_token if prompts else tokens
    # A few tokens are bound by reading the matrices, which many small programs do soonest.
    token_tile, columns = (16, 32) if tokens <= 16 else (64, 128 if q.itemsize == 2 else 64)
    shape = {
        "HEADS": heads, "PLAIN": plain, "VALUE": value, "RANK": rank, "TOKENS": token_tile, "COLUMNS": columns,
        "PREFETCH": gpu.overlap and tokens <= 16, "num_stages": 1,
    }  # fmt: skip
    tiles = ceil_div(absorbing, token_tile) * heads

    absorbed, turned = q.new_empty(absorbing, heads, rank), q.new_empty(tokens, heads, 2 * pairs)
    gpu.launch(
        _enter, (tokens + tiles * ceil_div(rank, columns),), q, kv, latent.up, *latent.norm, rope.cos_sin,
        batch.positions, batch.slots, gpu.loadable(cache.rows), 1 / cache.scale, absorbed, turned, q.stride(0),
        kv.stride(0), tokens, absorbing, **shape, PAIRS=pairs, INTERLEAVED=rope.interleaved,
        HEAD_SPAN=power_of_two(heads), PAIR_SPAN=power_of_two(pairs), RANK_SPAN=power_of_two(rank),
        PLAIN_SPAN=power_of_two(plain),
    )  # fmt: skip

    out, scale = q.new_empty(tokens, heads * value), latent.scale * math.log2(math.e)
    if absorbing:
        entries = prompts.first_entry if prompts else len(batch.context_lens)
        mixed = attend_absorbed(gpu, absorbed, turned, batch, entries, cache, scale, chosen)
        gpu.launch(_leave, (tiles * ceil_div(value, columns),), mixed, latent.up, out, absorbing, **shape)
    if prompts:
        attend_expanded(gpu, q, turned, out, batch, prompts, cache, latent, scale)
    return out


@triton.jit(do_not_specialize=["tokens", "absorbing"])
def _enter(
    q: tl.tensor, kv: tl.tensor, up: tl.tensor, gain: tl.tensor, eps: tl.tensor, cos_sin: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, cached: tl.tensor, fp8_factor: tl.tensor, absorbed: tl.tensor,
    turned: tl.tensor, q_stride: tl.tensor, kv_stride: tl.tensor, tokens: tl.tensor, absorbing: tl.tensor,
    HEADS: tl.constexpr, PLAIN: tl.constexpr, VALUE: tl.constexpr, RANK: tl.constexpr, TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr, PREFETCH: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    HEAD_SPAN: tl.constexpr, PAIR_SPAN: tl.constexpr, RANK_SPAN: tl.constexpr, PLAIN_SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program caches one token's row and turns its queries, or else absorbs a tile of one head's queries."""
    ROPE: tl.constexpr = 2 * PAIRS
    if tl.program_id(0) < tokens:
        token = tl.program_id(0).to(tl.int64)
        slot, angles = tl.load(slots + token).to(tl.int64), cos_sin + tl.load(positions + token).to(tl.int64) * ROPE
        pair, column = tl.arange(0, PAIR_SPAN)[None, :], tl.arange(0, RANK_SPAN)
        cos, sin = tl.load(angles + pair, pair < PAIRS), tl.load(angles + PAIRS + pair, pair < PAIRS)
        gains = tl.load(gain + column, column < RANK).to(tl.float32)
        await_inputs(OVERLAP)
        source, row = kv + token * kv_stride, cached + slot * (RANK + ROPE)
        wide = tl.load(source + column, column < RANK, other=0.0).to(tl.float32)
        member = tl.arange(0, HEAD_SPAN)[:, None]
        _norm_and_rotate(
            q + token * q_stride + member * (PLAIN + ROPE) + PLAIN, turned + (token * HEADS + member) * ROPE,
            member < HEADS, None, 0.0, cos, sin, pair, 1.0, ROPE, PAIRS, INTERLEAVED, 1,
        )  # fmt: skip
        _norm_and_rotate(
            source + RANK, row + RANK, slot >= 0, None, 0.0, cos, sin, pair, fp8_factor, ROPE, PAIRS, INTERLEAVED, 1
        )
        normed = wide * tl.rsqrt(tl.sum(wide * wide) / RANK + eps) * gains
        _store(row + column, normed, (column < RANK) & (slot >= 0), fp8_factor)
    else:
        tile, head, first = _place_tile(tl.program_id(0) - tokens, HEADS, RANK, TOKENS, COLUMNS)
        matrix = up + head * (PLAIN + VALUE) * RANK
        if PREFETCH:
            prefetch(matrix + tl.minimum(tl.arange(0, PLAIN_SPAN), PLAIN - 1) * RANK, first, RANK, 1)
        await_inputs(OVERLAP)
        _project(
            q + tile * q_stride + head * (PLAIN + ROPE), matrix, absorbed + (tile * HEADS + head) * RANK,
            tile < absorbing, first + tl.arange(0, COLUMNS)[None, :], PLAIN, RANK, RANK, 1,
        )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _leave(
    mixed: tl.tensor, up: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, PLAIN: tl.constexpr, VALUE: tl.constexpr, RANK: tl.constexpr, TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr, PREFETCH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """From each head's mix of latents to its values."""
    tile, head, first = _place_tile(tl.program_id(0), HEADS, VALUE, TOKENS, COLUMNS)
    matrix, output = up + (head * (PLAIN + VALUE) + PLAIN) * RANK, first + tl.arange(0, COLUMNS)
    if PREFETCH:
        prefetch(matrix + tl.minimum(output, VALUE - 1) * RANK, 0, RANK, 8)
    await_inputs(OVERLAP)
    at = tile * HEADS + head
    _project(mixed + at * RANK, matrix, out + at * VALUE, tile < tokens, output[None, :], RANK, VALUE, 1, RANK)


@triton.jit
def _place_tile(
    program: tl.tensor, HEADS: tl.constexpr, OUTPUTS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its tokens, as a column, its head and its first output."""
    parts: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tokens = program // (parts * HEADS) * TOKENS + tl.arange(0, TOKENS)[:, None]
    return tokens.to(tl.int64), program // parts % HEADS, program % parts * COLUMNS


@triton.jit
def _project(
    x: tl.tensor, matrix: tl.tensor, out: tl.tensor, real: tl.tensor, output: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUT_STRIDE: tl.constexpr, OUTPUT_STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    depth: tl.constexpr = 512 if x.shape[0] == 16 and INPUTS == 512 and x.dtype.element_ty != tl.float32 else 64
    result = tl.zeros((x.shape[0], output.shape[1]), tl.float32)
    for start in tl.static_range(0, INPUTS, depth):
        index = start + tl.arange(0, depth)
        at = index[:, None] * INPUT_STRIDE + output * OUTPUT_STRIDE
        weights = tl.load(matrix + at, (index[:, None] < INPUTS) & (output < OUTPUTS), other=0.0)
        inputs = tl.load(x + index[None, :], real & (index[None, :] < INPUTS), other=0.0)
        result = tl.dot(inputs, weights, result, input_precision="ieee")
    tl.store(out + output, result, real & (output < OUTPUTS))
