"""A stack of experts in pinned host memory. It passes through the device, so any format's own loader fills it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardline.errors import ConfigError
from shardline.kernels.formats import Matrix
from shardline.system.host_memory import GIB, free_host_bytes, total_host_bytes
from shardline.worker.loading.formats import QuantisedLoader
from shardline.worker.loading.formats.dense import DenseLoader
from shardline.worker.loading.noise import Noise
from shardline.worker.loading.reader import Reader
from shardline.worker.loading.uploader import Uploader
from shardline.worker.pinning import map_memory, pin, unpin

Loader = DenseLoader | QuantisedLoader

_LEAST_FREE_SHARE = 0.05


class HostStack:
    matrix: Matrix  # Once it is filled. Its bias and its static activation scale stay on the device.
    bias: Tensor | None = None

    def __init__(self, new_loader: Callable[[torch.device], Loader], device: torch.device) -> None:
        self._new_loader, self._device = new_loader, device
        sized = new_loader(torch.device("meta"))
        self.bytes, self._like, self._stored = sized.bytes, sized.matrix, dict[str, Tensor]()

    def allocate(self) -> None:
        """On any thread. Other programs may take memory meanwhile, and pinned pages cannot be swapped."""
        if (free := free_host_bytes()) < self.bytes + total_host_bytes() * _LEAST_FREE_SHARE:
            raise ConfigError(
                f"Only {free / GIB:.1f} GiB of host memory is still free, and offloaded experts need more. "
                "Stop other programs, or use more GPUs."
            )
        for name, like in stacked_tensors(self._like).items():
            memory = map_memory(like.nbytes)
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
                weakref.finalize(self, unpin, pin(memory)).atexit = False
            self._stored[name] = torch.from_numpy(memory).view(like.dtype).view(like.shape)

    def load(self, reader: Reader, uploader: Uploader) -> None:
        loader = self._new_loader(self._device)
        if self._device.type == "cuda":  # Its memory may be another thread's scratch, and copies take other streams.
            torch.cuda.current_stream(self._device).synchronize()
        for piece in uploader.start(loader.load(reader)):
            piece.result()
        if isinstance(loader, QuantisedLoader):
            loader.finish_loading()
        self._keep(loader.matrix)

    def fill_randomly(self, noise: Noise, deviation: float) -> None:
        loader = self._new_loader(self._device)
        loader.fill_randomly(noise, deviation)
        self._keep(loader.matrix)

    def _keep(self, matrix: Matrix) -> None:
        for name, each in stacked_tensors(matrix).items():
            self._stored[name].copy_(each)
        self.matrix = with_tensors(matrix, self._stored)._replace(bias=self.bias)


def stacked_tensors(matrix: Matrix) -> dict[str, Tensor]:
    """Those with an axis of experts, by field. Scales that are expanded along the last axis come as they are stored."""
    found = {name: each for name, each in matrix._asdict().items() if isinstance(each, Tensor) and each.ndim > 1}
    return {name: each if each.stride(-1) else each[..., :1] for name, each in found.items()}


def with_tensors(matrix: Matrix, tensors: dict[str, Tensor]) -> Matrix:
    """The inverse of `stacked_tensors`, for any number of experts."""
    fields: dict[str, Any] = {name: each.expand(-1, *getattr(matrix, name).shape[1:]) for name, each in tensors.items()}
    return matrix._replace(**fields)
