import pytest
import torch

from shardline.kernels.layouts import Output
from shardline.kernels.matmul.shapes import MatmulTiles
from tests.kernels.cases import (
    DEVICE,
    DTYPES,
    QUANTISED_TOLERANCE,
    REFERENCE,
    assert_blocks_agree,
    assert_close,
    block_inputs,
    fused_ops,
    on_gpu,
    randn,
    random_matrix,
    random_norm,
    with_tiles,
)
from tests.serving import full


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
@pytest.mark.parametrize("tokens", [1, 3, 5, on_gpu(64), on_gpu(200), on_gpu(2000)])
@pytest.mark.parametrize(
    ("outputs", "inputs", "bias"),
    [(37, 2100, True), (16, 0, True), on_gpu(4096, 12288, False), on_gpu(151936, 1024, False)],
)
def test_linear(fused, tokens, outputs, inputs, bias, dtype):
    args = (randn(tokens, inputs, dtype=dtype), random_matrix(outputs, inputs, dtype=dtype, bias=bias))
    assert_close(fused.linear(*args), REFERENCE.linear(*args))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tokens", "may_add", "bias", "is_added"),
    [(300, True, False, True), (300, False, False, False), (300, True, True, False), (5, True, False, False)],
)
def test_a_large_output_projection_adds_to_the_residual(fused, tokens, may_add, bias, is_added, dtype):
    x, residual, norm = randn(tokens, 48, dtype=dtype), randn(tokens, 64, dtype=dtype), random_norm(64, dtype)
    matrix = random_matrix(64, 48, dtype=dtype, bias=bias)
    expected = REFERENCE.add_rms_norm(*REFERENCE.output_projection(x, residual, matrix), norm)
    left = fused.output_projection(x, residual, matrix, Output.RESIDUAL if may_add else Output.PARTIALS)
    assert (left[1] is None) == is_added
    for actual, wanted in zip(fused.add_rms_norm(*left, norm), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 3, 5])
@pytest.mark.parametrize(
    ("outputs", "inputs", "entry"),
    [(37, 576, "first"), (37, 576, "normed"), (0, 64, "usual"), on_gpu(6144, 4096, "usual")],
)
def test_norm_linear(fused, tokens, outputs, inputs, entry, dtype):
    args = (*block_inputs(tokens, inputs, dtype, entry), random_matrix(outputs, inputs, dtype=dtype, bias=True))
    assert_blocks_agree(fused.norm_linear(*args), REFERENCE.norm_linear(*args))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, on_gpu(3), 5, on_gpu(64), on_gpu(2000)])
@pytest.mark.parametrize(("hidden", "width", "bias"), [(100, 1101, True), on_gpu(4096, 12288, False)])
def test_gated_mlp(fused, tokens, hidden, width, bias, dtype):
    matrices = [random_matrix(*shape, dtype=dtype, bias=bias) for shape in ((2 * width, hidden), (hidden, width))]
    args = (*block_inputs(tokens, hidden, dtype), *matrices)
    assert_blocks_agree(fused.gated_mlp(*args), REFERENCE.gated_mlp(*args))


@pytest.mark.parametrize("block", [None, (128, 128)])
@pytest.mark.parametrize(
    ("tokens", "hidden", "width"), [(1, 128, 128), (5, 128, 128), on_gpu(64, 4096, 12288), on_gpu(2000, 4096, 12288)]
)
def test_geglu(fused, tokens, hidden, width, block):
    dtype = torch.float16
    matrices = [random_matrix(*shape, dtype=dtype, block=block) for shape in ((2 * width, hidden), (hidden, width))]
    args = (*block_inputs(tokens, hidden, dtype), *matrices)
    tolerance = QUANTISED_TOLERANCE if block and tokens > 1 else None
    assert_blocks_agree(fused.gated_mlp(*args, "gelu_tanh"), REFERENCE.gated_mlp(*args, "gelu_tanh"), tolerance)
    with pytest.raises(AssertionError):
        assert_blocks_agree(fused.gated_mlp(*args, "gelu_tanh"), REFERENCE.gated_mlp(*args, "silu"), tolerance)


@pytest.mark.parametrize("tokens", [1, 2, 5])
def test_norm_linear_takes_a_slice_of_columns(fused, tokens):
    x, _, norm = block_inputs(tokens, 48, torch.float32)
    args = (x.repeat(1, 3)[:, 8:56], None, norm, random_matrix(12, 48, dtype=torch.float32))
    assert_blocks_agree(fused.norm_linear(*args), REFERENCE.norm_linear(*args))


@pytest.mark.parametrize("splits", [1, 3, 7])  # The last of 7 has no inputs left.
def test_the_next_op_sums_split_k_partials(splits):
    tiled = with_tiles(lambda matmul: MatmulTiles(16, 32, 32, 4, 2, splits))
    x, matrix = randn(21, 170), random_matrix(40, 170, dtype=torch.float32)
    _, residual, norm = block_inputs(21, 40, torch.float32)
    parts = tiled.linear(x, matrix, Output.PARTIALS)
    assert parts.shape == ((21, splits, 40) if splits > 1 else (21, 40))
    expected = REFERENCE.add_rms_norm(REFERENCE.linear(x, matrix), residual, norm)
    for ops in (fused_ops(), REFERENCE):
        for actual, wanted in zip(ops.add_rms_norm(parts, residual, norm), expected, strict=True):
            assert_close(actual, wanted)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("tiles", [full((16, 32, 32, 4, 2, 1)), (32, 64, 32, 4, 3, 4), full((64, 32, 64, 4, 2, 2))])
def test_tuned_tiles_change_no_result(tiles, dtype):
    tiled = with_tiles(lambda matmul: MatmulTiles(*tiles[:-1], 1 if matmul.gated else tiles[-1]))
    matrices = [random_matrix(*shape, dtype=dtype, bias=True) for shape in ((2 * 200, 72), (72, 200))]
    args = (*block_inputs(150, 72, dtype), *matrices)
    for _ in range(2):  # The second time finds the counters as the first left them.
        assert_blocks_agree(tiled.gated_mlp(*args), REFERENCE.gated_mlp(*args))
