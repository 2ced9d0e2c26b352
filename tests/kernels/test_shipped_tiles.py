"""Every tile that ships for this GPU, at the shape that it was tuned for. Tuning times them, but checks no result."""

import pytest
import torch

from shardline.kernels.dispatch import Tuned
from shardline.kernels.layouts import Output
from shardline.kernels.matmul import GEMM, GEMV, MATMUL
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
    "matmul", [each for each in TABLE if TABLE[each].tiles], ids=lambda matmul: "-".join(map(str, matmul[:11]))
)
def test_a_shipped_tile_gives_the_references_result(matmul):
    launcher, triton = make_launcher(), GEMV if matmul.is_gemv else GEMM
    launcher.dispatcher.table = {matmul: Tuned(triton.name, TABLE[matmul].tiles)}  # Even where they are the fallback.
    tokens = matmul.tokens - (not matmul.is_gemv)  # A ragged last tile, which cuBLAS leaves to us in FP8.
    block = (1 if matmul.row_scales else 128, matmul.group) if matmul.group else None
    check = check_moe if matmul.role == "router" or matmul.experts > 1 else check_dense
    check(fused_ops(launcher), matmul, tokens, block)
    chosen = {
        shape.table_key: choice[:2] for (op, shape), choice in launcher.dispatcher.choices.items() if op is MATMUL
    }
    assert chosen[matmul] == (triton, TABLE[matmul].tiles)


def check_moe(fused, matmul, tokens, block):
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
            return ops.linear(inputs[0], first, output)
        return (ops.gated_mlp(*inputs, first, down) if matmul.gated else ops.norm_linear(*inputs, first, output))[0]

    inputs = block_inputs(tokens, matmul.inputs, HALF)
    first = matrix(matmul.outputs * (1 + matmul.gated), matmul.inputs)
    output = Output.PARTIALS if matmul.partials else Output.WHOLE
    down = matrix(matmul.inputs, matmul.outputs) if matmul.gated else None
    out = run(fused)
    summed = out.sum(1, dtype=torch.float32).to(HALF) if out.dim() == 3 else out
    assert_close(summed, run(REFERENCE), QUANTISED_TOLERANCE if block and not matmul.is_gemv else None)
