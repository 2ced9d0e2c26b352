"""What the GDN kernels share, above all the addresses in a paged state. reference.py gives its layout."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.gdn import GdnShape
from shardline.kernels.layouts import Batch, RowTable, StateCache


@dataclass(frozen=True)
class PagedShape(GdnShape):
    """The constants of every GDN kernel."""

    block_rows: int
    block_floats: int
    state_blocks: int

    @property
    def whole_matrices(self) -> bool:
        """No matrix straddles two blocks, which saves a register for each of its rows. Layers start on a multiple."""
        return self.block_rows % self.key_dim == 0


class States(NamedTuple):
    """The pool, and RowTable's fields of the same names."""

    memory: Tensor
    state_blocks: Tensor
    snapshot_blocks: Tensor
    snapshot_at: Tensor


def locate_states(shape: GdnShape, cache: StateCache, rows: Batch | RowTable) -> tuple[States, PagedShape]:
    assert rows.state_blocks is not None and rows.snapshot_blocks is not None and rows.snapshot_at is not None
    states = States(cache.memory, rows.state_blocks, rows.snapshot_blocks, rows.snapshot_at)
    return states, _paged(shape, cache.block_rows, cache.memory.stride(0), rows.state_blocks.stride(0))


@cache
def _paged(shape: GdnShape, *paging: int) -> PagedShape:
    return PagedShape(shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim, shape.taps, *paging)


@triton.jit
def matrix_rows(
    memory: tl.tensor, blocks: tl.tensor, first_row: tl.tensor, head: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Where each row of a value head's matrix starts, in the state that has these `blocks`."""
    first, key = first_row + head * S.key_dim, tl.arange(0, S.key_dim)
    if S.whole_matrices:
        return _row_at(memory, blocks, first, S) + key * S.value_dim
    else:
        return _row_at(memory, blocks, first + key, S)


@triton.jit
def window_at(
    memory: tl.tensor, blocks: tl.tensor, first_row: tl.tensor, position: tl.tensor, channel: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Where the window keeps the input of a position, which is at least -taps."""
    at = (position + S.taps) % S.taps * S.channels + channel
    return _row_at(memory, blocks, first_row + S.value_heads * S.key_dim + at // S.value_dim, S) + at % S.value_dim


@triton.jit
def _row_at(memory: tl.tensor, blocks: tl.tensor, row: tl.tensor, S: tl.constexpr) -> tl.tensor:
    block = tl.load(blocks + row // S.block_rows).to(tl.int64)
    return memory + (block * S.block_floats + row % S.block_rows * S.value_dim)


@triton.jit
def store_window(
    memory: tl.tensor, blocks: tl.tensor, target: tl.tensor, first_row: tl.tensor, inputs: tl.tensor, stride: tl.tensor,
    start: tl.tensor, end: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """Give the state in `target` the window after `end` tokens. The programs along axis 0 share out the channels.

    `inputs` are those from position `start` on. Earlier ones come from the state in `blocks`.
    """
    for first in range(tl.program_id(0) * 256, S.channels, tl.num_programs(0) * 256):
        channel = tl.minimum(first + tl.arange(0, 256), S.channels - 1)
        for position in range(tl.maximum(end + 1 - S.taps, 0), end):
            if position < start:
                value = tl.load(window_at(memory, blocks, first_row, position, channel, S))
            else:
                value = tl.load(inputs + (position - start).to(tl.int64) * stride + channel).to(tl.float32)
            tl.store(window_at(memory, target, first_row, position, channel, S), value)
    tl.debug_barrier()  # A later call may overwrite what this one read.


@triton.jit
def store_snapshot(
    states: tl.tuple, row: tl.tensor, first_row: tl.tensor, head: tl.tensor, value: tl.tensor, matrix: tl.tensor,
    inputs: tl.tensor, position: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program's share of the snapshot after a decode, whose convolution took `inputs`."""
    blocks, copy = states.state_blocks + row * S.state_blocks, states.snapshot_blocks + row * S.state_blocks
    tl.store(matrix_rows(states.memory, copy, first_row, head, S)[:, None] + value[None, :], matrix)
    store_window(states.memory, blocks, copy, first_row, inputs, 0, position, position + 1, S)


@triton.jit
def convolve_window(
    conv: tl.tensor, memory: tl.tensor, blocks: tl.tensor, first_row: tl.tensor, position: tl.tensor, place: tl.tensor,
    channel: tl.tensor, S: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:  # fmt: skip
    """The weights, newest first, and what the window adds at `position`, which is `place` tokens past the state."""
    taps: tl.tuple = ()
    total = tl.zeros(channel.shape, tl.float32)
    for back in tl.static_range(tl.constexpr(S.taps)):
        taps += (tl.load(conv + (S.taps - 1 - back) * S.channels + channel).to(tl.float32),)
        if back:
            at = window_at(memory, blocks, first_row, position - back, channel, S)
            total += taps[back] * tl.load(at, (back > place) & (back <= position), other=0.0)
    return taps, total


@triton.jit
def narrow_to(wide: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Saturating in float16: before its norm's scale, a weighted residual stream may be out of range."""
    return (tl.clamp(wide, -65504.0, 65504.0) if tl.float16 == DTYPE else wide).to(DTYPE)


@triton.jit
def log_decay(a: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor) -> tl.tensor:
    shifted = a + dt_bias
    return -tl.exp(a_log) * (tl.maximum(shifted, 0.0) + tl.log(1 + tl.exp(-tl.abs(shifted))))


@triton.jit
def add_three(a: tl.tensor, b: tl.tensor, c: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tuple:
    """For tl.reduce: three sums for the barriers of one."""
    return a + x, b + y, c + z
