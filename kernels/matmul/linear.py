"""The dense blocks, put together from the one-row kernel, the tiled kernel and the BLAS library."""

from bisect import bisect_left

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.elementwise.activation import silu_and_multiply
from shardline.kernels.elementwise.rms_norm import add_rms_norm, plan_residual
from shardline.kernels.layouts import Matrix, Norm, Router
from shardline.kernels.matmul.cublas import blas_takes, cublas_fp8
from shardline.kernels.matmul.gemm import gemm
from shardline.kernels.matmul.gemm_sm90 import gemm_sm90, hopper_takes
from shardline.kernels.matmul.gemv import gemv
from shardline.kernels.matmul.shapes import (
    GEMV_TOKENS,
    LIBRARY,
    SMALL_M_TOKENS,
    TOKEN_BUCKETS,
    Arithmetic,
    Matmul,
    Role,
)
from shardline.kernels.matmul.small_m_sm90 import divide, small_m_gemm
from shardline.kernels.quant.fp8 import Activations, quantise, takes_fp8_inputs
from shardline.kernels.runtime.launcher import Launcher


def linear(gpu: Launcher, x: Tensor, matrix: Matrix) -> Tensor:
    return _block(gpu, "linear", x, None, None, matrix)[0].values


def norm_linear(
    gpu: Launcher, x: Tensor, residual: Tensor | None, norm: Norm | None, matrix: Matrix
) -> tuple[Tensor, Tensor]:
    matmul, summed = _block(gpu, "norm_linear", x, residual, norm, matrix)
    return matmul.values, summed


def output_projection(gpu: Launcher, x: Tensor, residual: Tensor, matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    is_plain = matrix.feeds_stream and matrix.bias is None and matrix.scales is None
    if is_plain and len(x) > SMALL_M_TOKENS and gpu.tiles(classify(gpu, "linear", x, matrix)) == LIBRARY:
        # The library adds under its arithmetic, and the next norm moves half as many bytes.
        return residual.addmm_(x, matrix.values.T), None
    return linear(gpu, x, matrix), residual


def gated_mlp(
    gpu: Launcher, x: Tensor, residual: Tensor | None, norm: Norm | None, gate_up: Matrix, down: Matrix
) -> tuple[Tensor, Tensor | None]:
    hidden, summed = _block(gpu, "gate_up", x, residual, norm, gate_up, then=down)
    if hidden.scales is None:
        return output_projection(gpu, hidden.values, summed, down)
    return multiply(gpu, classify(gpu, "linear", x, down), hidden, down, x.dtype).values, summed


def _block(
    gpu: Launcher, role: Role, x: Tensor, residual: Tensor | None, norm: Norm | None, matrix: Matrix,
    then: Matrix | None = None,
) -> tuple[Activations, Tensor]:  # fmt: skip
    matmul = classify(gpu, role, x, matrix, then)
    if not matrix.values.numel():  # This rank holds none of the layer.
        _, summed = enter(gpu, x, residual, norm)
        out = x.new_zeros(len(x), matmul.outputs)
        return Activations(out if matrix.bias is None or matmul.gated else out + matrix.bias), summed
    if matmul.is_gemv:
        out, summed = gemv(gpu, matmul, x, residual, norm, matrix)
        return Activations(out), summed
    inputs, summed = enter(gpu, x, residual, norm, matrix)
    return multiply(gpu, matmul, inputs, matrix, x.dtype, then), summed


def classify(
    gpu: Launcher, role: Role, x: Tensor, matrix: Matrix, then: Matrix | None = None, router: Router | None = None
) -> Matmul:
    """`then` is the matmul that takes this one's outputs, if they may be quantised for it."""
    arithmetic: Arithmetic = "32-bit" if x.dtype == torch.float32 else "16-bit"
    group = output_group = 0
    least = len(x) if len(x) <= gpu.gemv_tokens else max(len(x), GEMV_TOKENS + 1)
    tokens = TOKEN_BUCKETS[min(bisect_left(TOKEN_BUCKETS, least), len(TOKEN_BUCKETS) - 1)]
    if matrix.scales is not None:
        widened: Arithmetic = "fp8-widened-32" if x.dtype == torch.float32 else "fp8-widened"
        arithmetic, group = "fp8" if takes_fp8_inputs(gpu, matrix) else widened, matrix.block_columns
        if then is not None and takes_fp8_inputs(gpu, then) and tokens > GEMV_TOKENS:
            output_group = then.block_columns
    rows, inputs = matrix.values.shape[-2:]
    experts = (1, 1) if router is None else (len(router.held), router.top_k + len(router.held) - len(router.weight))
    outputs, row_scales = rows // (1 + (then is not None)), bool(group) and matrix.block_rows == 1
    in_parts = matrix.in_parts and matrix.bias is None and GEMV_TOKENS < tokens <= SMALL_M_TOKENS
    return Matmul(role, arithmetic, outputs, inputs, tokens, group, output_group, *experts, row_scales, in_parts)


def enter(
    gpu: Launcher, x: Tensor, residual: Tensor | None, norm: Norm | None, matrix: Matrix | None = None,
    normed: Tensor | None = None,
) -> tuple[Activations, Tensor]:  # fmt: skip
    """The reference's pre_norm, with the result in the form that `matrix` takes."""
    if matrix is not None and takes_fp8_inputs(gpu, matrix):
        return quantise(gpu, x, residual, norm, matrix, normed)
    values, summed = add_rms_norm(gpu, x, residual, norm) if norm else (x, plan_residual(x, residual, None)[1])
    return Activations(values), summed


def multiply(
    gpu: Launcher, matmul: Matmul, x: Activations, matrix: Matrix, dtype: torch.dtype, then: Matrix | None = None
) -> Activations:
    if partition := divide(gpu, matmul, len(x.values), matrix, dtype):
        out = small_m_gemm(gpu, matmul, x, matrix, dtype, partition)
        return quantise(gpu, out, None, None, then)[0] if then and matmul.output_group else Activations(out)
    if hopper_takes(gpu, matmul, matrix, dtype):
        return gemm_sm90(gpu, matmul, x, matrix, dtype, then)
    if blas_takes(gpu, x, matrix, dtype):
        out = cublas_fp8(x, matrix)
    elif gpu.tiles(matmul) == LIBRARY:
        out = F.linear(x.values, matrix.values, matrix.bias)
    else:
        return gemm(gpu, matmul, x, matrix, dtype, then)
    if then is not None and matmul.output_group:
        return quantise(gpu, out, None, None, then, gated=True)[0]
    return Activations(silu_and_multiply(gpu, out) if matmul.gated else out)
