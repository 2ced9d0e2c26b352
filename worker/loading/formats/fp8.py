"""Making FP8 blocks, and fitting stored ones to a shard and to the device."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.checkpoint.formats.fp8 import WHOLE, Scheme
from shardline.kernels.quant.reference import LEAST_PEAK, LIMITS, to_fp8
from shardline.worker.loading.reader import Scales

STORED_DTYPE = torch.float8_e4m3fn
_BLOCK_ROWS_AT_ONCE = 16  # Bounds the float32 scratch memory.


def quantise_blocks(weight: Tensor, scheme: Scheme, device: torch.device) -> tuple[Tensor, Scales]:
    """Returns FP8 values, padded to whole blocks, and a scale for each block."""
    rows, columns = scheme.block_rows, scheme.block_columns
    values, scales = [], []
    for stored in torch.split(weight, rows * _BLOCK_ROWS_AT_ONCE):
        band = F.pad(stored.to(device).float(), (0, -stored.shape[1] % columns, 0, -len(stored) % rows))
        blocks = band.reshape(len(band) // rows, rows, -1, columns)
        scale = blocks.abs().amax((1, 3), keepdim=True).clamp(min=LEAST_PEAK) / LIMITS[STORED_DTYPE]
        values.append(to_fp8(blocks / scale, STORED_DTYPE).reshape(band.shape).view(torch.uint8))
        scales.append(scale[:, 0, :, 0])
    return torch.cat(values).view(STORED_DTYPE), torch.cat(scales).cpu().numpy()


def refine(scales: Scales, axis: int, held: range, stored_block: int, block: int) -> Scales:
    """The scales of the `held` run of an axis, one for each `block`, which divides the stored one and `held.start`."""
    starts = np.arange(held.start, held.stop, block)
    return scales.take(np.zeros_like(starts) if stored_block == WHOLE else starts // stored_block, axis)


def convert_to_fnuz(values: Tensor, *scales: Tensor | None) -> None:
    """In place, for `values` that hold e4m3fn's bits. In fnuz they mean half as much, and -0 means NaN."""
    bits = values.view(torch.uint8)
    bits.masked_fill_(bits == 0x80, 0)
    for scale in scales:
        if scale is not None:
            scale.mul_(2)
