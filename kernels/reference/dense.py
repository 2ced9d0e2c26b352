"""Norms, activations and the products around them."""

import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.layouts import Norm


def embed(token_ids: Tensor, weight: Tensor, first_id: int) -> Tensor:
    """weight: [run, hidden], for the ids from `first_id`. Returns [tokens, hidden], zero for ids outside the run."""
    held = (token_ids >= first_id) & (token_ids < first_id + len(weight))
    return weight[(token_ids - first_id) * held] * held[:, None]


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """Normalise the last axis. The result is float32: squares of large activations overflow float16."""
    wide = x.float()
    return wide * (wide.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.gain.float()


def add_rms_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """Add x to the residual stream, if there is one yet. Returns (normed, summed), all [tokens, hidden]."""
    summed = x if residual is None else x + residual
    return rms_norm(summed, norm).to(x.dtype), summed


def silu_and_multiply(gate_up: Tensor) -> Tensor:
    """[tokens, 2 * width] to [tokens, width]; the gate is the first half."""
    gate, up = gate_up.float().tensor_split(2, dim=-1)
    return (F.silu(gate) * up).to(gate_up.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x: [tokens, inputs]; weight: [outputs, inputs]; bias: [outputs]."""
    return F.linear(x, weight, bias)


def norm_linear(
    x: Tensor, residual: Tensor | None, norm: Norm, weight: Tensor, bias: Tensor | None, gated: bool
) -> tuple[Tensor, Tensor]:
    """add_rms_norm, linear and, if gated, silu_and_multiply. Returns (product, summed)."""
    normed, summed = add_rms_norm(x, residual, norm)
    product = linear(normed, weight, bias)
    return silu_and_multiply(product) if gated else product, summed
