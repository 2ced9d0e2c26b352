"""Drafting with a checkpoint's multi-token-prediction head.

The head's slot at a position takes the model's hidden state there and the next token, and foresees the one after.
Its cache shares the model's block table, and is kept right through every step, whether or not that drafts.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from shardline.kernels.layouts import Batch, Cache, Entries, RowTable
from shardline.kernels.ops import Ops
from shardline.worker.layers.mtp import MtpHead


class HeadDrafter:
    cache: Cache

    def __init__(self, draft: MtpHead, ops: Ops, table: RowTable, block_size: int, hidden: Tensor) -> None:
        """`hidden` has room for the hidden states of the largest step."""
        self._draft, self._ops, self._table, self._block_size, self._hidden = draft, ops, table, block_size, hidden
        # The rows as the last plain pass found them, but with each token replaced by the next.
        self.table_before = table._replace(
            computed=torch.zeros_like(table.computed),
            frozen=torch.zeros_like(table.frozen),
            token_ids=table.token_ids[:, 1:],
        )

    def allocate_cache(self, blocks: int) -> None:
        self.cache = self._draft.attention.new_cache(blocks, self._block_size)

    def keep(self, hidden: Tensor) -> None:
        """Save what `fill_cache` needs of a plain pass, before the sampler moves the rows on."""
        self._hidden[: len(hidden)] = hidden
        self.table_before.computed.copy_(self._table.computed)
        self.table_before.frozen.copy_(self._table.frozen)

    def fill_cache(self, batch: Batch) -> None:
        """`batch` is laid out from `table_before`, once the pass's tokens are drawn."""
        self._draft.fill_cache(batch.token_ids, self._hidden[: len(batch.token_ids)], batch, self.cache)

    def propose(
        self, verified: Batch, hidden: Tensor, drawn: Tensor, entries: Entries, draw: Callable[[Tensor, int], Tensor]
    ) -> None:
        """Follow a pass that verified, and draft anew. `draw` gives the candidates for logits at a draft's place.

        drawn: [entries, width]. The slots of rejected drafts are filled too, and written again before they are read.
        """
        draft, ops, drafts = self._draft, self._ops, drawn.shape[1] - 1
        head_input, chained = draft.forward(drawn.flatten(), hidden, verified, self.cache)
        head_input = ops.take_last_drawn(head_input, drawn)
        if drafts > 1:
            chained = ops.take_last_drawn(chained, drawn)
        for place in range(drafts):
            candidates = draw(draft.head.logits(head_input), place)
            batch = ops.append_draft(candidates, self._table, entries, place, self._block_size)
            if place + 1 < drafts:
                head_input, chained = draft.forward(batch.token_ids, chained, batch, self.cache)
