"""Every tile that ships for this GPU, at the shape that it was tuned for. Tuning times them, but checks no result."""

import pytest
import torch

from shardline.kernels.matmul.shapes import LIBRARY
from shardline.kernels.tuning.tables import SHIPPED, read_table, table_path
from shardline.worker.device import describe_device
from tests.kernels.cases import (
    DEVICE,
    QUANTISED_TOLERANCE,
    REFERENCE,
    assert_close,
    block_inputs,
    fused_ops,
    make_launcher,
    random_experts,
    random_matrix,
)
from tests.kernels.test_moe import HALF, check_experts

pytestmark = pytest.mark.gpu

TABLE = read_table(table_path(describe_device(DEVICE), SHIPPED))


@pytest.mark.parametrize(
    "matmul", [each for each in TABLE if TABLE[each] != LIBRARY], ids=lambda matmul: "-".join(map(str, matmul))
)
def test_a_shipped_tile_gives_the_references_result(matmul):
    launcher, asked = make_launcher(), []
    launcher.table, launcher.runs_hopper_programs = dict(TABLE), False  # They would take some matmuls away.
    look_up = launcher.tiles
    launcher.tiles = lambda each: asked.append(each) or look_up(each)
    tokens = matmul.tokens - (not matmul.is_gemv)  # A ragged last tile, which cuBLAS leaves to us in FP8.
    block = (1 if matmul.row_scales else 128, matmul.group) if matmul.group else None
    check = check_mixture if matmul.role == "router" or matmul.experts > 1 else check_dense
    check(fused_ops(launcher), matmul, tokens, block)
    assert matmul in asked


def check_mixture(fused, matmul, tokens, block):
    if matmul.role == "router":
        experts = random_experts(matmul.inputs, 128, matmul.outputs, HALF)
    else:
        shape = (matmul.inputs, matmul.outputs) if matmul.gated else (matmul.outputs, matmul.inputs)
        experts = random_experts(*shape, matmul.experts, HALF, block, top_k=matmul.top_k)
    check_experts(fused, experts, tokens, HALF, "normed")


def check_dense(fused, matmul, tokens, block):
    def matrix(*shape):
        return random_matrix(*shape, dtype=HALF, block=block)

    def run(ops):
        if matmul.role == "linear":
            return ops.linear(inputs[0], first)
        return (ops.gated_mlp(*inputs, first, down) if matmul.gated else ops.norm_linear(*inputs, first))[0]

    inputs = block_inputs(tokens, matmul.inputs, HALF)
    first = matrix(matmul.outputs * (1 + matmul.gated), matmul.inputs)._replace(in_parts=matmul.in_parts)
    down = matrix(matmul.inputs, matmul.outputs) if matmul.gated else None
    out = run(fused)
    summed = out.sum(1, dtype=torch.float32).to(HALF) if out.dim() == 3 else out
    assert_close(summed, run(REFERENCE), QUANTISED_TOLERANCE if block and not matmul.is_gemv else None)
