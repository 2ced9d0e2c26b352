"""Paged attention for the tokens of images that attend in both directions."""

import math

import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.attention.paged import empty_softmax, load_heads, store_heads
from shardline.kernels.attention.tiles import prefill_tiles
from shardline.kernels.layouts import Batch, KVCache
from shardline.kernels.quant.fp8 import upcast
from shardline.kernels.runtime.launcher import Launcher, ceil_div, power_of_two


def attend_within_images(
    gpu: Launcher, q: Tensor, out: Tensor, batch: Batch, cache: KVCache, scale: float, runs: Tensor, longest: int
) -> None:
    assert q.is_contiguous() and out.is_contiguous() and q.shape == out.shape
    _, kv_heads, block_size, width = cache.keys.shape
    group, span = q.shape[1] // kv_heads, max(16, power_of_two(width))
    tiles = prefill_tiles(gpu.platform, span * q.itemsize, q.itemsize, block_size, plain_pages=False)
    gpu.launch(
        _attend_within_images, (ceil_div(longest * group, tiles.queries), kv_heads, len(runs)), q, out,
        gpu.loadable(cache.keys), gpu.loadable(cache.values), batch.blocks, batch.blocks.stride(0), runs,
        scale * cache.key_scale * math.log2(math.e), float(cache.value_scale), KV_HEADS=kv_heads, GROUP=group,
        BLOCK=block_size, BLOCK_STRIDE=cache.block_stride, WIDTH=width, SPAN=span, WINDOW=cache.window or 2**30,
        QUERIES=tiles.queries, KEYS=tiles.keys, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip


@triton.jit
def _attend_within_images(
    q: tl.tensor, out: tl.tensor, keys: tl.tensor, values: tl.tensor, blocks: tl.tensor, blocks_stride: tl.tensor,
    runs: tl.tensor, scale: tl.tensor, value_scale: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_STRIDE: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, WINDOW: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a tile of (token, head) pairs of one KV head."""
    first_query, kv_head, run = tl.program_id(0) * QUERIES, tl.program_id(1), runs + 4 * tl.program_id(2)
    first_token, first_position, count = tl.load(run + 1), tl.load(run + 2), tl.load(run + 3)
    if first_query >= count * GROUP:
        return
    table, end = blocks + tl.load(run) * blocks_stride, first_position + count
    query = first_query + tl.arange(0, QUERIES)
    real = query < count * GROUP
    head_at = ((first_token + query // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + query % GROUP
    queries = load_heads(q, head_at, real, WIDTH, SPAN)
    last_hidden = tl.minimum(first_position + query // GROUP, end - 1) - WINDOW
    _, total, acc = empty_softmax(QUERIES, SPAN)
    peak = tl.full((QUERIES,), -1e30, tl.float32)  # A query may see nothing of the first tile.
    for start in range(tl.maximum(first_position + first_query // GROUP + 1 - WINDOW, 0), end, KEYS):
        position = start + tl.arange(0, KEYS)
        written = position < end
        block = tl.load(table + position // BLOCK, written, other=0).to(tl.int64)
        cached = (block * BLOCK_STRIDE + kv_head) * BLOCK + position % BLOCK
        key_tile = upcast(load_heads(keys, cached, written, WIDTH, SPAN), queries.dtype)
        scores = tl.dot(queries, key_tile.T, input_precision="ieee") * scale
        scores = tl.where(written[None, :] & (position[None, :] > last_hidden[:, None]), scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        value_tile = upcast(load_heads(values, cached, written, WIDTH, SPAN), queries.dtype)
        acc = tl.dot(weights.to(value_tile.dtype), value_tile, acc * decay[:, None], input_precision="ieee")
        peak = new_peak
    store_heads(out, head_at, real, acc * (value_scale / total)[:, None], WIDTH)
