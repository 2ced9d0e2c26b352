from itertools import accumulate

import pytest
import torch

from tests.kernels.cases import DEVICE, REFERENCE, assert_close, fused_ops, make_launcher, on_gpu, randn, random_norm


def starts_of(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize(
    ("dtype", "lengths", "heads", "dim"),
    [
        (torch.float32, [1, 0, 33, 32, 0], 2, 24),
        (torch.float16, [70, 3], 1, 32),
        (torch.float32, [0, 0], 1, 16),
        on_gpu(torch.float16, [512] * 15 + [1, 63, 64, 65, 0, 0], 12, 32),
        on_gpu(torch.float16, [8192, 700], 16, 64),
        on_gpu(torch.bfloat16, [7] * 300, 5, 72),
        on_gpu(torch.bfloat16, [8160, 4096, 260], 16, 72),
        on_gpu(torch.float16, [0, 128, 1, 0, 257, 127, 384], 3, 72),
        on_gpu(torch.float16, [300, 129], 4, 80),
        on_gpu(torch.bfloat16, [300, 129], 4, 128),
        on_gpu(torch.float32, [300, 129], 4, 128),
    ],
)
@pytest.mark.parametrize("cuda", [True, on_gpu(False)], ids=["best", "triton"])
def test_attention_sees_all_of_its_sequence_and_nothing_else(dtype, lengths, heads, dim, cuda):
    tokens = sum(lengths)
    qkv = randn(tokens + 5, 3, heads, dim, dtype=dtype)
    qkv[tokens:] = torch.nan
    args = (qkv, starts_of(lengths), 2 * dim**-0.5)
    attended = fused_ops(make_launcher(cuda=cuda)).packed_attention(*args)
    assert_close(attended[:tokens], REFERENCE.packed_attention(*args)[:tokens])


@pytest.mark.parametrize(
    ("dtype", "tokens", "hidden"), [(torch.float32, 3, 100), (torch.float16, 2, 384), on_gpu(torch.float16, 8192, 1024)]
)
def test_add_layer_norm(fused, dtype, tokens, hidden):
    x, residual, bias = randn(tokens, hidden, dtype=dtype) + 3, *randn(2, tokens, hidden, dtype=dtype)
    args = (x, residual, random_norm(hidden, dtype), bias[0])
    assert_close(fused.add_layer_norm(*args), REFERENCE.add_layer_norm(*args))


@pytest.mark.parametrize("mode", ["cls", "mean", "last"])
def test_pooling(fused, mode):
    x, starts = randn(80, 100, dtype=torch.float16), starts_of([1, 0, 70, 4, 0])
    x[75:] = torch.nan
    torch.testing.assert_close(fused.pool_tokens(x, starts, mode), REFERENCE.pool_tokens(x, starts, mode))
