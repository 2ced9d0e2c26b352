"""The multi-token-prediction head of DeepSeek, GLM and openPangu: a layer that guesses the token after next."""

import torch
from torch import Tensor

from shardline.checkpoint.inventory import Part
from shardline.kernels.layouts import Batch, Cache
from shardline.models.sharding import split
from shardline.worker.layers import AttentionBlock, BlockEntry, Embedding, FeedForward, Head, Rank, Stream


class Draft:
    def __init__(
        self, rank: Rank, name: str, attention: AttentionBlock, mlp: FeedForward, embedding: Embedding, head: Head
    ) -> None:
        hidden = rank.spec.hidden
        self.attention, self.head = attention, head
        self._ops, self._mlp, self._embedding = rank.ops, mlp, embedding
        self._token_entry = BlockEntry(rank, f"{name}.enorm")
        self._hidden_norm = rank.norm(f"{name}.hnorm", hidden)
        # Ranks split the inputs, so the layer starts from parts of a sum as any other does.
        held = split(2 * hidden, rank.group.size)[rank.group.rank]
        join = Part(f"{name}.eh_proj.weight", (hidden, 2 * hidden), range(hidden), held)
        self._join = rank.weights.matrix([join], quantisable=False)
        self._held = [slice(max(held.start - first, 0), max(held.stop - first, 0)) for first in (0, hidden)]
        self._chains_normed = rank.spec.draft_chains_normed

    def forward(self, next_token_ids: Tensor, hidden: Tensor, batch: Batch, cache: Cache) -> tuple[Tensor, Tensor]:
        """`hidden` is the input of the model's head at each token, or what an earlier call chained.

        Returns the input of this one's head and the state to chain, both [tokens, hidden].
        """
        normed, summed = self.head.entry.complete(
            *self._mlp(*self._attend(next_token_ids, hidden, batch, cache), batch)
        )
        return normed, normed if self._chains_normed else summed

    def fill_cache(self, next_token_ids: Tensor, hidden: Tensor, batch: Batch, cache: Cache) -> None:
        """As much of `forward` as later tokens depend on."""
        self._attend(next_token_ids, hidden, batch, cache)

    def _attend(self, next_token_ids: Tensor, hidden: Tensor, batch: Batch, cache: Cache) -> Stream:
        # As vLLM, hide the token that follows position 0. No rank holds id -1, so it embeds as zeros.
        embedded = self._embedding(torch.where(batch.positions == 0, -1, next_token_ids))
        token = self._token_entry.complete(embedded, None)[0]
        state = self._ops.add_rms_norm(hidden, None, self._hidden_norm)[0]
        x = self._ops.linear(torch.cat([token[:, self._held[0]], state[:, self._held[1]]], 1), self._join)
        return self.attention(x, None, batch, cache)
