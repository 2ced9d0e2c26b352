"""Quantising to FP8, in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.formats import Fp8Matrix

# fnuz reaches 240, but at half of e4m3fn's limit both formats round alike.
LIMITS = {torch.float8_e4m3fn: 448.0, torch.float8_e4m3fnuz: 224.0}
LEAST_PEAK = 1e-10  # Keeps the scale of a group of zeros above zero.


def to_fp8(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Saturate: a plain cast would make NaN of what is out of range."""
    return x.clamp(-LIMITS[dtype], LIMITS[dtype]).to(dtype)


def quantise(x: Tensor, matrix: Fp8Matrix) -> tuple[Tensor, Tensor]:
    """[tokens, inputs] as `matrix` takes it: FP8 values, and float32 scales of [tokens, groups]."""
    dtype, inputs = matrix.values.dtype, x.shape[1]
    groups = torch.unflatten(F.pad(x.float(), (0, -inputs % matrix.block_columns)), 1, (-1, matrix.block_columns))
    scales = groups.abs().amax(2).clamp(min=LEAST_PEAK) / LIMITS[dtype]
    if matrix.power_of_two_scales:
        scales = scales.double().log2().ceil().exp2().float()
    if matrix.input_scale is not None:
        scales = matrix.input_scale.expand_as(scales)
    return to_fp8(groups / scales[..., None], dtype).flatten(1)[:, :inputs], scales
