"""Llama 3, and the two that differ from it by a flag: Qwen2 (QKV biases) and Qwen3 (Q and K norms)."""

from functools import partial

from torch import Tensor

from shardline.errors import ConfigError
from shardline.kernels.layouts import Batch, Cache, Matrix, Rope
from shardline.speculation import NGRAM_EXAMPLE
from shardline.worker.layers import Attention, AttentionBlock, BlockEntry, Embedding, FeedForward, GatedMLP, Head, Rank
from shardline.worker.models.draft import Draft


class Llama:
    expert_usage: Tensor | None = None  # Router.usage, which all layers share.

    def __init__(self, rank: Rank, rope: Rope) -> None:
        spec = rank.spec
        self.embedding = Embedding(rank, "model.embed_tokens")
        self.attentions: list[AttentionBlock] = []
        self.mlps: list[FeedForward] = []
        for index in range(spec.layers):
            attention, mlp = self._layer(rank, index, rope, after=_layer_name(index - 1) if index else None)
            self.attentions.append(attention)
            self.mlps.append(mlp)
        self._feed_forwards: list[FeedForward] = [*self.mlps[:-1], partial(_on_wanted_tokens, self.mlps[-1])]
        entry = self._entry_after(rank, _layer_name(spec.layers - 1), "model.norm")
        self.head = Head(rank, "lm_head", entry, Matrix(self.embedding.weight) if spec.tied_embeddings else None)
        self.draft = self._draft(rank, rope) if rank.drafts else None
        for index in range(spec.layers + rank.drafts, spec.layers + spec.draft_layers):
            rank.weights.inventory.skip_module(_layer_name(index))

    def forward(self, x: Tensor, batch: Batch, caches: list[Cache]) -> Tensor:
        """From embeddings to the head's inputs, both [tokens, hidden]."""
        residual = None
        for attention, mlp, cache in zip(self.attentions, self._feed_forwards, caches, strict=True):
            x, residual = attention(x, residual, batch, cache)
            x, residual = mlp(x, residual, batch)
        return self.head.normalise(x, residual)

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


def _on_wanted_tokens(mlp: FeedForward, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
    """No later token depends on the last block, so it can skip all of a prompt but its end."""
    if batch.wanted is not None and residual is not None:
        # The slots first: kernels read them early, which is safe only with a plain launch in between.
        slots, x, residual = (each.index_select(0, batch.wanted) for each in (batch.slots, x, residual))
        batch = batch._replace(slots=slots)
    return mlp(x, residual, batch)


def _layer_name(index: int) -> str:
    return f"model.layers.{index}"
