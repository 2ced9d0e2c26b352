"""The Q and K norms that span all heads, in torch."""

import torch
from torch import Tensor

from shardline.kernels.elementwise.reference import sum_partials
from shardline.kernels.layouts import Norm


def qk_squares(qkv: Tensor, q_width: int, k_width: int) -> Tensor:
    """The sums of squares of the first `q_width` columns and of the next `k_width`: [tokens, 2], float32."""
    squares = sum_partials(qkv).float().square()
    return torch.stack([squares[:, :q_width].sum(1), squares[:, q_width : q_width + k_width].sum(1)], 1)


def qk_norm(qkv: Tensor, squares: Tensor, q_norm: Norm, k_norm: Norm, whole_widths: tuple[int, int]) -> Tensor:
    """qkv with its queries and keys normed. `squares` and `whole_widths` are of all ranks, and the weights of this."""
    widths = [len(q_norm.weight), len(k_norm.weight)]
    *qk, v = sum_partials(qkv).float().split_with_sizes([*widths, qkv.shape[-1] - sum(widths)], 1)
    normed = (
        x * (total[:, None] / width + norm.eps).rsqrt() * norm.weight.float()
        for x, total, width, norm in zip(qk, squares.T, whole_widths, (q_norm, k_norm), strict=True)
    )
    return torch.cat([*normed, v], 1).to(qkv.dtype)
