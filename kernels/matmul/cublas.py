"""cuBLAS's block-scaled FP8 product. On an H100 at 8,192 tokens it does 1,200 TFLOP/s, and our own kernel 850."""

from functools import cache

import torch
from torch import Tensor

from shardline.kernels.layouts import Matrix
from shardline.kernels.quant.fp8 import Activations
from shardline.kernels.quant.reference import dequantise
from shardline.kernels.runtime.launcher import Launcher

_LEAST_TOKENS = 257  # With fewer, reading the weights takes longer, and our kernel is better at that.
_BLOCK = 128


def blas_takes(gpu: Launcher, x: Activations, matrix: Matrix, dtype: torch.dtype) -> bool:
    """Its needs: whole 128 x 128 blocks, and rows of scales that are multiples of 16 bytes."""
    if x.scales is None or matrix.scales is None or not gpu.platform.is_hopper or not x.values.is_cuda:
        return False
    tokens, inputs = x.values.shape
    return (
        tokens >= _LEAST_TOKENS
        and tokens % 4 == 0
        and inputs % (4 * _BLOCK) == 0
        and matrix.block_rows == matrix.block_columns == _BLOCK
        and matrix.scales.is_contiguous()
        and matrix.bias is None
        and dtype == torch.bfloat16
        and _is_right(x.values.device)
    )


def cublas_fp8(x: Activations, matrix: Matrix) -> Tensor:
    assert x.scales is not None and matrix.scales is not None
    return torch._scaled_mm(x.values, matrix.values.T, x.scales.T, matrix.scales.T, out_dtype=torch.bfloat16)


@cache
def _is_right(device: torch.device) -> bool:
    """Tried once: it needs CUDA 12.9, and torch's entry point is private, so its layouts could change."""
    x, weights = (torch.randn(256, 512, device=device).to(torch.float8_e4m3fn) for _ in range(2))
    x_scales, scales = torch.rand(4, 256, device=device), torch.rand(2, 4, device=device)
    matrix = Matrix(weights, None, scales, _BLOCK, _BLOCK)
    expected = dequantise(Matrix(x, None, x_scales.T), torch.float32) @ dequantise(matrix, torch.float32).T
    try:
        product = cublas_fp8(Activations(x, x_scales), matrix)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False
    return bool(torch.dist(product.float(), expected) < 0.01 * torch.linalg.norm(expected))
