"""Building a step's inputs from the row table, and writing its tokens back, without the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline import sampling
from shardline.kernels.fused.candidates import NO_CANDIDATE, read_entry, unpack_candidates
from shardline.kernels.fused.launcher import Launcher, await_inputs, power_of_two
from shardline.kernels.layouts import Batch, Entries, RowTable

_NO_TOKEN = tl.constexpr(sampling.NO_TOKEN)
_NOT_FINITE = tl.constexpr(sampling.NOT_FINITE)


def prepare_batch(
    gpu: Launcher, table: RowTable, entries: Entries, tokens: int, block_size: int, max_chunks: int
) -> Batch:
    token_ids, positions, slots = (entries.rows.new_empty(tokens) for _ in range(3))
    context_lens = torch.empty_like(entries.rows)
    gpu.launch(
        _prepare, (len(entries.rows),), table, entries, token_ids, positions, slots, context_lens, tokens,
        table.token_ids.stride(0), table.blocks.stride(0), BLOCK=block_size, SPAN=512,
    )  # fmt: skip
    return Batch(token_ids, positions, slots, context_lens, entries, table.blocks, max_chunks)


@triton.jit(do_not_specialize=["tokens"])
def _prepare(
    table: tl.tuple, entries: tl.tuple, token_ids: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    context_lens: tl.tensor, tokens: tl.tensor, ids_stride: tl.tensor, blocks_stride: tl.tensor,
    BLOCK: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    entry = tl.program_id(0)
    row, count, _ = read_entry(table, entries, entry)
    computed = tl.load(table.computed + row)
    tl.store(context_lens + entry, tl.where(count > 0, computed + count, 0))
    begin = tl.load(entries.starts + entry)
    # The last entry also fills the padding.
    end = tl.where(entry == tl.num_programs(0) - 1, tokens, tl.load(entries.starts + entry + 1))
    for first in range(begin, end, SPAN):
        token = first + tl.arange(0, SPAN)
        live = token - begin < count
        position = tl.where(live, computed + token - begin, 0)
        block = tl.load(table.blocks + row * blocks_stride + position // BLOCK, live, other=0)
        tl.store(
            token_ids + token,
            tl.load(table.token_ids + row * ids_stride + position, live, other=0),
            token < end,
        )
        tl.store(positions + token, position, token < end)
        tl.store(slots + token, tl.where(live, block * BLOCK + position % BLOCK, -1), token < end)


def commit_tokens(gpu: Launcher, candidates: Tensor, table: RowTable, entries: Entries) -> Tensor:
    assert candidates.is_contiguous()
    drawn = torch.empty_like(entries.rows)
    gpu.launch(
        _commit, (len(drawn),), candidates, table, entries, drawn, table.token_ids.stride(0), table.seen.stride(0),
        CANDIDATES=candidates.shape[1], SPAN=power_of_two(candidates.shape[1]), STOPS=table.stop_ids.shape[1],
        num_warps=1,
    )  # fmt: skip
    return drawn


@triton.jit
def _commit(
    candidates: tl.tensor, table: tl.tuple, entries: tl.tuple, drawn: tl.tensor, ids_stride: tl.tensor,
    vocab: tl.tensor, CANDIDATES: tl.constexpr, SPAN: tl.constexpr, STOPS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    entry = tl.program_id(0)
    await_inputs(OVERLAP)
    row, count, draws = read_entry(table, entries, entry)
    computed, length = tl.load(table.computed + row), tl.load(table.length + row)
    index = tl.arange(0, SPAN)
    offered = tl.load(candidates + entry * CANDIDATES + index, index < CANDIDATES, other=NO_CANDIDATE)
    score, token = unpack_candidates(tl.max(offered))
    finite = tl.abs(score) < float("inf")
    appends = draws & finite
    stop = tl.arange(0, STOPS)
    stops = tl.load(table.stop_ids + row * STOPS + stop, stop < tl.load(table.stop_count + row), other=-1)
    ends = (tl.max((stops == token).to(tl.int32)) > 0) | (length + 1 >= tl.load(table.max_length + row))
    counted = appends & (tl.load(table.adjusted + row) != 0)
    seen = tl.load(table.seen + row * vocab + token, counted, other=0)
    tl.debug_barrier()  # Every thread has read the row before one rewrites it.

    tl.store(drawn + entry, tl.where(draws, tl.where(finite, token, _NOT_FINITE), _NO_TOKEN))
    tl.store(table.computed + row, computed + count, count > 0)
    tl.store(table.token_ids + row * ids_stride + length, token, appends)
    tl.store(table.length + row, length + 1, appends)
    tl.store(table.seen + row * vocab + token, seen + 2, counted)
    tl.store(table.frozen + row, 1, draws & (ends | ~finite))
