"""Reading slices of a checkpoint's memory-mapped files.

An MoE has tens of thousands of tensors. They are found and sliced in numpy, where that takes microseconds: each
torch call would take several times as long, and hand the interpreter to another reading thread besides.
"""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.checkpoint.tensors import Part
from shardline.errors import ConfigError

Scales = NDArray[np.float32]

# What numpy lacks is read as integers of the same size.
_DTYPES = {
    "F64": ("f8", torch.float64),
    "F32": ("f4", torch.float32),
    "F16": ("f2", torch.float16),
    "BF16": ("i2", torch.bfloat16),
    "F8_E4M3": ("u1", torch.float8_e4m3fn),
    "F8_E8M0": ("u1", torch.uint8),
    "U8": ("u1", torch.uint8),
}


class Slice(NamedTuple):
    """Part of a stored tensor, not yet read."""

    values: NDArray[Any]  # A view of the mapped file.
    dtype: str
    file: Path
    mapped_at: int  # The address of the file's first byte.

    @property
    def offset(self) -> int:
        return self.values.ctypes.data - self.mapped_at

    @property
    def torch_dtype(self) -> torch.dtype:
        return _DTYPES[self.dtype][1]

    def tensor(self) -> Tensor:
        return torch.from_numpy(self.values).view(self.torch_dtype)


class _MappedFile:
    """Read-only, since Linux refuses a copy-on-write mapping that is larger than the host's memory.

    It passes for writable, or torch would warn. Writing to a slice would crash the process.
    """

    def __init__(self, file: Path) -> None:
        self._mapping = np.memmap(file, np.uint8, "r")
        self.__array_interface__ = self._mapping.__array_interface__ | {"data": (self._mapping.ctypes.data, False)}


class Reader:
    """Of files whose headers `read_headers` has checked."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._tensors: dict[str, tuple[NDArray[np.uint8], dict[str, Any], tuple[Path, int]]] = {}
        for file in files:
            content = np.asarray(_MappedFile(file))
            header_end = 8 + int.from_bytes(content[:8].tobytes(), "little")
            data, header = content[header_end:], json.loads(content[8:header_end].tobytes())
            origin = (file, content.ctypes.data)
            self._tensors |= {name: (data, entry, origin) for name, entry in header.items()}

    def slice(self, name: str, *held: range, expert: tuple[int, ...] = ()) -> Slice:
        stored, dtype = self._array(name)
        values = stored[expert][tuple(slice(run.start, run.stop) for run in held)]
        return Slice(values, dtype, *self._tensors[name][2])

    def part(self, part: Part) -> Slice:
        return self.slice(part.name, part.rows, part.columns, expert=part.expert)

    def scales(self, name: str, expert: tuple[int, ...] = ()) -> Scales:
        stored, dtype = self._array(name)
        stored = np.atleast_1d(stored[expert])
        if dtype == "BF16":
            return (stored.astype(np.int32) << 16).view(np.float32)
        wide = stored.astype(np.float32)
        return np.exp2(wide - 127) if stored.dtype == np.uint8 else wide

    def largest_scale(self, names: Iterable[str]) -> float:
        """For scales that divide. Some may be 0: those of experts that calibration never reached."""
        scales = {name: float(self.scales(name).max()) for name in names}
        largest = max(scales.values())
        for name, scale in scales.items():
            if not 0 <= scale < math.inf or largest == 0:
                raise ConfigError(f"Tensor {name} is {scale}, but a scale must be finite and above 0. Calibrate again.")
        return largest

    def _array(self, name: str) -> tuple[NDArray[Any], str]:
        data, entry, _ = self._tensors[name]
        dtype = entry["dtype"]
        return np.ndarray(entry["shape"], _DTYPES[dtype][0], data, entry["data_offsets"][0]), dtype
