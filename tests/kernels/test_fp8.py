import pytest
import torch

from shardline.kernels.elementwise.reference import activate_and_multiply
from shardline.kernels.formats import Fp8Matrix
from shardline.kernels.layouts import KVCache, Rope
from shardline.kernels.matmul.linear import classify, multiply
from shardline.kernels.quant import reference as fp8
from shardline.kernels.quant.fp8 import Activations, quantise
from tests.kernels.cases import (
    DEVICE,
    FP8,
    ON_GPU,
    QUANTISED_TOLERANCE,
    REFERENCE,
    assert_blocks_agree,
    assert_close,
    block_inputs,
    fused_ops,
    make_batch,
    make_launcher,
    on_gpu,
    randn,
    random_matrix,
)

DTYPE = torch.bfloat16 if ON_GPU else torch.float16
BLOCKS = [(128, 128), (32, 32), (1, None)]


def dequantised(values, scales, group):
    return Fp8Matrix(values, scales, 1, group).dequantise(torch.float32)


@pytest.mark.parametrize("kind", ["dynamic", "static", "power of two"])
@pytest.mark.parametrize(("width", "group"), [(576, 128), (96, 32)])
def test_quantise(width, group, kind):
    x = randn(7, width, scale=3)
    x[0, :group], x[1, 5] = 0, 1e4
    input_scale = torch.tensor([0.02], device=DEVICE) if kind == "static" else None
    options = {"input_scale": input_scale, "power_of_two_scales": kind == "power of two"}
    matrix = random_matrix(group, width, dtype=DTYPE, block=(group, group), **options)
    (values, scales), _ = quantise(make_launcher(), x, None, None, matrix)
    expected_values, expected_scales = fp8.quantise(x, matrix)
    torch.testing.assert_close(scales.T, expected_scales, rtol=1e-6, atol=0)
    assert bool((scales.log2() % 1 == 0).all()) == (kind == "power of two")
    # Multiplying by a reciprocal may tip a near tie the other way.
    steps = (values.view(torch.uint8).int() - expected_values.view(torch.uint8).int()).abs()
    assert steps.max() <= 1 and steps.float().mean() < 0.002


def test_quantise_sums_split_k_partials():
    (x, residual, norm), matrix = block_inputs(7, 256, DTYPE), random_matrix(128, 256, dtype=DTYPE, block=(128, 128))
    parts = torch.stack([x / 4, x / 2, x / 4], 1)
    (actual, summed), (expected, _) = (quantise(make_launcher(), each, residual, norm, matrix) for each in (parts, x))
    assert_close(summed, x + residual)
    assert_close(*(dequantised(each.values, each.scales.T, 128) for each in (actual, expected)), 0.01)


def test_quantise_after_the_activation():
    gate_up, matrix = randn(3, 2 * 2176, scale=3), random_matrix(128, 2176, dtype=DTYPE, block=(128, 128))
    (values, scales), _ = quantise(make_launcher(), gate_up, None, None, matrix, activation="silu")
    expected = fp8.quantise(activate_and_multiply(gate_up, "silu"), matrix)
    assert_close(dequantised(values, scales.T, 128), dequantised(*expected, 128), tolerance=2e-3)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"),
    [(5, 128, 1088), (70, 256, 320), on_gpu(64, 4096, 12288), on_gpu(3000, 6144, 4096), on_gpu(3001, 6144, 4096)],
)
def test_scaled_gemm_is_the_gemm_of_the_dequantised_operands(tokens, outputs, inputs, block):
    gpu, x = make_launcher(), randn(tokens, inputs, dtype=DTYPE)
    matrix = random_matrix(outputs, inputs, dtype=DTYPE, block=block, bias=True)
    values, scales = fp8.quantise(x, matrix)
    quantised = Activations(values.contiguous(), scales.T.contiguous())
    out = multiply(gpu, classify(gpu, "linear", x, matrix), quantised, matrix).values
    expected = dequantised(values, scales, matrix.block_columns) @ matrix.dequantise(torch.float32).T + matrix.bias
    assert_close(out, expected.to(DTYPE))


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("mode", ["W8A8", "weights only", "no FP8 units"])
@pytest.mark.parametrize(
    ("tokens", "hidden", "width"),
    [(1, 128, 256), (20, 128, 256), on_gpu(1, 4096, 12288), on_gpu(300, 4096, 12288)],
)
def test_gated_mlp(tokens, hidden, width, mode, block):
    ops = fused_ops(make_launcher(has_fp8=mode != "no FP8 units"))
    options = {"dtype": DTYPE, "block": block, "quantise_inputs": mode != "weights only"}
    matrices = [random_matrix(*shape, **options) for shape in ((2 * width, hidden), (hidden, width))]
    args = (*block_inputs(tokens, hidden, DTYPE), *matrices)
    quantises = mode == "W8A8" and tokens > 4
    assert_blocks_agree(ops.gated_mlp(*args), REFERENCE.gated_mlp(*args), QUANTISED_TOLERANCE if quantises else None)


@pytest.mark.parametrize("tokens", [20, on_gpu(2000)])
def test_a_gated_gemm_rounds_its_outputs_scales_up(tokens):
    gpu, x = make_launcher(), randn(tokens, 128, dtype=DTYPE)
    gate_up = random_matrix(512, 128, dtype=DTYPE, block=(128, 128))
    down = random_matrix(128, 256, dtype=DTYPE, block=(128, 128))
    inputs, matmul = quantise(gpu, x, None, None, gate_up)[0], classify(gpu, "gate_up", x, gate_up, then=down)
    plain, rounded = (
        multiply(gpu, matmul, inputs, gate_up, down._replace(power_of_two_scales=flag)) for flag in (False, True)
    )
    assert torch.equal(rounded.scales, plain.scales.double().log2().ceil().exp2().float())
    assert_close(*(dequantised(each.values, each.scales.T, 128) for each in (rounded, plain)), QUANTISED_TOLERANCE)


def test_every_byte_is_dequantised_without_fp8_units():
    values = torch.tensor([byte for byte in range(256) if byte % 128 != 127], dtype=torch.uint8, device=DEVICE)
    matrix = Fp8Matrix(values.view(FP8)[:, None], torch.ones(len(values), 1, device=DEVICE))
    out = fused_ops(make_launcher(has_fp8=False)).linear(torch.ones(1, 1, device=DEVICE), matrix)
    assert torch.equal(out[0], values.view(FP8).float())


@pytest.mark.parametrize("has_fp8", [False, on_gpu(True)])
def test_fp8_kv_cache(has_fp8):
    ops = fused_ops(make_launcher(has_fp8))
    batch, blocks = make_batch([(1, 150), (40, 70)])
    pages = [fp8.to_fp8(randn(blocks, 2, 16, 64, scale=4), FP8) for _ in range(2)]
    cache, expected = KVCache(*pages, 0.25, 2.0), KVCache(*(part.clone() for part in pages), 0.25, 2.0)
    qkv = randn(41, 8 * 64, dtype=DTYPE)
    qkv[:, -64:] *= torch.logspace(-3, 3.5, 64, device=DEVICE)  # Subnormals to saturation.
    no_turn = Rope(torch.stack([torch.ones(150, 32), torch.zeros(150, 32)], 1).to(DEVICE), False)
    q = ops.rope_and_cache(qkv, batch, cache, no_turn, None, None)
    REFERENCE.rope_and_cache(qkv, batch, expected, no_turn, None, None)
    assert torch.equal(cache.keys.float(), expected.keys.float())
    assert torch.equal(cache.values.float(), expected.values.float())
    assert_close(ops.paged_attention(q, batch, cache, 0.125), REFERENCE.paged_attention(q, batch, cache, 0.125))
