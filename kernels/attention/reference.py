"""RoPE, the paged KV cache and attention over it, in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.elementwise.reference import rms_norm, sum_partials
from shardline.kernels.layouts import Batch, KVCache, Norm, Rope
from shardline.kernels.quant.reference import to_fp8

_QUERIES_AT_ONCE = 256  # Bounds the memory that scores take in a long context.


def rope_and_cache(
    qkv: Tensor, batch: Batch, cache: KVCache, rope: Rope, q_norm: Norm | None, k_norm: Norm | None
) -> Tensor:
    """Norm and rotate queries and keys, and write keys and values to their slots in the cache.

    qkv: [tokens, all query heads, all key heads, all value heads]. Returns queries, [tokens, heads, key width].
    """
    _, kv_heads, block_size, key_width = cache.keys.shape
    value_width = cache.values.shape[-1]
    widths = [kv_heads * key_width, kv_heads * value_width]
    q, k, v = sum_partials(qkv).split_with_sizes([qkv.shape[-1] - sum(widths), *widths], dim=1)
    q, k = (
        rotate(x.float() if norm is None else rms_norm(x, norm), batch.positions, rope).to(qkv.dtype)
        for x, norm in (
            (torch.unflatten(q, 1, (-1, key_width)), q_norm),
            (torch.unflatten(k, 1, (-1, key_width)), k_norm),
        )
    )
    v = torch.unflatten(v, 1, (-1, value_width))
    live = batch.slots >= 0
    blocks, offsets = batch.slots[live] // block_size, batch.slots[live] % block_size
    cache.keys[blocks, :, offsets] = stored(k[live], cache.keys.dtype, cache.key_scale)
    cache.values[blocks, :, offsets] = stored(v[live], cache.values.dtype, cache.value_scale)
    return q


def stored(x: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    return x if x.dtype == dtype else to_fp8(x.float() / scale, dtype)


def rotate(x: Tensor, positions: Tensor, rope: Rope) -> Tensor:
    cos, sin = rope.cos_sin[positions, None].unbind(2)
    pairs = cos.shape[-1]
    first = slice(0, 2 * pairs, 2) if rope.interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if rope.interleaved else slice(pairs, 2 * pairs)
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., first] * sin + x[..., second] * cos
    return rotated


def paged_attention(q: Tensor, batch: Batch, cache: KVCache, scale: float) -> Tensor:
    """Causal attention of each entry's tokens, the last of its context, over the sinks and that context.

    q: [tokens, heads, key width]. Returns [tokens, heads, value width], undefined at skipped tokens.
    """
    out = q.new_zeros(*q.shape[:2], cache.values.shape[-1])
    block_size = cache.keys.shape[2]
    rows, starts = batch.entries.rows.tolist(), batch.entries.starts.tolist()
    for entry, context in enumerate(batch.context_lens.tolist()):
        if context == 0:
            continue
        blocks = batch.blocks[rows[entry], : -(-context // block_size)]
        keys = _gather(cache.keys, blocks, context, cache.sink_keys, cache.key_scale, q.dtype)
        values = _gather(cache.values, blocks, context, cache.sink_values, cache.value_scale, q.dtype)
        end, seen = starts[entry + 1], keys.shape[2]
        key_positions = torch.arange(seen, device=q.device)
        for first in range(starts[entry], end, _QUERIES_AT_ONCE):
            span = slice(first, min(end, first + _QUERIES_AT_ONCE))
            query_positions = key_positions[span.start - end + seen : span.stop - end + seen]
            out[span] = F.scaled_dot_product_attention(
                q[None, span].transpose(1, 2),
                keys,
                values,
                attn_mask=key_positions <= query_positions[:, None],
                scale=scale * cache.key_scale,
                enable_gqa=True,
            )[0].transpose(0, 1)
    return out * cache.value_scale


def _gather(
    pages: Tensor, blocks: Tensor, context: int, sinks: Tensor | None, scale: float, dtype: torch.dtype
) -> Tensor:
    """[1, kv_heads, sinks + context, width], in the pages' units."""
    rows = pages[blocks].to(dtype).transpose(0, 1).flatten(1, 2)[None, :, :context]
    return rows if sinks is None else torch.cat([sinks.transpose(0, 1)[None] / scale, rows], 2)
