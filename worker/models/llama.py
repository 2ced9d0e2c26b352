"""Llama 3, and the two that differ from it by a flag: Qwen2 (QKV biases) and Qwen3 (Q and K norms)."""

from torch import Tensor

from shardline.kernels.layouts import Batch, KVCache, Rope
from shardline.worker.layers import Attention, Embedding, GatedMLP, Head, Rank


class Llama:
    def __init__(self, rank: Rank, rope: Rope) -> None:
        spec = rank.spec
        self.embedding = Embedding(rank, "model.embed_tokens")
        self.attentions: list[Attention] = []
        self.mlps: list[GatedMLP] = []
        for index in range(spec.layers):
            layer = f"model.layers.{index}"
            self.attentions.append(Attention(rank, f"{layer}.self_attn", f"{layer}.input_layernorm", rope))
            self.mlps.append(GatedMLP(rank, f"{layer}.mlp", f"{layer}.post_attention_layernorm"))
            rank.weights.skip(f"{layer}.self_attn.rotary_emb.inv_freq")
        self.head = Head(rank, "lm_head", "model.norm", tied=self.embedding if spec.tied_embeddings else None)

    def forward(self, x: Tensor, batch: Batch, caches: list[KVCache]) -> Tensor:
        """From embeddings to the head's inputs, both [tokens, hidden]."""
        residual = None
        for attention, mlp, cache in zip(self.attentions, self.mlps, caches, strict=True):
            x, residual = attention(x, residual, batch, cache)
            x, residual = mlp(x, residual)
        return self.head.normalise(x, residual)
