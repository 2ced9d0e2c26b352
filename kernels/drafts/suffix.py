"""Suffix lookup by brute force: each program searches one tile of the earlier replies, or of the row's own tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.drafts.reference import Replies
from shardline.kernels.layouts import Entries, RowTable
from shardline.kernels.runtime.launcher import Launcher, await_inputs, ceil_div, power_of_two
from shardline.kernels.sampling.candidates import read_entry

_TILE = 4096


def look_up_suffixes(
    gpu: Launcher, table: RowTable, entries: Entries, replies: Replies, depth: int, factor: float, most: int
) -> None:
    ring, context = len(replies.tokens), table.token_ids.shape[1]
    tiles = ceil_div(ring, _TILE) + ceil_div(context, _TILE)
    bests: Tensor = entries.rows.new_empty((len(entries.rows), tiles), dtype=torch.int64)
    args = (table, entries, replies, bests, table.token_ids.stride(0))
    gpu.launch(
        _search, (len(entries.rows), tiles), *args, RING=ring, DEPTH=depth, TILE=_TILE, num_warps=8, num_stages=1
    )
    gpu.launch(
        _continue, (len(entries.rows),), *args, float(factor), RING=ring, TILES=tiles, TILE_SPAN=power_of_two(tiles),
        MOST=most, PLACES=power_of_two(most + 1), num_warps=1,
    )  # fmt: skip


@triton.jit
def _search(
    table: tl.tuple, entries: tl.tuple, replies: tl.tuple, bests: tl.tensor, ids_stride: tl.tensor, RING: tl.constexpr,
    DEPTH: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A match is packed as its size, then its place: the ring from its oldest token on, and after it the row."""
    RING_TILES: tl.constexpr = (RING + TILE - 1) // TILE
    entry, tile = tl.program_id(0), tl.program_id(1)
    await_inputs(PDL)
    row, _, draws = read_entry(table, entries, entry)
    own, length = table.token_ids + row * ids_stride, tl.load(table.length + row)
    if tile < RING_TILES:
        tokens, wrap, source = replies.tokens, RING - 1, tile * TILE + tl.arange(0, TILE)
        alive = tl.load(replies.scopes + source, source < RING, other=0) == tl.load(replies.row_scopes + row)
        alive &= tl.load(tokens + source, alive, other=-1) >= 0
        order, room = (source - tl.load(replies.oldest)) & wrap, tl.full((TILE,), DEPTH, tl.int32)
    else:
        tokens, wrap, source = own, 0x7FFFFFFF, (tile - RING_TILES) * TILE + tl.arange(0, TILE)
        alive, order, room = source < length, RING + source, source
    size, back = tl.zeros((TILE,), tl.int32), 1
    while draws & (back <= tl.minimum(DEPTH, length)) & (tl.max(alive.to(tl.int32)) > 0):
        alive &= back <= room
        alive &= tl.load(tokens + ((source - back) & wrap), alive, other=-1) == tl.load(own + length - back)
        size, back = size + alive.to(tl.int32), back + 1
    tl.store(bests + entry * tl.num_programs(1) + tile, tl.max((size.to(tl.int64) << 32) | order))


@triton.jit
def _continue(
    table: tl.tuple, entries: tl.tuple, replies: tl.tuple, bests: tl.tensor, ids_stride: tl.tensor, factor: tl.tensor,
    RING: tl.constexpr, TILES: tl.constexpr, TILE_SPAN: tl.constexpr, MOST: tl.constexpr, PLACES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    entry, tile, place = tl.program_id(0), tl.arange(0, TILE_SPAN), tl.arange(0, PLACES)
    await_inputs(PDL)
    row, _, draws = read_entry(table, entries, entry)
    own, length = table.token_ids + row * ids_stride, tl.load(table.length + row)
    best = tl.max(tl.load(bests + entry * TILES + tile, tile < TILES, other=0))
    size, order = (best >> 32).to(tl.int32), best.to(tl.int32)
    if draws & (size > 0):
        if order < RING:
            drafts = tl.load(replies.tokens + ((tl.load(replies.oldest) + order + place) & (RING - 1)))
        else:  # A short cycle goes on into its own drafts.
            drafts = tl.load(own + order - RING + place % (length + RING - order))
        count = tl.minimum(tl.minimum(size * factor, MOST).to(tl.int32), tl.load(table.max_length + row) - 1 - length)
        count = tl.min(tl.where(drafts < 0, tl.minimum(place, count), count))
        tl.store(own + length + place, drafts, place < count)
        tl.store(table.drafts + row, count)
