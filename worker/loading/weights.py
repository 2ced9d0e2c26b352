"""A rank's parameters: declared by the layers, then filled from its slices of the checkpoint."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline.checkpoint.inventory import Inventory, Part
from shardline.kernels.formats import Matrix
from shardline.worker.loading.matrices import MatrixParameter, Storage
from shardline.worker.loading.noise import Noise
from shardline.worker.loading.reader import Reader
from shardline.worker.loading.uploader import Copy, Uploader

_PREPARERS = 4  # They read scales and quantise, which takes scratch memory on the device.


@dataclass(frozen=True)
class _Rows:
    """Rows of a stored tensor that is never quantised."""

    name: str
    rows: range
    target: Tensor
    dummy_deviation: float  # 0 for all ones.
    replicated: bool = False

    @property
    def bytes(self) -> int:
        return self.target.nbytes

    def load(self, reader: Reader) -> list[Copy]:
        return [(self.target, reader.slice(self.name, self.rows))]

    def fill_randomly(self, noise: Noise) -> None:
        if self.dummy_deviation:
            noise.fill(self.target, self.dummy_deviation, self.replicated)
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
        self._parameters: list[_Rows | MatrixParameter] = []
        self._scales: list[Scale] = []
        self._finishers: list[Callable[[], object]] = []

    @property
    def bytes(self) -> int:
        return sum(parameter.bytes for parameter in self._parameters)

    def whole(self, name: str, *shape: int, dummy_deviation: float = 0.02, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor that every rank holds."""
        self.inventory.claim(name, shape)
        target = torch.empty(shape, device=self.device, dtype=dtype or self.dtype)
        self._parameters.append(_Rows(name, range(shape[0]), target, dummy_deviation, replicated=True))
        return target

    def rows(self, parts: dict[str, tuple[int, range]], *columns: int, dummy_deviation: float = 0.02) -> Tensor:
        """Stack rows of several tensors. `parts` gives each one's row count and the rows to take."""
        counts = [len(held) for _, held in parts.values()]
        stacked = torch.empty(sum(counts), *columns, device=self.device, dtype=self.dtype)
        for (name, (rows, held)), target in zip(parts.items(), stacked.split_with_sizes(counts), strict=True):
            self.inventory.claim(name, (rows, *columns))
            self._parameters.append(_Rows(name, held, target, dummy_deviation))
        return stacked

    def matrix(
        self, parts: list[Part], dummy_gain: float = 1.0, quantisable: bool = True, padded: bool = False
    ) -> Matrix:
        """The parts' rows, one part after another. Dummy outputs are `dummy_gain` times as large as the inputs.

        If it may be `padded`, spare rows complete the last block of FP8 scales: the fastest products need whole blocks.
        """
        return self._declare([parts], [0], (), dummy_gain, quantisable, padded=padded)

    def widened(self, part: Part) -> Tensor:
        """A projection in the model's dtype, however it is stored."""
        return self._declare([[part]], [0], (), 1.0, quantisable=False, widened=True).values

    def stack(self, experts: list[list[Part]], held: Sequence[int], dummy_gain: float = 1.0) -> Matrix:
        """A `matrix` for each of the `held` experts. The others are checked, and count towards the input scale."""
        return self._declare(experts, held, (len(held),), dummy_gain, quantisable=True)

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
        done, total = 0, self.bytes
        reader = Reader({tensor.file for tensor in self.inventory.stored.values()})
        for scale in self._scales:
            assert scale.name
            scale.value = reader.largest_scale([scale.name])
        with Uploader(self.device) as uploader, ExitStack() as stack:
            preparers = ThreadPoolExecutor(_PREPARERS)
            stack.callback(preparers.shutdown, cancel_futures=True)  # So that an error is reported at once.
            started = preparers.map(lambda parameter: uploader.start(parameter.load(reader)), self._parameters)
            for parameter, pieces in zip(self._parameters, started, strict=True):
                for piece in reversed(pieces):  # So that this thread seldom wakes to take the interpreter.
                    piece.result()
                done += parameter.bytes
                on_progress(done, total)
        for parameter in self._parameters:
            if isinstance(parameter, MatrixParameter):
                parameter.finish_loading()
        self._finish()

    def fill_randomly(self, rank: int) -> None:
        noise = Noise(self.device, rank)
        for parameter in self._parameters:
            parameter.fill_randomly(noise)
        self._finish()

    def _finish(self) -> None:
        for finish in self._finishers:
            finish()

    def _declare(
        self,
        matrices: list[list[Part]],
        held: Sequence[int],
        outer: tuple[int, ...],
        gain: float,
        quantisable: bool,
        **layout: bool,
    ) -> Matrix:
        claim = self.inventory.claim_projection
        claimed = [[(part, claim(part, quantisable)) for part in parts] for parts in matrices]
        first = matrices[0]
        parameter = MatrixParameter(
            self._storage,
            (*outer, sum(len(part.rows) for part in first), len(first[0].columns)),
            [pair for index in held for pair in claimed[index]],
            [encoding for pairs in claimed for _, encoding in pairs],
            dummy_deviation=gain * first[0].shape[-1] ** -0.5,
            **layout,
        )
        self._parameters.append(parameter)
        return parameter.matrix
