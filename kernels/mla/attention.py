"""MLA, in whichever of its two forms is cheaper for each part of a step.

The absorbed form moves each head's key and value matrices to the query's side, and attends to the cached rows as they
are. The expanded form first makes ordinary keys and values of them, which halves the arithmetic of a long prompt.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.attention.rotation import load_pairs, store_rotated, store_scaled
from shardline.kernels.layouts import Batch, MlaCache, MlaWeights, Rope
from shardline.kernels.mla import MlaShape
from shardline.kernels.mla.absorbed import attend_absorbed
from shardline.kernels.mla.expanded import attend_expanded, expansion_pays
from shardline.kernels.mla.tiles import ProjectionTiles, projection_tiles
from shardline.kernels.runtime.launcher import Launcher, await_inputs, ceil_div, power_of_two


def mla_attention(
    gpu: Launcher, q: Tensor, kv: Tensor, batch: Batch, cache: MlaCache, latent: MlaWeights, rope: Rope,
    chosen: Tensor | None,
) -> Tensor:  # fmt: skip
    mla = MlaShape.of(q, kv, batch, cache, latent)
    prompts = batch.prompts if chosen is None and expansion_pays(batch, latent, q) else None
    absorbed, rotated = absorb(gpu, q, kv, batch, cache, latent, rope, prompts.first_token if prompts else len(q))
    out, scale = q.new_empty(len(q), len(latent.up) * mla.value_dim), latent.scale * math.log2(math.e)
    if len(absorbed):
        entries = prompts.first_entry if prompts else len(batch.context_lens)
        mixed = attend_absorbed(gpu, mla, absorbed, rotated, batch, entries, cache, scale, chosen)
        project_values(gpu, mixed, latent, out)
    if prompts:
        attend_expanded(gpu, mla, q, rotated, out, batch, prompts, cache, latent, scale)
    return out


def absorb(
    gpu: Launcher, q: Tensor, kv: Tensor, batch: Batch, cache: MlaCache, latent: MlaWeights, rope: Rope, absorbing: int
) -> tuple[Tensor, Tensor]:
    """Cache the rows. Returns the first `absorbing` tokens' absorbed queries, and every token's rotated ones."""
    assert q.stride(1) == kv.stride(1) == 1 and latent.up.is_contiguous()
    tokens, (heads, _, rank), pairs = len(q), latent.up.shape, rope.cos_sin.shape[2]
    tiles = projection_tiles(gpu.platform, tokens, latent.nope_dim, q.itemsize)
    programs = ceil_div(absorbing, tiles.tokens) * heads * ceil_div(rank, tiles.outputs)
    absorbed, rotated = q.new_empty(absorbing, heads, rank), q.new_empty(tokens, heads, 2 * pairs)
    # In a large step the two jobs run apart, or the tiles' registers would leave room for few of the rows' programs.
    for caches, absorbs in [(True, True)] if tokens <= 256 else [(True, False), (False, True)][: 1 + bool(absorbing)]:
        gpu.launch(
            _enter, (caches * tokens + absorbs * programs,), q, kv, latent.up, *latent.norm, rope.cos_sin,
            batch.positions, batch.slots, gpu.loadable(cache.rows), 1 / cache.scale, absorbed if absorbs else None,
            rotated, q.stride(0), kv.stride(0), caches * tokens, absorbing, **_constants(latent, tiles), PAIRS=pairs,
            INTERLEAVED=rope.interleaved, HEAD_SPAN=power_of_two(heads), PAIR_SPAN=power_of_two(pairs),
            RANK_SPAN=power_of_two(rank),
        )  # fmt: skip
    return absorbed, rotated


def project_values(gpu: Launcher, mixed: Tensor, latent: MlaWeights, out: Tensor) -> None:
    """Fill the first tokens of `out` from their latents."""
    tokens, heads, rank = mixed.shape
    tiles = projection_tiles(gpu.platform, len(out), rank, out.itemsize)
    programs = ceil_div(tokens, tiles.tokens) * heads * ceil_div(out.shape[1] // heads, tiles.outputs)
    gpu.launch(_leave, (programs,), mixed, latent.up, out, tokens, **_constants(latent, tiles))


def _constants(latent: MlaWeights, tiles: ProjectionTiles) -> dict[str, int]:
    heads, up_rows, rank = latent.up.shape
    return {
        "HEADS": heads, "NOPE": latent.nope_dim, "VALUE": up_rows - latent.nope_dim, "RANK": rank,
        "TOKENS": tiles.tokens, "COLUMNS": tiles.outputs, "DEPTH": tiles.inputs, "num_stages": tiles.stages,
    }  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "absorbing"])
def _enter(
    q: tl.tensor, kv: tl.tensor, up: tl.tensor, norm_weight: tl.tensor, eps: tl.tensor, cos_sin: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, cached: tl.tensor, fp8_factor: tl.tensor, absorbed: tl.tensor,
    rotated: tl.tensor, q_stride: tl.tensor, kv_stride: tl.tensor, tokens: tl.tensor, absorbing: tl.tensor,
    HEADS: tl.constexpr, NOPE: tl.constexpr, VALUE: tl.constexpr, RANK: tl.constexpr, TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    HEAD_SPAN: tl.constexpr, PAIR_SPAN: tl.constexpr, RANK_SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program caches one token's row and rotates its queries, or else absorbs a tile of one head's queries."""
    ROPE: tl.constexpr = 2 * PAIRS
    if tl.program_id(0) < tokens:
        token = tl.program_id(0).to(tl.int64)
        slot, angles = tl.load(slots + token).to(tl.int64), cos_sin + tl.load(positions + token).to(tl.int64) * ROPE
        column, member = tl.arange(0, RANK_SPAN), tl.arange(0, HEAD_SPAN)[:, None]
        norm_weights = tl.load(norm_weight + column, column < RANK).to(tl.float32)
        source, row = kv + token * kv_stride, cached + slot * (RANK + ROPE)
        cos, sin = load_pairs(angles, PAIRS, PAIR_SPAN, False)
        await_inputs(PDL)
        # All loads come before any store, so that they share one trip to memory.
        wide = tl.load(source + column, column < RANK, other=0.0).to(tl.float32)
        heads = q + token * q_stride + tl.minimum(member, HEADS - 1) * (NOPE + ROPE) + NOPE
        queries = load_pairs(heads, PAIRS, PAIR_SPAN, INTERLEAVED)
        key = load_pairs(source + RANK, PAIRS, PAIR_SPAN, INTERLEAVED)
        target = rotated + (token * HEADS + member) * ROPE
        store_rotated(target, queries, cos, sin, member < HEADS, 1.0, PAIRS, INTERLEAVED)
        store_rotated(row + RANK, key, cos, sin, slot >= 0, fp8_factor, PAIRS, INTERLEAVED)
        normed = wide * tl.rsqrt(tl.sum(wide * wide) / RANK + eps) * norm_weights
        store_scaled(row + column, normed, (column < RANK) & (slot >= 0), fp8_factor)
    elif absorbed is not None:
        tile, head, output = _place_tile(tl.program_id(0) - tokens, HEADS, RANK, TOKENS, COLUMNS)
        _project(
            q + tile * q_stride + head * (NOPE + ROPE), up + head * (NOPE + VALUE) * RANK,
            absorbed + (tile * HEADS + head) * RANK, tile < absorbing, output, NOPE, RANK, RANK, 1, DEPTH, PDL,
        )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _leave(
    mixed: tl.tensor, up: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, NOPE: tl.constexpr, VALUE: tl.constexpr, RANK: tl.constexpr, TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The value up-projection (W_UV) of each head's attention output."""
    tile, head, output = _place_tile(tl.program_id(0), HEADS, VALUE, TOKENS, COLUMNS)
    matrix, at = up + (head * (NOPE + VALUE) + NOPE) * RANK, tile * HEADS + head
    _project(mixed + at * RANK, matrix, out + at * VALUE, tile < tokens, output, RANK, VALUE, 1, RANK, DEPTH, PDL)


@triton.jit
def _place_tile(
    program: tl.tensor, HEADS: tl.constexpr, OUTPUTS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A program's tile: its tokens as a column, its head, and its outputs as a row."""
    parts: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tokens = program // (parts * HEADS) * TOKENS + tl.arange(0, TOKENS)[:, None]
    return tokens.to(tl.int64), program // parts % HEADS, program % parts * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _project(
    x: tl.tensor, matrix: tl.tensor, out: tl.tensor, real: tl.tensor, output: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUT_STRIDE: tl.constexpr, OUTPUT_STRIDE: tl.constexpr,
    DEPTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    result = tl.zeros((x.shape[0], output.shape[1]), tl.float32)
    await_inputs(PDL and DEPTH < INPUTS)
    for start in range(0, INPUTS, DEPTH):
        index = start + tl.arange(0, DEPTH)
        at = index[:, None] * INPUT_STRIDE + output * OUTPUT_STRIDE
        weights = tl.load(matrix + at, (index[:, None] < INPUTS) & (output < OUTPUTS), other=0.0)
        await_inputs(PDL and DEPTH >= INPUTS)
        inputs = tl.load(x + index[None, :], real & (index[None, :] < INPUTS), other=0.0)
        result = tl.dot(inputs, weights, result, input_precision="ieee")
    tl.store(out + output, result, real & (output < OUTPUTS))
