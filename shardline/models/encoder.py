"""BERT's kind of encoder: learned positions, bidirectional attention, a LayerNorm after each sublayer, and no cache."""

from dataclasses import dataclass

from shardline.checkpoint.tensors import Plain, Tensors
from shardline.models.attention import Attention
from shardline.models.mlp import Mlp
from shardline.models.sharding import head_rows
from shardline.models.sublayer import Scope, StepSize, Values


@dataclass(frozen=True)
class EncoderAttention(Attention):
    def tensors(self, scope: Scope) -> Tensors:
        scope = scope.within("attention")
        rows = head_rows(self.heads, scope.shard.heads(self.heads, self.heads)[0], self.head_dim)
        qkv = scope.column_parallel({f"self.{name}": rows for name in ("query", "key", "value")}, bias=True)
        output = scope.row_parallel("output.dense", *rows, bias=True)
        return {"first": qkv, "second": output, **_layer_norm(scope.within("output"))}

    def cache(self, scope: Scope) -> Values:
        return Values()

    def attention_flops(self, scope: Scope, prompt: int) -> float:
        return 2 * super().attention_flops(scope, prompt)


@dataclass(frozen=True)
class EncoderMlp(Mlp):
    """GELU, with no gate."""

    def tensors(self, scope: Scope) -> Tensors:
        rows = (self.width, scope.shard.width(self.width))
        up = scope.column_parallel({"intermediate.dense": rows}, bias=True)
        down = scope.row_parallel("output.dense", *rows, bias=True)
        return {"first": up, "second": down, **_layer_norm(scope.within("output"))}

    def scratch_bytes(self, scope: Scope, step: StepSize) -> int:
        return 2 * step.tokens * len(scope.shard.width(self.width)) * step.value_bytes


@dataclass(frozen=True)
class Encoder:
    """What lies outside the layers. Every rank holds all of it."""

    module: str  # Holds the embeddings and the layers, in a checkpoint that has a head.
    positions: int
    token_types: int
    norm_eps: float
    # RoBERTa's: this token has the position of the same number, and the others count on from there.
    pad_id: int | None
    head: tuple[str, str]  # A cross-encoder's score is the second of these on the tanh of the first.

    @property
    def max_context(self) -> int:
        return self.positions - (0 if self.pad_id is None else self.pad_id + 1)

    def body(self, root: Scope) -> Scope:
        return root if root.first_stored("embeddings.word_embeddings.weight") else root.within(self.module)

    def tensors(self, root: Scope, scores: bool) -> Tensors:
        scope, hidden = self.body(root).within("embeddings"), root.hidden
        tables = {"word": root.vocab, "position": self.positions, "token_type": self.token_types}
        tensors: Tensors = {
            name: scope.replicated(f"{name}_embeddings.weight", rows, hidden, dummy_deviation=1)
            for name, rows in tables.items()
        }
        for role, name, rows in zip(("dense", "classifier"), self.head, (hidden, 1), strict=True) if scores else ():
            tensors[role] = _float32(root.replicated(f"{name}.weight", rows, hidden))
            tensors[f"{role}_bias"] = _float32(root.replicated(f"{name}.bias", rows))
        return tensors | _layer_norm(scope)


def _layer_norm(scope: Scope) -> Tensors:
    """The first BERT checkpoints have TensorFlow's names."""
    scope = scope.within("LayerNorm")
    weight, bias = ("gamma", "beta") if scope.first_stored("gamma") else ("weight", "bias")
    norm = scope.replicated(weight, scope.hidden, dummy_deviation=0)._replace(norm_eps=scope.norm_eps)
    return {"norm": norm, "norm_bias": scope.replicated(bias, scope.hidden)}


def _float32(plain: Plain) -> Plain:
    return plain._replace(float32=True)
