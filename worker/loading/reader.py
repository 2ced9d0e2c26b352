"""Reading slices of a checkpoint's memory-mapped files."""

import math
from collections.abc import Iterable
from contextlib import ExitStack

import torch
from safetensors import safe_open
from torch import Tensor

from shardline.checkpoint import StoredTensor
from shardline.errors import ConfigError
from shardline.worker.loading.inventory import Part


class Reader:
    """Open until `cleanup` closes. Returns tensors on the host."""

    def __init__(self, stored: dict[str, StoredTensor], cleanup: ExitStack) -> None:
        paths = {tensor.file for tensor in stored.values()}
        files = {path: cleanup.enter_context(safe_open(path, framework="pt")) for path in paths}
        self._files = {name: files[tensor.file] for name, tensor in stored.items()}

    def slice(self, name: str, *held: range, expert: tuple[int, ...] = ()) -> Tensor:
        index = (*expert, *(slice(run.start, run.stop) for run in held))
        tensor: Tensor = self._files[name].get_slice(name)[index]
        return tensor

    def part(self, part: Part) -> Tensor:
        return self.slice(part.name, part.rows, part.columns, expert=part.expert)

    def scales(self, name: str, expert: tuple[int, ...] = ()) -> Tensor:
        stored: Tensor = self._files[name].get_tensor(name)[expert]
        return (stored.float() - 127).exp2() if stored.dtype == torch.uint8 else stored.float()

    def largest_scale(self, names: Iterable[str]) -> float:
        """For scales that divide. Some may be 0: those of experts that calibration never reached."""
        scales = {name: self.scales(name).max().item() for name in names}
        largest = max(scales.values())
        for name, scale in scales.items():
            if not 0 <= scale < math.inf or largest == 0:
                raise ConfigError(f"Tensor {name} is {scale}, but a scale must be finite and above 0. Calibrate again.")
        return largest
