"""The embedding look-up, RMSNorm and gated activations, in torch."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.activations import Activation
from shardline.kernels.layouts import Norm

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def embed(token_ids: Tensor, weight: Tensor, first_id: int) -> Tensor:
    """weight: [run, hidden], for the ids from `first_id`. Returns [tokens, hidden], zero for ids outside the run."""
    held = (token_ids >= first_id) & (token_ids < first_id + len(weight))
    return weight[(token_ids - first_id) * held] * held[:, None]


def sum_partials(x: Tensor) -> Tensor:
    """Add up x if it holds split-K partial sums: see Output."""
    return x.sum(1) if x.dim() == 3 else x


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """Normalise the last axis. The result is float32: squares of large activations overflow float16."""
    wide = x.float()
    return wide * (wide.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight.float()


def add_rms_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """Add x to the residual stream, if there is one yet. Returns (normed, summed), all [tokens, hidden]."""
    x = sum_partials(x)
    summed = x if residual is None else x + residual
    return rms_norm(summed, norm).to(x.dtype), summed


def activate_and_multiply(gate_up: Tensor, activation: Activation) -> Tensor:
    """[tokens, 2 * width] to [tokens, width]; the gate is the first half."""
    gate, up = gate_up.float().tensor_split(2, dim=-1)
    return (_ACTIVATIONS[activation](gate) * up).to(gate_up.dtype)


def pre_norm(x: Tensor, residual: Tensor | None, norm: Norm | None) -> tuple[Tensor, Tensor]:
    """add_rms_norm, unless there is no `norm` because the all-reduce has done that already."""
    if norm is None:
        assert residual is not None
        return x, residual
    return add_rms_norm(x, residual, norm)
