import pytest
import torch

from tests.kernels.cases import REFERENCE, assert_close, on_gpu, randn, random_norm


@pytest.mark.parametrize(
    ("dtype", "shape", "q_width", "k_width", "counted"),
    [
        (torch.float32, (3, 1200), 1000, 100, 100),
        (torch.float16, (2, 3, 120), 40, 40, 0),
        on_gpu(torch.bfloat16, (1, 8192), 6144, 1024, 1024),
        on_gpu(torch.bfloat16, (64, 4, 2048), 1536, 256, 256),
        on_gpu(torch.bfloat16, (3000, 1024), 768, 128, 128),
    ],
)
def test_norms_over_all_heads(fused, dtype, shape, q_width, k_width, counted):
    qkv, norms = randn(*shape, dtype=dtype), [random_norm(width, dtype) for width in (q_width, k_width)]
    squares = REFERENCE.qk_squares(qkv, q_width, counted)
    tolerance = 1e-5 if dtype == torch.float32 or len(shape) == 2 else 2e-3  # The reference rounds a sum of partials.
    torch.testing.assert_close(fused.qk_squares(qkv, q_width, counted), squares, rtol=tolerance, atol=0)
    args = (qkv, squares + 50, *norms, (2 * q_width, 3 * k_width))
    assert_close(fused.qk_norm(*args), REFERENCE.qk_norm(*args))
