"""The end of a pooling model's step. A prompt's result comes with a placeholder token, which ends its request."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.contracts.sampling import NO_TOKEN, NOT_FINITE
from shardline.models.pooler import Pooler
from shardline.worker.layers.embedding import Head
from shardline.worker.step.row_state import RowState


def placeholders(pooled: Tensor) -> Tensor:
    """[entries]: token 0, or NOT_FINITE."""
    return (~pooled.isfinite().all(1)).int() * NOT_FINITE


class LastTokenPooler:
    """A decoder's. It takes the sampler's place."""

    def __init__(self, pooler: Pooler, head: Head, state: RowState) -> None:
        self._state, self._scorer = state, head.matrix.values if pooler.task == "score" else None

    def pool(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Advance the rows past this step. hidden: [entries, hidden]. Returns their tokens and their results."""
        table, (rows, starts) = self._state.table, self._state.entries(len(hidden))
        pooled = hidden.float() if self._scorer is None else F.linear(hidden.float(), self._scorer.float())
        if self._scorer is not None and len(self._scorer) == 2:  # Yes, less no.
            pooled = pooled.diff()
        table.computed.index_add_(0, rows, starts.diff())
        has_ended = table.computed.index_select(0, rows) == table.length.index_select(0, rows)
        return torch.where(has_ended, placeholders(pooled), NO_TOKEN), pooled
