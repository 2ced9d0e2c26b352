"""Loading a matrix that is held in the model's dtype, from projections in any mix of formats."""

from collections.abc import Mapping

import torch

from shardline.checkpoint.formats import EncodedLinear
from shardline.kernels.formats import DenseMatrix
from shardline.worker.loading.formats import QuantisedLoader, Storage
from shardline.worker.loading.noise import Noise
from shardline.worker.loading.reader import Reader
from shardline.worker.loading.uploader import Copy


class DenseLoader:
    def __init__(self, storage: Storage, encoded: EncodedLinear, loaders: Mapping[str, type[QuantisedLoader]]) -> None:
        self._held, self._loaders = encoded.held, loaders
        self.matrix = DenseMatrix(torch.empty(encoded.linear.shape, dtype=storage.dtype, device=storage.device))
        self.bytes = self.matrix.values.nbytes

    def load(self, reader: Reader) -> list[Copy]:
        copies: list[Copy] = []
        if not self.bytes:
            return copies
        targets = self.matrix.values.flatten(0, -2).split_with_sizes([len(part.rows) for part, _ in self._held])
        for target, (part, encoding) in zip(targets, self._held, strict=True):
            if encoding:
                target.copy_(self._loaders[encoding.format.name].dequantise(reader, part, encoding, target.device))
            else:
                copies.append((target, reader.part(part)))
        return copies

    def fill_randomly(self, noise: Noise, deviation: float) -> None:
        noise.fill(self.matrix.values, deviation)
