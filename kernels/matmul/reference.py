"""Linear layers and the gated MLP, in torch. They always return whole outputs, whatever `output` allows."""

import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.elementwise.reference import activate_and_multiply, pre_norm
from shardline.kernels.formats import Matrix
from shardline.kernels.layouts import Norm, Output
from shardline.models.activations import Activation


def linear(x: Tensor, matrix: Matrix, output: Output = Output.WHOLE) -> Tensor:
    """[tokens, inputs] to [tokens, outputs]. The weights are dequantised; kernels may quantise x instead."""
    return F.linear(x, matrix.dequantise(x.dtype), matrix.bias)


def norm_linear(
    x: Tensor, residual: Tensor | None, norm: Norm | None, matrix: Matrix, output: Output = Output.WHOLE
) -> tuple[Tensor, Tensor]:
    """`pre_norm`, then `linear`. Returns the output and the residual stream."""
    normed, summed = pre_norm(x, residual, norm)
    return linear(normed, matrix), summed


def output_projection(
    x: Tensor, residual: Tensor, matrix: Matrix, output: Output = Output.WHOLE
) -> tuple[Tensor, Tensor | None]:
    """A block's last linear layer. Returns the next block's x and residual."""
    return linear(x, matrix), residual


def gated_mlp(
    x: Tensor, residual: Tensor | None, norm: Norm | None, gate_up: Matrix, down: Matrix,
    activation: Activation = "silu", output: Output = Output.WHOLE,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    projected, summed = norm_linear(x, residual, norm, gate_up)
    return output_projection(activate_and_multiply(projected, activation), summed, down)
