"""Multi-head and grouped-query attention."""

from dataclasses import dataclass
from itertools import accumulate

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.tensors import Linear, Plain, Tensors
from shardline.models.rope import RopeSpec, read_rope, rope_settings
from shardline.models.sharding import head_rows
from shardline.models.sublayer import Scope, StepSize, Sublayer, Values


@dataclass(frozen=True)
class Sinks:
    """Learned keys and values that every query attends to."""

    count: int
    keys: str
    values: str | None  # None if they are zeros.


@dataclass(frozen=True)
class Attention(Sublayer):
    """The fields that are strings name tensors or modules."""

    heads: int
    kv_heads: int
    head_dim: int  # Of queries and keys.
    value_dim: int
    rope: RopeSpec
    window: int | None = None  # A sliding window, which counts the token itself.
    scale: float | None = None  # Of the scores, if it is not 1 / sqrt(head_dim).
    qkv_bias: bool = False
    output_bias: bool = False
    q_norm: str | None = None
    k_norm: str | None = None
    norms_span_heads: bool = False  # The Q norm is over all query heads together, and the K norm likewise.
    v_norm: bool = False  # An RMSNorm without weights.
    k_eq_v: bool = False  # There is no `v_proj`: `k_proj`'s output serves.
    gated: bool = False  # In `q_proj`, each head's query is followed by the logits of a sigmoid gate on its output.
    fused_qkv: str | None = None  # One stored projection with all queries, then all keys, then all values.
    sinks: Sinks | None = None
    sink_logits: str | None = None  # One more score for each head, with no value.
    module: str = "self_attn"
    inputs: int | None = None  # Of the QKV projection, if not the hidden size.

    def tensors(self, scope: Scope) -> Tensors:
        scope, (heads, kv_heads) = scope.within(self.module), scope.shard.heads(self.heads, self.kv_heads)
        rows = {
            "q_proj": head_rows(self.heads, heads, self.head_dim * (1 + self.gated)),
            "k_proj": head_rows(self.kv_heads, kv_heads, self.head_dim),
            "v_proj": head_rows(self.kv_heads, kv_heads, self.value_dim),
        }
        if self.k_eq_v:
            del rows["v_proj"]
        qkv = scope._replace(hidden=self.inputs or scope.hidden).column_parallel(rows, self.qkv_bias)
        if self.fused_qkv:
            *firsts, total = accumulate((count for count, _ in rows.values()), initial=0)
            runs = (range(at + held.start, at + held.stop) for at, (_, held) in zip(firsts, rows.values(), strict=True))
            qkv = Linear([[scope.projection(self.fused_qkv, scope.hidden, total, run) for run in runs]])
        output = scope.row_parallel("o_proj", *head_rows(self.heads, heads, self.value_dim), self.output_bias)
        tensors: Tensors = {"qkv": qkv, "output": output}
        for role, name, projection in (("q_norm", self.q_norm, "q_proj"), ("k_norm", self.k_norm, "k_proj")):
            if name and self.norms_span_heads:
                sources = {f"{scope.prefix}{name}.weight": rows[projection]}
                tensors[role] = scope.norm(name)._replace(sources=sources, replicated=False)
            elif name:
                tensors[role] = scope.norm(name, self.head_dim)
        if self.sink_logits:
            tensors["sink_logits"] = Plain({scope.prefix + self.sink_logits: (self.heads, heads)}, float32=True)
        if sinks := self.sinks:
            tensors["sink_keys"] = scope.replicated(sinks.keys, sinks.count, self.kv_heads, self.head_dim)
            if sinks.values:
                tensors["sink_values"] = scope.replicated(sinks.values, sinks.count, self.kv_heads, self.value_dim)
        return tensors

    def cache(self, scope: Scope) -> Values:
        return Values(self._held(scope)[1] * (self.head_dim + self.value_dim))

    def cache_read(self, scope: Scope, context: float) -> Values:
        return super().cache_read(scope, min(context, self.window or context))

    def attention_flops(self, scope: Scope, prompt: int) -> float:
        unseen = max(0, prompt - (self.window or prompt))
        return (prompt**2 - unseen**2) * self._held(scope)[0] * (self.head_dim + self.value_dim)

    def scratch_bytes(self, scope: Scope, step: StepSize) -> int:
        heads, kv_heads = self._held(scope)
        values = heads * self.head_dim * (1 + 2 * self.gated) + (heads + kv_heads) * (self.head_dim + self.value_dim)
        values += self.norms_span_heads * 2 * kv_heads * self.head_dim  # They copy QKV before RoPE copies Q.
        return step.tokens * values * step.value_bytes

    def _held(self, scope: Scope) -> list[int]:
        return [len(held) for held in scope.shard.heads(self.heads, self.kv_heads)]


def read_heads(config: Fields) -> tuple[int, int]:
    heads = config.get("num_attention_heads", int)
    kv_heads = config.get("num_key_value_heads", int, heads)
    if heads % kv_heads:
        raise config.refuse("num_key_value_heads", f"it must divide num_attention_heads ({heads})")
    return heads, kv_heads


def read_window(config: Fields, layer: int, windowed: bool) -> int | None:
    """`windowed` is whether the layer has one if there is no `layer_types`."""
    if "layer_types" in config.values:
        windowed = config.marks("layer_types", layer, "sliding_attention", "full_attention")
    return config.get("sliding_window", int) if windowed else None


def read_attention(config: Fields, partial_rope: bool = False) -> Attention:
    """Llama's, without biases. A family replaces the fields in which it differs."""
    heads, kv_heads = read_heads(config)
    head_dim = config.get("head_dim", int, config.get("hidden_size", int) // heads)
    rope = read_rope(config, rope_settings(config), head_dim, partial=partial_rope)
    return Attention(heads, kv_heads, head_dim, head_dim, rope)
