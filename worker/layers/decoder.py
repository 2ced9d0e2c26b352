"""Llama 3, and the two that differ from it by a flag: Qwen2 (QKV biases) and Qwen3 (Q and K norms)."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from shardline.checkpoint.tied_head import EMBEDDING, HEAD
from shardline.errors import ConfigError
from shardline.kernels.formats import DenseMatrix
from shardline.kernels.layouts import Batch, Cache, Rope
from shardline.speculation import NGRAM_EXAMPLE
from shardline.worker.layers import Attention, AttentionBlock, BlockEntry, Embedding, FeedForward, GatedMLP, Head, Rank
from shardline.worker.layers.mtp import Draft


class Llama:
    expert_usage: Tensor | None = None  # Router.usage, which all layers share.

    def __init__(self, rank: Rank, rope: Rope) -> None:
        spec, inventory = rank.spec, rank.weights.inventory
        tied = spec.tied_embeddings and inventory.tie_head(rank.shard.vocab)
        only_head = tied and inventory.first_present(EMBEDDING, HEAD) == HEAD
        self.embedding = Embedding(rank, "lm_head" if only_head else "model.embed_tokens")
        inventory.skip("model.rotary_emb.inv_freq")
        self.attentions: list[AttentionBlock] = []
        self.mlps: list[FeedForward] = []
        for index in range(spec.layers):
            attention, mlp = self._layer(rank, index, rope, after=_layer_name(index - 1) if index else None)
            self.attentions.append(attention)
            self.mlps.append(mlp)
        entry = self._entry_after(rank, _layer_name(spec.layers - 1), "model.norm")
        self.head = Head(rank, "lm_head", entry, DenseMatrix(self.embedding.weight) if tied else None)
        self.draft = self._draft(rank, rope) if rank.drafts else None
        for index in range(spec.layers + rank.drafts, spec.layers + spec.draft_layers):
            layer = _layer_name(index)
            # Otherwise it is an ordinary layer that `num_hidden_layers` leaves out.
            if f"{layer}.enorm.weight" in inventory.stored or f"{layer}.input_layernorm.weight" not in inventory.stored:
                inventory.skip_module(layer)

    def forward(self, x: Tensor, batch: Batch, caches: list[Cache]) -> Tensor:
        """From embeddings, which it may overwrite, to the head's inputs: for all tokens, or the batch's `wanted`."""
        residual = None
        for layer, (attended, fed) in enumerate(self._batches(batch)):
            x, residual = self.attentions[layer](x, residual, attended, caches[layer])
            x, residual = self.mlps[layer](x, residual, fed)
        return self.head.normalise(x, residual)

    def _batches(self, batch: Batch) -> Iterator[tuple[Batch, Batch]]:
        """For each layer's two blocks. Later tokens need only the last layer's cache, so it can drop the unwanted."""
        whole = batch._replace(logits_indices=None)
        yield from [(whole, whole)] * (len(self.mlps) - 1)
        # Kernels read the slots early. That is safe here, since `keep_wanted` makes plain launches in between.
        yield (
            batch,
            whole if batch.logits_indices is None else whole._replace(slots=_wanted_slots(batch, batch.logits_indices)),
        )

    def _layer(self, rank: Rank, index: int, rope: Rope, after: str | None) -> tuple[AttentionBlock, FeedForward]:
        layer = _layer_name(index)
        rank.weights.inventory.skip(f"{layer}.self_attn.rotary_emb.inv_freq")
        entry = self._entry_after(rank, after, f"{layer}.input_layernorm")
        attention = self._attention(rank, index, f"{layer}.self_attn", entry, rope)
        return attention, self._feed_forward(rank, index, f"{layer}.mlp", self._feed_forward_entry(rank, layer))

    def _draft(self, rank: Rank, rope: Rope) -> Draft:
        layer, stored = _layer_name(rank.spec.layers), rank.weights.inventory.stored
        if not rank.spec.draft_layers or (stored and f"{layer}.eh_proj.weight" not in stored):
            raise ConfigError(
                f"This checkpoint has no multi-token-prediction head (no tensor {layer}.eh_proj.weight). "
                f"N-gram lookup works with any model: {NGRAM_EXAMPLE}"
            )
        tokens, logits = f"{layer}.embed_tokens", f"{layer}.shared_head.head"
        embedding = Embedding(rank, tokens) if f"{tokens}.weight" in stored else self.embedding
        entry = self._entry_after(rank, layer, f"{layer}.shared_head.norm")
        head = Head(rank, logits, entry, None if f"{logits}.weight" in stored else self.head.matrix)
        return Draft(rank, layer, *self._layer(rank, rank.spec.layers, rope, after=None), embedding, head)

    def _attention(self, rank: Rank, index: int, name: str, entry: BlockEntry, rope: Rope) -> AttentionBlock:
        return Attention(rank, name, entry, rope)

    def _feed_forward(self, rank: Rank, index: int, name: str, entry: BlockEntry) -> FeedForward:
        return GatedMLP(rank, name, entry)

    def _entry_after(self, rank: Rank, layer: str | None, norm: str) -> BlockEntry:
        """Of the block that follows `layer`, or the embedding."""
        return BlockEntry(rank, norm)

    def _feed_forward_entry(self, rank: Rank, layer: str) -> BlockEntry:
        return BlockEntry(rank, f"{layer}.post_attention_layernorm")


def _wanted_slots(batch: Batch, wanted: Tensor) -> Tensor:
    """Padding gets none, so that it chooses no experts."""
    contexts = F.pad(batch.context_lens, (0, len(wanted) - len(batch.context_lens)))
    return batch.slots.index_select(0, wanted).masked_fill_(contexts == 0, -1)


def _layer_name(index: int) -> str:
    return f"model.layers.{index}"
