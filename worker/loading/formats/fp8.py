"""Loading FP8 matrices: fitting stored blocks to a shard and to the device, or quantising 16-bit weights."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.checkpoint.formats import WHOLE, EncodedLinear, Encoding
from shardline.checkpoint.formats.fp8 import Fp8Packing, Scheme
from shardline.checkpoint.tensors import Part
from shardline.kernels.formats import Fp8Matrix
from shardline.kernels.quant.reference import LEAST_PEAK, LIMITS, to_fp8
from shardline.worker.loading.formats import QuantisedLoader, Storage
from shardline.worker.loading.noise import Noise
from shardline.worker.loading.reader import Reader, Scales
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
        matrix, copies, grids = self.matrix, [], dict[int, Scales]()
        rows, sizes = matrix.values.view(STORED_DTYPE).flatten(0, -2), [len(part.rows) for part, _ in self._held]
        *targets, padding = rows.split_with_sizes([*sizes, len(rows) - sum(sizes)])
        padding.view(torch.uint8).zero_()
        block, alike = (matrix.block_rows, matrix.block_columns), defaultdict(list)
        for index, (target, (part, encoding)) in enumerate(zip(targets, self._held, strict=True)):
            assert encoding
            if encoding.tensors:
                copies.append((target, reader.part(part)))
                scales = _read_scales(reader, part, encoding)
                alike[encoding.scheme, part.shape, part.rows, part.columns].append((index, scales))
            else:
                values, grids[index] = _quantise(reader, part, encoding.scheme, block, target.device)
                target.copy_(values)
        for (scheme, shape, *held), found in alike.items():  # All experts' at once.
            indices, stored = zip(*found, strict=True)
            stack = np.concatenate(stored).reshape(-1, *scheme.grid(shape))
            grids.update(zip(indices, _refine(stack, scheme, held, block), strict=True))
        ordered = [grids[index][:, : self._scales.shape[-1]] for index in range(len(targets))]
        if matrix.input_scale is not None:
            matrix.input_scale.fill_(reader.largest_scale(self._input_scales))
        # Last, since it waits for this thread's stream, and `finish_loading` runs on another.
        self._scales.copy_(torch.from_numpy(np.concatenate(ordered)).reshape(self._scales.shape))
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
        if encoding.tensors:
            stored = _read_scales(reader, part, encoding).reshape(encoding.scheme.grid(part.shape))
            values, scales = (
                reader.part(part).tensor(),
                _refine(stored, encoding.scheme, (part.rows, part.columns), (1, 1)),
            )
        else:
            values, scales = _quantise(reader, part, encoding.scheme, (1, 1), device)
        return values.float() * torch.from_numpy(scales).to(values.device)


def _read_scales(reader: Reader, part: Part, encoding: Encoding) -> Scales:
    """Flattened, with outputs as the first axis."""
    scales = reader.scales(encoding.tensors["scale"], part.expert)
    return scales.reshape(encoding.scheme.grid(part.stored_shape)).T.flatten() if part.transposed else scales


def _quantise(
    reader: Reader, part: Part, scheme: Scheme, block: tuple[int, int], device: torch.device
) -> tuple[Tensor, Scales]:
    """A 16-bit part's values in FP8, and a scale for each `block`."""
    # Whole blocks of the whole tensor, so that a weight rounds alike on any number of ranks.
    outer_rows, rows = _cover(part.rows, scheme.block_rows, part.shape[-2])
    outer_columns, columns = _cover(part.columns, scheme.block_columns, part.shape[-1])
    stored = reader.part(part._replace(rows=outer_rows, columns=outer_columns))
    values, scales = quantise_blocks(stored.tensor(), scheme, device)
    values = values[rows.start : rows.stop : rows.step, columns.start : columns.stop]
    return values, _refine(scales, scheme, (rows, columns), block)


def _cover(held: range, block: int, total: int) -> tuple[range, range]:
    """The run of whole blocks around `held`, and where `held` lies in it."""
    first = held.start // block * block
    within = range(held.start - first, held.stop - first, held.step)
    return range(first, min(total, held.stop + -held.stop % block)), within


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


def _refine(scales: Scales, scheme: Scheme, held: Sequence[range], block: tuple[int, int]) -> Scales:
    """The scales of the `held` rows and columns for each `block`, which divides the stored one and their starts."""
    for axis in (-2, -1):
        run, stored = held[axis][:: block[axis]], scheme[:2][axis]
        starts = np.arange(run.start, run.stop, run.step)
        scales = scales.take(np.zeros_like(starts) if stored == WHOLE else starts // stored, axis)
    return scales
