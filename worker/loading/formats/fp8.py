"""Loading FP8 matrices: fitting stored blocks to a shard and to the device, or quantising 16-bit weights."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.checkpoint.formats import EncodedLinear, Encoding
from shardline.checkpoint.formats.fp8 import WHOLE, Fp8Packing, Scheme
from shardline.checkpoint.tensors import Part
from shardline.kernels.formats import Fp8Matrix
from shardline.kernels.quant.reference import LEAST_PEAK, LIMITS, to_fp8
from shardline.worker.loading.formats import QuantisedLoader, Storage
from shardline.worker.loading.noise import Noise
from shardline.worker.loading.reader import Reader, Scales, Slice
from shardline.worker.loading.uploader import Copy

STORED_DTYPE = torch.float8_e4m3fn
_BLOCK_ROWS_AT_ONCE = 16  # Bounds the float32 scratch memory.
# For dummy weights: the largest of a block and of a layer's inputs, in standard deviations.
_WEIGHT_PEAK, _INPUT_PEAK = 4, 8


class Fp8Loader(QuantisedLoader):
    matrix: Fp8Matrix

    def __init__(self, storage: Storage, encoded: EncodedLinear, packing: Fp8Packing) -> None:
        self._held, device = encoded.held, storage.device
        self._input_scales = [name for each in encoded.encodings if (name := each.tensors.get("input_scale"))]
        schemes = {each.scheme for each in encoded.encodings}
        activations = {scheme.activations for scheme in schemes}
        self._scales = torch.empty(packing.scale_shape, dtype=torch.float32, device=device)
        self.matrix = Fp8Matrix(
            torch.empty(packing.shape, dtype=storage.fp8_dtype, device=device),
            scales=self._scales.expand(*packing.scale_shape[:-1], -(-packing.shape[-1] // packing.block_columns)),
            block_rows=packing.block_rows,
            block_columns=packing.block_columns,
            input_scale=torch.empty(1, dtype=torch.float32, device=device) if activations == {"static"} else None,
            quantise_inputs="unquantised" not in activations,
            power_of_two_scales=any(scheme.power_of_two_scales for scheme in schemes),
        )
        self.bytes = self.matrix.values.nbytes + self._scales.nbytes

    def load(self, reader: Reader) -> list[Copy]:
        matrix, copies, grids = self.matrix, [], []
        rows, sizes = matrix.values.view(STORED_DTYPE).flatten(0, -2), [len(part.rows) for part, _ in self._held]
        *targets, padding = rows.split_with_sizes([*sizes, len(rows) - sum(sizes)])
        padding.view(torch.uint8).zero_()
        for target, (part, encoding) in zip(targets, self._held, strict=True):
            assert encoding
            values, scales = _read(reader, part, encoding, (matrix.block_rows, matrix.block_columns), target.device)
            if isinstance(values, Slice):
                copies.append((target, values))
            else:
                target.copy_(values)
            grids.append(scales[:, : self._scales.shape[-1]])
        self._scales.copy_(torch.from_numpy(np.concatenate(grids)).reshape(self._scales.shape))
        if matrix.input_scale is not None:
            matrix.input_scale.fill_(reader.largest_scale(self._input_scales))
        return copies

    def finish_loading(self) -> None:
        """On a device with e4m3fnuz, where the same bits mean half as much, and those of -0 mean NaN."""
        if self.matrix.values.dtype != STORED_DTYPE:
            bits = self.matrix.values.view(torch.uint8)
            bits.masked_fill_(bits == 0x80, 0)
            self._scales.mul_(2)
            if self.matrix.input_scale is not None:
                self.matrix.input_scale.mul_(2)

    def fill_randomly(self, noise: Noise, deviation: float) -> None:
        limit = LIMITS[self.matrix.values.dtype]
        noise.fill(self.matrix.values, limit / _WEIGHT_PEAK)
        self._scales.fill_(deviation * _WEIGHT_PEAK / limit)
        if self.matrix.input_scale is not None:
            self.matrix.input_scale.fill_(_INPUT_PEAK / limit)

    @staticmethod
    def dequantise(reader: Reader, part: Part, encoding: Encoding, device: torch.device) -> Tensor:
        values, scales = _read(reader, part, encoding, (1, 1), device)
        values = values.tensor() if isinstance(values, Slice) else values
        return values.float() * torch.from_numpy(scales).to(values.device)


def _read(
    reader: Reader, part: Part, encoding: Encoding, block: tuple[int, int], device: torch.device
) -> tuple[Tensor | Slice, Scales]:
    """A part's values, and a scale for each `block`."""
    scheme, rows, columns = encoding.scheme, part.rows, part.columns
    values: Tensor | Slice
    if encoding.tensors:
        values = reader.part(part)
        scales = reader.scales(encoding.tensors["scale"], part.expert).reshape(scheme.grid(part.shape))
    else:
        # Whole blocks of the whole tensor, so that a weight rounds alike on any number of ranks.
        outer_rows, rows = _cover(rows, scheme.block_rows, part.shape[-2])
        outer_columns, columns = _cover(columns, scheme.block_columns, part.shape[-1])
        stored = reader.part(part._replace(rows=outer_rows, columns=outer_columns))
        quantised, scales = quantise_blocks(stored.tensor(), scheme, device)
        values = quantised[rows.start : rows.stop, columns.start : columns.stop]
    scales = _refine(scales, 0, rows, scheme.block_rows, block[0])
    return values, _refine(scales, 1, columns, scheme.block_columns, block[1])


def _cover(held: range, block: int, total: int) -> tuple[range, range]:
    """The run of whole blocks around `held`, and where `held` lies in it."""
    first = held.start // block * block
    return range(first, min(total, held.stop + -held.stop % block)), range(held.start - first, held.stop - first)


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


def _refine(scales: Scales, axis: int, held: range, stored_block: int, block: int) -> Scales:
    """The scales of the `held` run of an axis, one for each `block`, which divides the stored one and `held.start`."""
    starts = np.arange(held.start, held.stop, block)
    return scales.take(np.zeros_like(starts) if stored_block == WHOLE else starts // stored_block, axis)
