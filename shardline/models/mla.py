"""Multi-head latent attention (MLA), and the indexer of DeepSeek sparse attention (DSA).

Ranks split the heads. Each holds the projections into the latents, the indexer, and the whole cache unless they split
that by position.
"""

from dataclasses import dataclass, replace

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.tensors import Linear, Tensors
from shardline.models.rope import RopeSpec, read_rope, rope_settings, yarn_head_scale
from shardline.models.sharding import head_rows
from shardline.models.sublayer import Scope, StepSize, Sublayer, Values

_INDEXER_EPS = 1e-6  # Its LayerNorm does not take `rms_norm_eps`.
_MOST_SCRATCH_BYTES = 2**29  # For a prompt's expanded keys and values, or for an indexer's scores.
MOST_UNGATHERED_TOKENS = 256  # With a split cache, a step with more prompt tokens may gather their keys.
SPLIT_TOKENS_AT_ONCE = 512  # With a split cache, the tokens whose queries ranks exchange in one collective.


@dataclass(frozen=True)
class Indexer:
    heads: int
    head_dim: int
    interleaved: bool  # Its RoPE, which has the attention's angles.


@dataclass(frozen=True)
class Mla(Sublayer):
    heads: int
    q_rank: int  # 0 if queries are projected straight from the hidden state.
    kv_rank: int
    nope_dim: int  # The leading dimensions of a query or key, which RoPE leaves alone.
    value_dim: int
    rope: RopeSpec
    scale: float  # Of the scores.
    top_k: int = 0  # The keys that a query attends to. 0 for all.
    indexer: Indexer | None = None  # A sparse layer without one reuses the top-k of the last layer that has one.
    module: str = "self_attn"

    @property
    def head_dim(self) -> int:
        return self.nope_dim + self.rope.dim

    @property
    def row_width(self) -> int:
        """Of a token's row in the cache: the latent, then the rotated key."""
        return self.kv_rank + self.rope.dim

    @property
    def index_dim(self) -> int:
        return self.indexer.head_dim if self.indexer else 0

    def tensors(self, scope: Scope) -> Tensors:
        """Projections that read the same input are one matmul: `down` of the hidden state, `q_up` of the Q latent."""
        scope, hidden, heads = scope.within(self.module), scope.hidden, scope.shard.heads(self.heads)[0]
        queries = head_rows(self.heads, heads, self.head_dim)
        down = [scope.projection("q_proj", hidden, *queries)]
        tensors: Tensors = {}
        if self.q_rank:
            down = [scope.projection("q_a_proj", hidden, self.q_rank)]
            q_up = [scope.projection("q_b_proj", self.q_rank, *queries)]
            if indexer := self.indexer:
                down.append(scope.projection("indexer.wk", hidden, indexer.head_dim))
                q_up.append(scope.projection("indexer.wq_b", self.q_rank, indexer.heads * indexer.head_dim))
                head_weights = scope.projection("indexer.weights_proj", hidden, indexer.heads)
                tensors["index_weights"] = Linear([[head_weights]], quantisable=False)
                tensors["index_norm"] = scope.norm("indexer.k_norm", indexer.head_dim)._replace(norm_eps=_INDEXER_EPS)
                tensors["index_bias"] = scope.replicated("indexer.k_norm.bias", indexer.head_dim)
            tensors |= {"q_norm": scope.norm("q_a_layernorm", self.q_rank), "q_up": Linear([q_up])}
        down.append(scope.projection("kv_a_proj_with_mqa", hidden, self.row_width))  # Last: it ends inside a block.
        kv_up = scope.projection(
            "kv_b_proj", self.kv_rank, *head_rows(self.heads, heads, self.nope_dim + self.value_dim)
        )
        return tensors | {
            "down": Linear([down], padded=True),
            "kv_norm": scope.norm("kv_a_layernorm", self.kv_rank),
            "kv_up": Linear([[kv_up]], quantisable=False, dequantised=True),
            "output": scope.row_parallel("o_proj", *head_rows(self.heads, heads, self.value_dim)),
        }

    def cache(self, scope: Scope) -> Values:
        return Values(self.row_width, self.index_dim)

    def cache_read(self, scope: Scope, context: float) -> Values:
        rows, parts = min(context, self.top_k or context), scope.shard.cache_ranks
        return Values(rows * self.row_width / parts, context * self.index_dim / parts)

    def attention_flops(self, scope: Scope, prompt: int) -> float:
        heads, skipped = len(scope.shard.heads(self.heads)[0]), max(0, prompt - (self.top_k or prompt))
        indexing = prompt**2 * self.indexer.heads * self.index_dim if self.indexer else 0
        return (prompt**2 - skipped**2) * heads * (self.head_dim + self.value_dim) + indexing

    def scratch_bytes(self, scope: Scope, step: StepSize) -> int:
        heads, tokens = len(scope.shard.heads(self.heads)[0]), step.tokens
        # In the absorbed form, a head also has its absorbed query and its weighted sum of latents.
        values = self.q_rank + self.row_width + heads * (self.head_dim + self.value_dim + self.row_width + self.kv_rank)
        extra = 0
        if self.indexer:
            values += 2 * self.indexer.heads * self.index_dim
            extra = 4 * tokens * step.context
        elif step.eager and not self.top_k:
            extra = (tokens + step.context) * heads * (self.nope_dim + self.value_dim) * step.value_bytes
        own = tokens * (values * step.value_bytes + 4 * self.top_k) + min(_MOST_SCRATCH_BYTES, extra)
        if (parts := scope.shard.cache_ranks) == 1:
            return own
        # All the ranks' queries and results, or a prompt's whole context, as they arrive and as kernels take them.
        queries = min(tokens, SPLIT_TOKENS_AT_ONCE) * parts * heads * (2 * self.row_width + 3 * self.kv_rank)
        keys = 2 * (tokens + step.context) * self.row_width * step.eager
        return own + (queries + keys) * step.value_bytes


def read_mla(config: Fields) -> Mla:
    config.refuse_biases()
    nope_dim, rope_dim = config.get("qk_nope_head_dim", int), config.get("qk_rope_head_dim", int)
    settings = rope_settings(config)
    if settings.values.get("rope_type") == "proportional":
        raise settings.refuse("rope_type", "that is not supported with MLA")
    return Mla(
        heads=config.get("num_attention_heads", int),
        q_rank=config.count("q_lora_rank", 0),
        kv_rank=config.get("kv_lora_rank", int),
        nope_dim=nope_dim,
        value_dim=config.get("v_head_dim", int),
        rope=read_rope(config, settings, rope_dim, interleaved=config.get("rope_interleave", bool, True)),
        scale=(nope_dim + rope_dim) ** -0.5 * yarn_head_scale(settings) ** 2,
    )


def read_sparse_mla(config: Fields, layer: int, interleaved_indexer: bool) -> Mla:
    config.require(rope_interleave=True, indexer_rope_interleave=interleaved_indexer)  # transformers has no others.
    mla = read_mla(config)
    indexer = Indexer(config.get("index_n_heads", int), config.get("index_head_dim", int), interleaved_indexer)
    if indexer.head_dim < mla.rope.dim:
        raise config.refuse("index_head_dim", f"it must be at least qk_rope_head_dim ({mla.rope.dim})")
    q_rank, top_k = config.get("q_lora_rank", int), config.get("index_topk", int)
    return replace(mla, q_rank=q_rank, top_k=top_k, indexer=indexer if _has_indexer(config, layer) else None)


def _has_indexer(config: Fields, layer: int) -> bool:
    if layer >= config.layers:  # An MTP head.
        return True
    key = config.spelling("indexer_types", "index_topk_pattern")
    if key in config.values:
        found = config.marks(key, layer, *(("F", "S") if isinstance(config.values[key], str) else ("full", "shared")))
    else:
        key = "index_skip_topk_offset"
        found = max(layer - config.count(key, 2) + 1, 0) % (config.count("index_topk_freq", 1) or 1) == 0
    if not (layer or found):
        raise config.refuse(key, "the first layer has no earlier one to share with, so it needs an indexer")
    return found
