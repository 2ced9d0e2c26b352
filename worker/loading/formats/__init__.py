"""Weight formats: the half that fills a matrix on the device. shardline/checkpoint/formats has the other half."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardline.checkpoint.formats import EncodedLinear, Encoding
from shardline.checkpoint.tensors import Part
from shardline.kernels.formats import Matrix
from shardline.worker.loading.noise import Noise
from shardline.worker.loading.reader import Reader
from shardline.worker.loading.uploader import Copy


class Storage(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    fp8_dtype: torch.dtype


class QuantisedLoader(ABC):
    """Of one matrix. The device may be the meta device, where nothing is filled."""

    matrix: Matrix
    bytes: int  # As allocated.

    @abstractmethod
    def __init__(self, storage: Storage, encoded: EncodedLinear, packing: Any) -> None:
        """Allocate `matrix` as the format's `pack` laid it out."""

    @abstractmethod
    def load(self, reader: Reader) -> list[Copy]:
        """Fill what takes arithmetic, and return the plain copies, which are faster. Runs on one of a few threads."""

    @abstractmethod
    def finish_loading(self) -> None:
        """Repack on the device, once its copies have arrived."""

    @abstractmethod
    def fill_randomly(self, noise: Noise, deviation: float) -> None:
        """`deviation` is that of the dequantised weights."""

    @staticmethod
    @abstractmethod
    def dequantise(reader: Reader, part: Part, encoding: Encoding, device: torch.device) -> Tensor:
        """One part in float32, for a matrix that is held in the model's dtype."""
