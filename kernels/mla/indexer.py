"""The DSA indexer's top-k: score every earlier token, and keep the best without sorting.

Scoring also notes the best of each small group of keys. Only the top_k best groups can hold a winner, so a choice is
two bisections over few enough values to stay in registers, however long the context.
"""

import math
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.attention.paged import entry_sizes, load_heads
from shardline.kernels.attention.rotation import load_pairs, store_rotated
from shardline.kernels.layouts import Batch, Indexer, MlaCache, Rope
from shardline.kernels.runtime.launcher import Launcher, await_inputs, ceil_div, find_owner, power_of_two
from shardline.kernels.runtime.nvrtc import CudaKernel

SCORES_BYTES = 512 << 20  # A step with more scores is taken in chunks.
ABSENT = tl.constexpr(-(2**31))  # Scores are held as integers of the same order, all above this.
_LARGEST_GROUP = 16
_BINS = 2048  # Of topk.cu's radix selection.


def dsa_topk(
    gpu: Launcher, q: Tensor, key: Tensor, weights: Tensor, batch: Batch, cache: MlaCache, indexer: Indexer,
    rope: Rope, on_sm90: bool = False,
) -> Tensor:  # fmt: skip
    rotated = index_keys(gpu, q, key, batch, cache, indexer, rope)
    return best_slots(gpu, rotated, weights, batch, cache, indexer.top_k, on_sm90)


def index_keys(
    gpu: Launcher, q: Tensor, key: Tensor, batch: Batch, cache: MlaCache, indexer: Indexer, rope: Rope
) -> Tensor:
    """Cache the keys, and return the rotated queries."""
    assert q.stride(1) == key.stride(1) == 1
    (tokens, width), pairs = key.shape, rope.cos_sin.shape[2]
    rotated = q.new_empty(tokens, q.shape[1] // width, width)
    gpu.launch(
        _index, (tokens,), q, key, *indexer.norm, indexer.bias, rope.cos_sin, batch.positions, batch.slots, rotated,
        cache.index_keys, q.stride(0), key.stride(0), **_head_constants(rotated), PAIRS=pairs,
        INTERLEAVED=rope.interleaved, PAIR_SPAN=power_of_two(pairs),
    )  # fmt: skip
    return rotated


def _head_constants(rotated: Tensor) -> dict[str, int]:
    _, heads, width = rotated.shape
    head_span, width_span = max(16, power_of_two(heads)), max(16, power_of_two(width))
    return {"HEADS": heads, "WIDTH": width, "HEAD_SPAN": head_span, "WIDTH_SPAN": width_span}


def best_slots(
    gpu: Launcher, q: Tensor, weights: Tensor, batch: Batch, cache: MlaCache, top_k: int, on_sm90: bool
) -> Tensor:
    """For rotated queries."""
    assert weights.stride(1) == 1
    tokens, block_size, shape = len(q), cache.index_keys.shape[1], _head_constants(q)
    head_span = shape["HEAD_SPAN"]
    roomy = gpu.platform.shared_memory_bytes >= 160 * 1024 and q.itemsize == 2
    key_tile, token_tile = 128 if roomy else 32, 1 if tokens <= 16 else max(1, (128 if roomy else 64) // head_span)
    span = ceil_div(batch.blocks.shape[1] * block_size, 256) * 256
    group = min(_LARGEST_GROUP, power_of_two(math.ceil((span / top_k) ** 0.5)))
    at_once = min(tokens, max(1, SCORES_BYTES // (4 * (span + span // group))))
    scores, peaks = (batch.slots.new_empty(at_once, size) for size in (span, span // group))
    chosen, entries = batch.slots.new_empty(tokens, top_k), len(batch.context_lens)
    places = (*batch.entries, batch.context_lens, batch.blocks, batch.blocks.stride(0), entries)
    sizes = {
        "BLOCK": block_size, "SPAN": span, "GROUP": group, "TOP_K": top_k,
        "ENTRY_SPAN": power_of_two(batch.most_entries or len(batch.blocks)),
    }  # fmt: skip
    top_span, group_span = power_of_two(top_k), power_of_two(span // group)
    most_warps = 16 if gpu.platform.vendor == "amd" else 32
    for first in range(0, tokens, at_once):
        count = min(at_once, tokens - first)
        units = min(count, count // token_tile + entries)
        # Enough programs for a long context among short ones.
        splits = min(span // key_tile, max(8, 2 * gpu.platform.sms // units))
        gpu.launch(
            _score_keys, (units, splits), q, weights, cache.index_keys, scores, peaks, weights.stride(0), *places,
            first, first + count, **shape, **sizes, TOKENS=token_tile, KEYS=key_tile, num_stages=3 if roomy else 2,
        )  # fmt: skip
        args = (scores, peaks, chosen, batch.positions, batch.slots, *places, first)
        if on_sm90:
            shared_bytes = 4 * (max(top_k * group, span // group) + _BINS + top_k) + 1024
            gpu.launch_cuda(CudaKernel("mla/topk", q.dtype, tuple(sizes.items()), 1024, shared_bytes), *args, count)
            continue
        gpu.launch(
            _choose, (count,), *args, **sizes, TOP_SPAN=top_span, GROUP_SPAN=group_span, num_stages=1,
            num_warps=min(most_warps, max(4, max(group_span, top_span * group) // 1024)),
        )  # fmt: skip
    return chosen


dsa_topk_sm90 = partial(dsa_topk, on_sm90=True)


@triton.jit
def _index(
    q: tl.tensor, key: tl.tensor, norm_weight: tl.tensor, eps: tl.tensor, bias: tl.tensor, cos_sin: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, rotated: tl.tensor, cached: tl.tensor, q_stride: tl.tensor,
    key_stride: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, HEAD_SPAN: tl.constexpr, WIDTH_SPAN: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, PAIR_SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Rotate one token's queries; normalise, rotate and cache its key."""
    token = tl.program_id(0).to(tl.int64)
    slot, angles = tl.load(slots + token).to(tl.int64), cos_sin + tl.load(positions + token).to(tl.int64) * 2 * PAIRS
    column, head = tl.arange(0, WIDTH_SPAN)[None, :], tl.arange(0, HEAD_SPAN)[:, None]
    inside, still = column < WIDTH, (column >= 2 * PAIRS) & (column < WIDTH)
    cos, sin = load_pairs(angles, PAIRS, PAIR_SPAN, False)
    norm_weights = load_pairs(norm_weight, PAIRS, PAIR_SPAN, INTERLEAVED)
    biases = load_pairs(bias, PAIRS, PAIR_SPAN, INTERLEAVED)
    all_weights, all_biases = tl.load(norm_weight + column, inside), tl.load(bias + column, inside)
    source, heads = key + token * key_stride, q + token * q_stride + tl.minimum(head, HEADS - 1) * WIDTH
    await_inputs(PDL)

    wide, whole_queries = tl.load(source + column, inside, other=0.0).to(tl.float32), tl.load(heads + column, inside)
    first, second = load_pairs(source, PAIRS, PAIR_SPAN, INTERLEAVED)
    queries, target = load_pairs(heads, PAIRS, PAIR_SPAN, INTERLEAVED), rotated + (token * HEADS + head) * WIDTH
    store_rotated(target, queries, cos, sin, head < HEADS, 1.0, PAIRS, INTERLEAVED)
    tl.store(target + column, whole_queries, still & (head < HEADS))
    mean = tl.sum(wide) / WIDTH
    scale = tl.rsqrt(tl.sum(tl.where(inside, (wide - mean) * (wide - mean), 0.0)) / WIDTH + eps)
    normed = (first - mean) * scale * norm_weights[0] + biases[0], (second - mean) * scale * norm_weights[1] + biases[1]
    store_rotated(cached + slot * WIDTH, normed, cos, sin, slot >= 0, 1.0, PAIRS, INTERLEAVED)
    tl.store(cached + slot * WIDTH + column, (wide - mean) * scale * all_weights + all_biases, still & (slot >= 0))


@triton.jit(do_not_specialize=["entries", "first", "stop"])
def _score_keys(
    rotated: tl.tensor, weights: tl.tensor, cached: tl.tensor, scores: tl.tensor, peaks: tl.tensor,
    weights_stride: tl.tensor, rows: tl.tensor, starts: tl.tensor, context_lens: tl.tensor, blocks: tl.tensor,
    blocks_stride: tl.tensor, entries: tl.tensor, first: tl.tensor, stop: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, HEAD_SPAN: tl.constexpr, WIDTH_SPAN: tl.constexpr, BLOCK: tl.constexpr,
    SPAN: tl.constexpr, GROUP: tl.constexpr, TOP_K: tl.constexpr, ENTRY_SPAN: tl.constexpr, TOKENS: tl.constexpr,
    KEYS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """For tokens `first` to `stop`. A program takes a few of one entry's, and every so many tiles of its keys."""
    counts, contexts = entry_sizes(starts, context_lens, entries, ENTRY_SPAN)
    ends = tl.cumsum(counts, 0)
    held = tl.maximum(tl.minimum(ends, stop) - tl.maximum(ends - counts, first), 0)
    entry, first_unit = find_owner(tl.where(contexts > TOP_K, tl.cdiv(held, TOKENS), 0), tl.program_id(0))
    await_inputs(PDL)
    if entry >= entries:
        return
    entry_end = tl.load(starts + entry + 1)
    first_token = tl.maximum(tl.load(starts + entry), first) + (tl.program_id(0) - first_unit) * TOKENS
    last_token = tl.minimum(first_token + TOKENS, tl.minimum(entry_end, stop)) - 1
    length_of_token_0 = tl.load(context_lens + entry) - entry_end + 1
    end = length_of_token_0 + last_token
    if tl.program_id(1) * KEYS >= end:
        return
    table = blocks + tl.load(rows + entry) * blocks_stride

    query = tl.arange(0, TOKENS * HEAD_SPAN)
    asker, head = tl.minimum(first_token + query // HEAD_SPAN, last_token).to(tl.int64), query % HEAD_SPAN
    queries = load_heads(rotated, asker * HEADS + head, head < HEADS, WIDTH, WIDTH_SPAN)
    head_weights = tl.load(weights + asker * weights_stride + head, head < HEADS, other=0.0).to(tl.float32)
    token = first_token + tl.arange(0, TOKENS)[None, :]
    for start in range(tl.program_id(1) * KEYS, end, tl.num_programs(1) * KEYS):
        position = start + tl.arange(0, KEYS)
        known = tl.minimum(position, end - 1)
        slot = tl.load(table + known // BLOCK).to(tl.int64) * BLOCK + known % BLOCK
        products = tl.dot(load_heads(cached, slot, None, WIDTH, WIDTH_SPAN), queries.T, input_precision="ieee")
        summed = tl.sum(tl.reshape(tl.maximum(products, 0.0) * head_weights[None, :], (KEYS, TOKENS, HEAD_SPAN)), 2)
        ordered = tl.where(position[:, None] < length_of_token_0 + token, ordered_bits(summed), ABSENT)
        tl.store(scores + (token - first) * SPAN + position[:, None], ordered, token <= last_token)
        at = (token - first) * (SPAN // GROUP) + start // GROUP + tl.arange(0, KEYS // GROUP)[:, None]
        tl.store(peaks + at, tl.max(tl.reshape(ordered, (KEYS // GROUP, GROUP, TOKENS)), 1), token <= last_token)


@triton.jit(do_not_specialize=["entries", "first"])
def _choose(
    scores: tl.tensor, peaks: tl.tensor, chosen: tl.tensor, positions: tl.tensor, slots: tl.tensor, rows: tl.tensor,
    starts: tl.tensor, context_lens: tl.tensor, blocks: tl.tensor, blocks_stride: tl.tensor, entries: tl.tensor,
    first: tl.tensor, BLOCK: tl.constexpr, SPAN: tl.constexpr, GROUP: tl.constexpr, TOP_K: tl.constexpr,
    ENTRY_SPAN: tl.constexpr, TOP_SPAN: tl.constexpr, GROUP_SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A token's row of `chosen` holds its best groups, then its best positions, then their slots."""
    token = first + tl.program_id(0)
    length, live = tl.load(positions + token) + 1, tl.load(slots + token) >= 0
    entry, _ = find_owner(entry_sizes(starts, context_lens, entries, ENTRY_SPAN)[0], token)
    table = blocks + tl.load(rows + entry, live, other=0) * blocks_stride
    await_inputs(PDL)
    if not live:
        return
    listed, place = chosen + token.to(tl.int64) * TOP_K, tl.arange(0, TOP_SPAN)
    position = place
    if length > TOP_K:
        groups = tl.cdiv(length, GROUP)
        if groups > TOP_K:
            group = tl.arange(0, GROUP_SPAN)
            best = tl.load(peaks + tl.program_id(0) * (SPAN // GROUP) + group, group < groups, other=ABSENT)
            _list_best(listed, best, TOP_K, TOP_SPAN)
        else:
            tl.store(listed + place, place, place < TOP_K)
        tl.debug_barrier()
        index = tl.arange(0, TOP_SPAN * GROUP)
        real = index // GROUP < tl.minimum(groups, TOP_K)
        candidates = tl.load(listed + index // GROUP, real, other=0) * GROUP + index % GROUP
        own_scores = scores + tl.program_id(0) * SPAN
        _list_best(own_scores, tl.load(own_scores + candidates, real, other=ABSENT), TOP_K, TOP_SPAN)
        tl.debug_barrier()
        winner = tl.load(own_scores + place, place < TOP_K, other=0)
        position = tl.load(listed + winner // GROUP) * GROUP + winner % GROUP
        tl.debug_barrier()
    wanted = place < tl.minimum(length, TOP_K)
    tl.store(listed + place, tl.load(table + position // BLOCK, wanted) * BLOCK + position % BLOCK, wanted)


@triton.jit
def ordered_bits(scores: tl.tensor) -> tl.tensor:
    bits = (scores + 0.0).to(tl.int32, bitcast=True)  # The sum makes -0 equal to 0.
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), ABSENT + 1)


@triton.jit
def find_cut(values: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """A number that at least COUNT values reach, and at most COUNT pass. More than COUNT must be present."""
    low, high = tl.min(tl.where(values == ABSENT, 2**31 - 1, values)), tl.max(values)
    while low < high:
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        reached = tl.sum((values >= middle).to(tl.int32))
        high = tl.where(reached > COUNT, high, tl.where(reached == COUNT, middle, middle - 1))
        low = tl.where(reached >= COUNT, middle, low)
    return low


@triton.jit
def _list_best(listed: tl.tensor, values: tl.tensor, COUNT: tl.constexpr, SPAN: tl.constexpr) -> None:
    """Write the indices of the highest values, in order."""
    low = find_cut(values, COUNT)
    room = COUNT - tl.sum((values > low).to(tl.int32))  # For values that tie at the cut.
    both = tl.cumsum(tl.where(values == low, 2 * SPAN, (values > low).to(tl.int32)), 0)
    higher, ties = both & (2 * SPAN - 1), both // (2 * SPAN)
    taken = (values > low) | ((values == low) & (ties <= room))
    tl.store(listed + higher + tl.minimum(ties, room) - 1, tl.arange(0, values.shape[0]), taken)
