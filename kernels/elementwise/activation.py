"""The activation of a gated MLP, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.runtime.launcher import Launcher, await_inputs, ceil_div


def silu_and_multiply(gpu: Launcher, gate_up: Tensor) -> Tensor:
    assert gate_up.is_contiguous()
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    gpu.launch(_silu_and_multiply, (tokens * ceil_div(width, 1024),), gate_up, out, WIDTH=width, SPAN=1024)
    return out


@triton.jit
def _silu_and_multiply(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr
) -> None:
    spans = (WIDTH + SPAN - 1) // SPAN
    token = (tl.program_id(0) // spans).to(tl.int64)
    column = tl.program_id(0) % spans * SPAN + tl.arange(0, SPAN)
    inside = column < WIDTH
    await_inputs(PDL)
    gate = tl.load(gate_up + token * 2 * WIDTH + column, inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + column, inside, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, silu_times(gate, up), inside)


@triton.jit
def silu_times(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up
