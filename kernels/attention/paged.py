"""Paged attention: one kernel for the entries with one token, another for chunks of prompts.

Both find their work on the GPU from a grid of fixed size, so one graph serves any mix of lengths. The rows of a
query tile are (token, head) pairs of one KV head, so a group of heads reads its keys and values once.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from shardline.kernels.attention.tiles import decode_tiles, prefill_tiles
from shardline.kernels.layouts import Batch, KVCache
from shardline.kernels.quant.fp8 import upcast
from shardline.kernels.runtime.launcher import (
    Launcher,
    arrives_last,
    await_inputs,
    ceil_div,
    find_owner,
    power_of_two,
    prefetch,
)

_LEAST_SPLIT_KEYS = 128  # Fewer keys than this are not worth a program of their own.
_MERGED_AT_ONCE = 4096  # Values; more would cost the decode kernel its occupancy in registers.
_LOG2_E = tl.constexpr(math.log2(math.e))


def paged_attention(
    gpu: Launcher, q: Tensor, batch: Batch, cache: KVCache, scale: float, only_chunks: bool = False
) -> Tensor:
    assert q.is_contiguous()
    (tokens, heads, _), key_width = q.shape, cache.keys.shape[3]
    _, kv_heads, block_size, value_width = cache.values.shape
    group, entries = heads // kv_heads, len(batch.context_lens)
    key_span, value_span = max(16, power_of_two(key_width)), max(16, power_of_two(value_width))
    head_bytes = max(key_span, value_span) * q.element_size()
    pages = (gpu.loadable(cache.keys), gpu.loadable(cache.values))
    out = q.new_empty(tokens, heads, value_width)
    args = (
        q, out, *batch.entries, batch.context_lens, batch.blocks, batch.blocks.stride(0), entries,
        scale * cache.key_scale * math.log2(math.e), float(cache.value_scale), cache.sink_keys, cache.sink_values,
        None if cache.sink_keys is None else scale * math.log2(math.e), cache.sink_logits,
    )  # fmt: skip
    shape = {
        "KV_HEADS": kv_heads, "GROUP": group, "BLOCK": block_size, "KEY": key_width, "VALUE": value_width,
        "KEY_SPAN": key_span, "VALUE_SPAN": value_span, "ENTRY_SPAN": power_of_two(len(batch.blocks)),
        "SINKS": 0, "SINK_HEADS": 0, "BLOCK_STRIDE": cache.block_stride, "WINDOW": cache.window or 0,
        "GATED": q.shape[2] > key_width,
    }  # fmt: skip
    if cache.sink_keys is not None and cache.sink_values is not None:
        shape |= {"SINKS": len(cache.sink_keys), "SINK_HEADS": cache.sink_keys.stride(0) // key_width}
        assert cache.sink_values.stride(0) == shape["SINK_HEADS"] * value_width

    if batch.max_chunks:
        plain = cache.keys.dtype == q.dtype and q.itemsize == 2 and (key_width, value_width) == (key_span, value_span)
        tiles = prefill_tiles(gpu.platform, head_bytes, q.itemsize, block_size, plain and not cache.window)
        sources = [
            TensorDescriptor.from_tensor(cache.as_rows(part), [tiles.keys, part.shape[3]]) if tiles.tma else part
            for part in pages
        ]
        gpu.launch(
            _prefill, (kv_heads * (tokens * group // tiles.queries + batch.max_chunks),), *sources, *args, **shape,
            QUERIES=tiles.queries, KEYS=tiles.keys, TMA=tiles.tma,
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip
    if only_chunks:
        return out

    tiles = decode_tiles(gpu.platform, head_bytes, q.itemsize, tokens)
    splits = max(1, gpu.platform.sms * tiles.programs_per_sm // kv_heads)
    partials = q.new_empty((splits + entries, heads, value_span), dtype=torch.float32)
    log_weights = q.new_empty((splits + entries, heads), dtype=torch.float32)
    assert entries * kv_heads <= len(gpu.counters)
    group_span = power_of_two(group)
    gpu.launch(
        _decode, (kv_heads, splits), *pages, *args, partials, log_weights, gpu.counters, **shape,
        QUERIES=max(tiles.queries, group_span), KEYS=tiles.keys, LEAST_TILES=ceil_div(_LEAST_SPLIT_KEYS, tiles.keys),
        GROUP_SPAN=group_span, MERGE_SPAN=max(1, _MERGED_AT_ONCE // (group_span * min(128, value_span))),
        PREFETCH_KEYS=256 if tokens == 1 else 0, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["entries"])
def _prefill(
    keys: tl.tensor, values: tl.tensor, q: tl.tensor, out: tl.tensor, rows: tl.tensor, starts: tl.tensor,
    context_lens: tl.tensor, blocks: tl.tensor, blocks_stride: tl.tensor, entries: tl.tensor, scale: tl.tensor,
    value_scale: tl.tensor, sink_keys: tl.tensor, sink_values: tl.tensor, sink_scale: tl.tensor, sink_logits: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEY_SPAN: tl.constexpr, VALUE_SPAN: tl.constexpr, ENTRY_SPAN: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, TMA: tl.constexpr, SINKS: tl.constexpr, SINK_HEADS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr, WINDOW: tl.constexpr, GATED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one tile of queries. Later tiles see more keys, so they go first."""
    kv_head = tl.program_id(0) % KV_HEADS
    counts, contexts = entry_sizes(starts, context_lens, entries, ENTRY_SPAN)
    tiles = tl.where((counts > 1) & (contexts > 0), tl.cdiv(counts * GROUP, QUERIES), 0)
    tile = tl.sum(tiles) - 1 - tl.program_id(0) // KV_HEADS
    entry, first_tile = find_owner(tiles, tile)
    if (tile < 0) & (tl.program_id(0) > 0):
        return
    await_inputs(PDL)
    if tile < 0:
        return

    first_token = tl.load(starts + entry)
    count = tl.load(starts + entry + 1) - first_token
    context = tl.load(context_lens + entry)
    table = blocks + tl.load(rows + entry) * blocks_stride
    first_query = (tile - first_tile) * QUERIES
    query = first_query + tl.arange(0, QUERIES)
    real = query < count * GROUP
    head_at = ((first_token + query // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + query % GROUP
    queries = load_heads(q, head_at * (1 + GATED), real, KEY, KEY_SPAN)
    last_visible = tl.minimum(context - count + query // GROUP, context - 1)
    seen_by_any = tl.minimum(context - count + (first_query + QUERIES - 1) // GROUP + 1, context)

    peak, total, acc = empty_softmax(QUERIES, VALUE_SPAN)
    if sink_logits is not None:
        peak, total = tl.load(sink_logits + kv_head * GROUP + query % GROUP) * _LOG2_E, total + 1
    elif WINDOW > 0:  # A query may see nothing of the first tile.
        peak = tl.full((QUERIES,), -1e30, tl.float32)
    if SINKS > 0:
        peak, total, acc = attend(
            peak, total, acc, queries, sink_keys, sink_values, None, kv_head, 0, SINKS, SINKS - 1, sink_scale,
            SINK_HEADS, BLOCK, KEY, VALUE, KEYS, False,
        )  # fmt: skip
        acc /= value_scale  # Into the pages' units.
    if WINDOW > 0:
        STEP: tl.constexpr = min(BLOCK, KEYS)
        first_masked = tl.maximum(context - count + first_query // GROUP + 1 - WINDOW, 0) // STEP * STEP
    else:
        first_masked = (context - count + first_query // GROUP + 1) // KEYS * KEYS
        peak, total, acc = attend(
            peak, total, acc, queries, keys, values, table, kv_head, 0, first_masked, None, scale,
            BLOCK_STRIDE, BLOCK, KEY, VALUE, KEYS, TMA,
        )  # fmt: skip
    peak, total, acc = attend(
        peak, total, acc, queries, keys, values, table, kv_head, first_masked, seen_by_any, last_visible[:, None],
        scale, BLOCK_STRIDE, BLOCK, KEY, VALUE, KEYS, TMA, WINDOW,
    )  # fmt: skip
    _store_gated(out, q, head_at, real, acc * (value_scale / total)[:, None], VALUE, GATED)


@triton.jit(do_not_specialize=["entries"])
def _decode(
    keys: tl.tensor, values: tl.tensor, q: tl.tensor, out: tl.tensor, rows: tl.tensor, starts: tl.tensor,
    context_lens: tl.tensor, blocks: tl.tensor, blocks_stride: tl.tensor, entries: tl.tensor, scale: tl.tensor,
    value_scale: tl.tensor, sink_keys: tl.tensor, sink_values: tl.tensor, sink_scale: tl.tensor, sink_logits: tl.tensor,
    partials: tl.tensor, log_weights: tl.tensor, arrivals: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEY_SPAN: tl.constexpr, VALUE_SPAN: tl.constexpr, ENTRY_SPAN: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, LEAST_TILES: tl.constexpr, GROUP_SPAN: tl.constexpr, MERGE_SPAN: tl.constexpr,
    PREFETCH_KEYS: tl.constexpr, SINKS: tl.constexpr, SINK_HEADS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr, WINDOW: tl.constexpr, GATED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Split-KV: all entries' key tiles are laid end to end, and each program takes an equal split.

    A long context among short ones thus costs only its bytes. Where splits cut an entry, each leaves a partial
    result, and the last to arrive merges them, always in the same order.
    """
    kv_head, split = tl.program_id(0), tl.program_id(1)
    counts, contexts = entry_sizes(starts, context_lens, entries, ENTRY_SPAN)
    tiles = tl.where(counts == 1, tl.cdiv(contexts - _behind_window(contexts, WINDOW), KEYS), 0)
    all_tiles = tl.sum(tiles)
    split_tiles = tl.maximum(tl.cdiv(all_tiles, tl.num_programs(1)), LEAST_TILES)
    tile = split * split_tiles
    end_tile = tl.minimum(tile + split_tiles, all_tiles)
    entry, first_tile = find_owner(tiles, tile)
    member = tl.arange(0, QUERIES)
    real = member < GROUP
    if (tile >= end_tile) & (split > 0):
        return  # Without waiting, which frees the SM for the next kernel.
    if PDL and PREFETCH_KEYS > 0:
        # A lone request's kernels are so short that the first trip to memory shows. Make it while waiting.
        known = tl.load(context_lens)
        hidden = _behind_window(known, WINDOW)
        ahead = hidden + tile * KEYS + tl.arange(0, PREFETCH_KEYS)
        ahead = tl.minimum(ahead, tl.minimum(hidden + end_tile * KEYS, known) - 1)
        LINES: tl.constexpr = max(2, KEY_SPAN // 64)
        page = tl.load(blocks + tl.load(rows) * blocks_stride + ahead // BLOCK, known > 0, other=0).to(tl.int64)
        cached = (page * BLOCK_STRIDE + kv_head) * BLOCK + tl.maximum(ahead, 0) % BLOCK
        prefetch(keys + cached * KEY, 0, KEY, LINES)
        prefetch(values + cached * VALUE, 0, VALUE, LINES)
    if sink_logits is not None:
        sinks = tl.load(sink_logits + kv_head * GROUP + member, real, other=0.0) * _LOG2_E
    await_inputs(PDL)

    while tile < end_tile:
        token = tl.load(starts + entry)
        context = tl.load(context_lens + entry) * (tl.load(starts + entry + 1) - token == 1)
        table = blocks + tl.load(rows + entry) * blocks_stride
        first_key = _behind_window(context, WINDOW)
        next_tile = first_tile + tl.cdiv(context - first_key, KEYS)
        if context > 0:
            first_head = (token.to(tl.int64) * KV_HEADS + kv_head) * GROUP
            queries = load_heads(q, (first_head + member) * (1 + GATED), real, KEY, KEY_SPAN)
            begin = first_key + (tile - first_tile) * KEYS
            end = tl.minimum(first_key + (end_tile - first_tile) * KEYS, context)
            peak, total, acc = empty_softmax(QUERIES, VALUE_SPAN)
            # Sinks go with the entry's first split, so they count once.
            if sink_logits is not None:
                peak, total = tl.where(begin == first_key, sinks, peak), tl.where(begin == first_key, 1.0, total)
            if SINKS > 0:
                peak, total, acc = attend(
                    peak, total, acc, queries, sink_keys, sink_values, None, kv_head, 0,
                    tl.where(begin == first_key, SINKS, 0), SINKS - 1, sink_scale, SINK_HEADS, BLOCK, KEY, VALUE, KEYS,
                    False,
                )  # fmt: skip
                acc /= value_scale
            peak, total, acc = attend(
                peak, total, acc, queries, keys, values, table, kv_head, begin, end, end - 1, scale,
                BLOCK_STRIDE, BLOCK, KEY, VALUE, KEYS, False, ALIGNED=WINDOW == 0,
            )  # fmt: skip
            acc *= (value_scale / total)[:, None]
            first_split = first_tile // split_tiles
            parts = (next_tile - 1) // split_tiles - first_split + 1
            if parts == 1:
                _store_gated(out, q, first_head + member, real, acc, VALUE, GATED)
            else:
                # Split and entry both only grow along the tiles, so their sum names a part uniquely.
                part_at = ((split + entry) * KV_HEADS + kv_head) * GROUP + member
                store_heads(partials, part_at, real, acc, VALUE_SPAN)
                tl.store(log_weights + part_at, peak + tl.log2(total), real)
                if arrives_last(arrivals + entry * KV_HEADS + kv_head, parts):
                    merge_parts(
                        out, q, first_head, partials, log_weights, ((first_split + entry) * KV_HEADS + kv_head) * GROUP,
                        parts, KV_HEADS, GROUP, VALUE, VALUE_SPAN, GROUP_SPAN, MERGE_SPAN, GATED,
                    )  # fmt: skip
        tile, first_tile = next_tile, next_tile
        entry += 1


@triton.jit
def merge_parts(
    out: tl.tensor, q: tl.tensor, first_head: tl.tensor, partials: tl.tensor, log_weights: tl.tensor,
    first_at: tl.tensor, parts: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, VALUE: tl.constexpr,
    VALUE_SPAN: tl.constexpr, GROUP_SPAN: tl.constexpr, MERGE_SPAN: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    member = tl.arange(0, GROUP_SPAN)
    column = tl.arange(0, VALUE_SPAN)[None, None, :]
    peak, total, acc = empty_softmax(GROUP_SPAN, VALUE_SPAN)
    for first in tl.range(0, parts, MERGE_SPAN, num_stages=1):
        part = first + tl.arange(0, MERGE_SPAN)[None, :]
        at = first_at + part * KV_HEADS * GROUP + tl.minimum(member, GROUP - 1)[:, None]
        # Other SMs wrote these, so the loads bypass this one's cache.
        logs = tl.load(log_weights + at, part < parts, other=-float("inf"), cache_modifier=".cg")
        results = tl.load(
            partials + at[:, :, None] * VALUE_SPAN + column,
            (part < parts)[:, :, None],
            other=0.0,
            cache_modifier=".cg",
        )
        new_peak = tl.maximum(peak, tl.max(logs, 1))
        weights, decay = tl.exp2(logs - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        acc = acc * decay[:, None] + tl.sum(results * weights[:, :, None], 1)
        peak = new_peak
    _store_gated(out, q, first_head + member, member < GROUP, acc / total[:, None], VALUE, GATED)


@triton.jit
def _behind_window(context: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """How many keys a context's last token does not see."""
    return tl.maximum(context - WINDOW, 0) if WINDOW > 0 else 0


@triton.jit
def _store_gated(
    out: tl.tensor, q: tl.tensor, at: tl.tensor, real: tl.tensor, heads: tl.tensor, WIDTH: tl.constexpr,
    GATED: tl.constexpr,
) -> None:  # fmt: skip
    if GATED:
        heads *= tl.sigmoid(load_heads(q, 2 * at + 1, real, WIDTH, heads.shape[1]).to(tl.float32))
    store_heads(out, at, real, heads, WIDTH)


@triton.jit
def attend(
    peak: tl.tensor, total: tl.tensor, acc: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    table: tl.tensor, kv_head: tl.tensor, begin: tl.tensor, end: tl.tensor, last_visible: tl.tensor, scale: tl.tensor,
    STRIDE: tl.constexpr, BLOCK: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr,
    TMA: tl.constexpr, WINDOW: tl.constexpr = 0, ALIGNED: tl.constexpr = True,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Fold keys `begin` to `end` into a running base-2 softmax. With no `last_visible`, nothing is masked.

    With no `table`, the keys are not paged but [keys, STRIDE, width].
    ALIGNED: `begin` is a multiple of BLOCK or of KEYS.
    """
    for start in range(begin, end, KEYS):
        position = start + tl.arange(0, KEYS)
        written = None if last_visible is None else position < end
        if TMA:
            first = (tl.load(table + start // BLOCK) * STRIDE + kv_head) * BLOCK + start % BLOCK
            key_tile = keys.load([first, 0])
        else:
            if table is None:
                cached = position * STRIDE + kv_head
            else:
                if ALIGNED and BLOCK >= KEYS:
                    block, offset = tl.load(table + start // BLOCK), start % BLOCK + tl.arange(0, KEYS)
                else:
                    block = tl.load(table + tl.minimum(position, end - 1) // BLOCK)
                    offset = (tl.arange(0, KEYS) if ALIGNED else position) % BLOCK
                cached = (block.to(tl.int64) * STRIDE + kv_head) * BLOCK + offset
            key_tile = upcast(load_heads(keys, cached, written, KEY, queries.shape[1]), queries.dtype)
        scores = tl.dot(queries, key_tile.T, input_precision="ieee")
        if last_visible is not None:
            visible = position[None, :] <= last_visible
            if WINDOW > 0:
                visible &= position[None, :] > last_visible - WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        if TMA:
            value_tile = values.load([first, 0])
            if last_visible is not None:
                value_tile = tl.where((position < end)[:, None], value_tile, 0.0)
        else:
            value_tile = upcast(load_heads(values, cached, written, VALUE, acc.shape[1]), queries.dtype)
        acc = tl.dot(weights.to(value_tile.dtype), value_tile, acc * decay[:, None], input_precision="ieee")
        peak = new_peak
    return peak, total, acc


@triton.jit
def empty_softmax(QUERIES: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each query's highest score, sum of weights and weighted sum of values, before any key."""
    peak = tl.full((QUERIES,), -float("inf"), tl.float32)
    return peak, tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, WIDTH), tl.float32)


@triton.jit
def entry_sizes(
    starts: tl.tensor, context_lens: tl.tensor, entries: tl.tensor, SPAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    entry = tl.arange(0, SPAN)
    real = entry < entries
    counts = tl.load(starts + entry + 1, real, other=0) - tl.load(starts + entry, real, other=0)
    return counts, tl.load(context_lens + entry, real, other=0)


@triton.jit
def load_heads(base: tl.tensor, at: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, SPAN)[None, :]
    inside = column < WIDTH
    if real is not None:
        inside &= real[:, None]
    return tl.load(base + at[:, None] * WIDTH + column, inside, other=0.0)


@triton.jit
def store_heads(base: tl.tensor, at: tl.tensor, real: tl.tensor, heads: tl.tensor, WIDTH: tl.constexpr) -> None:
    column = tl.arange(0, heads.shape[1])[None, :]
    tl.store(base + at[:, None] * WIDTH + column, heads, real[:, None] & (column < WIDTH))
