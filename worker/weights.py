"""A rank's parameters: declared by the layers, then filled from its slices of the checkpoint."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from shardline.checkpoint import StoredTensor, read_headers
from shardline.errors import ConfigError

_FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")
_READERS = 4


@dataclass(frozen=True)
class _Piece:
    shape: tuple[int, ...]  # Of the whole stored tensor.
    index: tuple[slice, ...]
    target: Tensor
    dummy_mean: float = 0.0


class Weights:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._pieces: dict[str, _Piece] = {}
        self._skipped: set[str] = set()

    @property
    def bytes(self) -> int:
        return sum(piece.target.nbytes for piece in self._pieces.values())

    def whole(self, name: str, width: int, dummy_mean: float = 0.0) -> Tensor:
        target = self._empty(width)
        self._declare(name, _Piece((width,), (slice(None),), target, dummy_mean))
        return target

    def rows(self, parts: dict[str, tuple[int, range]], *columns: int) -> Tensor:
        """Stack rows of several tensors. `parts` gives each one's row count and the rows to take."""
        stacked = self._empty(sum(len(held) for _, held in parts.values()), *columns)
        first = 0
        for name, (rows, held) in parts.items():
            target = stacked[first : first + len(held)]
            self._declare(name, _Piece((rows, *columns), (slice(held.start, held.stop),), target))
            first += len(held)
        return stacked

    def columns(self, name: str, shape: tuple[int, int], held: range) -> Tensor:
        target = self._empty(shape[0], len(held))
        self._declare(name, _Piece(shape, (slice(None), slice(held.start, held.stop)), target))
        return target

    def skip(self, name: str) -> None:
        """Let the checkpoint hold a tensor that nothing reads."""
        self._skipped.add(name)

    def load(self, folder: Path, on_progress: Callable[[int, int], None]) -> None:
        stored = read_headers(folder)
        self._check(stored, folder)
        done, total = 0, self.bytes
        with ExitStack() as stack:
            paths = {tensor.file for tensor in stored.values()}
            files = {path: stack.enter_context(safe_open(path, framework="pt")) for path in paths}

            def read(name: str) -> int:
                piece = self._pieces[name]
                if piece.target.numel():
                    piece.target.copy_(files[stored[name].file].get_slice(name)[piece.index])
                return piece.target.nbytes

            for size in stack.enter_context(ThreadPoolExecutor(_READERS)).map(read, self._pieces):
                done += size
                on_progress(done, total)

    def fill_randomly(self, seed: int) -> None:
        generator = torch.Generator(self._device).manual_seed(seed)
        for piece in self._pieces.values():
            if piece.dummy_mean:
                piece.target.fill_(piece.dummy_mean)  # Norms are on every rank, and the copies must agree.
            else:
                piece.target.normal_(0, 0.02, generator=generator)

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self._device, dtype=self._dtype)

    def _declare(self, name: str, piece: _Piece) -> None:
        assert name not in self._pieces, name
        self._pieces[name] = piece

    def _check(self, stored: dict[str, StoredTensor], folder: Path) -> None:
        advice = "Check that config.json and the weights are from the same model, or download them again."
        if missing := [name for name in self._pieces if name not in stored]:
            raise ConfigError(
                f"The checkpoint in {folder} is missing the tensor {_first_of(missing)}. {advice}"
            )
        for name, piece in self._pieces.items():
            found = stored[name]
            if found.shape != piece.shape:
                raise ConfigError(
                    f"Tensor {name} in {found.file} has shape {list(found.shape)}, "
                    f"but config.json implies {list(piece.shape)}. {advice}"
                )
            if found.dtype not in _FLOAT_DTYPES:
                raise ConfigError(
                    f"Tensor {name} in {found.file} is {found.dtype}. Quantised weights are not supported; "
                    "use the model's bf16 release."
                )
        if unused := sorted(stored.keys() - self._pieces.keys() - self._skipped):
            raise ConfigError(
                f"The checkpoint in {folder} has an unexpected tensor {_first_of(unused)}. {advice}"
            )


def _first_of(names: list[str]) -> str:
    return names[0] + (f" (and {len(names) - 1} more)" if names[1:] else "")
