"""Reading slices of a checkpoint's memory-mapped files.

An MoE has tens of thousands of tensors, so a slice is only a few numbers until it is read. Each torch call on one
would take microseconds, and hand the interpreter to another reading thread besides.
"""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.checkpoint.headers import ITEM_BYTES, StoredTensor
from shardline.checkpoint.tensors import Part, Shape
from shardline.errors import ConfigError

Scales = NDArray[np.float32]

TORCH_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.uint8,
    "U8": torch.uint8,
    "I32": torch.int32,
}
# What numpy lacks is read as integers of the same size.
_NUMPY_DTYPES = {"F64": "f8", "F32": "f4", "F16": "f2", "BF16": "i2", "I32": "i4"}


class Slice(NamedTuple):
    """Part of a stored tensor, not yet read."""

    file: Path
    content: NDArray[np.uint8]  # All of the mapped file.
    offset: int
    dtype: str
    shape: Shape
    nbytes: int
    strides: Shape | None  # In bytes. None if it is contiguous.

    @property
    def torch_dtype(self) -> torch.dtype:
        return TORCH_DTYPES[self.dtype]

    @property
    def values(self) -> NDArray[Any]:
        """A view of the mapped file."""
        return np.ndarray(self.shape, _NUMPY_DTYPES.get(self.dtype, "u1"), self.content, self.offset, self.strides)

    def tensor(self) -> Tensor:
        return torch.from_numpy(self.values).view(self.torch_dtype)

    def cut(self, index: int | slice) -> "Slice":
        """As indexing the first axis would."""
        whole = self.values
        values, first = whole[index], index if isinstance(index, int) else index.start
        strides = None if values.flags.c_contiguous else values.strides
        offset = self.offset + first * whole.strides[0]
        return self._replace(offset=offset, shape=values.shape, nbytes=values.nbytes, strides=strides)


class _MappedFile:
    """Read-only, since Linux refuses a copy-on-write mapping that is larger than the host's memory.

    It passes for writable, or torch would warn. Writing to a slice would crash the process.
    """

    def __init__(self, file: Path) -> None:
        self._mapping = np.memmap(file, np.uint8, "r")
        self.__array_interface__ = self._mapping.__array_interface__ | {"data": (self._mapping.ctypes.data, False)}


class Reader:
    def __init__(self, stored: Mapping[str, StoredTensor]) -> None:
        self._stored = stored
        files = {id(tensor.file): tensor.file for tensor in stored.values()}  # Hashing a path is slow.
        self._contents = {key: np.asarray(_MappedFile(file)) for key, file in files.items()}

    def slice(self, name: str, *held: range, expert: tuple[int, ...] = ()) -> Slice:
        file, shape, dtype, span = self._stored[name]
        skipped, geometry = _locate(shape, dtype, held, expert)
        return Slice(file, self._contents[id(file)], span.start + skipped, *geometry)

    def slices(self, names: list[str], *held: range) -> list[Slice]:
        """The same slice of tensors that have one shape and dtype."""
        tensors, contents = [self._stored[name] for name in names], self._contents
        skipped, geometry = _locate(tensors[0].shape, tensors[0].dtype, held, ())
        return [Slice(file, contents[id(file)], span.start + skipped, *geometry) for file, _, _, span in tensors]

    def part(self, part: Part) -> Slice:
        if not part.transposed:
            return self.slice(part.name, part.rows, part.columns, expert=part.expert)
        stored = self.slice(part.name, part.columns, part.rows, expert=part.expert)
        return stored._replace(shape=stored.shape[::-1], strides=stored.values.strides[::-1])

    def scales(self, name: str, expert: tuple[int, ...] = ()) -> Scales:
        """Flattened."""
        file, shape, dtype, span = self._stored[name]
        stored = np.ndarray(shape, _NUMPY_DTYPES.get(dtype, "u1"), self._contents[id(file)], span.start)
        stored = (stored[expert] if expert else stored).reshape(-1)
        if dtype == "BF16":
            return (stored.astype(np.int32) << 16).view(np.float32)
        wide = stored.astype(np.float32, copy=False)
        return np.exp2(wide - 127) if ITEM_BYTES[dtype] == 1 else wide

    def largest_scale(self, names: Iterable[str]) -> float:
        """For scales that divide. Some may be 0: those of experts that calibration never reached."""
        scales = {name: float(self.scales(name).max()) for name in names}
        largest = max(scales.values())
        for name, scale in scales.items():
            if not 0 <= scale < math.inf or largest == 0:
                raise ConfigError(f"Tensor {name} is {scale}, but a scale must be finite and above 0. Calibrate again.")
        return largest


@lru_cache(1024)
def _locate(
    shape: Shape, dtype: str, held: tuple[range, ...], expert: tuple[int, ...]
) -> tuple[int, tuple[str, Shape, int, Shape | None]]:
    """The bytes of a tensor that precede a slice, and the slice's last four fields."""
    strides = tuple(ITEM_BYTES[dtype] * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    starts, inner = (*expert, *(run.start for run in held)), shape[len(expert) :]
    sizes = (
        *(len(range(size)[run.start : run.stop : run.step]) for run, size in zip(held, inner, strict=False)),
        *inner[len(held) :],
    )
    nbytes = ITEM_BYTES[dtype] * math.prod(sizes)
    skipped = sum(start * stride for start, stride in zip(starts, strides, strict=False)) if nbytes else 0
    steps = (*(run.step for run in held), *(1 for _ in inner[len(held) :]))
    is_contiguous = not nbytes or (sizes[1:] == inner[1:] and set(steps) <= {1})
    strides = tuple(step * stride for step, stride in zip(steps, strides[len(expert) :], strict=True))
    return skipped, (dtype, sizes, nbytes, None if is_contiguous else strides)
