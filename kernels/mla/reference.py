"""MLA and the DSA indexer, in torch."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.attention.reference import rotate
from shardline.kernels.elementwise.reference import rms_norm
from shardline.kernels.layouts import Batch, Indexer, MlaCache, MlaWeights, Rope
from shardline.kernels.quant.reference import to_fp8

_QUERIES_AT_ONCE = 64  # Bounds the memory that scores take in a long context.


def mla_attention(
    q: Tensor, kv: Tensor, batch: Batch, cache: MlaCache, latent: MlaWeights, rope: Rope, chosen: Tensor | None
) -> Tensor:
    """Cache each token's latent row, then attend causally: to the `chosen` slots, or else to the whole context.

    q: [tokens, heads * (nope_dim + rope)], and kv: [tokens, rank + rope], both as projected; their rows may be strided.
    Returns [tokens, heads * value width], undefined at skipped tokens.
    """
    mixed, _ = attend(*absorb(q, kv, batch, cache, latent, rope), batch, cache, latent.scale, chosen)
    return project_values(mixed, latent).to(kv.dtype)


def absorb(
    q: Tensor, kv: Tensor, batch: Batch, cache: MlaCache, latent: MlaWeights, rope: Rope
) -> tuple[Tensor, Tensor]:
    """Cache the rows. Returns the queries' absorbed and rotated parts, [tokens, heads, rank or rope], in float32."""
    (heads, _, rank), key_up = latent.up.shape, latent.up[:, : latent.nope_dim].float()
    rows, live = cache.rows.flatten(0, 1), batch.slots >= 0
    rotated = rotate(kv[:, None, rank:].float(), batch.positions, rope)[:, 0]
    new_rows = torch.cat([rms_norm(kv[:, :rank], latent.norm), rotated], 1)[live]
    rows[batch.slots[live]] = (
        to_fp8(new_rows / cache.scale, rows.dtype) if rows.itemsize == 1 else new_rows.to(rows.dtype)
    )

    q = torch.unflatten(q.float(), 1, (heads, -1))
    absorbed = torch.einsum("thp,hpr->thr", q[..., : latent.nope_dim], key_up)
    return absorbed, rotate(q[..., latent.nope_dim :], batch.positions, rope)


def attend(
    absorbed: Tensor, rotated: Tensor, batch: Batch, cache: MlaCache, scale: float, chosen: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns each query's weighted sum of latents, and the log-sum-exp of its scores."""
    q, rows, rank = torch.cat([absorbed, rotated], 2) * scale, cache.rows.flatten(0, 1), absorbed.shape[2]
    mixed, lse = torch.zeros_like(absorbed), absorbed.new_full(absorbed.shape[:2], -math.inf)
    for span, slots, visible in _query_runs(batch, cache.rows.shape[1]):
        if chosen is None:
            keys = rows[slots].float()[None]
        else:
            visible = visible[:, : chosen.shape[1]]
            places = chosen[span, : visible.shape[1]]
            keys = rows[torch.where(visible, places, places[:, :1])].float()
        keys = keys * cache.scale
        scores = (q[span] @ keys.mT).masked_fill(~visible[:, None], -math.inf)
        mixed[span], lse[span] = scores.softmax(2) @ keys[..., :rank], scores.logsumexp(2)
    return mixed, lse


def project_values(mixed: Tensor, latent: MlaWeights) -> Tensor:
    return torch.einsum("thr,hvr->thv", mixed, latent.up[:, latent.nope_dim :].float()).flatten(1)


def dsa_topk(
    q: Tensor, key: Tensor, weights: Tensor, batch: Batch, cache: MlaCache, indexer: Indexer, rope: Rope
) -> Tensor:
    """Cache each token's index key, and choose the positions up to its own that score highest. Earlier ones win ties.

    q: [tokens, heads * width], key: [tokens, width] and weights: [tokens, heads], all as projected; their rows may be
    strided. The scores are not scaled, which would not change their order.
    Returns cache slots, [tokens, top_k], in the order of their positions. A token has min(top_k, position + 1).
    """
    return best_slots(index_keys(q, key, batch, cache, indexer, rope), weights, batch, cache, indexer.top_k)[0]


def index_keys(q: Tensor, key: Tensor, batch: Batch, cache: MlaCache, indexer: Indexer, rope: Rope) -> Tensor:
    """Cache the keys, and return the rotated queries."""
    width, live = key.shape[1], batch.slots >= 0
    normed = F.layer_norm(key.float(), (width,), indexer.norm.weight.float(), indexer.bias.float(), indexer.norm.eps)
    keys = cache.index_keys.flatten(0, 1)
    keys[batch.slots[live]] = rotate(normed[:, None], batch.positions, rope)[live, 0].to(keys.dtype)
    return rotate(torch.unflatten(q.float(), 1, (-1, width)), batch.positions, rope).to(q.dtype)


def best_slots(q: Tensor, weights: Tensor, batch: Batch, cache: MlaCache, top_k: int) -> tuple[Tensor, Tensor]:
    """For rotated queries. Also returns the slots' scores, which are -inf past a token's last."""
    q, keys = q.float(), cache.index_keys.flatten(0, 1)
    chosen, chosen_scores = batch.slots.new_zeros(len(q), top_k), q.new_full((len(q), top_k), -math.inf)
    for span, slots, visible in _query_runs(batch, cache.index_keys.shape[1]):
        scores = ((q[span] @ keys[slots].float().T).relu() * weights[span, :, None].float()).sum(1)
        scores = scores.masked_fill(~visible, -math.inf)
        best = scores.sort(descending=True, stable=True).indices[:, :top_k].sort().values
        chosen[span, : best.shape[1]], chosen_scores[span, : best.shape[1]] = slots[best], scores.gather(1, best)
    return chosen, chosen_scores


def _query_runs(batch: Batch, block_size: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """A few tokens of one entry at a time, with its context's slots and which of those each token sees."""
    rows, starts = batch.entries.rows.tolist(), batch.entries.starts.tolist()
    for entry, context in enumerate(batch.context_lens.tolist()):
        if context == 0:
            continue
        positions = torch.arange(context, dtype=torch.int32, device=batch.slots.device)
        slots = batch.blocks[rows[entry], positions // block_size] * block_size + positions % block_size
        for first in range(starts[entry], starts[entry + 1], _QUERIES_AT_ONCE):
            span = slice(first, min(starts[entry + 1], first + _QUERIES_AT_ONCE))
            yield span, slots, positions <= batch.positions[span, None]
