"""The embedding look-up, RMSNorm, gated activations and logit soft-capping, in torch."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.layouts import Norm, PostNorm
from shardline.models.activations import Activation

_ACTIVATIONS: dict[Activation, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": lambda gate, up: F.silu(gate) * up,
    "gelu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "clamped_swiglu": lambda gate, up: F.silu(1.702 * gate.clamp(max=7)) / 1.702 * (up.clamp(-7, 7) + 1),
}


def embed(token_ids: Tensor, weight: Tensor, first_id: int, scale: float = 1.0) -> Tensor:
    """weight: [run, hidden], for the ids from `first_id`. Returns [tokens, hidden], zero for ids outside the run."""
    held = (token_ids >= first_id) & (token_ids < first_id + len(weight))
    return weight[(token_ids - first_id) * held] * held[:, None] * scale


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


def sandwich_norm(
    x: Tensor, parallel: Tensor | None, residual: Tensor, post: PostNorm, norm: Norm
) -> tuple[Tensor, Tensor]:
    """As add_rms_norm, with x normed before the add. `parallel` is the second output if `post` has branches."""
    output = sum_partials(x)
    if post.branches:
        assert parallel is not None
        output = rms_norm(output, post.branches[0]) + rms_norm(parallel, post.branches[1])
    wide = residual + rms_norm(output, post.norm)
    return add_rms_norm((wide if post.scale is None else wide * post.scale).to(x.dtype), None, norm)


def activate_and_multiply(gate_up: Tensor, activation: Activation) -> Tensor:
    """[tokens, 2 * width] to [tokens, width]; the gate is the first half."""
    gate, up = gate_up.float().tensor_split(2, dim=-1)
    return _ACTIVATIONS[activation](gate, up).to(gate_up.dtype)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    """It may overwrite `logits`."""
    return (cap * (logits.float() / cap).tanh()).to(logits.dtype)


def pre_norm(x: Tensor, residual: Tensor | None, norm: Norm | None) -> tuple[Tensor, Tensor]:
    """add_rms_norm, unless there is no `norm` because the all-reduce has done that already."""
    if norm is None:
        assert residual is not None
        return x, residual
    return add_rms_norm(x, residual, norm)
