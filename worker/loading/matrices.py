"""Stacking stored projections, in any mix of formats, into one Matrix."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline.checkpoint.formats.fp8 import FINEST_BLOCK_COLUMNS, WHOLE
from shardline.checkpoint.inventory import Encoding, Part, scale_grid
from shardline.kernels.formats import DenseMatrix, Fp8Matrix, Matrix
from shardline.kernels.quant.reference import LIMITS
from shardline.worker.loading.formats.fp8 import STORED_DTYPE, convert_to_fnuz, quantise_blocks, refine
from shardline.worker.loading.noise import Noise
from shardline.worker.loading.reader import Reader, Scales, Slice
from shardline.worker.loading.uploader import Copy

_COARSEST_BLOCK = 128
# For dummy weights: the largest of a block and of a layer's inputs, in standard deviations.
_WEIGHT_PEAK, _INPUT_PEAK = 4, 8


class Storage(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    fp8_dtype: torch.dtype


class MatrixParameter:
    def __init__(
        self,
        storage: Storage,
        shape: tuple[int, ...],
        held: list[tuple[Part, Encoding | None]],
        encodings: list[Encoding | None],
        dummy_deviation: float,
        padded: bool = False,
        widened: bool = False,
    ) -> None:
        """The `held` parts fill the rows in order. `encodings` covers other ranks' experts too."""
        self._held, self._dummy_deviation = held, dummy_deviation
        self._input_scales = [encoding.input_scale for encoding in encodings if encoding and encoding.input_scale]
        self._scales: Tensor | None = None  # Matrix.scales before it is expanded.
        device = storage.device
        grid = _choose_grid(held, len(shape) == 3, padded) if math.prod(shape) and not widened else None
        if grid is None:
            self.matrix: Matrix = DenseMatrix(torch.empty(shape, dtype=storage.dtype, device=device))
            return
        shape = (*shape[:-2], shape[-2] + -shape[-2] % grid[0], shape[-1])
        schemes = {encoding.scheme for encoding in encodings if encoding}
        activations = {scheme.activations for scheme in schemes}
        rows, columns = shape[-2] // grid[0], -(-shape[-1] // grid[1])
        one_a_row = all(scheme.block_columns == WHOLE for scheme in schemes)
        self._scales = torch.empty(*shape[:-2], rows, 1 if one_a_row else columns, dtype=torch.float32, device=device)
        self.matrix = Fp8Matrix(
            torch.empty(shape, dtype=storage.fp8_dtype, device=device),
            scales=self._scales.expand(*shape[:-2], rows, columns),
            block_rows=grid[0],
            block_columns=grid[1],
            input_scale=torch.empty(1, dtype=torch.float32, device=device) if activations == {"static"} else None,
            quantise_inputs="unquantised" not in activations,
            power_of_two_scales=any(scheme.power_of_two_scales for scheme in schemes),
        )

    @property
    def bytes(self) -> int:
        return self.matrix.values.nbytes + (0 if self._scales is None else self._scales.nbytes)

    def fill_randomly(self, noise: Noise) -> None:
        matrix = self.matrix
        if self._scales is None or isinstance(matrix, DenseMatrix):
            noise.fill(matrix.values, self._dummy_deviation)
            return
        limit = LIMITS[matrix.values.dtype]
        noise.fill(matrix.values, limit / _WEIGHT_PEAK)
        self._scales.fill_(self._dummy_deviation * _WEIGHT_PEAK / limit)
        if matrix.input_scale is not None:
            matrix.input_scale.fill_(_INPUT_PEAK / limit)

    def load(self, reader: Reader) -> list[Copy]:
        """Fills what takes arithmetic, and returns the plain copies. After those, call `finish_loading`."""
        matrix = self.matrix
        copies: list[Copy] = []
        if not matrix.values.numel():
            return copies
        stacked = matrix.values if self._scales is None else matrix.values.view(STORED_DTYPE)
        rows, sizes = stacked.flatten(0, -2), [len(part.rows) for part, _ in self._held]
        *targets, padding = rows.split_with_sizes([*sizes, len(rows) - sum(sizes)])
        padding.view(torch.uint8).zero_()
        if self._scales is None or isinstance(matrix, DenseMatrix):
            for target, (part, encoding) in zip(targets, self._held, strict=True):
                if encoding is None:
                    copies.append((target, reader.part(part)))
                else:
                    values, scales = _read_fp8(reader, part, encoding, (1, 1), target.device)
                    values = values.tensor() if isinstance(values, Slice) else values
                    target.copy_(values.float() * torch.from_numpy(scales).to(values.device))
            return copies
        grids = []
        for target, (part, encoding) in zip(targets, self._held, strict=True):
            assert encoding
            values, scales = _read_fp8(reader, part, encoding, (matrix.block_rows, matrix.block_columns), target.device)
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
        matrix = self.matrix
        if isinstance(matrix, Fp8Matrix) and matrix.values.dtype != STORED_DTYPE:
            convert_to_fnuz(matrix.values, self._scales, matrix.input_scale)


def _choose_grid(held: list[tuple[Part, Encoding | None]], stacked: bool, padded: bool) -> tuple[int, int] | None:
    """The largest block that lies within one stored block everywhere. None if the matrix cannot be FP8."""
    rows = columns = _COARSEST_BLOCK
    for index, (part, encoding) in enumerate(held, 1):
        if encoding is None:
            return None
        scheme = encoding.scheme
        rows = math.gcd(
            rows, scheme.block_rows or 1, part.rows.start, 0 if padded and index == len(held) else len(part.rows)
        )
        if scheme.block_columns != WHOLE:
            columns = math.gcd(columns, scheme.block_columns, part.columns.start)
    if columns < FINEST_BLOCK_COLUMNS:
        return None
    # The experts' kernels work in tiles of this many columns, and a partial one wastes work.
    dividing = math.gcd(columns, len(held[0][0].columns))
    return rows, dividing if stacked and dividing >= FINEST_BLOCK_COLUMNS else columns


def _read_fp8(
    reader: Reader, part: Part, encoding: Encoding, grid: tuple[int, int], device: torch.device
) -> tuple[Tensor | Slice, Scales]:
    """A part's values, and a scale for each block of `grid`."""
    scheme, rows, columns = encoding.scheme, part.rows, part.columns
    values: Tensor | Slice
    if encoding.scale:
        values = reader.part(part)
        scales = reader.scales(encoding.scale, part.expert).reshape(scale_grid(part.shape, scheme))
    else:
        # Whole blocks of the whole tensor, so that a weight rounds alike on any number of ranks.
        outer_rows, rows = _cover(rows, scheme.block_rows, part.shape[-2])
        outer_columns, columns = _cover(columns, scheme.block_columns, part.shape[-1])
        stored = reader.part(part._replace(rows=outer_rows, columns=outer_columns))
        quantised, scales = quantise_blocks(stored.tensor(), scheme, device)
        values = quantised[rows.start : rows.stop, columns.start : columns.stop]
    scales = refine(scales, 0, rows, scheme.block_rows, grid[0])
    return values, refine(scales, 1, columns, scheme.block_columns, grid[1])


def _cover(held: range, block: int, total: int) -> tuple[range, range]:
    """The run of whole blocks around `held`, and where `held` lies in it."""
    first = held.start // block * block
    return range(first, min(total, held.stop + -held.stop % block)), range(held.start - first, held.stop - first)
