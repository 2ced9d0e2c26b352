"""The bookkeeping of speculation, without the host. A program takes one entry."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.layouts import Batch, Entries, RowTable
from shardline.kernels.rows.batch import new_slots, store_slots
from shardline.kernels.runtime.launcher import Launcher, await_inputs, power_of_two
from shardline.kernels.sampling.candidates import NO_CANDIDATE, read_entry, unpack_candidates


def prepare_verification(
    gpu: Launcher, table: RowTable, entries: Entries, width: int, block_size: int, singly: bool
) -> Batch:
    count = len(entries.rows)
    parts = count * (width if singly else 2)
    sizes = (count * width, count * width, count * width, parts, parts, parts + 1)
    token_ids, positions, shifted, context_lens, rows, starts = (entries.rows.new_empty(size) for size in sizes)
    slots, tables = new_slots(table, count * width)
    gpu.launch(
        _prepare_verification, (count,), table, entries, token_ids, positions, shifted, slots, context_lens, rows,
        starts, table.token_ids.stride(0), table.blocks.stride(0), **tables, WIDTH=width, SPAN=power_of_two(width),
        BLOCK=block_size, SINGLY=singly, num_warps=1,
    )  # fmt: skip
    own = Entries(rows, starts)
    return Batch.of(table, token_ids, positions, slots, context_lens, own, 0 if singly else count, width, shifted)


@triton.jit
def _prepare_verification(
    table: tl.tuple, entries: tl.tuple, token_ids: tl.tensor, positions: tl.tensor, rope_positions: tl.tensor,
    slots: tl.tensor, context_lens: tl.tensor, rows: tl.tensor, starts: tl.tensor, ids_stride: tl.tensor,
    blocks_stride: tl.tensor, tables_stride: tl.tensor, slots_stride: tl.tensor, TABLES: tl.constexpr,
    WIDTH: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr, SINGLY: tl.constexpr,
) -> None:  # fmt: skip
    entry, place = tl.program_id(0), tl.arange(0, SPAN)
    row, count, _ = read_entry(table, entries, entry)
    count *= 1 + tl.load(table.drafts + row)
    computed = tl.load(table.computed + row)
    token, live, owned = entry * WIDTH + place, place < count, place < WIDTH
    position = tl.where(live, computed + place, 0)
    blocks = table.blocks + row * blocks_stride
    store_slots(slots + token, owned, blocks, position, live, tables_stride, slots_stride, TABLES, BLOCK)
    tl.store(token_ids + token, tl.load(table.token_ids + row * ids_stride + position, live, other=0), owned)
    tl.store(positions + token, position, owned)
    tl.store(rope_positions + token, tl.maximum(position + tl.load(table.rope_shift + row), 0), owned)
    if SINGLY:
        part, end, context = token, token + 1, tl.where(live, position + 1, 0)
    else:
        part, owned = 2 * entry + place, place < 2
        end = entry * WIDTH + tl.where(place == 0, count, WIDTH)
        context = tl.where(live & (place == 0), computed + count, 0)
    tl.store(rows + part, row.to(tl.int32), owned)
    tl.store(context_lens + part, context, owned)
    tl.store(starts + part + 1, end, owned)
    tl.store(starts, 0, entry == 0)


def take_last_drawn(gpu: Launcher, x: Tensor, drawn: Tensor) -> Tensor:
    assert x.is_contiguous() and drawn.is_contiguous()
    (count, width), hidden = drawn.shape, x.shape[1]
    out = x.new_empty(count, hidden)
    gpu.launch(
        _take_last_drawn, (count,), x, drawn, out,
        WIDTH=width, SPAN=power_of_two(width), HIDDEN=hidden, HIDDEN_SPAN=power_of_two(hidden),
    )  # fmt: skip
    return out


@triton.jit
def _take_last_drawn(
    x: tl.tensor, drawn: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr, HIDDEN: tl.constexpr,
    HIDDEN_SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    entry, place, column = tl.program_id(0), tl.arange(0, SPAN), tl.arange(0, HIDDEN_SPAN)
    await_inputs(PDL)
    last = tl.max(tl.where(tl.load(drawn + entry * WIDTH + place, place < WIDTH, other=-1) >= 0, place, 0))
    taken = tl.load(x + (entry * WIDTH + last) * HIDDEN + column, column < HIDDEN)
    tl.store(out + entry * HIDDEN + column, taken, column < HIDDEN)


def append_draft(
    gpu: Launcher, candidates: Tensor, table: RowTable, entries: Entries, place: int, block_size: int
) -> Batch:
    assert candidates.is_contiguous()
    token_ids, positions, shifted, context_lens = (torch.empty_like(entries.rows) for _ in range(4))
    slots, tables = new_slots(table, len(positions))
    gpu.launch(
        _append_draft, (len(positions),), candidates, table, entries, token_ids, positions, shifted, slots,
        context_lens, place, table.token_ids.stride(0), table.blocks.stride(0), **tables,
        CANDIDATES=candidates.shape[1], SPAN=power_of_two(candidates.shape[1]), BLOCK=block_size, num_warps=1,
    )  # fmt: skip
    return Batch.of(table, token_ids, positions, slots, context_lens, entries, 0, 1, shifted)


@triton.jit(do_not_specialize=["place"])
def _append_draft(
    candidates: tl.tensor, table: tl.tuple, entries: tl.tuple, token_ids: tl.tensor, positions: tl.tensor,
    rope_positions: tl.tensor, slots: tl.tensor, context_lens: tl.tensor, place: tl.tensor, ids_stride: tl.tensor,
    blocks_stride: tl.tensor, tables_stride: tl.tensor, slots_stride: tl.tensor, TABLES: tl.constexpr,
    CANDIDATES: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """This kernel writes a Batch, so the next kernel must not use PDL."""
    entry, index = tl.program_id(0), tl.arange(0, SPAN)
    row, _, draws = read_entry(table, entries, entry)
    offered = tl.load(candidates + entry * CANDIDATES + index, index < CANDIDATES, other=NO_CANDIDATE)
    score, token = unpack_candidates(tl.max(offered))
    at = tl.load(table.length + row) + place
    live = draws & (tl.load(table.drafts + row) == place) & (at + 1 < tl.load(table.max_length + row))
    live &= tl.abs(score) < float("inf")
    position = tl.where(live, at - 1, 0)
    blocks = table.blocks + row * blocks_stride
    store_slots(slots + entry, None, blocks, position, live, tables_stride, slots_stride, TABLES, BLOCK)
    tl.debug_barrier()  # Every thread has read the row before one rewrites it.

    tl.store(table.token_ids + row * ids_stride + at, token, live)
    tl.store(table.drafts + row, place + 1, live)
    tl.store(token_ids + entry, tl.where(live, token, 0))
    tl.store(positions + entry, position)
    tl.store(rope_positions + entry, tl.maximum(position + tl.load(table.rope_shift + row), 0))
    tl.store(context_lens + entry, tl.where(live, at, 0))


def mask_drafts(gpu: Launcher, table: RowTable, entries: Entries, width: int, mask_token: int) -> Tensor:
    ends = entries.rows.new_empty(len(entries.rows) * width)
    gpu.launch(
        _mask_drafts, (len(entries.rows),), table, entries, ends, mask_token, table.token_ids.stride(0), WIDTH=width,
        SPAN=power_of_two(width), num_warps=1,
    )  # fmt: skip
    return ends


@triton.jit
def _mask_drafts(
    table: tl.tuple, entries: tl.tuple, ends: tl.tensor, mask_token: tl.tensor, ids_stride: tl.tensor,
    WIDTH: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """This kernel writes part of a Batch, so the next kernel must not use PDL."""
    entry, place = tl.program_id(0), tl.arange(0, SPAN)
    await_inputs(PDL)
    row, _, draws = read_entry(table, entries, entry)
    length = tl.load(table.length + row)
    count = tl.minimum(WIDTH - 1, tl.load(table.max_length + row) - 1 - length)
    tl.store(table.token_ids + row * ids_stride + length + place, mask_token, draws & (place < count))
    tl.store(table.drafts + row, count, draws)
    tl.store(ends + entry * WIDTH + place, tl.where(draws & (place <= count), length + count, 0), place < WIDTH)


def unmask_drafts(gpu: Launcher, candidates: Tensor, table: RowTable, entries: Entries) -> None:
    assert candidates.is_contiguous()
    width = len(candidates) // len(entries.rows)
    gpu.launch(
        _unmask_drafts, (len(entries.rows),), candidates, table, entries, table.token_ids.stride(0), WIDTH=width,
        PLACES=power_of_two(width), CANDIDATES=candidates.shape[1], SPAN=power_of_two(candidates.shape[1]),
    )  # fmt: skip


@triton.jit
def _unmask_drafts(
    candidates: tl.tensor, table: tl.tuple, entries: tl.tuple, ids_stride: tl.tensor, WIDTH: tl.constexpr,
    PLACES: tl.constexpr, CANDIDATES: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    entry, draft, index = tl.program_id(0), tl.arange(0, PLACES), tl.arange(0, SPAN)[None, :]
    await_inputs(PDL)
    row, _, draws = read_entry(table, entries, entry)
    masked = draws & (draft < tl.load(table.drafts + row))
    at = (entry * WIDTH + 1 + draft)[:, None] * CANDIDATES + index
    offered = tl.load(candidates + at, masked[:, None] & (index < CANDIDATES), other=NO_CANDIDATE)
    score, token = unpack_candidates(tl.max(offered, 1))
    count = tl.min(tl.where(masked & (tl.abs(score) < float("inf")), PLACES, draft))
    tl.debug_barrier()  # Every thread has read the row before one rewrites it.

    tl.store(table.token_ids + row * ids_stride + tl.load(table.length + row) + draft, token, draft < count)
    tl.store(table.drafts + row, count, draws)


def look_up_drafts(gpu: Launcher, table: RowTable, entries: Entries, lengths: range, most: int) -> None:
    gpu.launch(
        _look_up_drafts, (len(entries.rows),), table, entries, table.token_ids.stride(0), SHORTEST=lengths.start,
        LONGEST=lengths[-1], MOST=most, MOST_SPAN=power_of_two(most), SPAN=4096, num_warps=16, num_stages=1,
    )  # fmt: skip


@triton.jit
def _look_up_drafts(
    table: tl.tuple, entries: tl.tuple, ids_stride: tl.tensor, SHORTEST: tl.constexpr, LONGEST: tl.constexpr,
    MOST: tl.constexpr, MOST_SPAN: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    row, _, draws = read_entry(table, entries, tl.program_id(0))
    if not draws:
        return
    tokens, length = table.token_ids + row * ids_stride, tl.load(table.length + row)
    bests = tl.zeros((SPAN,), tl.int64)  # A match's size, then the position that follows it.
    for first in range(0, length, SPAN):
        source = first + tl.arange(0, SPAN)
        size = tl.zeros((SPAN,), tl.int32)
        for back in range(1, tl.minimum(LONGEST + 1, length)):
            matching = (size == back - 1) & (source >= back) & (source < length)
            size += (tl.load(tokens + source - back, matching, other=-1) == tl.load(tokens + length - back)).to(
                tl.int32
            )
        bests = tl.maximum(bests, (size.to(tl.int64) << 32) | source)
    best = tl.max(bests)
    if (best >> 32) >= SHORTEST:
        start, place = best.to(tl.int32), tl.arange(0, MOST_SPAN)
        count = tl.minimum(MOST, tl.load(table.max_length + row) - 1 - length)
        tl.store(tokens + length + place, tl.load(tokens + start + place % (length - start)), place < count)
        tl.store(table.drafts + row, count)
