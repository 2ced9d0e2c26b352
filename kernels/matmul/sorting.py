"""Copying a grouped GEMM's input rows into the experts' order."""

import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.matmul.gemm import COUNT_STRIDE, Assignment
from shardline.kernels.matmul.shapes import Matmul
from shardline.kernels.runtime.launcher import Launcher, await_inputs, find_owner, power_of_two

_ROWS = 8  # Of a program.


def sort_by_expert(gpu: Launcher, matmul: Matmul, x: Tensor, assignment: Assignment, tile_tokens: int) -> Tensor:
    """Each held expert's rows start a new tile. The rest of its last tile is undefined."""
    tokens = assignment.pairs.shape[1]
    out = x.new_empty((tokens * matmul.top_k // tile_tokens + matmul.experts) * tile_tokens, matmul.inputs)
    gpu.launch(
        _sort_by_expert, (len(out) // _ROWS,), x, out, assignment, tokens, EXPERTS=matmul.experts,
        EXPERT_SPAN=power_of_two(matmul.experts), TILE=tile_tokens, ROWS=_ROWS, INPUTS=matmul.inputs,
        CHOICES=matmul.top_k if matmul.gated else 1,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _sort_by_expert(
    x: tl.tensor, out: tl.tensor, assignment: tl.tuple, tokens: tl.tensor, EXPERTS: tl.constexpr,
    EXPERT_SPAN: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, INPUTS: tl.constexpr, CHOICES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    first, every = tl.program_id(0) * ROWS, tl.arange(0, EXPERT_SPAN)
    is_held = tl.load(assignment.held + every, every < EXPERTS, other=-1) >= 0
    await_inputs(PDL)
    counts = tl.load(assignment.counts + every * COUNT_STRIDE, is_held, other=0)
    expert, first_tile = find_owner(tl.cdiv(counts, TILE), first // TILE)
    row = first + tl.arange(0, ROWS)[:, None]
    member = row - first_tile * TILE
    real = member < tl.sum(tl.where(every == expert, counts, 0))
    source = tl.load(assignment.pairs + expert * tokens + member, real, other=0) // CHOICES
    for start in tl.range(0, INPUTS, 512):
        column = start + tl.arange(0, 512)[None, :]
        inside = real & (column < INPUTS)
        values = tl.load(x + source.to(tl.int64) * INPUTS + column, inside)
        tl.store(out + row.to(tl.int64) * INPUTS + column, values, inside)
