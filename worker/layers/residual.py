"""The residual stream, and the all-reduce, add and norm that join one sublayer to the next."""

from typing import NamedTuple

from torch import Tensor

from shardline.kernels.layouts import Batch, Norm, PostNorm
from shardline.worker.layers.context import BuildContext


class HiddenStates(NamedTuple):
    """All that passes from one sublayer to the next."""

    x: Tensor  # This rank's partial sum of the last sublayer's output.
    residual: Tensor | None = None  # What x has yet to be added to.
    top_k_slots: Tensor | None = None  # The cache slots that the last DSA indexer chose for each token.
    parallel: Tensor | None = None  # As x, of experts that ran beside an MLP. Each output has a norm of its own.


class AllReduceAddNorm:
    """A sublayer's input. A `post_norm` is the previous sublayer's, and comes between the all-reduce and the add."""

    def __init__(self, build: BuildContext, norm: Norm, post_norm: PostNorm | None = None) -> None:
        self._ops, self._group, self._norm, self._post_norm = build.ops, build.group, norm, post_norm

    def __call__(self, states: HiddenStates) -> tuple[Tensor, Tensor | None, Norm | None]:
        """All-reduce. Returns x, the residual, and the norm if the add and the norm are left to the next op."""
        if not (post := self._post_norm):
            return self._group.all_reduce(states.x, states.residual, self._norm)
        x, summed, pending = self._group.all_reduce(states.x, None, post.norm)
        if not pending and post.scale is None and not post.branches:  # The all-reduce has applied the post-norm.
            return x, states.residual, self._norm
        whole, parallel = x if pending else summed, states.parallel
        if parallel is not None:
            x, summed, pending = self._group.all_reduce(parallel, None, post.norm)
            parallel = x if pending else summed
        assert whole is not None and states.residual is not None
        return *self._ops.sandwich_norm(whole, parallel, states.residual, post, self._norm), None

    def complete(self, states: HiddenStates) -> tuple[Tensor, Tensor]:
        """All-reduce, add and norm. Returns the new residual stream after its norm, and before."""
        x, residual, norm = self(states)
        if norm:
            return self._ops.add_rms_norm(x, residual, norm)
        assert residual is not None
        return x, residual


def select_logits_tokens(batch: Batch, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    if batch.logits_indices is None:
        return x, residual
    return x.index_select(0, batch.logits_indices), residual.index_select(0, batch.logits_indices)
