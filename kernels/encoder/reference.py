"""An encoder's ops, in torch.

`starts` is [sequences + 1]: sequence i owns tokens starts[i] to starts[i + 1], and may be empty. Tokens past the last
are padding, for which outputs are undefined.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.layouts import Norm


def add_layer_norm(x: Tensor, residual: Tensor, norm: Norm, bias: Tensor) -> Tensor:
    """LayerNorm of x + residual, which are [tokens, hidden]. The sum is not rounded."""
    summed = x.float() + residual.float()
    return F.layer_norm(summed, x.shape[1:], norm.weight.float(), bias.float(), norm.eps).to(x.dtype)


def packed_attention(qkv: Tensor, starts: Tensor, scale: float) -> Tensor:
    """Each token attends to all of its own sequence. qkv: [tokens, 3, heads, head_dim], contiguous."""
    out = qkv.new_zeros(qkv[:, 0].shape)
    for first, end in pairwise(starts.tolist()):
        if first < end:
            queries, keys, values = qkv[None, first:end].permute(2, 0, 3, 1, 4).float()
            out[first:end] = F.scaled_dot_product_attention(queries, keys, values, scale=scale)[0].transpose(0, 1)
    return out


def pool_tokens(x: Tensor, starts: Tensor, mode: str) -> Tensor:
    """[sequences, hidden] in float32: each one's "mean", first token ("cls") or "last". An empty one gives zeros."""
    out = x.new_zeros(len(starts) - 1, x.shape[1], dtype=torch.float32)
    for index, (first, end) in enumerate(pairwise(starts.tolist())):
        if first < end:
            own = x[first:end].float()
            out[index] = own.mean(0) if mode == "mean" else own[0 if mode == "cls" else -1]
    return out
