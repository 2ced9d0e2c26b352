"""The ops of images, in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.layouts import Batch, KVCache


def rotate_patches(qkv: Tensor, cos_sin: Tensor) -> None:
    """Apply RoPE to the queries and keys of qkv, [patches, 3, heads, width], in place.

    cos_sin: [patches, parts, 2, pairs], float32. A head is cut into equal parts, each of which pairs its own halves.
    """
    halves = torch.unflatten(qkv[:, :2], 3, cos_sin.shape[1:])
    (first, second), (cos, sin) = halves.float().unbind(4), cos_sin[:, None, None].unbind(4)
    halves.copy_(torch.stack([first * cos - second * sin, first * sin + second * cos], 4))


def attend_within_images(
    q: Tensor, out: Tensor, batch: Batch, cache: KVCache, scale: float, runs: Tensor, longest: int
) -> None:
    """Overwrite `paged_attention`'s output at the tokens of images, each of which also sees the rest of its image.

    runs: [runs, 4]: a row, the first token in the step, its position, and the count, which reaches the image's end and
    is at most `longest`. The cache has no sinks, and q no gates.
    """
    block_size = cache.keys.shape[2]
    for row, first, position, count in runs.tolist():
        end, window = position + count, cache.window or position + count
        seen = torch.arange(max(0, position + 1 - window), end, device=q.device)
        blocks, offsets = batch.blocks[row, seen // block_size], seen % block_size
        keys, values = (pages[blocks, :, offsets].to(q.dtype).transpose(0, 1)[None] for pages in cache[:2])
        mask = seen > torch.arange(position, end, device=q.device)[:, None] - window
        queries = q[None, first : first + count].transpose(1, 2)
        attended = F.scaled_dot_product_attention(
            queries, keys, values, mask, scale=scale * cache.key_scale, enable_gqa=True
        )
        out[first : first + count] = attended[0].transpose(0, 1) * cache.value_scale
