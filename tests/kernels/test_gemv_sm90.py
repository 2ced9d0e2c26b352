"""The CUDA GEMV with FP8 and 16-bit weights. test_w4.py has those of 4 bits."""

import pytest
import torch

from shardline.kernels.dispatch import Tuned
from shardline.kernels.matmul import GEMVS_SM90, MATMUL
from shardline.kernels.runtime import nvrtc
from tests.kernels.cases import (
    DEVICE,
    REFERENCE,
    assert_blocks_agree,
    assert_close,
    block_inputs,
    fused_ops,
    make_launcher,
    randn,
    random_experts,
    random_matrix,
)
from tests.kernels.test_sm90 import ListingLauncher

pytestmark = pytest.mark.skipif(not nvrtc.is_usable(), reason="needs NVRTC")
F16, BF16, FP8_BLOCK = torch.float16, torch.bfloat16, (128, 128)


class Always(dict):
    def get(self, key):
        return Tuned(GEMVS_SM90[0].name) if key.is_gemv and key.role != "router" else None


@pytest.fixture
def ops():
    if not (launcher := make_launcher()).platform.runs_sm90:
        pytest.skip("needs sm_90")
    launcher.dispatcher.table = Always()
    yield fused_ops(launcher)
    chosen = [
        each for (op, shape), each in launcher.dispatcher.choices.items() if op is MATMUL and shape.role != "router"
    ]
    assert chosen and all(each.implementation in GEMVS_SM90 for each in chosen)


@pytest.mark.parametrize(("block", "tokens"), [(FP8_BLOCK, 1), pytest.param(None, 4, marks=pytest.mark.full)])
def test_it_compiles_and_fits(block, tokens):
    launcher = ListingLauncher()
    launcher.dispatcher.table = Always()
    slots = torch.zeros(tokens, dtype=torch.int32, device=DEVICE)
    fused_ops(launcher).fused_moe(*block_inputs(tokens, 512, BF16), random_experts(512, 384, 4, BF16, block), slots)
    assert len(launcher.programs) == 2 and all(map(nvrtc.compile_kernel, launcher.programs))


@pytest.mark.gpu
@pytest.mark.parametrize("block", [FP8_BLOCK, None])
@pytest.mark.parametrize(
    ("dtype", "tokens", "hidden", "width", "entry", "bias"),
    [(BF16, 1, 5120, 17408, "wide", False), (F16, 4, 1152, 384, "usual", True), (BF16, 3, 2048, 640, "normed", False)],
)
def test_gated_mlp(ops, block, dtype, tokens, hidden, width, entry, bias):
    inputs, shapes = block_inputs(tokens, hidden, dtype, entry), ((2 * width, hidden), (hidden, width))
    matrices = [random_matrix(*each, dtype=dtype, block=block, bias=bias) for each in shapes]
    assert_blocks_agree(ops.gated_mlp(*inputs, *matrices), REFERENCE.gated_mlp(*inputs, *matrices))


@pytest.mark.gpu
def test_inputs_beyond_the_range_of_float16_lose_nothing(ops):
    matrix = random_matrix(256, 1040, dtype=BF16, block=FP8_BLOCK)
    x = randn(4, 1040, dtype=BF16) * torch.tensor([[1e-12], [1], [1e12], [1]], dtype=BF16, device=DEVICE)
    x[3, :512] = 0
    assert_close(ops.linear(x, matrix), (x.double() @ matrix.dequantise(torch.float64).T).to(BF16))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("block", "tokens", "hidden", "width", "options"),
    [
        (FP8_BLOCK, 1, 2048, 768, {"top_k": 8}),
        (FP8_BLOCK, 4, 1024, 384, {"held": [0, 3, 4, 9, 16], "shared": 1}),
        (None, 1, 2816, 704, {"top_k": 8}),
        (None, 2, 1024, 208, {"held": [0, 3, 4, 9, 16], "shared": 1}),
    ],
)
def test_experts(ops, block, tokens, hidden, width, options):
    experts, slots = random_experts(hidden, width, 16, BF16, block, **options), torch.zeros(tokens, device=DEVICE).int()
    steps = [(*block_inputs(tokens, hidden, BF16), experts, slots) for _ in range(6)]
    torch.cuda._sleep(10**9)  # The launches queue up behind this, so that they overlap as in a graph.
    for step, out in zip(steps, [ops.fused_moe(*step) for step in steps], strict=True):
        assert_blocks_agree(out, REFERENCE.fused_moe(*step))
