"""Finding the decodes that share a prefix, from their block tables. It runs once a step, inside the graph."""

import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.attention import LEAST_SHARED_TOKENS
from shardline.kernels.attention.paged import entry_sizes
from shardline.kernels.layouts import Batch
from shardline.kernels.runtime.launcher import Launcher, ceil_div, power_of_two


def group_by_prefix(gpu: Launcher, batch: Batch, block_size: int) -> Tensor:
    """Neither kernel uses PDL, so that attention may read the result before await_inputs."""
    entries, span = len(batch.context_lens), power_of_two(len(batch.blocks))
    found, prefixes = batch.blocks.new_empty(entries, 2), batch.blocks.new_empty(entries, 4)
    gpu.launch(
        _longest_shared, (entries,), *batch.entries, batch.context_lens, batch.blocks, batch.blocks.stride(0), entries,
        found, BLOCK=block_size, LEAST=ceil_div(LEAST_SHARED_TOKENS, block_size), SPAN=span,
    )  # fmt: skip
    gpu.launch(_sort, (entries,), found, entries, prefixes, SPAN=span)
    return prefixes


@triton.jit(do_not_specialize=["entries"])
def _longest_shared(
    rows: tl.tensor, starts: tl.tensor, context_lens: tl.tensor, blocks: tl.tensor, blocks_stride: tl.tensor,
    entries: tl.tensor, found: tl.tensor, BLOCK: tl.constexpr, LEAST: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Bisects one entry's table against all others at once: two rows that hold one block agree in all before it."""
    entry, other = tl.program_id(0), tl.arange(0, SPAN)
    counts, contexts = entry_sizes(starts, context_lens, entries, SPAN)
    whole = tl.where(counts == 1, tl.maximum(contexts - 1, 0) // BLOCK, 0)
    own = blocks + tl.load(rows + entry) * blocks_stride
    theirs = blocks + tl.load(rows + other, other < entries, other=0) * blocks_stride
    most = tl.where(other == entry, 0, tl.minimum(whole, tl.sum(tl.where(other == entry, whole, 0))))
    least, probe = tl.full((SPAN,), LEAST - 1, tl.int32), tl.full((SPAN,), LEAST, tl.int32)
    while tl.max(most - least) > 0:
        is_open = most > least
        same = tl.load(own + probe - 1, is_open, other=0) == tl.load(theirs + probe - 1, is_open, other=-1)
        least, most = tl.where(same, probe, least), tl.where(is_open & ~same, probe - 1, most)
        probe = (least + most + 1) // 2
    length = tl.max(tl.where(least >= LEAST, least, 0))
    tl.store(found + 2 * entry, tl.load(own + length - 1, length > 0, other=entry - SPAN))
    tl.store(found + 2 * entry + 1, length)


@triton.jit(do_not_specialize=["entries"])
def _sort(found: tl.tensor, entries: tl.tensor, prefixes: tl.tensor, SPAN: tl.constexpr) -> None:
    entry, other = tl.program_id(0), tl.arange(0, SPAN)
    key, keys = tl.load(found + 2 * entry), tl.load(found + 2 * other, other < entries, other=2**31 - 1)
    rank = tl.sum(((keys == key) & (other < entry)).to(tl.int32))
    target = prefixes + 4 * (tl.sum((keys < key).to(tl.int32)) + rank)
    tl.store(target, entry)
    tl.store(target + 1, rank)
    tl.store(target + 2, tl.sum((keys == key).to(tl.int32)))
    tl.store(target + 3, tl.load(found + 2 * entry + 1))
