"""4-bit weights: the packing against each format's formula, and the kernels against float64."""

import pytest
import torch

from shardline.kernels.elementwise.reference import sum_partials
from shardline.kernels.formats import DenseMatrix
from shardline.kernels.layouts import Experts, Output
from shardline.kernels.matmul import GEMVS_SM90, MATMUL, W4_GEMM_SM90
from shardline.kernels.matmul.gemm import COUNT_STRIDE
from shardline.kernels.matmul.shapes import Matmul
from shardline.kernels.matmul.sorting import sort_by_expert
from shardline.kernels.moe.fused_moe import route
from shardline.kernels.runtime import nvrtc
from shardline.kernels.w4_packing import pack_codes, unpack_codes
from tests.kernels.cases import (
    DEVICE,
    ON_GPU,
    REFERENCE,
    W4_FORMATS,
    assert_blocks_agree,
    assert_close,
    block_inputs,
    fused_ops,
    make_launcher,
    on_gpu,
    randn,
    random_experts,
    random_matrix,
    random_w4,
)
from tests.kernels.test_sm90 import ListingLauncher

F16, BF16 = torch.float16, torch.bfloat16


@pytest.fixture(params=["triton", on_gpu("cuda")])
def gpu(request):
    launcher = make_launcher(cuda=request.param == "cuda")
    if request.param == "cuda" and not launcher.platform.runs_sm90:
        pytest.skip("needs sm_90")
    yield launcher
    assert not launcher.counters.any() and not launcher.expert_counts.any()
    for (op, shape), choice in launcher.dispatcher.choices.items():
        if op is MATMUL and shape.arithmetic == "w4a16" and shape.scale_dtype != "float32" and shape.outputs % 16 == 0:
            assert (choice.implementation in (*GEMVS_SM90, W4_GEMM_SM90)) == (request.param == "cuda")


def test_a_word_is_a_lanes_fragment():
    codes = torch.zeros(32, 32, dtype=torch.uint8).fill_diagonal_(9)
    for index, words in enumerate(pack_codes(codes).tolist()):
        assert words[index % 8 // 2] & 0xFFFFFFFF == 9 << (4 * (index // 8) + 16 * (index % 2))
    assert torch.equal(unpack_codes(pack_codes(codes)), codes)


@pytest.mark.parametrize("name", W4_FORMATS)
def test_packing_loses_no_bit(name):
    matrix, weights = random_w4((3, 24, 352), name)
    assert torch.equal(matrix.dequantise(torch.float32), weights.float())
    assert torch.equal(matrix.expert(1).dequantise(torch.float32), weights[1].float())


@pytest.mark.parametrize(
    ("name", "dtype", "tokens", "outputs", "inputs"),
    [
        *((name, F16, tokens, 48, 160) for name in W4_FORMATS for tokens in (1, 5)),
        ("awq", torch.float32, 3, 20, 1056),
        ("nvfp4", torch.float32, 17, 20, 96),
        on_gpu("awq", F16, 1, 6144, 4096),
        on_gpu("awq", BF16, 2, 5120, 25600),
        on_gpu("nvfp4", BF16, 1, 151936, 2048),
        on_gpu("mxfp4", BF16, 4, 2880, 2880),
        on_gpu("int4", BF16, 3, 4096, 12288),
        on_gpu("awq", F16, 16, 4096, 12288),
        on_gpu("awq", BF16, 31, 6144, 4096),
        on_gpu("nvfp4", BF16, 50, 4096, 4096),
        on_gpu("mxfp4", BF16, 100, 2880, 2880),
        on_gpu("int4", BF16, 190, 1040, 4096),
        on_gpu("int4-asymmetric", BF16, 256, 4096, 4096),
        *(on_gpu("awq", F16, tokens, 6144, 4096) for tokens in (300, 600, 1000, 4099)),
        on_gpu("nvfp4", F16, 2000, 4096, 2080),
    ],
)
def test_linear_is_as_accurate_as_torch(gpu, name, dtype, tokens, outputs, inputs):
    matrix, weights = random_w4((outputs, inputs), name, inputs**-0.5)
    x = randn(tokens, inputs, dtype=dtype)
    exact = x.double() @ weights.T
    actual, plain = fused_ops(gpu).linear(x, matrix), REFERENCE.linear(x, matrix)
    assert_close(actual, plain)
    if dtype != torch.float32:
        assert torch.dist(actual, exact) <= 1.5 * torch.dist(plain, exact)
    if ON_GPU:
        assert_close(sum_partials(fused_ops(gpu).linear(x, matrix, Output.PARTIALS).float()).to(dtype), plain)


@pytest.mark.parametrize(
    ("name", "dtype", "tokens", "hidden", "width", "entry", "bias"),
    [
        ("awq", F16, 1, 256, 96, "usual", True),
        ("nvfp4", F16, 3, 96, 64, "first", True),
        ("nvfp4", F16, 9, 96, 64, "normed", True),
        ("int4", F16, 9, 96, 64, "usual", False),
        ("awq", F16, 1, 256, 96, "wide", True),
        on_gpu("awq", F16, 1, 4096, 12288, "usual", False),
        on_gpu("nvfp4", BF16, 2, 5120, 17408, "wide", False),
        on_gpu("mxfp4", BF16, 4, 5120, 2880, "usual", True),
        on_gpu("int4", BF16, 2, 576, 1536, "normed", False),
        on_gpu("awq", F16, 16, 4096, 12288, "usual", False),
        on_gpu("nvfp4", BF16, 64, 4096, 1536, "usual", True),
        on_gpu("awq", F16, 1500, 4096, 12288, "usual", False),
    ],
)
def test_gated_mlp(gpu, name, dtype, tokens, hidden, width, entry, bias):
    inputs = block_inputs(tokens, hidden, dtype, entry)
    matrices = [
        random_matrix(*each, dtype=dtype, block=name, bias=bias) for each in ((2 * width, hidden), (hidden, width))
    ]
    assert_blocks_agree(fused_ops(gpu).gated_mlp(*inputs, *matrices), REFERENCE.gated_mlp(*inputs, *matrices))


@pytest.mark.parametrize(
    ("name", "dtype", "tokens", "hidden", "width", "routed", "options"),
    [
        ("awq", F16, 1, 160, 32, 4, {}),
        ("nvfp4", F16, 2, 64, 32, 4, {"held": [1, 2, 4], "shared": 1}),
        ("mxfp4", F16, 7, 64, 32, 4, {"held": [1, 2, 4], "shared": 1}),
        *(on_gpu("awq", F16, tokens, 2048, 768, 32, {"top_k": 8}) for tokens in (1, 4, 16, 64, 128, 2000, 2500)),
        *(
            on_gpu("mxfp4", BF16, tokens, 2880, 736, 8, {"held": [0, 3, 4, 8], "shared": 1})
            for tokens in (3, 30, 900, 3000)
        ),
    ],
)
def test_experts(gpu, name, dtype, tokens, hidden, width, routed, options):
    experts = random_experts(hidden, width, routed, dtype, name, **options)
    inputs = block_inputs(tokens, hidden, dtype, "usual" if tokens < 5 else "normed")  # Rounding could change a choice.
    slots = torch.zeros(tokens, dtype=torch.int32, device=DEVICE)
    out, summed = fused_ops(gpu).fused_moe(*inputs, experts, slots)
    usage = experts.router.usage.clone()
    dense = Experts(experts.router, *(DenseMatrix(each.dequantise(dtype)) for each in experts[1:3]))
    expected = REFERENCE.fused_moe(*inputs, dense, slots)
    reached = expected[0].any(1)
    assert not out[~reached].any() and torch.equal(experts.router.usage, 2 * usage)
    assert_blocks_agree((out[reached], summed), (expected[0][reached], expected[1]))


@pytest.mark.parametrize("role", ["experts_gate_up", "experts_down"])
def test_rows_are_sorted_into_their_experts_tiles(role):
    gpu, (router, *_) = make_launcher(), random_experts(32, 32, 5, F16, "awq", held=[0, 2, 3])
    _, _, assignment = route(gpu, randn(20, 5), router, torch.zeros(20, dtype=torch.int32, device=DEVICE), listed=True)
    matmul = Matmul(role, "w4a16", 32, 600, 32, experts=5, top_k=router.top_k)
    x = randn(20 if matmul.gated else 20 * router.top_k, 600)
    rows, first = sort_by_expert(gpu, matmul, x, assignment, 8), 0
    for expert in (0, 2, 3):
        pairs = assignment.pairs[expert, : assignment.counts[expert * COUNT_STRIDE.value]]
        assert len(pairs) and torch.equal(rows[first:][: len(pairs)], x[pairs // (20 * router.top_k // len(x))])
        first += len(pairs) + -len(pairs) % 8


@pytest.mark.skipif(not nvrtc.is_usable(), reason="needs NVRTC")
@pytest.mark.parametrize(
    ("name", "dtype", "tokens"),
    [
        ("awq", F16, 1),
        ("nvfp4", BF16, 16),
        *(
            pytest.param(name, BF16, size, marks=pytest.mark.full)
            for name in ("awq", "mxfp4")
            for size in (4, 128, 999)
        ),
    ],
)
def test_cuda_kernels_compile_and_fit(name, dtype, tokens):
    launcher = ListingLauncher()
    experts = random_experts(512, 160, 4, dtype, name)
    inputs = block_inputs(tokens, 512, dtype, "wide" if name == "awq" else "usual")
    fused_ops(launcher).fused_moe(*inputs, experts, torch.zeros(tokens, dtype=torch.int32, device=DEVICE))
    fused_ops(launcher).norm_linear(*inputs, experts.gate_up.expert(0))
    assert len(launcher.programs) == 3
    assert all(nvrtc.compile_kernel(kernel) for kernel in launcher.programs)
