"""MLA over a cache that ranks split by position. Attention and the top-k are the usual kernels, on one rank's keys."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.attention.paged import load_heads
from shardline.kernels.layouts import Batch, Indexer, MlaCache, MlaWeights, Rope
from shardline.kernels.mla import DSA_TOPK, TOPK_SM90, IndexerShape, MlaShape
from shardline.kernels.mla.absorbed import attend_absorbed
from shardline.kernels.mla.attention import absorb, project_values
from shardline.kernels.mla.indexer import ABSENT, best_slots, find_cut, index_keys, ordered_bits
from shardline.kernels.runtime.launcher import Launcher, await_inputs, ceil_div, power_of_two


def mla_absorb(
    gpu: Launcher, shape: MlaShape, q: Tensor, kv: Tensor, batch: Batch, cache: MlaCache, latent: MlaWeights,
    rope: Rope, tokens: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    absorbed, rotated = absorb(gpu, q, kv, batch, cache, latent, rope, tokens)
    return absorbed, rotated[:tokens]


def mla_attend_part(
    gpu: Launcher, shape: MlaShape, absorbed: Tensor, rotated: Tensor, batch: Batch, cache: MlaCache, scale: float,
    chosen: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    lse, scale = absorbed.new_empty(absorbed.shape[:2], dtype=torch.float32), scale * math.log2(math.e)
    entries = len(batch.context_lens)
    return attend_absorbed(gpu, shape, absorbed, rotated, batch, entries, cache, scale, chosen, lse), lse


def mla_join_parts(
    gpu: Launcher, shape: MlaShape, parts: Tensor, lse: Tensor, latent: MlaWeights
) -> tuple[Tensor, Tensor]:
    ranks, tokens, heads, rank = parts.shape
    mixed, out = parts.new_empty(tokens, heads, rank), parts.new_empty(tokens, heads * shape.value_dim)
    gpu.launch(
        _join_parts, (tokens, heads), parts, lse, mixed, *parts.stride()[:3], *lse.stride(), PARTS=ranks, RANK=rank,
        PART_SPAN=power_of_two(ranks), RANK_SPAN=power_of_two(rank),
    )  # fmt: skip
    project_values(gpu, mixed, latent, out)
    return out, mixed


def dsa_index(
    gpu: Launcher, shape: IndexerShape, q: Tensor, key: Tensor, batch: Batch, cache: MlaCache, indexer: Indexer,
    rope: Rope,
) -> Tensor:  # fmt: skip
    return index_keys(gpu, q, key, batch, cache, indexer, rope)


def dsa_candidates(
    gpu: Launcher, shape: IndexerShape, rotated: Tensor, weights: Tensor, batch: Batch, cache: MlaCache
) -> tuple[Tensor, Tensor]:
    """The top-k kernels keep no scores, and compute none for a short context. So the winners are scored again."""
    on_sm90 = gpu.dispatcher.resolve(DSA_TOPK, shape).implementation is TOPK_SM90
    slots = best_slots(gpu, rotated, weights, batch, cache, shape.top_k, on_sm90)
    scores, keys = torch.empty_like(slots), 128 // rotated.itemsize
    gpu.launch(
        _score_slots, (len(slots), ceil_div(shape.top_k, keys)), rotated, weights, cache.index_keys, slots,
        batch.context_lens, scores, weights.stride(0), HEADS=shape.heads, WIDTH=shape.head_dim, TOP_K=shape.top_k,
        HEAD_SPAN=max(16, power_of_two(shape.heads)), WIDTH_SPAN=max(16, power_of_two(shape.head_dim)), KEYS=keys,
    )  # fmt: skip
    return slots, scores


def dsa_keep(gpu: Launcher, shape: IndexerShape, scores: Tensor, part: int, slots: Tensor) -> tuple[Tensor, Tensor]:
    kept, counts = torch.empty_like(slots), slots.new_empty(len(slots))
    part_span, top_span = power_of_two(len(scores)), power_of_two(shape.top_k)
    gpu.launch(
        _keep, (len(slots),), scores, slots, kept, counts, part, PARTS=len(scores), TOP_K=shape.top_k,
        PART_SPAN=part_span, TOP_SPAN=top_span, num_warps=min(16, max(4, part_span * top_span // 1024)), num_stages=1,
    )  # fmt: skip
    return kept, counts


@triton.jit(do_not_specialize=["lse_part_stride", "lse_token_stride", "lse_head_stride"])
def _join_parts(
    parts: tl.tensor, lse: tl.tensor, mixed: tl.tensor, part_stride: tl.tensor, token_stride: tl.tensor,
    head_stride: tl.tensor, lse_part_stride: tl.tensor, lse_token_stride: tl.tensor, lse_head_stride: tl.tensor,
    PARTS: tl.constexpr, RANK: tl.constexpr, PART_SPAN: tl.constexpr, RANK_SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, head, part, column = tl.program_id(0), tl.program_id(1), tl.arange(0, PART_SPAN), tl.arange(0, RANK_SPAN)
    await_inputs(PDL)
    at = part * lse_part_stride + token * lse_token_stride + head * lse_head_stride
    logs = tl.load(lse + at, part < PARTS, other=-float("inf"))
    rows = parts + part[:, None] * part_stride + token * token_stride + head * head_stride
    latents = tl.load(rows + column[None, :], (part < PARTS)[:, None] & (column < RANK)[None, :]).to(tl.float32)
    weights = tl.exp2(logs - tl.maximum(tl.max(logs), -1e30))  # Finite, since padding sees no key on any rank.
    total = tl.sum(tl.where((logs == -float("inf"))[:, None], 0.0, latents * weights[:, None]), 0)
    total /= tl.maximum(tl.sum(weights), 1e-30)
    tl.store(mixed + (token * tl.num_programs(1) + head) * RANK + column, total, column < RANK)


@triton.jit
def _score_slots(
    rotated: tl.tensor, weights: tl.tensor, cached: tl.tensor, slots: tl.tensor, context_lens: tl.tensor,
    scores: tl.tensor, weights_stride: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr,
    HEAD_SPAN: tl.constexpr, WIDTH_SPAN: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, place, head = tl.program_id(0), tl.program_id(1) * KEYS + tl.arange(0, KEYS), tl.arange(0, HEAD_SPAN)
    listed = place < tl.minimum(tl.load(context_lens + token), TOP_K)
    await_inputs(PDL)
    slot = tl.load(slots + token * TOP_K + place, listed, other=0).to(tl.int64)
    queries = load_heads(rotated, token * HEADS + head, head < HEADS, WIDTH, WIDTH_SPAN)
    head_weights = tl.load(weights + token * weights_stride + head, head < HEADS, other=0.0).to(tl.float32)
    products = tl.dot(load_heads(cached, slot, listed, WIDTH, WIDTH_SPAN), queries.T, input_precision="ieee")
    ordered = ordered_bits(tl.sum(tl.maximum(products, 0.0) * head_weights[None, :], 1))
    tl.store(scores + token * TOP_K + place, tl.where(listed, ordered, ABSENT), place < TOP_K)


@triton.jit(do_not_specialize=["own"])
def _keep(
    scores: tl.tensor, slots: tl.tensor, kept: tl.tensor, counts: tl.tensor, own: tl.tensor, PARTS: tl.constexpr,
    TOP_K: tl.constexpr, PART_SPAN: tl.constexpr, TOP_SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, tokens, index = tl.program_id(0), tl.num_programs(0), tl.arange(0, PART_SPAN * TOP_SPAN)
    part, place = index // TOP_SPAN, tl.arange(0, TOP_SPAN)
    await_inputs(PDL)
    real = (part < PARTS) & (index % TOP_SPAN < TOP_K)
    values = tl.load(scores + (part * tokens + token) * TOP_K + index % TOP_SPAN, real, other=ABSENT)
    own_values = tl.load(scores + (own * tokens + token) * TOP_K + place, place < TOP_K, other=ABSENT)
    taken = own_values != ABSENT
    if tl.sum((values != ABSENT).to(tl.int32)) > TOP_K:
        cut = find_cut(values, TOP_K)
        room = TOP_K - tl.sum(((values > cut) | ((values == cut) & (part < own))).to(tl.int32))
        taken = (own_values > cut) | ((own_values == cut) & (tl.cumsum((own_values == cut).to(tl.int32), 0) <= room))
    count, own_slots = tl.sum(taken.to(tl.int32)), tl.load(slots + token * TOP_K + place, taken)
    tl.store(kept + token * TOP_K + tl.cumsum(taken.to(tl.int32), 0) - 1, own_slots, taken)
    tl.store(kept + token * TOP_K + place, -1, (place >= count) & (place < TOP_K))
    tl.store(counts + token, count)
