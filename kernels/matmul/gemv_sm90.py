"""Launching gemv_sm90.cu."""

from functools import cache

import torch
from torch import Tensor

from shardline.kernels.elementwise.rms_norm import plan_residual
from shardline.kernels.formats import Matrix, W4Matrix
from shardline.kernels.layouts import Norm, Router
from shardline.kernels.matmul.gemv_tiles import choose_gemv, gemv_shared_bytes, weight_bits
from shardline.kernels.matmul.shapes import Matmul
from shardline.kernels.matmul.w4_sm90 import matmul_constants, w4_maps
from shardline.kernels.quant.fp8 import scales_of
from shardline.kernels.runtime.launcher import Launcher
from shardline.kernels.runtime.nvrtc import CudaKernel, TensorMap


def gemv(
    gpu: Launcher, matmul: Matmul, x: Tensor, residual: Tensor | None, norm: Norm | None, matrix: Matrix,
    places: Tensor | None = None, weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """As Triton's `gemv`."""
    out = x.new_empty(len(x) * matmul.top_k, matmul.outputs)
    added, summed = plan_residual(x, residual, norm)
    x = _aligned(x)
    variant = matmul._replace(norm_bytes=norm.weight.itemsize if norm else 0, adds_residual=added is not None)
    gpu.launch_cuda(
        _kernel(variant, gpu.platform.sms), *_weights(matrix), x, x.stride(0) // 8, added, *(norm or (None, 0.0)),
        summed, out, places, weights, None, None,
    )  # fmt: skip
    return out, summed


def gemv_experts_down(
    gpu: Launcher, matmul: Matmul, hidden: Tensor, matrix: Matrix, places: Tensor, weights: Tensor, router: Router
) -> Tensor:
    """As Triton's `gemv_experts_down`. It reads the routing, and the experts chosen, before await_inputs."""
    out = hidden.new_empty(len(places), matmul.outputs)
    gpu.launch_cuda(
        _kernel(matmul._replace(norm_bytes=0, adds_residual=False), gpu.platform.sms, len(router.weight)),
        *_weights(matrix), hidden, matmul.inputs // 8, None, None, 0.0, None, out, places, weights, gpu.expert_counts,
        router.usage,
    )  # fmt: skip
    return out


def _weights(matrix: Matrix) -> tuple[TensorMap | Tensor | None, ...]:
    if isinstance(matrix, W4Matrix):
        return w4_maps(matrix, 16, 512)
    stored = matrix.values.view(torch.uint8)
    words = TensorMap(stored.view(-1, *stored.shape[-2:]), 16)
    return words, words, words, scales_of(matrix), matrix.bias  # It ignores the maps of scales and zero points.


def _aligned(x: Tensor) -> Tensor:
    """The kernel reads 16 bytes at a time, and x may be some columns of a wider tensor."""
    return x.clone(memory_format=torch.contiguous_format) if x.stride(0) % 8 or x.storage_offset() % 8 else x


@cache
def _kernel(matmul: Matmul, sms: int, routed: int = 0) -> CudaKernel:
    tiles, bits = choose_gemv(matmul, sms), weight_bits(matmul)
    constants = matmul_constants(matmul) | {name.upper(): value for name, value in tiles._asdict().items()}
    constants |= {"BITS": bits, "UPCASTS": int(bits == 8), "TOKENS": matmul.tokens, "SMS": sms, "ROUTED": routed}
    constants |= {"NORM": matmul.norm_bytes, "RESIDUAL": int(matmul.adds_residual)}
    return CudaKernel(
        "matmul/gemv_sm90", getattr(torch, matmul.dtype), tuple(constants.items()), tiles.threads,
        gemv_shared_bytes(matmul, tiles, sms), ("quant/w4",),
    )  # fmt: skip
