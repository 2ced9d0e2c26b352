"""Loading 4-bit matrices. Stored tensors are copied into the matrix's own memory, then repacked there."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline.checkpoint.formats import EncodedLinear, Encoding
from shardline.checkpoint.formats.w4 import Scheme, W4Packing
from shardline.checkpoint.tensors import Part
from shardline.errors import ConfigError
from shardline.kernels.formats import W4Matrix
from shardline.kernels.w4_packing import (
    pack_mxfp4_scales,
    pack_nvfp4_scales,
    repack_awq_words,
    repack_words,
    split_nibbles,
)
from shardline.worker.loading.formats import QuantisedLoader, Storage
from shardline.worker.loading.noise import Noise
from shardline.worker.loading.reader import TORCH_DTYPES, Reader
from shardline.worker.loading.uploader import Copy

BYTES_AT_ONCE = 128 * 2**20  # Of codes. Repacking takes three times this, and a copy of one matrix if that is larger.
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6)
_ROLES = ("codes", "scales", "zeros")

_Held = tuple[Part, Encoding]


class _Staged(NamedTuple):
    """One projection of some consecutive experts, as it is stored. Each tensor's first axis is the experts."""

    part: Part  # The first expert's.
    scheme: Scheme
    tensors: dict[str, Tensor]  # By role.

    def copy_to(self, device: torch.device) -> "_Staged":
        return self._replace(tensors={role: each.to(device, copy=True) for role, each in self.tensors.items()})


class W4Loader(QuantisedLoader):
    matrix: W4Matrix

    def __init__(self, storage: Storage, encoded: EncodedLinear, packing: W4Packing) -> None:
        def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=storage.device)

        *rows, inputs = packing.shape
        self.matrix = W4Matrix(
            empty((*rows, inputs // 8), torch.int32),
            empty(packing.scale_shape, TORCH_DTYPES[packing.scale_dtype]),
            packing.group,
            zeros=empty(packing.scale_shape, torch.uint8) if packing.zero_points else None,
            row_scales=empty(tuple(rows), torch.float32) if packing.format == "fp4" else None,
        )
        self.bytes = sum(each.nbytes for each in self.matrix if isinstance(each, Tensor))
        self._encoded = encoded
        self._staged: list[tuple[W4Matrix, list[_Staged]]] = []

    def load(self, reader: Reader) -> list[Copy]:
        copies: list[Copy] = []
        for matrix, experts in self._batches():
            free = {"codes": matrix.values, "scales": matrix.scales, "zeros": matrix.zeros}
            room = {role: each.view(-1).view(torch.uint8) for role, each in free.items() if each is not None}
            projections = [each for each in zip(*experts, strict=True) if each[0][0].rows]
            self._staged.append((matrix, [_stage(reader, each, room, copies) for each in projections]))
        return copies

    def finish_loading(self) -> None:
        while self._staged:
            matrix, projections = self._staged.pop()
            projections = [each.copy_to(matrix.values.device) for each in projections]  # The results overwrite them.
            first = 0
            for staged in projections:
                _repack(staged, matrix, slice(first, first := first + len(staged.part.rows)))

    def fill_randomly(self, noise: Noise, deviation: float) -> None:
        """The weights' mean is 0. Any other would push all tokens one way, and so to the same experts."""
        matrix = self.matrix
        if matrix.row_scales is None:
            codes = [8, *range(1, 16)]
            matrix.scales.fill_(deviation / float(np.std(codes)))
            if matrix.zeros is not None:
                matrix.zeros.fill_(8)
        else:
            codes = list(range(16))
            scale, row_scale, _ = pack_nvfp4_scales(torch.ones(1, 1), torch.tensor(deviation / np.std(_E2M1)))
            matrix.scales.fill_(scale.item())
            matrix.row_scales.fill_(row_scale.item())
        noise.choose(matrix.values.view(torch.uint8), [low | high << 4 for low in codes for high in codes])

    @staticmethod
    def dequantise(reader: Reader, part: Part, encoding: Encoding, device: torch.device) -> Tensor:
        scheme, layout = encoding.scheme, encoding.scheme.layout
        staged = _stage(reader, ((part, encoding),), {}, []).copy_to(device)
        words = staged.tensors["codes"]
        if layout.interleaved:
            codes = _by_output(words, staged).mT
        else:
            first = part.columns.start % layout.code_span[1]
            codes = split_nibbles(words.mT if layout.inputs_first else words)[..., first : first + len(part.columns)]
        scales = _spread(staged, "scales", 1).mT
        if layout.zeros:
            weights = (codes.float() - (_spread(staged, "zeros", 1).mT if scheme.zero_points else 8)) * scales.float()
        else:
            weights = torch.tensor(_E2M1, device=device)[codes.int()]
            if layout.tensor_scale:
                weights *= scales.view(torch.float8_e4m3fn).float() * staged.tensors["tensor_scale"]
            else:
                weights *= torch.exp2(scales.float() - 127)
        return weights[0]

    def _batches(self) -> Iterator[tuple[W4Matrix, list[list[_Held]]]]:
        """Runs of experts that are stored and cut alike, with their part of the stack. A dense matrix is one expert."""
        held = [(part, encoding) for part, encoding in self._encoded.held if encoding]
        count, matrix = len(self._encoded.linear.matrices[0]), self.matrix
        experts, first = [held[at : at + count] for at in range(0, len(held), count)], 0
        most = max(1, BYTES_AT_ONCE * len(experts) // matrix.values.nbytes)
        for _, run in groupby(experts, lambda expert: [(part[1:4], encoding.scheme) for part, encoding in expert]):
            alike = list(run)
            for batch in (alike[at : at + most] for at in range(0, len(alike), most)):
                index = slice(first, first := first + len(batch)) if matrix.values.ndim == 3 else None
                yield W4Matrix._make(each[index] if isinstance(each, Tensor) else each for each in matrix), batch


def _stage(reader: Reader, experts: tuple[_Held, ...], room: dict[str, Tensor], copies: list[Copy]) -> _Staged:
    """Add copies of one projection's tensors into the unused bytes of `room`. The rest is read into host memory."""
    (part, first), tensors = experts[0], {}
    for role in filter(first.tensors.__contains__, _ROLES):
        runs = first.scheme.slices(role, part.shape, part.rows, part.columns)
        if part.expert:
            sources = [reader.slice(first.tensors[role], *runs, expert=each.expert) for each, _ in experts]
        else:
            sources = reader.slices([encoding.tensors[role] for _, encoding in experts], *runs)
        dtype, size, free = sources[0].torch_dtype, len(sources) * sources[0].nbytes, room.get(role)
        if free is not None and size <= len(free) and free.storage_offset() % dtype.itemsize == 0:
            tensors[role], room[role] = free[:size].view(dtype).view(len(sources), *sources[0].shape), free[size:]
            copies += zip(tensors[role].unbind(), sources, strict=True)
        else:
            tensors[role] = torch.stack([source.tensor() for source in sources])
    tensors["codes"] = tensors["codes"].flatten(2)
    if "tensor_scale" in first.tensors:
        scales = [_tensor_scale(reader, encoding) for _, encoding in experts]
        tensors["tensor_scale"] = torch.tensor(scales, dtype=torch.float32)[:, None]
    return _Staged(part, first.scheme, tensors)


def _tensor_scale(reader: Reader, encoding: Encoding) -> float:
    stored = reader.scales(name := encoding.tensors["tensor_scale"]).item()
    scale = (1 / stored if stored else math.inf) if encoding.scheme.layout.tensor_scale_divides else stored
    if not 0 <= scale < math.inf:
        raise ConfigError(f"Tensor {name} is {stored}, but a scale must be finite and above 0. Quantise again.")
    return scale


def _repack(staged: _Staged, matrix: W4Matrix, rows: slice) -> None:
    """Fill these rows of a stack."""
    layout, words = staged.scheme.layout, staged.tensors["codes"].view(torch.int32)
    scales = _spread(staged, "scales", matrix.group)
    if matrix.row_scales is not None:
        if layout.tensor_scale:
            if (scales >= 0x7F).logical_and_(scales != 0x80).any():
                raise ConfigError(
                    f"Tensor {staged.part.sibling(layout.scales)}, or another expert's, is negative or NaN."
                )
            packed = pack_nvfp4_scales(scales.mT.view(torch.float8_e4m3fn), staged.tensors["tensor_scale"])
        else:
            packed = pack_mxfp4_scales(scales.mT)
        scales, matrix.row_scales[:, rows], cleared = packed
        torch.unflatten(words, -1, (-1, matrix.group // 8)).masked_fill_(cleared[..., None], 0)
    matrix.scales[..., rows] = scales
    if matrix.zeros is not None:
        matrix.zeros[..., rows] = _spread(staged, "zeros", matrix.group) if staged.scheme.zero_points else 8
    step = 8 * max(1, BYTES_AT_ONCE // (8 * matrix.values[:, 0].nbytes))
    for start in range(0, len(staged.part.rows), step):
        target = matrix.values[:, rows][:, start : start + step]
        if layout.interleaved:
            target.copy_(repack_awq_words(words[..., start // 8 : (start + step) // 8])[:, : target.shape[1]])
        else:
            target.copy_(repack_words((words.mT if layout.inputs_first else words)[:, start : start + step]))


def _spread(staged: _Staged, role: str, group: int) -> Tensor:
    """The "scales" or "zeros" as [experts, groups, outputs], repeated for a `group` that divides the stored one."""
    (part, scheme, tensors), layout = staged, staged.scheme.layout
    grid = tensors[role] if layout.inputs_first else tensors[role].mT
    if role == "zeros":
        grid = _by_output(grid, staged) + layout.zero_offset
    elif grid.dtype.itemsize == 1:
        grid = grid.view(torch.uint8)  # Few ops take FP8.
    if group == (stored := scheme.group or part.shape[-1]):
        return grid
    starts = torch.arange(part.columns.start, part.columns.stop, group, device=grid.device)
    return grid.index_select(1, starts // stored - part.columns.start // stored)


def _by_output(words: Tensor, staged: _Staged) -> Tensor:
    """Unpack a last axis that has eight outputs in each word."""
    nibbles, rows = split_nibbles(words), staged.part.rows
    if staged.scheme.layout.interleaved:
        nibbles = torch.unflatten(nibbles, -1, (-1, 2, 4)).mT.flatten(-3)
    return nibbles[..., rows.start % 8 : rows.start % 8 + len(rows)]
