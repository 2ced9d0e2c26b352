"""Packing 4-bit codes and FP4 scales as `W4Matrix` holds them. All of it runs on the tensors' own device."""

import torch
from torch import Tensor

_MXFP4_RANGE = 29  # Exponents below a row's largest that a normal float16 can hold.


def pack_codes(codes: Tensor) -> Tensor:
    """uint8 [..., inputs], each from 0 to 15, to `W4Matrix.values`."""
    low, high = torch.unflatten(codes, -1, (-1, 2, 2, 4, 2)).unbind(-3)  # Axes: run, byte of the half, word, half.
    return (low | high << 4).movedim(-3, -1).contiguous().flatten(-4).view(torch.int32)


def unpack_codes(values: Tensor) -> Tensor:
    """The inverse. It moves eight codes at a time, since the CPU reference unpacks on every call."""
    halves = values.flatten().view(torch.int16)
    low, high = halves.to(torch.uint8), (halves >> 8).to(torch.uint8)
    eights = [nibbles.view(torch.int64) for nibbles in (low & 15, low >> 4, high & 15, high >> 4)]
    return torch.stack(eights, -1).flatten().view(torch.uint8).view(*values.shape[:-1], 8 * values.shape[-1])


def split_nibbles(packed: Tensor) -> Tensor:
    """Integers of any width to uint8 along the last axis, lowest nibble first."""
    pairs = packed.contiguous().flatten().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).view(*packed.shape[:-1], -1)


def repack_words(words: Tensor) -> Tensor:
    """`pack_codes` from int32 [..., inputs / 8] whose nibbles are in order, without unpacking them."""
    # Axes: half; ..., run and byte of the half; word.
    pairs = _pair_nibbles(*torch.unflatten(words, -1, (-1, 2)).unbind(-1))
    return torch.unflatten(pairs, -2, (-1, 2)).movedim((0, -2), (-2, -1)).contiguous().flatten(-4).view(torch.int32)


def repack_awq_words(words: Tensor) -> Tensor:
    """Likewise from [experts, inputs, outputs / 8], where the nibbles are outputs 0, 2, 4, 6, 1, 3, 5, 7."""
    pairs = torch.unflatten(_pair_nibbles(*torch.unflatten(words, 1, (-1, 2, 2, 8)).unbind(3)), -1, (2, 2))
    # Axes: an output's bit 1; expert; run; byte of the half; word and half; the output's higher bits, bit 0 and bit 2.
    return pairs.permute(1, 5, 7, 0, 6, 2, 4, 3).contiguous().flatten(-3).flatten(1, 4).view(torch.int32)


def _pair_nibbles(low: Tensor, high: Tensor) -> Tensor:
    """Bytes that join a nibble of each int32: [2, ..., 4], where nibble 2 j + i gives element [i, ..., j]."""
    pairs = low.new_empty(2, *low.shape)
    swapped = (low >> 4).bitwise_xor_(high).bitwise_and_(0x0F0F0F0F)
    torch.bitwise_xor(high, swapped, out=pairs[1])
    torch.bitwise_xor(low, swapped.bitwise_left_shift_(4), out=pairs[0])
    return pairs.view(-1).view(torch.uint8).view(*pairs.shape, 4)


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
