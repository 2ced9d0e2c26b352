"""Expanded MLA, for chunks of prompts: their contexts' rows are gathered, and expanded to keys and values.

That happens for as many heads at a time as fit a workspace of fixed size, so a long context needs no more memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.attention.paged import empty_softmax, entry_sizes
from shardline.kernels.layouts import Batch, MlaCache, MlaWeights, Prompts
from shardline.kernels.mla import EXPANDED_SM90, MLA_EXPANDED, MlaShape
from shardline.kernels.mla.tiles import expanded_tiles
from shardline.kernels.quant.fp8 import upcast
from shardline.kernels.runtime.launcher import Launcher, await_inputs, find_owner, power_of_two
from shardline.kernels.runtime.nvrtc import CudaKernel, TensorMap

WORKSPACE_BYTES = 512 << 20
_PAGE = tl.constexpr(64)  # Each context is padded with zeros to a multiple of this.
_LONG_CHUNK = 256  # From about here, a chunk's cheaper attention repays expanding its history.


def expansion_pays(batch: Batch, latent: MlaWeights, q: Tensor) -> bool:
    if (prompts := batch.prompts) is None:
        return False
    tokens, entries = len(q) - prompts.first_token, len(batch.context_lens) - prompts.first_entry
    pays = prompts.keys <= 2 * tokens or tokens >= _LONG_CHUNK * entries
    return pays and _heads_at_once(_padded_keys(batch, prompts), latent, q) > 0


def _padded_keys(batch: Batch, prompts: Prompts) -> int:
    page: int = _PAGE.value
    return (prompts.keys + (page - 1) * (len(batch.context_lens) - prompts.first_entry)) // page * page


def _heads_at_once(keys: int, latent: MlaWeights, q: Tensor) -> int:
    heads, up_rows, rank = latent.up.shape
    row_width = rank + q.shape[1] // heads - latent.nope_dim
    return min(heads, (WORKSPACE_BYTES // q.itemsize // max(1, keys) - row_width) // up_rows)


def attend_expanded(
    gpu: Launcher, mla: MlaShape, q: Tensor, rotated: Tensor, out: Tensor, batch: Batch, prompts: Prompts,
    cache: MlaCache, latent: MlaWeights, scale: float,
) -> None:  # fmt: skip
    """Fills the prompts' tokens of `out`. `scale` is in base 2."""
    (heads, up_rows, rank), (_, block_size, row_width) = latent.up.shape, cache.rows.shape
    keys, nope_dim, rope, value = _padded_keys(batch, prompts), mla.nope_dim, mla.rope_dim, mla.value_dim
    at_once, entries = _heads_at_once(keys, latent, q), len(batch.context_lens)
    # Always whole on a GPU: the allocator would otherwise keep a piece of every size.
    workspace = q.new_empty(WORKSPACE_BYTES // q.itemsize if q.is_cuda else keys * (row_width + at_once * up_rows))
    gathered = workspace[: keys * row_width].view(keys, row_width)
    places = (batch.entries.starts, batch.context_lens, prompts.first_entry, entries)
    entry_span = power_of_two(len(batch.blocks))
    gpu.launch(
        _gather, (keys // _PAGE.value,), gpu.loadable(cache.rows), gathered, batch.entries.rows, batch.blocks,
        batch.blocks.stride(0), *places, float(cache.scale), BLOCK=block_size, WIDTH=row_width, ENTRY_SPAN=entry_span,
    )  # fmt: skip
    tiles = expanded_tiles(gpu.platform, max(nope_dim + rope, value) * q.itemsize)
    query_tiles = (len(q) - prompts.first_token) // tiles.queries + entries - prompts.first_entry
    first_span = max(16, power_of_two(nope_dim + 1) // 2)
    for first in range(0, heads, at_once):
        up = latent.up[first : first + at_once]
        expanded = workspace[keys * row_width :][: keys * len(up) * up_rows].view(keys, len(up) * up_rows)
        torch.mm(gathered[:, :rank], up.flatten(0, 1).T, out=expanded)
        args = (q, rotated, out, q.stride(0), *places, first, len(up), scale)
        shape = {"HEADS": heads, "NOPE": nope_dim, "VALUE": value}
        if gpu.dispatcher.resolve(MLA_EXPANDED, mla).implementation is EXPANDED_SM90:
            maps = (TensorMap(rows[None], 64) for rows in (expanded, gathered))
            gpu.launch_cuda(CudaKernel("mla/expanded", q.dtype, tuple(shape.items())), *maps, *args)
            continue
        gpu.launch(
            _expanded, (len(up) * query_tiles,), expanded, gathered, *args, **shape, RANK=rank, ROPE=rope,
            FIRST_SPAN=first_span, SECOND_SPAN=max(16, power_of_two(nope_dim - first_span)),
            ROPE_SPAN=max(16, power_of_two(rope)), VALUE_SPAN=max(16, power_of_two(value)), ENTRY_SPAN=entry_span,
            QUERIES=tiles.queries, KEYS=tiles.keys, num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip


@triton.jit(do_not_specialize=["first_entry", "entries"])
def _gather(
    cached: tl.tensor, gathered: tl.tensor, rows: tl.tensor, blocks: tl.tensor, blocks_stride: tl.tensor,
    starts: tl.tensor, context_lens: tl.tensor, first_entry: tl.tensor, entries: tl.tensor, scale: tl.tensor,
    BLOCK: tl.constexpr, WIDTH: tl.constexpr, ENTRY_SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    page = tl.program_id(0)
    _, contexts = entry_sizes(starts + first_entry, context_lens + first_entry, entries - first_entry, ENTRY_SPAN)
    entry, first_page = find_owner(tl.cdiv(contexts, _PAGE), page)
    entry += first_entry
    await_inputs(PDL)
    if entry >= entries:
        return
    position = (page - first_page) * _PAGE + tl.arange(0, _PAGE)[:, None]
    written = position < tl.load(context_lens + entry)
    block = tl.load(blocks + tl.load(rows + entry) * blocks_stride + position // BLOCK, written, other=0)
    source = cached + (block.to(tl.int64) * BLOCK + position % BLOCK) * WIDTH
    target = gathered + (page * _PAGE + tl.arange(0, _PAGE)[:, None]) * WIDTH
    for first in tl.static_range(0, WIDTH, 64):
        column = first + tl.arange(0, 64)[None, :]
        values = upcast(tl.load(source + column, written & (column < WIDTH), other=0.0), tl.float32)
        tl.store(target + column, values * scale, column < WIDTH)


@triton.jit(do_not_specialize=["first_entry", "entries", "first_head", "heads"])
def _expanded(
    expanded: tl.tensor, gathered: tl.tensor, q: tl.tensor, rotated: tl.tensor, out: tl.tensor, q_stride: tl.tensor,
    starts: tl.tensor, context_lens: tl.tensor, first_entry: tl.tensor, entries: tl.tensor, first_head: tl.tensor,
    heads: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, NOPE: tl.constexpr, VALUE: tl.constexpr, RANK: tl.constexpr, ROPE: tl.constexpr,
    FIRST_SPAN: tl.constexpr, SECOND_SPAN: tl.constexpr, ROPE_SPAN: tl.constexpr, VALUE_SPAN: tl.constexpr,
    ENTRY_SPAN: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a tile of one head's queries, the latest first. A key is in up to three pieces, unpadded."""
    counts, contexts = entry_sizes(starts + first_entry, context_lens + first_entry, entries - first_entry, ENTRY_SPAN)
    tiles = tl.where(contexts > 0, tl.cdiv(counts, QUERIES), 0)
    tile, member = tl.sum(tiles) - 1 - tl.program_id(0) // heads, tl.program_id(0) % heads
    if tile < 0:
        return
    entry, first_tile = find_owner(tiles, tile)
    first_key = tl.sum(tl.where(tl.arange(0, ENTRY_SPAN) < entry, tl.cdiv(contexts, _PAGE), 0)) * _PAGE
    first_token, context = tl.load(starts + first_entry + entry), tl.load(context_lens + first_entry + entry)
    count = tl.load(starts + first_entry + entry + 1) - first_token
    query = (tile - first_tile) * QUERIES + tl.arange(0, QUERIES)[:, None]
    token, head = (first_token + tl.minimum(query, count - 1)).to(tl.int64), first_head + member
    last_visible = context - count + tl.minimum(query, count - 1)

    nope = q + token * q_stride + head * (NOPE + ROPE)
    first_queries = _load_piece(nope, 0, NOPE, FIRST_SPAN)
    if NOPE > FIRST_SPAN:
        second_queries = _load_piece(nope, FIRST_SPAN, NOPE, SECOND_SPAN)
    rope_queries = _load_piece(rotated + (token * HEADS + head) * ROPE, 0, ROPE, ROPE_SPAN)
    peak, total, acc = empty_softmax(QUERIES, VALUE_SPAN)
    for start in range(0, tl.max(last_visible) + 1, KEYS):
        key = first_key + start + tl.arange(0, KEYS)[:, None]
        row = expanded + (key * heads + member) * (NOPE + VALUE)
        rope_keys = _load_piece(gathered + key * (RANK + ROPE), RANK, RANK + ROPE, ROPE_SPAN)
        scores = tl.dot(rope_queries, rope_keys.T, input_precision="ieee")
        scores = tl.dot(first_queries, _load_piece(row, 0, NOPE, FIRST_SPAN).T, scores, input_precision="ieee")
        if NOPE > FIRST_SPAN:
            second_keys = _load_piece(row, FIRST_SPAN, NOPE, SECOND_SPAN)
            scores = tl.dot(second_queries, second_keys.T, scores, input_precision="ieee")
        scores = tl.where(start + tl.arange(0, KEYS)[None, :] <= last_visible, scores * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total, peak = total * decay + tl.sum(weights, 1), new_peak
        values = _load_piece(row, NOPE, NOPE + VALUE, VALUE_SPAN)
        acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
    column = tl.arange(0, VALUE_SPAN)[None, :]
    tl.store(out + (token * HEADS + head) * VALUE + column, acc / total[:, None], (query < count) & (column < VALUE))


@triton.jit
def _load_piece(rows: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    column = FIRST + tl.arange(0, SPAN)[None, :]
    return tl.load(rows + column, column < END, other=0.0)
