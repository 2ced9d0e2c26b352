"""The embedding and the output head. Ranks split the vocabulary."""

import torch
from torch import Tensor

from shardline.kernels.formats import Matrix
from shardline.kernels.layouts import Batch
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.residual import AllReduceAddNorm


class Embedding:
    def __init__(self, build: BuildContext, weight: Tensor) -> None:
        self._ops, self._first_id, self.weight = build.ops, build.shard.vocab.start, weight
        # Rounded to the model's dtype, as in training.
        self._scale = torch.tensor(build.spec.embedding_scale, dtype=weight.dtype).item()

    def __call__(self, token_ids: Tensor) -> Tensor:
        return self._ops.embed(token_ids, self.weight, self._first_id, self._scale)

    def of_next(self, next_token_ids: Tensor, batch: Batch) -> Tensor:
        """For a draft head, which sees images' embeddings as the model does."""
        embedded = self(next_token_ids)
        for first, run in batch.images.next_runs if batch.images else ():
            embedded[first : first + len(run)] = run
        return embedded


class Head:
    def __init__(self, build: BuildContext, norm: AllReduceAddNorm, matrix: Matrix) -> None:
        self._ops, self.norm, self.matrix = build.ops, norm, matrix
        self._cap = build.spec.logit_cap

    def logits(self, hidden: Tensor) -> Tensor:
        """The logits of this rank's shard of the vocabulary."""
        logits = self._ops.linear(hidden, self.matrix)
        return self._ops.soft_cap(logits, self._cap) if self._cap else logits
