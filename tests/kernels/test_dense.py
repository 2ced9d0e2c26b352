import pytest
import torch

from tests.kernels.cases import DEVICE, DTYPES, REFERENCE, assert_close, on_gpu, randn, random_norm


def test_embed_zeroes_ids_of_other_ranks(fused):
    weight, token_ids = randn(50, 1100), torch.tensor([99, 100, 149, 150, 0, 120], dtype=torch.int32, device=DEVICE)
    expected = torch.stack([weight[i - 100] if 100 <= i < 150 else weight[0] * 0 for i in token_ids.tolist()])
    assert torch.equal(fused.embed(token_ids, weight, 100), expected)
    assert torch.equal(REFERENCE.embed(token_ids, weight, 100), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("shape", [(0, 64), (3, 576), on_gpu((8192, 4096))])
def test_add_rms_norm(fused, shape, has_residual, dtype):
    # Large enough that squares would overflow float16.
    x, residual = randn(*shape, dtype=dtype, scale=500), randn(*shape, dtype=dtype) if has_residual else None
    args = (x, residual, random_norm(shape[1], dtype))
    (normed, summed), (expected_normed, expected_sum) = fused.add_rms_norm(*args), REFERENCE.add_rms_norm(*args)
    assert_close(normed, expected_normed)
    assert torch.equal(summed, expected_sum)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(0, 64), (3, 2 * 1101), on_gpu((4096, 2 * 12288))])
def test_silu_and_multiply(fused, shape, dtype):
    gate_up = randn(*shape, dtype=dtype, scale=4)
    assert_close(fused.silu_and_multiply(gate_up), REFERENCE.silu_and_multiply(gate_up))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 5, 20])
@pytest.mark.parametrize(
    ("outputs", "inputs", "has_bias"),
    [(37, 2100, True), (16, 64, False), (16, 0, True), on_gpu(4096, 12288, False), on_gpu(151936, 1024, False)],
)
def test_linear(fused, tokens, outputs, inputs, has_bias, dtype):
    x, weight = randn(tokens, inputs, dtype=dtype), randn(outputs, inputs, dtype=dtype, scale=0.05)
    args = (x, weight, randn(outputs, dtype=dtype) if has_bias else None)
    assert_close(fused.linear(*args), REFERENCE.linear(*args))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 5, 20])
@pytest.mark.parametrize(
    ("outputs", "inputs", "gated", "first_layer", "has_bias"),
    [
        (74, 1100, True, False, True),
        (37, 576, False, True, True),
        (0, 64, False, False, False),
        on_gpu(6144, 4096, False, False, False),
        on_gpu(24576, 4096, True, False, False),
    ],
)
def test_norm_linear(fused, tokens, outputs, inputs, gated, first_layer, has_bias, dtype):
    x, residual = randn(tokens, inputs, dtype=dtype), None if first_layer else randn(tokens, inputs, dtype=dtype)
    weight, bias = randn(outputs, inputs, dtype=dtype, scale=0.05), randn(outputs, dtype=dtype) if has_bias else None
    args = (x, residual, random_norm(inputs, dtype), weight, bias, gated)
    (product, summed), (expected_product, expected_sum) = fused.norm_linear(*args), REFERENCE.norm_linear(*args)
    assert_close(product, expected_product)
    assert torch.equal(summed, expected_sum)
