"""The activation of a gated MLP, and logit soft-capping, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.runtime.launcher import Launcher, await_inputs, ceil_div
from shardline.models.activations import Activation


def activate_and_multiply(gpu: Launcher, gate_up: Tensor, activation: Activation) -> Tensor:
    assert gate_up.is_contiguous()
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    grid = (tokens * ceil_div(width, 1024),)
    gpu.launch(_activate_and_multiply, grid, gate_up, out, ACTIVATION=activation, WIDTH=width, SPAN=1024)
    return out


@triton.jit
def _activate_and_multiply(
    gate_up: tl.tensor, out: tl.tensor, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    spans = (WIDTH + SPAN - 1) // SPAN
    token = (tl.program_id(0) // spans).to(tl.int64)
    column = tl.program_id(0) % spans * SPAN + tl.arange(0, SPAN)
    inside = column < WIDTH
    await_inputs(PDL)
    gate = tl.load(gate_up + token * 2 * WIDTH + column, inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + column, inside, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, activate(gate, up, ACTIVATION), inside)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    logit = gate
    if ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2 z).
        logit = 1.5957691216 * (gate + 0.044715 * gate * gate * gate)
    elif ACTIVATION == "clamped_swiglu":
        gate, up = tl.minimum(gate, 7.0), tl.minimum(tl.maximum(up, -7.0), 7.0) + 1
        logit = 1.702 * gate
    return gate * tl.sigmoid(logit) * up


def soft_cap(gpu: Launcher, logits: Tensor, cap: float) -> Tensor:
    assert logits.is_contiguous()
    tokens, width = logits.shape
    gpu.launch(_soft_cap, (tokens * ceil_div(width, 2048),), logits, CAP=cap, WIDTH=width, SPAN=2048)
    return logits


@triton.jit
def _soft_cap(logits: tl.tensor, CAP: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr) -> None:
    spans = (WIDTH + SPAN - 1) // SPAN
    column = tl.program_id(0) % spans * SPAN + tl.arange(0, SPAN)
    logits += (tl.program_id(0) // spans).to(tl.int64) * WIDTH + column
    await_inputs(PDL)
    wide = tl.load(logits, column < WIDTH, other=0.0).to(tl.float32)
    tl.store(logits, CAP * (2 * tl.sigmoid(wide * (2 / CAP)) - 1), column < WIDTH)
