"""Drafting with a checkpoint's multi-token-prediction (MTP) head, or with EAGLE-3, which works alike.

At each position the head takes the model's hidden state and the next token, and predicts the token after that.
Every pass keeps its KV cache up to date, whether or not that pass drafts.
"""

import torch
from torch import Tensor

from shardline.config.speculation import Speculation
from shardline.kernels.layouts import Batch, Cache
from shardline.worker.layers.cache_pool import CachePool
from shardline.worker.layers.draft import Eagle3
from shardline.worker.layers.mtp import MtpHead
from shardline.worker.speculation import Drafter, PrepareBatch
from shardline.worker.step.row_state import RowState
from shardline.worker.step.sampler import Sampler, SampleShape


class MtpDrafter(Drafter):
    fills_cache = True

    def __init__(
        self, mtp: MtpHead | Eagle3, config: Speculation, state: RowState, sampler: Sampler, pool: CachePool,
        hidden: Tensor,
    ) -> None:  # fmt: skip
        """`hidden` has room for the hidden states of the largest step."""
        self._mtp, self._config, self._state, self._sampler, self._hidden = mtp, config, state, sampler, hidden
        self._pool, table = pool, state.table
        self.needs_all_tokens = isinstance(mtp, MtpHead) or mtp.taps.reads_output
        # When drafts are drawn, no grammar mask is known yet for their positions.
        self._unmasked = table._replace(constrained=torch.zeros_like(table.constrained))
        # The rows as the last tapped pass found them, but with each token replaced by the next.
        self._tapped = table._replace(
            computed=torch.zeros_like(table.computed),
            frozen=torch.zeros_like(table.frozen),
            token_ids=table.token_ids[:, 1:],
        )

    def tap(self, hidden: Tensor, batch: Batch) -> None:
        if batch.width > 1:
            return
        self._hidden[: len(batch.token_ids)] = self._states(hidden, batch)
        self._tapped.computed.copy_(self._state.table.computed)
        self._tapped.frozen.copy_(self._state.table.frozen)

    def fill_cache(self, prepare_batch: PrepareBatch) -> None:
        batch = prepare_batch(self._tapped)
        self._mtp.attend(batch.token_ids, self._hidden[: len(batch.token_ids)], *self._cached(batch))

    def propose(self, hidden: Tensor, shape: SampleShape, prepare_batch: PrepareBatch) -> tuple[Tensor, ...]:
        """The slots of rejected drafts are filled too, and written again before they are read."""
        mtp, ops, state, drafts = self._mtp, self._mtp.ops, self._state, self._config.drafts
        verified, entries = prepare_batch(state.table), state.entries(shape.entries)  # Before sampling moves rows on.
        outputs = self._sampler.sample(hidden, shape, self._config.forced_chance)
        drawn = outputs[0].view(shape.entries, shape.width)
        head_input, chained = mtp.forward(outputs[0], self._states(hidden, verified), *self._cached(verified))
        head_input = ops.take_last_drawn(head_input, drawn)
        if drafts > 1:
            chained = ops.take_last_drawn(chained, drawn)
        for place in range(drafts):
            logits = mtp.head.logits(head_input)
            candidates = self._sampler.draw(logits, self._unmasked, entries, shape.whole_vocabulary, place)[0]
            del logits  # Its memory serves the next forward pass.
            batch = ops.append_draft(candidates, state.table, entries, place, state.block_size)
            if place + 1 < drafts:
                head_input, chained = mtp.forward(batch.token_ids, chained, *self._cached(batch))
        return outputs

    def _states(self, hidden: Tensor, batch: Batch) -> Tensor:
        return hidden if isinstance(self._mtp, MtpHead) else self._mtp.states(len(batch.token_ids))

    def _cached(self, batch: Batch) -> tuple[Batch, Cache]:
        return batch.in_table(self._pool.layout.tables[-1]), self._pool.caches[-1]
