"""Launching gemm_w4_sm90.cu."""

from functools import cache

import torch
from torch import Tensor

from shardline.kernels.formats import Matrix, W4Matrix
from shardline.kernels.matmul import w4_tiles
from shardline.kernels.matmul.gemm import COUNT_STRIDE, Assignment
from shardline.kernels.matmul.shapes import SMALL_M_TOKENS, Matmul
from shardline.kernels.matmul.sorting import sort_by_expert
from shardline.kernels.quant.fp8 import Activations
from shardline.kernels.runtime.launcher import Launcher
from shardline.kernels.runtime.nvrtc import CudaKernel, TensorMap


def gemm(
    gpu: Launcher, matmul: Matmul, x: Activations, matrix: W4Matrix, then: Matrix | None,
    assignment: Assignment | None = None,
) -> Activations:  # fmt: skip
    """As Triton's `gemm`."""
    assert x.values.is_contiguous()
    tokens = len(x.values) if assignment is None else assignment.pairs.shape[1]
    if matmul.tokens > SMALL_M_TOKENS:  # The exact count then decides, so warm-up must build every variant.
        for variant in w4_tiles.gemm_variants(matmul):
            gpu.prepare_cuda(_gemm_kernel(matmul, variant))
    tiles, splits = w4_tiles.choose_gemm(
        matmul, tokens if matmul.tokens > SMALL_M_TOKENS else matmul.tokens, gpu.platform.sms
    )
    parts, half = splits if matmul.partials else 1, 32 * tiles.consumers
    out = x.values.new_empty(tokens * matmul.top_k, parts, matmul.outputs).squeeze(1)
    scratch = None
    if splits > parts:
        size = w4_tiles.count_tiles(matmul, tiles, tokens) * splits * 2 * half * tiles.tokens
        scratch = out.new_empty(size, dtype=torch.float32)
    tensors = w4_maps(matrix, half, tiles.inputs)
    rows = sort_by_expert(gpu, matmul, x.values, assignment, tiles.tokens) if assignment and tiles.sorted else x.values
    x_map = tensors[0] if assignment and not tiles.sorted else TensorMap(rows[None], tiles.tokens)  # Or it is ignored.
    gpu.launch_cuda(
        _gemm_kernel(matmul, tiles), *tensors, x_map, x.values, out, *(assignment or (None,) * 3), tokens, splits,
        scratch, gpu.counters,
    )  # fmt: skip
    return Activations(out)


def w4_maps(matrix: W4Matrix, rows: int, inputs: int) -> tuple[TensorMap | Tensor | None, ...]:
    """The first arguments of this kernel and of the GEMV, which copy boxes of `rows` x `inputs` weights."""
    packed = matrix.values.view(torch.uint8).view(-1, matrix.outputs, matrix.inputs // 2)
    words, groups = TensorMap(packed, rows, min(128, inputs // 2)), inputs // matrix.group
    scales, zeros = (
        words if each is None else TensorMap(each.view(-1, *each.shape[-2:]), groups, rows * each.itemsize, False)
        for each in (matrix.scales, matrix.zeros)
    )
    return words, scales, zeros, matrix.row_scales, matrix.bias


def matmul_constants(matmul: Matmul) -> dict[str, float | str]:
    return {
        "INPUTS": matmul.inputs, "OUTPUTS": matmul.outputs, "GATED": int(matmul.gated), "ACTIVATION": matmul.activation,
        "GROUP": matmul.group or 128, "FP4": int(matmul.scale_dtype == "uint8"), "ZERO_POINTS": int(matmul.zero_points),
        "SCALE_TYPE": '"bf16"' if matmul.scale_dtype == "bfloat16" else '"f16"', "COUNT_STRIDE": COUNT_STRIDE.value,
        "EXPERTS": matmul.experts * matmul.grouped, "CHOICES": matmul.top_k * matmul.grouped,
        "BIASED": int(matmul.bias), "CLAMPED": int(matmul.activation == "clamped_swiglu"),
    }  # fmt: skip


def _wgmma(width: int) -> str:
    """Inline assembly must spell out each of its operands, and their number depends on the width."""
    names = [f"%{index}" for index in range(width // 2 + 5)]
    sums = ",".join(f"SUMS_4({first})" for first in range(0, width // 2, 4))
    return f'WGMMA({width}," {{{",".join(names[:-5])}}},{{{",".join(names[-5:-1])}}},{names[-1]}",{sums})'


@cache
def _gemm_kernel(matmul: Matmul, tiles: w4_tiles.W4Tiles) -> CudaKernel:
    widths = w4_tiles.wgmma_widths(matmul, tiles)
    constants = matmul_constants(matmul)
    constants |= {
        "TOKENS": tiles.tokens, "CONSUMERS": tiles.consumers, "STEP": tiles.inputs, "STAGES": tiles.stages,
        "LEAST_WIDTH": widths.start, "WIDTH_STEP": widths.step,
        "SORTED": int(tiles.sorted), "WGMMAS": "".join(map(_wgmma, widths)),
    }  # fmt: skip
    return CudaKernel(
        "matmul/gemm_w4_sm90", getattr(torch, matmul.dtype), tuple(constants.items()), 128 * (tiles.consumers + 1),
        tiles.shared_bytes, ("quant/w4", "moe/expert_tiles"),
    )  # fmt: skip
