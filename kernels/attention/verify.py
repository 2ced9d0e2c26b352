"""Attention of a pass with many drafts, in which each token is an entry. A row's tokens read their context once.

The whole tiles of keys that all of them see are cut into KV splits, and each split is attended by all tokens together.
Each token takes the rest of its context alone, so a NaN in a later draft cannot reach it. A second kernel merges.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.attention.paged import attend, empty_softmax, load_heads, merge_parts, store_heads
from shardline.kernels.attention.tiles import verify_tiles
from shardline.kernels.layouts import Batch, KVCache
from shardline.kernels.runtime.launcher import Launcher, await_inputs, ceil_div, power_of_two

_LEAST_SPLITS = 8  # Of a row, so that a long context among short ones still spreads over the GPU.
_MERGED_AT_ONCE = 8192  # Values.
_LOG2_E = tl.constexpr(math.log2(math.e))


def paged_attention(gpu: Launcher, q: Tensor, batch: Batch, cache: KVCache, scale: float) -> Tensor:
    assert q.is_contiguous()
    (tokens, heads, _), key_width, width = q.shape, cache.keys.shape[3], batch.width
    _, kv_heads, block_size, value_width = cache.values.shape
    group, rows, group_span = heads // kv_heads, tokens // width, power_of_two(heads // kv_heads)
    key_span, value_span = max(16, power_of_two(key_width)), max(16, power_of_two(value_width))
    tiles = verify_tiles(gpu.platform, max(key_span, value_span) * q.element_size())
    queries = max(16, group_span, min(tiles.queries, power_of_two(width * group)))
    query_tiles = ceil_div(width * group, queries)
    splits = max(_LEAST_SPLITS, gpu.platform.sms * tiles.programs_per_sm // (kv_heads * query_tiles * rows))
    out = q.new_empty(tokens, heads, value_width)
    partials = q.new_empty((tokens, 1 + splits, heads, value_span), dtype=torch.float32)
    log_weights = q.new_empty((tokens, 1 + splits, heads), dtype=torch.float32)
    # With more rows to fill the GPU, short splits would only add partial results.
    args = (q, batch.context_lens, partials, log_weights, splits, min(rows, 8))
    shape = {
        "KV_HEADS": kv_heads, "GROUP": group, "WIDTH": width, "VALUE": value_width, "VALUE_SPAN": value_span,
        "KEYS": tiles.keys, "GATED": q.shape[2] > key_width,
    }  # fmt: skip
    gpu.launch(
        _attend_parts, (kv_heads, splits * query_tiles + width, rows), *args, gpu.loadable(cache.keys),
        gpu.loadable(cache.values), batch.entries.rows, batch.blocks, batch.blocks.stride(0),
        scale * cache.key_scale * math.log2(math.e), float(cache.value_scale), cache.sink_logits, **shape,
        BLOCK=block_size, BLOCK_STRIDE=cache.block_stride, KEY=key_width, KEY_SPAN=key_span, QUERIES=queries,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    gpu.launch(
        _merge_verified, (kv_heads, tokens), *args, out, **shape, GROUP_SPAN=group_span,
        MERGE_SPAN=max(1, _MERGED_AT_ONCE // (group_span * value_span)), num_warps=8,
    )  # fmt: skip
    return out


@triton.jit
def _split_keys(
    first_context: tl.tensor, splits: tl.tensor, least_tiles: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The keys that a row's tokens share, and those of one split. No token has a shorter context than the first."""
    tiles = tl.maximum(first_context - 1, 0) // KEYS
    return tiles * KEYS, tl.maximum(tl.cdiv(tiles, splits), least_tiles) * KEYS


@triton.jit(do_not_specialize=["splits", "least_tiles"])
def _attend_parts(
    q: tl.tensor, context_lens: tl.tensor, partials: tl.tensor, log_weights: tl.tensor, splits: tl.tensor,
    least_tiles: tl.tensor, keys: tl.tensor, values: tl.tensor, rows: tl.tensor, blocks: tl.tensor,
    blocks_stride: tl.tensor, scale: tl.tensor, value_scale: tl.tensor, sink_logits: tl.tensor, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, WIDTH: tl.constexpr, VALUE: tl.constexpr, VALUE_SPAN: tl.constexpr, KEYS: tl.constexpr,
    GATED: tl.constexpr, BLOCK: tl.constexpr, BLOCK_STRIDE: tl.constexpr, KEY: tl.constexpr, KEY_SPAN: tl.constexpr,
    QUERIES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one split for a tile of (token, head) pairs, or one token's own keys, which are its part 0."""
    TILES: tl.constexpr = (WIDTH * GROUP + QUERIES - 1) // QUERIES
    kv_head, job, first_token = tl.program_id(0), tl.program_id(1), tl.program_id(2) * WIDTH
    shared, split_keys = _split_keys(tl.load(context_lens + first_token), splits, least_tiles, KEYS)
    table, place = blocks + tl.load(rows + first_token) * blocks_stride, job - splits * TILES
    is_own = place >= 0
    own_end = tl.load(context_lens + first_token + place, is_own, other=0)
    begin = tl.where(is_own, shared, job // TILES * split_keys)
    end = tl.where(is_own, own_end, tl.minimum(begin + split_keys, shared))
    if (begin >= end) & (kv_head + job + first_token > 0):
        return  # Without waiting, which frees the SM.
    await_inputs(PDL)
    if begin >= end:
        return

    pair = tl.where(is_own, place * GROUP, job % TILES * QUERIES) + tl.arange(0, QUERIES)
    real = pair < tl.where(is_own, place + 1, WIDTH) * GROUP
    token, head = (first_token + pair // GROUP).to(tl.int64), kv_head * GROUP + pair % GROUP
    queries = load_heads(q, (token * KV_HEADS * GROUP + head) * (1 + GATED), real, KEY, KEY_SPAN)
    peak, total, acc = empty_softmax(QUERIES, VALUE_SPAN)
    if sink_logits is not None:
        peak, total = tl.where(is_own, tl.load(sink_logits + head) * _LOG2_E, peak), tl.where(is_own, 1.0, total)
    # Splits need no mask, but a second loop would take shared memory of its own, and halve the occupancy.
    peak, total, acc = attend(
        peak, total, acc, queries, keys, values, table, kv_head, begin, end, end - 1, scale,
        BLOCK_STRIDE, BLOCK, KEY, VALUE, KEYS, False,
    )  # fmt: skip
    at = (token * (1 + splits) + tl.where(is_own, 0, 1 + job // TILES)) * KV_HEADS * GROUP + head
    store_heads(partials, at, real, acc * (value_scale / total)[:, None], VALUE_SPAN)
    tl.store(log_weights + at, peak + tl.log2(total), real)


@triton.jit(do_not_specialize=["splits", "least_tiles"])
def _merge_verified(
    q: tl.tensor, context_lens: tl.tensor, partials: tl.tensor, log_weights: tl.tensor, splits: tl.tensor,
    least_tiles: tl.tensor, out: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr,
    VALUE: tl.constexpr, VALUE_SPAN: tl.constexpr, KEYS: tl.constexpr, GATED: tl.constexpr, GROUP_SPAN: tl.constexpr,
    MERGE_SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    kv_head, token = tl.program_id(0), tl.program_id(1).to(tl.int64)
    shared, split_keys = _split_keys(tl.load(context_lens + token // WIDTH * WIDTH), splits, least_tiles, KEYS)
    is_live = tl.load(context_lens + token) > 0
    await_inputs(PDL)
    if is_live:
        first_head, first_at = (token * KV_HEADS + kv_head) * GROUP, (token * (1 + splits) * KV_HEADS + kv_head) * GROUP
        merge_parts(
            out, q, first_head, partials, log_weights, first_at, 1 + tl.cdiv(shared, split_keys), KV_HEADS, GROUP,
            VALUE, VALUE_SPAN, GROUP_SPAN, MERGE_SPAN, GATED,
        )  # fmt: skip
