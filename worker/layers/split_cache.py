"""Decode context parallelism (DCP): MLA over a cache that some ranks split by position.

Of each block, the first of n ranks holds offsets 0, n, 2n and so on, so the scheduler's blocks only get smaller.

Either side of attention can travel. For most tokens the queries do: each rank attends to its own keys with all the
ranks' heads, and returns each result to the head's rank. For long prompt chunks the keys do, and the usual ops run on a
whole copy.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.layouts import Batch, Entries, Indexer, MlaCache, MlaWeights, Prompts, Rope
from shardline.kernels.mla import IndexerShape, MlaShape
from shardline.kernels.ops import Ops
from shardline.models.mla import MOST_UNGATHERED_TOKENS, SPLIT_TOKENS_AT_ONCE, Mla
from shardline.models.sharding import Shard, cache_offsets
from shardline.worker.collectives.subgroup import Subgroup
from shardline.worker.layers.mla_lora import KvUpLora

_LSE_COLUMNS = 16  # Beside each latent. Rows stay aligned.


class _Gathered(NamedTuple):
    """A step's prompts, in a cache of their own."""

    first_token: int
    blocks: Tensor  # The pool's block for each of that cache's.
    batch: Batch


class _Step(NamedTuple):
    written: Batch  # With the slots of this rank's pages, or -1.
    runs: list[tuple[slice, Batch]]  # Of the tokens whose queries travel, with an entry for each.
    gathered: _Gathered | None

    @property
    def sent_tokens(self) -> int:
        return self.runs[-1][0].stop if self.runs else 0


class SplitCache:
    """One for all of a rank's layers."""

    def __init__(self, ops: Ops, group: Subgroup, shard: Shard) -> None:
        self._ops, self._group, self._shard = ops, group, shard
        self._parts, self._part = shard.cache_ranks, shard.rank % shard.cache_ranks
        self._source: Tensor | None = None

    def page_rows(self, block_size: int) -> int:
        self._block_size = block_size
        return len(cache_offsets(self._shard.rank, self._parts, block_size))

    def begin(self, batch: Batch, spec: Mla, may_gather: bool = True) -> None:
        """Call it first in each layer: under PDL, kernels read their batch before the previous kernel ends."""
        if batch.slots is self._source:
            return
        size, parts, part, rows = self._block_size, self._parts, self._part, self.page_rows(self._block_size)
        live, offsets, lengths = batch.slots >= 0, batch.slots % size, batch.positions + 1
        slots = torch.where(live & (offsets % parts == part), batch.slots // size * rows + offsets // parts, -1)
        seen = (lengths // size * rows + (lengths % size + (parts - 1 - part)) // parts) * live
        tokens = torch.arange(len(slots) + 1, dtype=torch.int32, device=slots.device)
        owners = torch.searchsorted(batch.entries.starts[1:].clone(), tokens[:-1], right=True)
        table_rows = batch.entries.rows[owners.clamp_(max=len(batch.entries.rows) - 1)]
        gathered, runs = self._gather_prompts(batch, spec) if may_gather else None, []
        sent = gathered.first_token if gathered else len(slots)
        for first in range(0, sent, SPLIT_TOKENS_AT_ONCE):
            run = slice(first, min(sent, first + SPLIT_TOKENS_AT_ONCE))
            entries = Entries(table_rows[run], tokens[: run.stop - first + 1])
            singly = batch._replace(entries=entries, prompts=None, most_entries=SPLIT_TOKENS_AT_ONCE)
            runs.append((run, _seeing(singly, seen[run])))
        self._source, self._step = batch.slots, _Step(batch._replace(slots=slots), runs, gathered)

    def choose(
        self, q: Tensor, key: Tensor, weights: Tensor, cache: MlaCache, indexer: Indexer, rope: Rope
    ) -> tuple[Tensor, list[Tensor]]:
        """As `dsa_topk`, but a token whose query travels gets only this rank's slots, and then -1.

        Also returns the number of those, for each run of tokens.
        """
        ops, step, chosen, counts = self._ops, self._step, [], []
        shape = IndexerShape.of(q, key, weights, step.written, cache, indexer)
        rotated = ops.dsa_index(shape, q, key, step.written, cache, indexer, rope)
        for run, batch in step.runs:
            slots, scores = ops.dsa_candidates(shape, rotated[run], weights[run], batch, cache)
            kept, count = ops.dsa_keep(shape, self._group.gather_parts(scores), self._part, slots)
            chosen.append(kept)
            counts.append(count)
        if step.gathered:
            first, blocks, batch = step.gathered
            whole = cache._replace(index_keys=self._gather_pages(cache.index_keys, blocks))
            chosen.append(ops.dsa_topk(q[first:], key[first:], weights[first:], batch, whole, indexer, rope))
        return _joined(chosen), counts

    def attend(
        self, q: Tensor, kv: Tensor, cache: MlaCache, latent: MlaWeights, rope: Rope, heads: int, chosen: Tensor | None,
        counts: list[Tensor] | None, lora: KvUpLora | None = None,
    ) -> Tensor:  # fmt: skip
        """As `mla_attention`. `heads` are the model's. `chosen` and `counts` are from `choose`.

        With `lora`, the step must have begun without `may_gather`.
        """
        ops, step, outputs, mixed = self._ops, self._step, [], []
        shape = MlaShape.of(q, kv, step.written, cache, latent)
        absorbed, rotated = ops.mla_absorb(shape, q, kv, step.written, cache, latent, rope, step.sent_tokens)
        if lora:
            absorbed = lora.adapt_queries(absorbed, q)
        for index, (run, batch) in enumerate(step.runs):
            slots = None if chosen is None else chosen[run]
            if slots is not None:
                batch = _seeing(batch, counts[index] if counts else (slots >= 0).sum(1, dtype=torch.int32))
            queries = self._gather_queries(absorbed[run], rotated[run], -(-heads // self._shard.ranks))
            results = ops.mla_attend_part(shape, *queries, batch, cache, latent.scale, slots)
            output, latents = ops.mla_join_parts(shape, *self._return_results(*results, len(latent.up)), latent)
            outputs.append(output)
            if lora:  # Otherwise they are freed with each run.
                mixed.append(latents)
        if lora:
            return lora.adapt_outputs(_joined(outputs), _joined(mixed))
        if step.gathered:
            first, blocks, batch = step.gathered
            whole = cache._replace(rows=self._gather_pages(cache.rows, blocks))
            slots = None if chosen is None else chosen[first:]
            outputs.append(ops.mla_attention(q[first:], kv[first:], batch, whole, latent, rope, slots))
        return _joined(outputs)

    def _gather_queries(self, absorbed: Tensor, rotated: Tensor, most_heads: int) -> tuple[Tensor, Tensor]:
        """All the ranks' heads. A rank that has fewer adds one of zeros."""
        own, rank = torch.cat([absorbed, rotated], 2), absorbed.shape[2]
        if own.shape[1] < most_heads:
            own = F.pad(own, (0, 0, 0, 1))
        heads = self._group.gather_parts(own).transpose(0, 1)
        return heads[..., :rank].contiguous().flatten(1, 2), heads[..., rank:].contiguous().flatten(1, 2)

    def _return_results(self, mixed: Tensor, lse: Tensor, own_heads: int) -> tuple[Tensor, Tensor]:
        """One all-to-all carries the latents and their LSEs."""
        tokens, heads, rank = mixed.shape
        packed = mixed.new_empty(self._parts, tokens, heads // self._parts, rank + -rank % 2 + _LSE_COLUMNS)
        for target, source in ((packed[..., :rank], mixed), (packed.view(torch.float32)[..., -4], lse)):
            target.copy_(torch.unflatten(source, 1, (self._parts, -1)).transpose(0, 1))
        arrived = self._group.swap_parts(packed)[:, :, :own_heads]
        return arrived[..., :rank], arrived.view(torch.float32)[..., -4]

    def _gather_prompts(self, batch: Batch, spec: Mla) -> _Gathered | None:
        """None if their keys are more bytes than their queries, or than the scratch memory that warm-up measured."""
        if (prompts := batch.prompts) is None:
            return None
        size, (first_entry, first_token, keys) = self._block_size, prompts
        tokens, most_keys = len(batch.slots) - first_token, len(batch.slots) + batch.blocks.shape[1] * size
        heads = spec.heads * self._parts // self._shard.ranks
        is_largest = keys > most_keys - size  # Warm-up's step, which must take the scratch memory whatever that costs.
        if tokens <= MOST_UNGATHERED_TOKENS or keys > most_keys or (keys > tokens * heads and not is_largest):
            return None
        # Copies, so that kernels see the same alignment at any offset.
        contexts, starts = batch.context_lens[first_entry:].clone(), batch.entries.starts[first_entry:] - first_token
        positions, rows = batch.positions[first_token:].clone(), batch.entries.rows[first_entry:]
        width, last = batch.blocks.shape[1], len(contexts) - 1

        def count(length: int) -> Tensor:
            return torch.arange(length, dtype=torch.int32, device=rows.device)

        lengths = (contexts.clamp(0, width * size) + size - 1) // size  # While kernels compile, a batch is undefined.
        ends, pages = lengths.cumsum(0, dtype=torch.int32), count(keys // size + len(contexts))
        firsts, owners = ends - lengths, torch.searchsorted(ends, pages, right=True).clamp_(max=last)
        blocks = batch.blocks[rows[owners], (pages - firsts[owners]).clamp_(0, width - 1)] * (pages < ends[-1])
        owners = torch.searchsorted(starts[1:].clone(), count(tokens), right=True).clamp_(max=last)
        whole = batch._replace(
            positions=positions,
            slots=torch.where(batch.slots[first_token:] >= 0, firsts[owners] * size + positions, -1),
            context_lens=contexts,
            entries=Entries(count(len(contexts)), starts),
            blocks=firsts[:, None] + count(width),
            prompts=Prompts(0, 0, keys),
            most_entries=len(batch.blocks),
        )
        return _Gathered(first_token, blocks, whole)

    def _gather_pages(self, pages: Tensor, blocks: Tensor) -> Tensor:
        own = pages.view(torch.uint8).index_select(0, blocks)
        if own.shape[1] * self._parts < self._block_size:
            own = F.pad(own, (0, 0, 0, 1))
        whole = self._group.gather_parts(own).permute(1, 2, 0, 3).flatten(1, 2)
        return whole[:, : self._block_size].contiguous().view(pages.dtype)


def _seeing(batch: Batch, keys: Tensor) -> Batch:
    """Each token sees so many keys. Kernels skip one whose slot is -1, and read no other slot's value."""
    last = keys - 1
    return batch._replace(positions=last, slots=last, context_lens=keys)


def _joined(runs: list[Tensor]) -> Tensor:
    return torch.cat(runs) if runs[1:] else runs[0]
