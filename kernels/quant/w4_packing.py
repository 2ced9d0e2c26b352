"""Packing 4-bit codes and FP4 scales as `W4Matrix` holds them. All of it runs on the tensors' own device."""

import torch
from torch import Tensor

_MXFP4_RANGE = 29  # Exponents below a row's largest that a normal float16 can hold.


def pack_codes(codes: Tensor) -> Tensor:
    """uint8 [..., inputs], each from 0 to 15, to `W4Matrix.values`."""
    low, high = codes.unflatten(-1, (-1, 2, 2, 4, 2)).unbind(-3)  # Axes: run, byte of the half, word, half.
    return (low | high << 4).movedim(-3, -1).contiguous().flatten(-4).view(torch.int32)


def unpack_codes(values: Tensor) -> Tensor:
    packed = values.view(torch.uint8).unflatten(-1, (-1, 4, 2, 2)).movedim(-1, -3)
    return torch.stack([packed & 15, packed >> 4], -3).flatten(-5)


def pack_nvfp4_scales(scales: Tensor, tensor_scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From E4M3 [..., outputs, groups], and the float32 that multiplies them, which broadcasts to [..., outputs].

    Returns scales, row scales, and a mask shaped as the input: the groups whose codes must be packed as zeros.
    """
    wide = scales.float()
    row_scales = (tensor_scale.float() * 2**7).expand(wide.shape[:-1]).contiguous()
    return _scale_bytes(wide.clamp(min=2**-9) * 2**7), row_scales, wide == 0


def pack_mxfp4_scales(exponents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Likewise from E8M0 as uint8. A group under 2**-29 of its row's largest is lost in float32 sums anyway."""
    peak = exponents.amax(-1, keepdim=True)
    below = (peak - exponents).float()
    row_scales = torch.exp2(peak[..., 0].float() - 127 - 1)
    return _scale_bytes(torch.exp2(15 - below.clamp(max=_MXFP4_RANGE))), row_scales, below > _MXFP4_RANGE


def _scale_bytes(scales: Tensor) -> Tensor:
    return (scales.half().view(torch.int16) >> 7).to(torch.uint8).mT.contiguous()
