"""Speculative decoding: one drafter for each method."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from shardline.kernels.layouts import Batch, RowTable
from shardline.v1.worker_pb2 import Step
from shardline.worker.step.sampler import SampleShape

PrepareBatch = Callable[[RowTable], Batch]  # Lays out the current pass from the given rows.


class Drafter(Protocol):
    """The defaults suit a method without a draft model. All may be captured in CUDA graphs."""

    needs_all_tokens: bool = False  # From the last layer, which otherwise computes only those that draw.
    fills_cache: bool = False  # Whether `fill_cache` does anything.

    def apply(self, step: Step) -> None:
        """Take in what the step says besides its rows. Never captured."""
        return

    def tap(self, hidden: Tensor, batch: Batch) -> None:
        """Ends each forward pass, before it samples."""
        return

    def fill_cache(self, prepare_batch: PrepareBatch) -> None:
        """Write the draft KV of a pass without drafts, after it has sampled."""
        return

    def propose(self, hidden: Tensor, shape: SampleShape, prepare_batch: PrepareBatch) -> tuple[Tensor, ...]:
        """Sample a pass that verifies drafts, then draft anew. Returns what `Sampler.sample` does."""
