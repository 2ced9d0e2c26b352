"""One vector for each packed sequence, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.runtime.launcher import Launcher, ceil_div


def pool_tokens(gpu: Launcher, x: Tensor, starts: Tensor, mode: str) -> Tensor:
    assert x.is_contiguous()
    sequences, hidden = len(starts) - 1, x.shape[1]
    out = x.new_empty(sequences, hidden, dtype=torch.float32)
    grid = (sequences, ceil_div(hidden, 64))
    gpu.launch(_pool_tokens, grid, x, starts, out, MODE=mode, HIDDEN=hidden, TOKENS=64, COLUMNS=64)
    return out


@triton.jit
def _pool_tokens(
    x: tl.tensor, starts: tl.tensor, out: tl.tensor, MODE: tl.constexpr, HIDDEN: tl.constexpr, TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if MODE == "cls":
        end = tl.minimum(end, first + 1)
    elif MODE == "last":
        first = tl.maximum(first, end - 1)
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for start in range(first, end, TOKENS):
        token = (start + tl.arange(0, TOKENS))[:, None]
        inside = (token < end) & (column < HIDDEN)[None, :]
        total += tl.load(x + token.to(tl.int64) * HIDDEN + column[None, :], inside, other=0.0).to(tl.float32)
    tl.store(out + sequence * HIDDEN + column, tl.sum(total, 0) / tl.maximum(end - first, 1), column < HIDDEN)
