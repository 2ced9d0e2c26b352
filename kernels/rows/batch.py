"""Building a step's inputs from the row table, and writing its tokens back, without the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.contracts import sampling
from shardline.kernels.layouts import Batch, Entries, RowTable
from shardline.kernels.runtime.launcher import Launcher, await_inputs, power_of_two
from shardline.kernels.sampling.candidates import NO_CANDIDATE, mix, read_entry, unpack_candidates

_NO_TOKEN = tl.constexpr(sampling.NO_TOKEN)
_NOT_FINITE = tl.constexpr(sampling.NOT_FINITE)
_REJECTED = tl.constexpr(sampling.REJECTED)


def prepare_batch(
    gpu: Launcher, table: RowTable, entries: Entries, tokens: int, block_size: int, max_chunks: int
) -> Batch:
    token_ids, positions, rope_positions = (entries.rows.new_empty(tokens) for _ in range(3))
    context_lens, (slots, tables) = torch.empty_like(entries.rows), new_slots(table, tokens)
    gpu.launch(
        _prepare, (len(entries.rows),), table, entries, token_ids, positions, rope_positions, slots, context_lens,
        tokens, table.token_ids.stride(0), table.blocks.stride(0), **tables, BLOCK=block_size, SPAN=512,
    )  # fmt: skip
    return Batch.of(table, token_ids, positions, slots, context_lens, entries, max_chunks, 1, rope_positions)


def new_slots(table: RowTable, tokens: int) -> tuple[Tensor, dict[str, int]]:
    """Room for each block table's slots, aligned as kernels expect, and the arguments of `store_slots`."""
    count, stride = len(table.tables), -(-tokens // 16) * 16
    slots = table.tables.new_empty(count, stride)[:, :tokens]
    return slots, {"tables_stride": table.tables.stride(0), "slots_stride": stride, "TABLES": count}


@triton.jit(do_not_specialize=["tokens"])
def _prepare(
    table: tl.tuple, entries: tl.tuple, token_ids: tl.tensor, positions: tl.tensor, rope_positions: tl.tensor,
    slots: tl.tensor, context_lens: tl.tensor, tokens: tl.tensor, ids_stride: tl.tensor, blocks_stride: tl.tensor,
    tables_stride: tl.tensor, slots_stride: tl.tensor, TABLES: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    entry = tl.program_id(0)
    row, count, _ = read_entry(table, entries, entry)
    computed, shift = tl.load(table.computed + row), tl.load(table.rope_shift + row)
    tl.store(context_lens + entry, tl.where(count > 0, computed + count, 0))
    begin = tl.load(entries.starts + entry)
    # The last entry also fills the padding.
    end = tl.where(entry == tl.num_programs(0) - 1, tokens, tl.load(entries.starts + entry + 1))
    for first in range(begin, end, SPAN):
        token = first + tl.arange(0, SPAN)
        live = token - begin < count
        position = tl.where(live, computed + token - begin, 0)
        blocks = table.blocks + row * blocks_stride
        store_slots(slots + token, token < end, blocks, position, live, tables_stride, slots_stride, TABLES, BLOCK)
        tl.store(token_ids + token, tl.load(table.token_ids + row * ids_stride + position, live, other=0), token < end)
        tl.store(positions + token, position, token < end)
        tl.store(rope_positions + token, tl.maximum(position + shift, 0), token < end)


@triton.jit
def store_slots(
    slots: tl.tensor, mask: tl.tensor, blocks: tl.tensor, position: tl.tensor, live: tl.tensor,
    tables_stride: tl.tensor, slots_stride: tl.tensor, TABLES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Where each block table caches a position, given the row's `blocks` in the first. Padding gets -1."""
    for table in tl.static_range(TABLES):
        block = tl.load(blocks + table * tables_stride + position // BLOCK, live, other=0)
        tl.store(slots + table * slots_stride, tl.where(live, block * BLOCK + position % BLOCK, -1), mask)


def commit_tokens(
    gpu: Launcher, candidates: Tensor, table: RowTable, entries: Entries, forced_chance: float | None = None
) -> Tensor:
    assert candidates.is_contiguous()
    drawn, width = entries.rows.new_empty(len(candidates)), len(candidates) // len(entries.rows)
    gpu.launch(
        _commit, (len(entries.rows),), candidates, table, entries, drawn, forced_chance, table.token_ids.stride(0),
        table.seen.stride(0), CANDIDATES=candidates.shape[1], SPAN=power_of_two(candidates.shape[1]),
        STOPS=table.stop_ids.shape[1], WIDTH=width, PLACES=power_of_two(width), num_warps=1,
    )  # fmt: skip
    return drawn


@triton.jit
def _commit(
    candidates: tl.tensor, table: tl.tuple, entries: tl.tuple, drawn: tl.tensor, forced_chance: tl.tensor,
    ids_stride: tl.tensor, vocab: tl.tensor, CANDIDATES: tl.constexpr, SPAN: tl.constexpr, STOPS: tl.constexpr,
    WIDTH: tl.constexpr, PLACES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    entry, place = tl.program_id(0), tl.arange(0, PLACES)
    draw, index, stop = entry * WIDTH + place, tl.arange(0, SPAN)[None, :], tl.arange(0, STOPS)[None, :]
    await_inputs(PDL)
    row, count, draws = read_entry(table, entries, entry)
    computed, length = tl.load(table.computed + row), tl.load(table.length + row)
    drafts = tl.minimum(tl.load(table.drafts + row), WIDTH - 1)
    real = (index < CANDIDATES) & (place[:, None] < WIDTH)
    offered = tl.load(candidates + draw[:, None] * CANDIDATES + index, real, other=NO_CANDIDATE)
    score, token = unpack_candidates(tl.max(offered, 1))
    finite = tl.abs(score) < float("inf")
    tokens = table.token_ids + row * ids_stride + length + place
    keeps = draws & (place < drafts)
    if WIDTH > 1:
        draft = tl.load(tokens, keeps, other=0)
        if forced_chance is None:
            keeps &= token == draft
        else:
            luck = mix(mix((length + place).to(tl.uint32)) ^ tl.load(table.seed_low + row).to(tl.uint32)) >> 8
            keeps &= luck.to(tl.float32) * 2.0**-24 < forced_chance
            token = tl.where(keeps, draft, token)
    stops = tl.load(table.stop_ids + row * STOPS + stop, stop < tl.load(table.stop_count + row), other=-1)
    is_stop = tl.max((stops == token[:, None]).to(tl.int32), 1) > 0
    ends = is_stop | ~finite | (length + place + 1 >= tl.load(table.max_length + row))
    last = tl.min(tl.where(keeps & ~ends, PLACES, place))
    appends, is_last = draws & finite & (place <= last), draws & (place == last)
    counted = appends & (tl.load(table.adjusted + row) != 0)
    tl.debug_barrier()  # Every thread has read the row before one rewrites it.

    outcome = tl.where(place <= last, tl.where(finite, token, _NOT_FINITE), _REJECTED)
    tl.store(drawn + draw, tl.where(draws & (place <= drafts), outcome, _NO_TOKEN), place < WIDTH)
    tl.store(table.computed + row, computed + count + last, count > 0)
    tl.store(tokens, token, appends)
    tl.store(table.length + row, length + tl.sum(appends.to(tl.int32)), draws)
    tl.store(table.drafts + row, 0, draws)
    tl.store(table.frozen + row, tl.max((is_last & ends).to(tl.int32)), draws)
    tl.atomic_add(table.seen + row * vocab + token, 2, counted, sem="relaxed")  # A token may come twice.
