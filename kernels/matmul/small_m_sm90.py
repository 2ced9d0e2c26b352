"""Launching small_m_sm90.cu, the dense GEMM for steps of up to 256 tokens."""

import torch

from shardline.kernels.formats import Fp8Matrix, Matrix
from shardline.kernels.matmul.shapes import Matmul, Partition, small_m_partition
from shardline.kernels.quant.fp8 import Activations, quantise, scales_of
from shardline.kernels.runtime.launcher import Launcher, ceil_div
from shardline.kernels.runtime.nvrtc import CudaKernel, TensorMap

_STEP_BYTES = 128  # Of a row.
_SLAB = 64  # Tokens in one WGMMA instruction.
_STAGES = 4  # Deeper pipelines were slower in a model: the small kernels in between then queue for memory.
_SHARED_BYTES = 224 * 1024  # The rest is for those kernels.


def small_m_gemm(
    gpu: Launcher, matmul: Matmul, x: Activations, matrix: Matrix, then: Matrix | None,
    partition: Partition | None = None,
) -> Activations:  # fmt: skip
    """As `gemm`, without experts. Quantising the output takes a launch of its own."""
    partition = partition or small_m_partition(matmul, gpu.platform.sms)
    assert partition and x.values.is_contiguous() and matrix.values.is_contiguous()
    tokens, fp8, (rows, parts, rounds) = len(x.values), int(bool(matmul.group)), partition
    slabs, dtype = ceil_div(tokens, _SLAB), getattr(torch, matmul.dtype)
    groups = 2 if slabs == 4 else slabs
    # Its struct Shared: barriers, weights and their scales, then as many stages of tokens and theirs as fit.
    fixed_bytes = 512 + _STAGES * rows * _STEP_BYTES + fp8 * (matmul.inputs // 128 // parts + 1) * rounds * rows // 8
    stage_bytes = slabs * _SLAB * (_STEP_BYTES + 4 * fp8)
    input_stages = min(_STAGES, (_SHARED_BYTES - fixed_bytes) // stage_bytes)
    constants = {
        "INPUTS": matmul.inputs, "OUTPUTS": matmul.outputs, "GATED": int(matmul.gated), "FP8": fp8, "ROWS": rows,
        "PARTS": parts, "TOKENS": slabs * _SLAB, "GROUPS": groups, "WEIGHT_STAGES": _STAGES,
        "INPUT_STAGES": input_stages, "ACTIVATION": matmul.activation, "ROUNDS": rounds,
    }  # fmt: skip
    threads, shared_bytes = 128 * (groups + 1), fixed_bytes + input_stages * stage_bytes
    out = x.values.new_empty((tokens, parts, matmul.outputs), dtype=dtype).squeeze(1)
    gpu.launch_cuda(
        CudaKernel("matmul/small_m_sm90", dtype, tuple(constants.items()), threads, shared_bytes),
        TensorMap(matrix.values[None], rows // 2), TensorMap(x.values[None], slabs * _SLAB), scales_of(matrix),
        x.scales, out, tokens,
    )  # fmt: skip
    if not matmul.output_group:
        return Activations(out)
    assert isinstance(then, Fp8Matrix)
    return quantise(gpu, out, None, None, then)[0]
