"""The embedding look-up, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.runtime.launcher import Launcher, ceil_div


def embed(gpu: Launcher, token_ids: Tensor, weight: Tensor, first_id: int, scale: float = 1.0) -> Tensor:
    run, hidden = weight.shape
    out = weight.new_empty(len(token_ids), hidden)
    grid = (len(token_ids), ceil_div(hidden, 1024))
    # No PDL: it waits for prepare_batch to end, which is why later kernels may read the batch early.
    gpu.launch(_embed, grid, token_ids, weight, out, first_id, run, SCALE=scale, HIDDEN=hidden, SPAN=1024)
    return out


@triton.jit
def _embed(
    token_ids: tl.tensor, weight: tl.tensor, out: tl.tensor, first_id: tl.tensor, run: tl.tensor,
    SCALE: tl.constexpr, HIDDEN: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    row = tl.load(token_ids + token).to(tl.int64) - first_id
    held = (row >= 0) & (row < run) & (column < HIDDEN)
    values = tl.load(weight + row * HIDDEN + column, held, other=0.0)
    tl.store(out + token * HIDDEN + column, values if SCALE == 1 else values.to(tl.float32) * SCALE, column < HIDDEN)
