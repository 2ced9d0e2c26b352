"""Llama 3, and the two that differ from it by a flag: Qwen2 (QKV biases) and Qwen3 (Q and K norms)."""

from collections.abc import Callable

from torch import Tensor

from shardline.kernels.layouts import Batch, KVCache, Rope
from shardline.worker.layers import Attention, Embedding, GatedMLP, Head, Rank

FeedForward = Callable[[Tensor, Tensor | None, Batch], tuple[Tensor, Tensor]]


class Llama:
    expert_usage: Tensor | None = None  # Router.usage, which all layers share.

    def __init__(self, rank: Rank, rope: Rope) -> None:
        spec = rank.spec
        self.embedding = Embedding(rank, "model.embed_tokens")
        self.attentions: list[Attention] = []
        self.mlps: list[FeedForward] = []
        for index in range(spec.layers):
            layer = f"model.layers.{index}"
            self.attentions.append(Attention(rank, f"{layer}.self_attn", f"{layer}.input_layernorm", rope))
            self.mlps.append(self._feed_forward(rank, index, f"{layer}.mlp", f"{layer}.post_attention_layernorm"))
            rank.weights.inventory.skip(f"{layer}.self_attn.rotary_emb.inv_freq")
        for index in range(spec.layers, spec.layers + spec.draft_layers):
            rank.weights.inventory.skip_module(f"model.layers.{index}")
        self.head = Head(rank, "lm_head", "model.norm", tied=self.embedding if spec.tied_embeddings else None)

    def forward(self, x: Tensor, batch: Batch, caches: list[KVCache]) -> Tensor:
        """From embeddings to the head's inputs, both [tokens, hidden]."""
        residual = None
        for attention, mlp, cache in zip(self.attentions, self.mlps, caches, strict=True):
            x, residual = attention(x, residual, batch, cache)
            x, residual = mlp(x, residual, batch)
        return self.head.normalise(x, residual)

    def _feed_forward(self, rank: Rank, index: int, name: str, norm: str) -> FeedForward:
        return GatedMLP(rank, name, norm)
