"""GEMMs left to cuBLAS or hipBLAS, with the activation in a kernel of its own."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.elementwise.activation import activate_and_multiply
from shardline.kernels.formats import DenseMatrix, Fp8Matrix, Matrix
from shardline.kernels.matmul.shapes import Matmul
from shardline.kernels.quant.fp8 import Activations, quantise
from shardline.kernels.runtime.launcher import Launcher


def blas(gpu: Launcher, matmul: Matmul, x: Activations, matrix: DenseMatrix, then: Matrix | None) -> Activations:
    return _epilogue(gpu, matmul, F.linear(x.values, matrix.values, matrix.bias), then)


def cublas_fp8(gpu: Launcher, matmul: Matmul, x: Activations, matrix: Fp8Matrix, then: Matrix | None) -> Activations:
    """Block-scaled. On an H100 at 8,192 tokens it does 1,200 TFLOP/s, and the Triton GEMM 850."""
    return _epilogue(gpu, matmul, _scaled_mm(x, matrix), then)


@cache
def cublas_fp8_works(device: torch.device) -> bool:
    """It needs CUDA 12.9, and torch's entry point is private, so its layouts could change."""
    if device.type != "cuda":
        return False
    x, weights = (torch.randn(256, 512, device=device).to(torch.float8_e4m3fn) for _ in range(2))
    x_scales, scales = torch.rand(4, 256, device=device), torch.rand(2, 4, device=device)
    matrix = Fp8Matrix(weights, scales, 128, 128)
    expected = Fp8Matrix(x, x_scales.T).dequantise(torch.float32) @ matrix.dequantise(torch.float32).T
    try:
        out = _scaled_mm(Activations(x, x_scales), matrix)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False
    return bool(torch.dist(out.float(), expected) < 0.01 * torch.linalg.norm(expected))


def _scaled_mm(x: Activations, matrix: Fp8Matrix) -> Tensor:
    assert x.scales is not None
    return torch._scaled_mm(x.values, matrix.values.T, x.scales.T, matrix.scales.T, out_dtype=torch.bfloat16)


def _epilogue(gpu: Launcher, matmul: Matmul, out: Tensor, then: Matrix | None) -> Activations:
    if matmul.output_group:
        assert isinstance(then, Fp8Matrix)
        return quantise(gpu, out, None, None, then, activation=matmul.activation)[0]
    return Activations(activate_and_multiply(gpu, out, matmul.activation) if matmul.gated else out)
