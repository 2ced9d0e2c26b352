"""MLA over a cache that ranks split by position, in torch: the steps between one collective and the next.

A rank's keys are not consecutive, so the ops that read them take a batch with an entry for each token, whose context is
the number of this rank's keys that the token sees.
"""

import math

import torch
from torch import Tensor

from shardline.kernels.layouts import Batch, Indexer, MlaCache, MlaWeights, Rope
from shardline.kernels.mla import IndexerShape, MlaShape
from shardline.kernels.mla.reference import absorb, attend, best_slots, index_keys, project_values

_ABSENT = -(2**31)


def mla_absorb(
    shape: MlaShape, q: Tensor, kv: Tensor, batch: Batch, cache: MlaCache, latent: MlaWeights, rope: Rope, tokens: int
) -> tuple[Tensor, Tensor]:
    """Cache each row that has a slot. Returns the first `tokens` queries: absorbed, and their rotated part."""
    absorbed, rotated = absorb(q, kv, batch, cache, latent, rope)
    return absorbed[:tokens].to(q.dtype), rotated[:tokens].to(q.dtype)


def mla_attend_part(
    shape: MlaShape, absorbed: Tensor, rotated: Tensor, batch: Batch, cache: MlaCache, scale: float,
    chosen: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns latents, shaped as `absorbed`, and each one's log-sum-exp (LSE) in base 2, [tokens, heads], float32.

    Where a token sees no key, the LSE is -inf and the latents are undefined.
    """
    mixed, lse = attend(absorbed.float(), rotated.float(), batch, cache, scale, chosen)
    return mixed.to(absorbed.dtype), lse * math.log2(math.e)


def mla_join_parts(shape: MlaShape, parts: Tensor, lse: Tensor, latent: MlaWeights) -> tuple[Tensor, Tensor]:
    """Merge every rank's results for this one's heads, [ranks, tokens, heads, ...] and strided.

    Returns `mla_attention`'s output, and the merged latents that it was projected from.
    """
    weights = (lse * math.log(2)).softmax(0)[..., None]
    mixed = torch.where(lse[..., None] > -math.inf, parts * weights, 0).sum(0)
    return project_values(mixed, latent).to(parts.dtype), mixed.to(parts.dtype)


def dsa_index(
    shape: IndexerShape, q: Tensor, key: Tensor, batch: Batch, cache: MlaCache, indexer: Indexer, rope: Rope
) -> Tensor:
    """Cache each index key that has a slot. Returns the rotated queries, [tokens, heads, width]."""
    return index_keys(q, key, batch, cache, indexer, rope)


def dsa_candidates(
    shape: IndexerShape, rotated: Tensor, weights: Tensor, batch: Batch, cache: MlaCache
) -> tuple[Tensor, Tensor]:
    """The top-k of this rank's keys: their slots, and their scores as integers of the same order, or else -2**31."""
    slots, scores = best_slots(rotated, weights, batch, cache, shape.top_k)
    bits = (scores + 0.0).view(torch.int32)
    return slots, torch.where(scores > -math.inf, bits ^ ((bits >> 31) & 0x7FFFFFFF), _ABSENT)


def dsa_keep(shape: IndexerShape, scores: Tensor, part: int, slots: Tensor) -> tuple[Tensor, Tensor]:
    """This rank's `slots` that are in the top-k of all ranks' `scores`, [ranks, tokens, top_k]. Lower ranks win ties.

    Returns those slots, in order and followed by -1, and their number for each token.
    """
    joined = scores.transpose(0, 1).flatten(1)
    best = joined.sort(descending=True, stable=True).indices[:, : shape.top_k]
    kept = torch.zeros_like(joined, dtype=torch.bool).scatter_(1, best, True) & (joined != _ABSENT)
    kept = kept[:, part * shape.top_k :][:, : shape.top_k]
    order = (~kept).to(torch.uint8).argsort(stable=True)
    return torch.where(kept, slots, -1).gather(1, order), kept.sum(1, dtype=torch.int32)
