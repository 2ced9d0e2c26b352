"""A rank's parameters: declared by the layers, then filled from its slices of the checkpoint."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardline.checkpoint.inventory import Inventory
from shardline.checkpoint.tensors import Linear, Plain, Tensors
from shardline.kernels.formats import Matrix
from shardline.kernels.layouts import Norm
from shardline.worker.loading.formats import QuantisedLoader, Storage
from shardline.worker.loading.formats.dense import DenseLoader
from shardline.worker.loading.formats.fp8 import Fp8Loader
from shardline.worker.loading.formats.w4 import W4Loader
from shardline.worker.loading.host_stack import HostStack, Loader
from shardline.worker.loading.noise import Noise
from shardline.worker.loading.reader import Reader
from shardline.worker.loading.uploader import THREADS, Copy, Uploader

log = logging.getLogger(__name__)

_LOADERS: dict[str, type[QuantisedLoader]] = {"fp8": Fp8Loader, "int4": W4Loader, "fp4": W4Loader}  # By Format.name.
_PREPARERS = 4  # They read scales and quantise, which takes scratch memory on the device.


@dataclass(frozen=True)
class _RowsLoader:
    """Rows of a stored tensor that is never quantised."""

    name: str
    rows: range
    target: Tensor
    plain: Plain

    @property
    def bytes(self) -> int:
        return self.target.nbytes

    def load(self, reader: Reader) -> list[Copy]:
        if runs := self.plain.runs:
            targets = self.target.split_with_sizes([len(run) for run in runs], 1)
            return [(each, reader.slice(self.name, self.rows, run)) for each, run in zip(targets, runs, strict=True)]
        stored = reader.slice(self.name, self.rows)
        if (self.plain.offset, self.plain.factor) == (0, 1):
            return [(self.target, stored)]
        self.target.copy_(stored.tensor().float() * self.plain.factor + self.plain.offset)
        return []

    def fill_randomly(self, noise: Noise, deviation: float) -> None:
        if deviation:
            noise.fill(self.target, deviation, self.plain.replicated)
        else:
            self.target.fill_(1)


@dataclass
class Scale:
    """A number that the checkpoint may give. Known after loading."""

    name: str | None
    value: float = 1.0


class Weights:
    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        inventory: Inventory | None = None,
        fp8_dtype: torch.dtype = torch.float8_e4m3fn,
    ) -> None:
        self.device, self.dtype, self.inventory = device, dtype, inventory or Inventory()
        self._storage = Storage(device, dtype, fp8_dtype)
        self._loaders: list[_RowsLoader | Loader | HostStack] = []
        self.declared: list[tuple[Tensors, dict[str, Any]]] = []  # Each call of `declare`, with its result.
        self._dummy_deviations: list[float] = []
        self._scales: list[Scale] = []
        self._widened: list[tuple[str, int]] = []  # Quantised matrices that no kernel could take, with their bytes.
        self._finishers: list[Callable[[], object]] = []
        self._others: list[Weights] = []

    @property
    def bytes(self) -> int:
        return sum(loader.bytes for loader in self._loaders) + sum(other.bytes for other in self._others)

    def beside(self, inventory: Inventory) -> "Weights":
        """The parameters of another checkpoint, which are counted and filled with these."""
        self._others.append(Weights(self.device, self.dtype, inventory, self._storage.fp8_dtype))
        return self._others[-1]

    def declare(self, tensors: Tensors, offloaded: bool = False) -> dict[str, Any]:
        """Claim and allocate each. A Linear gives a Matrix, a norm's weight a Norm, and any other a Tensor.

        If `offloaded`, a stack of experts gives a HostStack.
        """
        held = {
            role: self._matrix(each, offloaded) if isinstance(each, Linear) else self._tensor_or_norm(each)
            for role, each in tensors.items()
        }
        self.declared.append((tensors, held))
        return held

    def after_loading(self, finish: Callable[[], object]) -> None:
        self._finishers.append(finish)

    def scale(self, *spellings: str) -> Scale:
        scale = Scale(self.inventory.first_present(*spellings))
        if scale.name:
            self.inventory.claim(scale.name, (1,), ())
            self._scales.append(scale)
        return scale

    def load(self, on_progress: Callable[[int, int], None]) -> None:
        self.inventory.check_all_claimed()
        done, total = sum(other.bytes for other in self._others), self.bytes
        for other in self._others:
            other.load(lambda *_: None)
        reader = Reader(self.inventory.stored)
        for scale in self._scales:
            assert scale.name
            scale.value = reader.largest_scale([scale.name])
        self._allocate_on_host()
        with Uploader(self.device) as uploader, ExitStack() as stack:

            def start(loader: _RowsLoader | Loader | HostStack) -> list[Future[None]]:
                if not isinstance(loader, HostStack):
                    return uploader.start(loader.load(reader))
                loader.load(reader, uploader)  # To its end, so that only a few are on the device at once.
                return []

            preparers = ThreadPoolExecutor(_PREPARERS)
            stack.callback(preparers.shutdown, cancel_futures=True)  # So that an error is reported at once.
            started = preparers.map(start, self._loaders)
            for loader, pieces in zip(self._loaders, started, strict=True):
                for piece in reversed(pieces):  # So that this thread seldom wakes to take the interpreter.
                    piece.result()
                if isinstance(loader, QuantisedLoader):
                    loader.finish_loading()  # While later matrices are being copied.
                done += loader.bytes
                on_progress(done, total)
        self._finish()

    def fill_randomly(self, rank: int) -> None:
        for other in self._others:
            other.fill_randomly(rank)
        noise = Noise(self.device, rank)
        self._allocate_on_host()
        for loader, deviation in zip(self._loaders, self._dummy_deviations, strict=True):
            loader.fill_randomly(noise, deviation)
        self._finish()

    def _allocate_on_host(self) -> None:
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(HostStack.allocate, (each for each in self._loaders if isinstance(each, HostStack))))

    def _finish(self) -> None:
        if self._widened:
            log.warning(
                "%d quantised matrices, such as the one with %s, are held dequantised in %.2f GB: they join "
                "projections of different formats, or their inputs are not cut at multiples of 32.",
                len(self._widened),
                self._widened[0][0],
                sum(size for _, size in self._widened) / 1e9,
            )
        for finish in self._finishers:
            finish()

    def _tensor_or_norm(self, plain: Plain) -> Tensor | Norm:
        whole = self._rows(plain)
        return whole if plain.norm_eps is None else Norm(whole, plain.norm_eps)

    def _rows(self, plain: Plain) -> Tensor:
        whole = torch.empty(plain.shape, device=self.device, dtype=torch.float32 if plain.float32 else self.dtype)
        counts = [len(held) for _, held in plain.sources.values()]
        for (name, (rows, held)), target in zip(plain.sources.items(), whole.split_with_sizes(counts), strict=True):
            self.inventory.claim(name, (rows, *plain.columns))
            self._loaders.append(_RowsLoader(name, held, target, plain))
            self._dummy_deviations.append(plain.dummy_deviation)
        return whole

    def _matrix(self, linear: Linear, offloaded: bool) -> Matrix | HostStack:
        encoded = self.inventory.claim_linear(linear)
        packing = encoded.packing()

        def new_loader(device: torch.device) -> Loader:
            storage = self._storage._replace(device=device)
            if packing:
                return _LOADERS[packing.format](storage, encoded, packing)
            return DenseLoader(storage, encoded, _LOADERS)

        loader = HostStack(new_loader, self.device) if offloaded and linear.held else new_loader(self.device)
        if not packing and loader.bytes and not linear.dequantised and any(encoding for _, encoding in encoded.held):
            self._widened.append((encoded.held[0][0].name, loader.bytes))
        self._loaders.append(loader)
        self._dummy_deviations.append(linear.dummy_gain * linear.matrices[0][0].shape[-1] ** -0.5)
        rows = self._rows(linear.bias) if linear.bias else None
        bias = rows if rows is not None and rows.numel() else None
        if isinstance(loader, HostStack):
            loader.bias = bias
            return loader
        return loader.matrix._replace(bias=bias)
