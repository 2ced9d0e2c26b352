"""Absorbed MLA: attention to latent rows as cached. Each is every head's key, and its start is the value too.

A tile of queries holds (token, head) pairs of one entry, and of one token if the keys are chosen. Split-KV: all tiles'
keys are laid end to end and each program takes an equal split. A second kernel merges the partial results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.attention.paged import entry_sizes, load_heads, store_heads
from shardline.kernels.attention.tiles import AttentionTiles
from shardline.kernels.layouts import Batch, MlaCache
from shardline.kernels.mla import ABSORBED_SM90, MLA_ABSORBED, MlaShape
from shardline.kernels.mla.tiles import absorbed_tiles
from shardline.kernels.quant.fp8 import upcast
from shardline.kernels.runtime.launcher import Launcher, await_inputs, ceil_div, find_owner, power_of_two
from shardline.kernels.runtime.nvrtc import CudaKernel

# A query's `cut` is (its tile's first split * queries a tile + its place in the tile) * this + the tile's parts.
_MOST_PARTS = tl.constexpr(4096)
_SM90_TILES = AttentionTiles(64, 64, 12, 2)


def attend_absorbed(
    gpu: Launcher, mla: MlaShape, absorbed: Tensor, rotated: Tensor, batch: Batch, entries: int, cache: MlaCache,
    scale: float, chosen: Tensor | None, lse: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Attend for the first `entries`; `scale` is in base 2. Returns latents by head, shaped as `absorbed`.

    `lse`, [tokens, heads], receives each query's log-sum-exp in base 2, or -inf for a token with no slot.
    """
    tokens, heads, rank = absorbed.shape
    rope, on_sm90 = mla.rope_dim, gpu.dispatcher.resolve(MLA_ABSORBED, mla).implementation is ABSORBED_SM90
    tiles = _SM90_TILES if on_sm90 else absorbed_tiles(gpu.platform, heads, absorbed.itemsize)
    splits = gpu.platform.sms * tiles.programs_per_sm
    acc, cuts = torch.empty_like(absorbed), batch.slots.new_empty(tokens, heads)
    # A split can hold the end of one cut tile and the start of another.
    partials = absorbed.new_empty(2 * splits, tiles.queries, rank)
    log_weights = absorbed.new_empty((2 * splits, tiles.queries), dtype=torch.float32)
    args = (
        gpu.loadable(cache.rows), absorbed, rotated, chosen, acc, partials, log_weights, cuts, *batch.entries,
        batch.context_lens, batch.blocks, batch.blocks.stride(0), entries, scale * cache.scale, lse,
        float(cache.scale),
    )  # fmt: skip
    shape = {
        "HEADS": heads, "PLACES": heads if chosen is None else heads + -heads % tiles.queries,
        "BLOCK": cache.rows.shape[1], "MOST_KEYS": 2**30 if chosen is None else chosen.shape[1],
    }  # fmt: skip
    if on_sm90:
        constants = (*shape.items(), ("SPARSE", int(chosen is not None)), ("UPCASTS", int(mla.fp8_cache)))
        gpu.launch_cuda(CudaKernel("mla/absorbed", absorbed.dtype, constants), *args)
    else:
        gpu.launch(
            _absorbed, (splits,), *args, **shape, RANK=rank, ROPE=rope,
            RANK_SPAN=max(16, power_of_two(rank)), ROPE_SPAN=max(16, power_of_two(rope)),
            ENTRY_SPAN=power_of_two(batch.most_entries or len(batch.blocks)), QUERIES=tiles.queries, KEYS=tiles.keys,
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip
    # Few queries have many partial results each to merge, and many queries few.
    parts, columns, warps = (128, 64, 4) if len(rotated) <= 4 else (4, 512, 2)
    together = 1 if len(rotated) <= 256 else 8
    gpu.launch(
        _merge, (ceil_div(tokens * heads, together), ceil_div(rank, columns)), acc, partials, log_weights, cuts,
        lse, batch.slots, tokens * heads, HEADS=heads, RANK=rank, QUERIES=tiles.queries, TOGETHER=together,
        PARTS=parts, COLUMNS=columns, num_warps=warps, num_stages=1,
    )  # fmt: skip
    return acc


@triton.jit(do_not_specialize=["entries"])
def _absorbed(
    cached: tl.tensor, absorbed: tl.tensor, rotated: tl.tensor, chosen: tl.tensor, out: tl.tensor, partials: tl.tensor,
    log_weights: tl.tensor, cuts: tl.tensor, rows: tl.tensor, starts: tl.tensor, context_lens: tl.tensor,
    blocks: tl.tensor, blocks_stride: tl.tensor, entries: tl.tensor, scale: tl.tensor, lse: tl.tensor,
    value_scale: tl.tensor,
    HEADS: tl.constexpr, PLACES: tl.constexpr, BLOCK: tl.constexpr, MOST_KEYS: tl.constexpr, RANK: tl.constexpr,
    ROPE: tl.constexpr, RANK_SPAN: tl.constexpr, ROPE_SPAN: tl.constexpr, ENTRY_SPAN: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A token takes PLACES rows of a query tile. A turn, the unit of split-KV, is one query tile by one key tile."""
    split = tl.program_id(0)
    counts, contexts = entry_sizes(starts, context_lens, entries, ENTRY_SPAN)
    turns = tl.cdiv(counts * PLACES, QUERIES) * tl.cdiv(tl.minimum(contexts, MOST_KEYS), KEYS)
    all_turns = tl.sum(turns)
    split_turns = tl.maximum(tl.cdiv(all_turns, tl.num_programs(0)), 2)
    turn = split * split_turns
    stop = tl.minimum(turn + split_turns, all_turns)
    if (turn >= stop) & (split > 0):
        return
    await_inputs(PDL)
    member = tl.arange(0, QUERIES)
    rank_column, rope_column = tl.arange(0, RANK_SPAN)[None, :], tl.arange(0, ROPE_SPAN)[None, :]

    while turn < stop:
        entry, first_turn = find_owner(turns, turn)
        first_token, context = tl.load(starts + entry), tl.load(context_lens + entry)
        count = tl.load(starts + entry + 1) - first_token
        tile_turns = tl.cdiv(tl.minimum(context, MOST_KEYS), KEYS)
        tile, begin = (turn - first_turn) // tile_turns, (turn - first_turn) % tile_turns
        # A prompt's early tiles see few keys, so they alternate with its late ones.
        tile = tl.where(tile % 2 == 0, tile // 2, tl.cdiv(count * PLACES, QUERIES) - 1 - tile // 2)
        token, head = (tile * QUERIES + member) // PLACES, (tile * QUERIES + member) % PLACES
        real = (token < count) & (head < HEADS)
        visible = tl.minimum(context - count + 1 + tl.minimum(token, count - 1), MOST_KEYS)
        keys = tl.max(visible)
        end = tl.minimum(keys, (begin + stop - turn) * KEYS)
        if begin * KEYS < end:
            at = (first_token + token).to(tl.int64) * HEADS + head
            queries = load_heads(absorbed, at, real, RANK, RANK_SPAN)
            rope_queries = load_heads(rotated, at, real, ROPE, ROPE_SPAN)
            if chosen is None:
                table = blocks + tl.load(rows + entry) * blocks_stride
            else:
                table = chosen + (first_token + tile * QUERIES // PLACES).to(tl.int64) * MOST_KEYS
            # Finite, since a part's keys may all be hidden from an early token.
            peak, total = tl.full((QUERIES,), -1e30, tl.float32), tl.full((QUERIES,), 1e-30, tl.float32)
            acc = tl.zeros((QUERIES, RANK_SPAN), tl.float32)
            for start in range(begin * KEYS, end, KEYS):
                key = start + tl.arange(0, KEYS)
                known = tl.minimum(key, end - 1)  # Slots past the end may hold NaN.
                if chosen is None:
                    slot = tl.load(table + known // BLOCK) * BLOCK + known % BLOCK
                else:
                    slot = tl.load(table + known)
                row = cached + slot.to(tl.int64)[:, None] * (RANK + ROPE)
                latents = upcast(tl.load(row + rank_column, rank_column < RANK, other=0.0), queries.dtype)
                rope_keys = upcast(tl.load(row + RANK + rope_column, rope_column < ROPE, other=0.0), queries.dtype)
                scores = tl.dot(rope_queries, rope_keys.T, input_precision="ieee")
                scores = tl.dot(queries, latents.T, scores, input_precision="ieee")
                scores = tl.where(key[None, :] < visible[:, None], scores * scale, -float("inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
                total, peak = total * decay + tl.sum(weights, 1), new_peak
                acc = tl.dot(weights.to(latents.dtype), latents, acc * decay[:, None], input_precision="ieee")

            first_split = (turn - begin) // split_turns
            parts = (turn - begin + tl.cdiv(keys, KEYS) - 1) // split_turns - first_split + 1
            tl.store(cuts + at, (first_split * QUERIES + member) * _MOST_PARTS + parts, real & (begin == 0))
            part_at = (2 * split + (begin == 0)) * QUERIES + member
            tl.store(log_weights + part_at, peak + tl.log2(total), parts > 1)
            if lse is not None:
                tl.store(lse + at, peak + tl.log2(total), real & (parts == 1))
            acc *= (value_scale / total)[:, None]
            store_heads(tl.where(parts > 1, partials, out), tl.where(parts > 1, part_at, at), real, acc, RANK)
        turn += tile_turns - begin


@triton.jit(do_not_specialize=["queries"])
def _merge(
    out: tl.tensor, partials: tl.tensor, log_weights: tl.tensor, cuts: tl.tensor, lse: tl.tensor, slots: tl.tensor,
    queries: tl.tensor, HEADS: tl.constexpr, RANK: tl.constexpr, QUERIES: tl.constexpr, TOGETHER: tl.constexpr,
    PARTS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    own, column = tl.arange(0, TOGETHER), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first_query = tl.program_id(0) * TOGETHER
    live = tl.load(slots + (first_query + own) // HEADS, first_query + own < queries, other=-1) >= 0
    await_inputs(PDL)
    own_cuts = tl.load(cuts + first_query + own, live, other=1)
    if lse is not None:
        tl.store(lse + first_query + own, -float("inf"), ~live & (first_query + own < queries))
    for index in range(TOGETHER):
        cut = tl.sum(tl.where(own == index, own_cuts, 0))
        parts, first_split, member = cut % _MOST_PARTS, cut // _MOST_PARTS // QUERIES, cut // _MOST_PARTS % QUERIES
        if parts > 1:
            peak, total, acc = -float("inf"), 0.0, tl.zeros((COLUMNS,), tl.float32)
            for first in range(0, parts, PARTS):
                part = first + tl.arange(0, PARTS)[:, None]
                at = (2 * (first_split + part) + (part == 0)) * QUERIES + member
                logs = tl.load(log_weights + at, part < parts, other=-float("inf"))
                results = tl.load(partials + at * RANK + column[None, :], (part < parts) & (column < RANK), other=0.0)
                new_peak = tl.maximum(peak, tl.max(logs))
                weights, decay = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
                total, peak = total * decay + tl.sum(weights), new_peak
                acc = acc * decay + tl.sum(results.to(tl.float32) * weights, 0)
            tl.store(out + (first_query + index).to(tl.int64) * RANK + column, acc / total, column < RANK)
            if lse is not None:
                tl.store(lse + first_query + index, peak + tl.log2(total), tl.program_id(1) == 0)
