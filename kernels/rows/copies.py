"""Copying whole blocks of the pool."""

import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.runtime.launcher import Launcher, ceil_div

_SPAN = 8192


def copy_blocks(gpu: Launcher, memory: Tensor, pairs: Tensor) -> None:
    assert memory.is_contiguous() and pairs.is_contiguous()
    grid = (len(pairs), ceil_div(memory.shape[1], _SPAN))
    gpu.launch(_copy_blocks, grid, memory, pairs, WORDS=memory.shape[1], SPAN=_SPAN, num_warps=8)


@triton.jit
def _copy_blocks(memory: tl.tensor, pairs: tl.tensor, WORDS: tl.constexpr, SPAN: tl.constexpr) -> None:
    pair, word = pairs + 2 * tl.program_id(0), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    source, target = tl.load(pair).to(tl.int64), tl.load(pair + 1).to(tl.int64)
    tl.store(memory + target * WORDS + word, tl.load(memory + source * WORDS + word, word < WORDS), word < WORDS)
