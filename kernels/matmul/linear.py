"""The linear ops on a GPU. Each describes its matmul, and runs the implementation that the dispatcher gives for it."""

from bisect import bisect_left
from typing import Any

import torch
from torch import Tensor

from shardline.kernels.elementwise.rms_norm import add_rms_norm, plan_residual
from shardline.kernels.formats import Fp8Matrix, Matrix, W4Matrix
from shardline.kernels.layouts import Norm, Output, Router
from shardline.kernels.matmul import BLAS, MATMUL
from shardline.kernels.matmul.shapes import GEMV_TOKENS, SMALL_M_TOKENS, TOKEN_BUCKETS, Arithmetic, Matmul, Role
from shardline.kernels.quant.fp8 import Activations, quantise, takes_fp8_inputs
from shardline.kernels.runtime.launcher import Launcher
from shardline.models.activations import Activation

_DTYPE_NAMES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16", torch.uint8: "uint8"}


def linear(gpu: Launcher, x: Tensor, matrix: Matrix, output: Output = Output.WHOLE) -> Tensor:
    return _norm_matmul(gpu, classify(gpu, "linear", x, matrix, output), x, None, None, matrix)[0].values


def norm_linear(
    gpu: Launcher, x: Tensor, residual: Tensor | None, norm: Norm | None, matrix: Matrix, output: Output = Output.WHOLE
) -> tuple[Tensor, Tensor]:
    out, summed = _norm_matmul(gpu, classify(gpu, "norm_linear", x, matrix, output), x, residual, norm, matrix)
    return out.values, summed


def output_projection(
    gpu: Launcher, x: Tensor, residual: Tensor, matrix: Matrix, output: Output = Output.WHOLE
) -> tuple[Tensor, Tensor | None]:
    matmul = classify(gpu, "linear", x, matrix, output)
    may_add = output is Output.RESIDUAL and matrix.bias is None and len(x) > SMALL_M_TOKENS
    if may_add and gpu.dispatcher.resolve(MATMUL, matmul).implementation is BLAS:
        # BLAS adds in its epilogue, and the next norm moves half as many bytes.
        return residual.addmm_(x, matrix.values.T), None
    return _norm_matmul(gpu, matmul, x, None, None, matrix)[0].values, residual


def gated_mlp(
    gpu: Launcher, x: Tensor, residual: Tensor | None, norm: Norm | None, gate_up: Matrix, down: Matrix,
    activation: Activation = "silu", output: Output = Output.WHOLE,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    first = classify(gpu, "gate_up", x, gate_up, then=down, activation=activation)
    hidden, summed = _norm_matmul(gpu, first, x, residual, norm, gate_up, down)
    if hidden.scales is None:
        return output_projection(gpu, hidden.values, summed, down, output)
    return multiply(gpu, classify(gpu, "linear", x, down, output), hidden, down).values, summed


def classify(
    gpu: Launcher, role: Role, x: Tensor, matrix: Matrix, output: Output = Output.WHOLE, then: Matrix | None = None,
    router: Router | None = None, activation: Activation = "silu",
) -> Matmul:  # fmt: skip
    """The dispatcher's key for `x` times `matrix`. `then` is the down projection that follows a gated one."""
    least = len(x) if len(x) <= gpu.gemv_tokens else max(len(x), GEMV_TOKENS + 1)
    tokens = TOKEN_BUCKETS[min(bisect_left(TOKEN_BUCKETS, least), len(TOKEN_BUCKETS) - 1)]
    arithmetic: Arithmetic = "32-bit" if x.dtype == torch.float32 else "16-bit"
    group, output_group, row_scales, square_blocks = 0, 0, False, False
    if isinstance(matrix, Fp8Matrix):
        weight_only: Arithmetic = "w8a32" if x.dtype == torch.float32 else "w8a16"
        arithmetic, group = "fp8" if takes_fp8_inputs(matrix, gpu) else weight_only, matrix.block_columns
        row_scales = matrix.block_rows == 1
        square_blocks = matrix.block_rows == group == 128 and matrix.scales.is_contiguous()
        if takes_fp8_inputs(then, gpu) and tokens > GEMV_TOKENS:
            output_group = then.block_columns
    scale_dtype, zero_points = "float16", False
    if isinstance(matrix, W4Matrix):
        arithmetic, group = "w4a32" if x.dtype == torch.float32 else "w4a16", matrix.group
        scale_dtype, zero_points = _DTYPE_NAMES[matrix.scales.dtype], matrix.zeros is not None
    experts = (1, 1) if router is None else (len(router.held), router.top_k + len(router.held) - len(router.weight))
    bias = matrix.bias is not None
    partials = output is not Output.WHOLE and not bias and GEMV_TOKENS < tokens <= SMALL_M_TOKENS
    return Matmul(
        role, arithmetic, matrix.outputs // (1 + (then is not None)), matrix.inputs, tokens, group, output_group,
        *experts, row_scales, partials, _DTYPE_NAMES[x.dtype], activation, bias, square_blocks,
        square_blocks and tokens > SMALL_M_TOKENS and len(x) % 4 != 0, scale_dtype, zero_points,
    )  # fmt: skip


def with_norm(matmul: Matmul, residual: Tensor | None, norm: Norm | None) -> Matmul:
    """A GEMV's key, given the norm that it fuses."""
    if matmul.role == "linear":
        return matmul
    return matmul._replace(norm_bytes=norm.weight.itemsize if norm else 0, adds_residual=residual is not None)


def prepare_inputs(
    gpu: Launcher, x: Tensor, residual: Tensor | None, norm: Norm | None, matrix: Matrix | None = None,
    normed: Tensor | None = None,
) -> tuple[Activations, Tensor]:  # fmt: skip
    """The reference's `pre_norm`, with the result quantised if `matrix` takes FP8 activations."""
    if takes_fp8_inputs(matrix, gpu):
        return quantise(gpu, x, residual, norm, matrix, normed)
    values, summed = add_rms_norm(gpu, x, residual, norm) if norm else (x, plan_residual(x, residual, None)[1])
    return Activations(values), summed


def multiply(
    gpu: Launcher, matmul: Matmul, x: Activations, matrix: Matrix, then: Matrix | None = None, *routing: object
) -> Activations:
    """Any GEMM. A grouped one also takes `routing`: see `gemm`."""
    implementation = gpu.dispatcher.resolve(MATMUL, matmul).implementation
    out: Activations = implementation.function(gpu, matmul, x, matrix, then, *routing)
    return out


def gemv(gpu: Launcher, matmul: Matmul, *args: object) -> Any:
    """Any GEMV. gemv.py gives the arguments, which differ for the experts' down projection."""
    return gpu.dispatcher.resolve(MATMUL, matmul).implementation.function(gpu, matmul, *args)


def _norm_matmul(
    gpu: Launcher, matmul: Matmul, x: Tensor, residual: Tensor | None, norm: Norm | None, matrix: Matrix,
    then: Matrix | None = None,
) -> tuple[Activations, Tensor]:  # fmt: skip
    if not (matmul.outputs and matmul.inputs):  # This rank holds none of the layer.
        _, summed = prepare_inputs(gpu, x, residual, norm)
        out = x.new_zeros(len(x), matmul.outputs)
        return Activations(out if matrix.bias is None or matmul.gated else out + matrix.bias), summed
    if matmul.is_gemv:  # A GEMV fuses the norm.
        out, summed = gemv(gpu, with_norm(matmul, residual, norm), x, residual, norm, matrix)
        return Activations(out), summed
    inputs, summed = prepare_inputs(gpu, x, residual, norm, matrix)
    return multiply(gpu, matmul, inputs, matrix, then), summed
