import pytest
import torch

from shardline.kernels.layouts import PostNorm
from tests.kernels.cases import DEVICE, DTYPES, REFERENCE, assert_close, on_gpu, randn, random_norm


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("branches", "scaled"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize(
    "shape", [(2, 96), (3, 2, 100), on_gpu((1, 2816)), on_gpu((64, 4, 5376)), on_gpu((8192, 2816))]
)
def test_sandwich_norm(fused, shape, branches, scaled, dtype):
    tokens, hidden = shape[0], shape[-1]
    first, second, after, norm = (random_norm(hidden, each) for each in (dtype, dtype, torch.float32, dtype))
    post = PostNorm(after, randn(1, dtype=dtype) if scaled else None, (first, second) if branches else None)
    # Large enough that squares would overflow float16.
    x, parallel = randn(*shape, dtype=dtype, scale=500), randn(tokens, hidden, dtype=dtype) if branches else None
    args = (x, parallel, randn(tokens, hidden, dtype=dtype), post, norm)
    for actual, expected in zip(fused.sandwich_norm(*args), REFERENCE.sandwich_norm(*args), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 2100), (2, 0), on_gpu((256, 262144))])
def test_soft_cap(fused, shape, dtype):
    logits = randn(*shape, dtype=dtype, scale=20)
    logits[:, :1], logits[:, 1:2] = 60000, -60000
    assert_close(fused.soft_cap(logits.clone(), 30.0), REFERENCE.soft_cap(logits, 30.0))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_scaled_embedding(fused, dtype):
    weight, token_ids = randn(5, 96, dtype=dtype), torch.tensor([4, 0], dtype=torch.int32, device=DEVICE)
    assert torch.equal(fused.embed(token_ids, weight, 0, 53.0), weight[token_ids] * 53)
