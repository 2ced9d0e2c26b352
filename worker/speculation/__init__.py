"""Speculative decoding: one drafter for each method."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from shardline.kernels.layouts import Batch, RowTable
from shardline.worker.step.sampler import SampleShape

PrepareBatch = Callable[[RowTable], Batch]  # Lays out the current pass from the given rows.


class Drafter(Protocol):
    """The defaults suit a method without a draft model. All may be captured in CUDA graphs."""

    taps: bool = False  # Whether it needs every token's hidden state, in the passes that verify no drafts too.

    def tap(self, hidden: Tensor) -> None:
        """Save the hidden states of a pass without drafts, before it samples."""
        return

    def fill_cache(self, prepare_batch: PrepareBatch) -> None:
        """Write the draft KV of that pass, after it has sampled."""
        return

    def propose(self, hidden: Tensor, shape: SampleShape, prepare_batch: PrepareBatch) -> tuple[Tensor, ...]:
        """Sample a pass that verifies drafts, then draft anew. Returns what `Sampler.sample` does."""
