"""Launching gemm_sm90.cu, the persistent GEMM for large steps and for grouped experts."""

import torch

from shardline.kernels.formats import Matrix
from shardline.kernels.matmul.gemm import COUNT_STRIDE, Assignment, new_outputs
from shardline.kernels.matmul.shapes import Matmul
from shardline.kernels.quant.fp8 import Activations, scales_of
from shardline.kernels.quant.reference import LEAST_PEAK
from shardline.kernels.runtime.launcher import Launcher, ceil_div
from shardline.kernels.runtime.nvrtc import CudaKernel, TensorMap

_BLOCK = 128
# Above this, clusters of two blocks share weights by TMA multicast. Below, one of a pair would often have an empty
# tile, and stream-K gains more.
_MOST_UNPAIRED_TOKENS = 1024


def gemm_sm90(
    gpu: Launcher, matmul: Matmul, x: Activations, matrix: Matrix, then: Matrix | None,
    assignment: Assignment | None = None,
) -> Activations:  # fmt: skip
    """As `gemm`."""
    assert x.values.is_contiguous() and matrix.values.is_contiguous()
    tokens, dtype = len(x.values) if assignment is None else assignment.pairs.shape[1], getattr(torch, matmul.dtype)
    paired = assignment is None and matmul.tokens > _MOST_UNPAIRED_TOKENS and gpu.platform.sms % 2 == 0
    streamed = 0 if assignment or paired else _stream_k_tiles(matmul, tokens, gpu.platform.sms)
    partials = x.values.new_empty((streamed, _BLOCK, 2 * _BLOCK), dtype=dtype) if streamed else None
    out, static_scale, round_up = new_outputs(matmul, x, then, tokens * matmul.top_k)
    constants = {
        "INPUTS": matmul.inputs, "OUTPUTS": matmul.outputs, "GATED": int(matmul.gated), "CHOICES": matmul.top_k,
        "FP8": int(bool(matmul.group)), "EXPERTS": len(assignment.held) if assignment else 0,
        "COUNT_STRIDE": COUNT_STRIDE.value, "LEAST_PEAK": LEAST_PEAK, "ROUND_UP": int(round_up), "PAIRED": int(paired),
        "ACTIVATION": matmul.activation,
    }  # fmt: skip
    weights = TensorMap(matrix.values.view(-1, *matrix.values.shape[-2:]), _BLOCK)
    x_map = weights if assignment else TensorMap(x.values[None], _BLOCK)  # Experts ignore it, and a new one takes time.
    gpu.launch_cuda(
        CudaKernel("matmul/gemm_sm90", dtype, tuple(constants.items()), headers=("moe/expert_tiles",)), weights, x_map,
        scales_of(matrix), *x, *out, static_scale, *(assignment or (None,) * 3), tokens, streamed, partials,
        gpu.counters,
    )  # fmt: skip
    return out


def _stream_k_tiles(matmul: Matmul, tokens: int, sms: int) -> int:
    """The tiles of a last wave that would leave half the SMs idle. After many waves, the saving is too small."""
    waves, rest = divmod(ceil_div(tokens, _BLOCK) * matmul.rows // (2 * _BLOCK), sms)
    has_halves = matmul.inputs * matmul.weight_itemsize > _BLOCK
    return rest if has_halves and 0 < waves < 4 and 2 * rest <= sms else 0
