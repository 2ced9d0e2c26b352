"""Drafting with DFlash: a row's last token and a run of mask tokens go through the draft model together.

Every pass of the target also caches its tokens for the draft model. The block's own keys and values lie in the slots
after those, until the target has computed these positions and they are overwritten.
"""

import torch
from torch import Tensor

from shardline.config.speculation import Speculation
from shardline.kernels.layouts import Batch, Cache
from shardline.worker.layers.cache_pool import CachePool
from shardline.worker.layers.draft import DFlash
from shardline.worker.speculation import Drafter, PrepareBatch
from shardline.worker.step.row_state import RowState
from shardline.worker.step.sampler import Sampler, SampleShape


class DFlashDrafter(Drafter):
    def __init__(self, model: DFlash, config: Speculation, state: RowState, sampler: Sampler, pool: CachePool) -> None:
        self._model, self._config, self._state, self._sampler, self._pool = model, config, state, sampler, pool
        self.needs_all_tokens = model.taps.reads_output
        # When drafts are drawn, no grammar mask is known yet for their positions.
        self._unmasked = state.table._replace(constrained=torch.zeros_like(state.table.constrained))

    def tap(self, hidden: Tensor, batch: Batch) -> None:
        self._model.cache_context(*self._cached(batch))

    def propose(self, hidden: Tensor, shape: SampleShape, prepare_batch: PrepareBatch) -> tuple[Tensor, ...]:
        model, ops, table, entries = self._model, self._model.ops, self._state.table, self._state.entries(shape.entries)
        outputs = self._sampler.sample(hidden, shape, self._config.forced_chance)
        assert model.spec.mask_token is not None
        # With masks for drafts, a block is laid out just as a pass that verifies them.
        block_ends = ops.mask_drafts(table, entries, shape.width, model.spec.mask_token)
        batches, caches = self._cached(
            ops.prepare_verification(table, entries, shape.width, self._state.block_size, True)
        )
        logits = model.head.logits(model.forward(batches, block_ends, caches))
        # A mask predicts the token at its own position, so the block's first draw is the row's last token again.
        candidates = self._sampler.draw(logits, self._unmasked, entries, shape.whole_vocabulary, -1)[0]
        ops.unmask_drafts(candidates, table, entries)
        return outputs

    def _cached(self, batch: Batch) -> tuple[list[Batch], list[Cache]]:
        own = slice(-len(self._model.attentions), None)
        return [batch.in_table(table) for table in self._pool.layout.tables[own]], self._pool.caches[own]
