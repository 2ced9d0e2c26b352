"""The host's side of matmul.cu."""

import torch

from shardline.kernels.layouts import Matrix
from shardline.kernels.matmul.gemm import COUNT_STRIDE, Assignment
from shardline.kernels.matmul.shapes import Matmul
from shardline.kernels.quant.fp8 import Activations, empty_inputs
from shardline.kernels.quant.reference import LEAST_PEAK
from shardline.kernels.runtime.launcher import Launcher, ceil_div
from shardline.kernels.runtime.nvrtc import CudaKernel, TensorMap

_BLOCK = 128
_MOST_UNPAIRED_TOKENS = 1024  # With fewer, pairs would often have an empty tile, and relays norm_weight more.
_MOST_EXPERTS = 1024  # Their counts are held in shared memory.


def hopper_takes(gpu: Launcher, matmul: Matmul, matrix: Matrix, dtype: torch.dtype) -> bool:
    if not gpu.runs_hopper_programs or not _is_faster(matmul):
        return False
    return has_hopper_format(matmul, matrix, dtype) and _fits_tiles(matmul, matrix)


def _is_faster(matmul: Matmul) -> bool:
    """As measured on an H100. With fewer tokens the tiled kernel is as fast; with no gate to fuse, cuBLAS is faster."""
    if matmul.role.startswith("experts"):
        return matmul.tokens >= (256 if matmul.group else 1024)
    return matmul.gated and matmul.tokens >= (256 if matmul.group and matmul.outputs >= 8192 else 1024)


def has_hopper_format(matmul: Matmul, matrix: Matrix, dtype: torch.dtype) -> bool:
    """Whether matmul.cu and thin.cu can read the weights, which they do in steps of 128 bytes a row."""
    values, scales = matrix.values, matrix.scales
    return (
        matmul.arithmetic in ("16-bit", "fp8")
        and (scales is None or (matrix.block_rows == matrix.block_columns == _BLOCK and scales.is_contiguous()))
        and dtype.itemsize == 2
        and matrix.bias is None
        and matmul.inputs * values.itemsize % _BLOCK == 0
        and values.data_ptr() % 16 == 0
    )


def _fits_tiles(matmul: Matmul, matrix: Matrix) -> bool:
    if matmul.group and matmul.gated and matmul.output_group != _BLOCK:
        return False
    return matmul.experts <= _MOST_EXPERTS and matrix.values.shape[-2] % (2 * _BLOCK) == 0


def _stream_k_tiles(tokens: int, matrix: Matrix, sms: int) -> int:
    """See Tile in matmul.cu. After many rounds, half of one is not worth saving."""
    rounds, rest = divmod(ceil_div(tokens, _BLOCK) * len(matrix.values) // (2 * _BLOCK), sms)
    has_halves = matrix.values[0].nbytes > _BLOCK
    return rest if has_halves and 0 < rounds < 4 and 2 * rest <= sms else 0


def gemm_sm90(
    gpu: Launcher, matmul: Matmul, x: Activations, matrix: Matrix, dtype: torch.dtype, then: Matrix | None = None,
    assignment: Assignment | None = None, choices: int = 1,
) -> Activations:  # fmt: skip
    """As gemm."""
    assert x.values.is_contiguous() and matrix.values.is_contiguous()
    tokens = len(x.values) if assignment is None else assignment.pairs.shape[1]
    paired = assignment is None and matmul.tokens > _MOST_UNPAIRED_TOKENS and gpu.platform.sms % 2 == 0
    streamed = 0 if assignment or paired else _stream_k_tiles(tokens, matrix, gpu.platform.sms)
    partials = x.values.new_empty((streamed, _BLOCK, 2 * _BLOCK), dtype=dtype) if streamed else None
    if matmul.output_group:
        assert then is not None
        out, fixed_scale = empty_inputs(then, tokens * choices), then.input_scale
    else:
        out, fixed_scale = Activations(x.values.new_empty((tokens * choices, matmul.outputs), dtype=dtype)), None
    constants = {
        "INPUTS": matmul.inputs, "OUTPUTS": matmul.outputs, "GATED": int(matmul.gated), "CHOICES": choices,
        "FP8": int(matrix.scales is not None), "EXPERTS": len(assignment.held) if assignment else 0,
        "COUNT_STRIDE": COUNT_STRIDE.value, "LEAST_PEAK": LEAST_PEAK,
        "ROUND_UP": int(then is not None and then.power_of_two_scales), "PAIRED": int(paired),
    }  # fmt: skip
    weights = TensorMap(matrix.values.view(-1, *matrix.values.shape[-2:]), _BLOCK)
    x_map = weights if assignment else TensorMap(x.values[None], _BLOCK)  # Experts ignore it, and a new one takes time.
    gpu.launch_cuda(
        CudaKernel("matmul/gemm_sm90", dtype, tuple(constants.items())), weights, x_map, matrix.scales, *x, *out, fixed_scale,
        *(assignment or (None,) * 3), tokens, streamed, partials, gpu.counters,
    )  # fmt: skip
    return out
