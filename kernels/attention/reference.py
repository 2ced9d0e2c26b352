"""RoPE, the paged KV cache and attention over it, in torch."""

from collections import Counter

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.attention import LEAST_SHARED_TOKENS
from shardline.kernels.elementwise.reference import rms_norm, sum_partials
from shardline.kernels.layouts import PLAIN_QKV, Batch, KVCache, Norm, QkvLayout, Rope
from shardline.kernels.quant.reference import to_fp8

_QUERIES_AT_ONCE = 256  # Bounds the memory that scores take in a long context.


def rope_and_cache(
    qkv: Tensor, batch: Batch, cache: KVCache, rope: Rope, q_norm: Norm | None, k_norm: Norm | None,
    layout: QkvLayout = PLAIN_QKV,
) -> Tensor:  # fmt: skip
    """Norm and rotate queries and keys, and write keys and values to their slots in the cache.

    qkv: [tokens, all query heads, all key heads, all value heads]. Returns queries, [tokens, heads, key width],
    or twice as wide with their gates.
    """
    _, kv_heads, block_size, key_width = cache.keys.shape
    value_width = cache.values.shape[-1]
    widths = [kv_heads * key_width, 0 if layout.k_eq_v else kv_heads * value_width]
    q, k, v = sum_partials(qkv).split_with_sizes([qkv.shape[-1] - sum(widths), *widths], dim=1)
    q, gates = torch.unflatten(q, 1, (-1, key_width * (1 + layout.gated))).tensor_split([key_width], 2)
    v = torch.unflatten(k if layout.k_eq_v else v, 1, (-1, value_width))
    if layout.v_norm_eps is not None:
        v = rms_norm(v, Norm(v.new_ones(value_width), layout.v_norm_eps)).to(qkv.dtype)
    cos_sin, positions = rope.angles(batch)
    q, k = (
        rotate(x.float() if norm is None else rms_norm(x, norm), positions, rope._replace(cos_sin=cos_sin))
        for x, norm in ((q, q_norm), (torch.unflatten(k, 1, (-1, key_width)), k_norm))
    )
    if rope.query_scales is not None:
        q[..., : 2 * rope.pairs] *= rope.query_scales[batch.positions, None, None]
    q, k = q.to(qkv.dtype), k.to(qkv.dtype)
    live = batch.slots >= 0
    blocks, offsets = batch.slots[live] // block_size, batch.slots[live] % block_size
    cache.keys[blocks, :, offsets] = stored(k[live], cache.keys.dtype, cache.key_scale)
    cache.values[blocks, :, offsets] = stored(v[live], cache.values.dtype, cache.value_scale)
    return torch.cat([q, gates], 2)


def stored(x: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    return x if x.dtype == dtype else to_fp8(x.float() / scale, dtype)


def rotate(x: Tensor, positions: Tensor, rope: Rope) -> Tensor:
    cos, sin = rope.cos_sin[positions, None].unbind(2)
    count = cos.shape[-1]
    first = slice(0, 2 * count, 2) if rope.interleaved else slice(0, count)
    second = slice(1, 2 * count, 2) if rope.interleaved else slice(rope.pairs, rope.pairs + count)
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., first] * sin + x[..., second] * cos
    return rotated


def group_by_prefix(batch: Batch, block_size: int) -> Tensor:
    """Group the decodes by the last block of the longest prefix that each shares with another.

    Returns [entries, 4], one group after another: an entry, its rank in its group, the group's size, and the
    prefix's blocks. Those end before any member's last token. All other entries come first, each a group of its own.
    """
    whole = ((batch.context_lens - 1).clamp(min=0) // block_size * (batch.entries.starts.diff() == 1)).tolist()
    tables = [batch.blocks[row, :count].tolist() for row, count in zip(batch.entries.rows, whole, strict=True)]
    holders = Counter(block for table in tables for block in table)
    groups: dict[tuple[int, int], list[int]] = {}
    for entry, table in enumerate(tables):
        length = sum(holders[block] > 1 for block in table)
        is_long = length * block_size >= LEAST_SHARED_TOKENS
        groups.setdefault((table[length - 1], length) if is_long else (entry - len(tables), 0), []).append(entry)
    return batch.blocks.new_tensor(
        [[entry, rank, len(group), key[1]] for key, group in sorted(groups.items()) for rank, entry in enumerate(group)]
    )


def paged_attention(q: Tensor, batch: Batch, cache: KVCache, scale: float) -> Tensor:
    """Causal attention of each entry's tokens, the last of its context, over the sinks and that context.

    q: from `rope_and_cache`. Returns [tokens, heads, value width], undefined at skipped tokens.
    """
    _, _, block_size, key_width = cache.keys.shape
    q, gates = q.tensor_split([key_width], 2)
    out = q.new_zeros(*q.shape[:2], cache.values.shape[-1])
    rows, starts = batch.entries.rows.tolist(), batch.entries.starts.tolist()
    for entry, context in enumerate(batch.context_lens.tolist()):
        if context == 0:
            continue
        end, window = starts[entry + 1], cache.window or context
        skipped = max(0, context - (end - starts[entry]) + 1 - window) // block_size
        blocks = batch.blocks[rows[entry], skipped : -(-context // block_size)]
        positions = torch.arange(skipped * block_size, context, device=q.device)
        keys = _gather(cache.keys, blocks, len(positions), cache.sink_keys, cache.key_scale, q.dtype)
        values = _gather(cache.values, blocks, len(positions), cache.sink_values, cache.value_scale, q.dtype)
        if cache.sink_logits is not None:  # A key and a value of zeros, whose score is the mask's.
            keys, values = F.pad(keys, (0, 0, 1, 0)), F.pad(values, (0, 0, 1, 0))
        for first in range(starts[entry], end, _QUERIES_AT_ONCE):
            span = slice(first, min(end, first + _QUERIES_AT_ONCE))
            behind = torch.arange(span.start, span.stop, device=q.device)[:, None] + (context - end) - positions
            mask = F.pad((behind >= 0) & (behind < window), (keys.shape[2] - len(positions), 0), value=True)
            if cache.sink_logits is not None:
                mask = mask.to(q.dtype).log().repeat(q.shape[1], 1, 1)
                mask[:, :, 0] = cache.sink_logits[:, None]
            out[span] = F.scaled_dot_product_attention(
                q[None, span].transpose(1, 2), keys, values, mask, scale=scale * cache.key_scale, enable_gqa=True
            )[0].transpose(0, 1)
    return out * (gates.sigmoid() * cache.value_scale if gates.shape[2] else cache.value_scale)


def _gather(
    pages: Tensor, blocks: Tensor, context: int, sinks: Tensor | None, scale: float, dtype: torch.dtype
) -> Tensor:
    """[1, kv_heads, sinks + context, width], in the pages' units."""
    rows = pages[blocks].to(dtype).transpose(0, 1).flatten(1, 2)[None, :, :context]
    return rows if sinks is None else torch.cat([sinks.transpose(0, 1)[None] / scale, rows], 2)
