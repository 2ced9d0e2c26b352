"""Linear layers and the gated MLP, in torch."""

import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.elementwise.reference import pre_norm, silu_and_multiply
from shardline.kernels.layouts import Matrix, Norm
from shardline.kernels.quant.reference import dequantise


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    """[tokens, inputs] to [tokens, outputs]. FP8 weights are widened; faster versions may also quantise x."""
    return F.linear(x, dequantise(matrix, x.dtype), matrix.bias)


def norm_linear(x: Tensor, residual: Tensor | None, norm: Norm | None, matrix: Matrix) -> tuple[Tensor, Tensor]:
    """pre_norm, then linear. Returns (product, summed)."""
    normed, summed = pre_norm(x, residual, norm)
    return linear(normed, matrix), summed


def output_projection(x: Tensor, residual: Tensor, matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    """A block's last product. Returns the next block's x and residual.

    If the matrix `feeds_stream`, a faster version may add the product to `residual` in place, and return (that, None).
    """
    return linear(x, matrix), residual


def gated_mlp(
    x: Tensor, residual: Tensor | None, norm: Norm | None, gate_up: Matrix, down: Matrix
) -> tuple[Tensor, Tensor | None]:
    product, summed = norm_linear(x, residual, norm, gate_up)
    return output_projection(silu_and_multiply(product), summed, down)
