"""The host's side of thin.cu."""

from typing import NamedTuple

import torch
from torch import Tensor

from shardline.kernels.layouts import Matrix
from shardline.kernels.matmul.gemm_sm90 import has_hopper_format
from shardline.kernels.matmul.shapes import SMALL_M_TOKENS, Matmul
from shardline.kernels.quant.fp8 import Activations
from shardline.kernels.runtime.launcher import Launcher, ceil_div
from shardline.kernels.runtime.nvrtc import CudaKernel, TensorMap

_STEP_BYTES = 128  # Of a row.
_SLAB = 64  # Tokens in one instruction.
_LEAST_BYTES = 16 * 2**20  # On an H100, the tiled kernel is as fast with fewer weights.
# 16-bit weights on which a card's tuned table is faster, by about 2 us in a model.
_BEATEN_SHAPES = {"NVIDIA H100 80GB HBM3": ((4096, 4096), (6144, 4096))}
_MOST_PARTS = 4
_STAGES = 4  # Deeper rings were slower in a model: the small kernels in between then queue for memory.
_SHARED_BYTES = 224 * 1024  # The rest is for those kernels.


class Partition(NamedTuple):
    rows: int  # Of weights, for each block.
    parts: int


def divide(gpu: Launcher, matmul: Matmul, tokens: int, matrix: Matrix, dtype: torch.dtype) -> Partition | None:
    """The way that keeps most sms busy, all at once. None if other kernels must take the matmul."""
    if not gpu.runs_hopper_programs or tokens > SMALL_M_TOKENS or matrix.values.nbytes < _LEAST_BYTES:
        return None
    is_beaten = not matmul.group and matrix.values.shape in _BEATEN_SHAPES.get(gpu.platform.name, ())
    if is_beaten or not has_hopper_format(matmul, matrix, dtype):
        return None
    sms, blocks = gpu.platform.sms, {}
    # FP8 takes half as many registers again.
    for rows in (96, 128) if matmul.group and tokens > 3 * _SLAB else (96, 128, 192):
        tiles, rest = divmod(len(matrix.values), rows)
        if not rest and rows // (1 + matmul.gated) % 32 == 0 and tiles <= sms:
            parts = min(_MOST_PARTS, sms // tiles) if matmul.in_parts else 1
            blocks[Partition(rows, parts)] = tiles * parts
    return max((way for way in blocks if 3 * blocks[way] >= 2 * sms), key=blocks.__getitem__, default=None)


def small_m_gemm(
    gpu: Launcher, matmul: Matmul, x: Activations, matrix: Matrix, dtype: torch.dtype, partition: Partition
) -> Tensor:
    """Returns [tokens, outputs], or [tokens, parts, outputs]. A gated matmul's outputs are not quantised."""
    assert x.values.is_contiguous() and matrix.values.is_contiguous()
    tokens, fp8, (rows, parts) = len(x.values), int(matrix.scales is not None), partition
    slabs = ceil_div(tokens, _SLAB)
    groups = 2 if slabs == 4 else slabs
    # Its struct Shared: barriers, weights and their scales, then as many stages of tokens and theirs as fit.
    fixed_bytes = 512 + _STAGES * rows * _STEP_BYTES + fp8 * (matmul.inputs // 128 // parts + 1) * rows // 8
    stage_bytes = slabs * _SLAB * (_STEP_BYTES + 4 * fp8)
    input_stages = min(_STAGES, (_SHARED_BYTES - fixed_bytes) // stage_bytes)
    constants = {
        "INPUTS": matmul.inputs, "OUTPUTS": matmul.outputs, "GATED": int(matmul.gated), "FP8": fp8, "ROWS": rows,
        "PARTS": parts, "TOKENS": slabs * _SLAB, "GROUPS": groups, "WEIGHT_STAGES": _STAGES,
        "INPUT_STAGES": input_stages,
    }  # fmt: skip
    out = x.values.new_empty((tokens, parts, matmul.outputs), dtype=dtype)
    gpu.launch_cuda(
        CudaKernel("matmul/small_m_sm90", dtype, tuple(constants.items()), 128 * (groups + 1), fixed_bytes + input_stages * stage_bytes),
        TensorMap(matrix.values[None], rows // 2), TensorMap(x.values[None], slabs * _SLAB), matrix.scales, x.scales, out,
        tokens,
    )  # fmt: skip
    return out.squeeze(1)
