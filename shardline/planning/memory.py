"""Where each rank's memory goes. worker/memory.py measures what this predicts."""

from dataclasses import dataclass, field
from functools import cached_property

from shardline.defaults import MOST_GRAPHED_FILTERS, choose_dtype, default_step_tokens, largest_graph_tokens
from shardline.models.sharding import Shard, plan_shards
from shardline.models.spec import ARCHITECTURES, DTYPE_BYTES, ModelSpec
from shardline.planning.cards import GIB, Card
from shardline.planning.weights import Unconverted, weight_bytes
from shardline.settings import Settings

GRAPH_BYTES = GIB // 4  # The driver's own copies of the graphs, and library kernels that load on first use.
SCRATCH_SLACK = 1.1  # For the gaps between the tensors of an eager step.
CONTEXT_BYTES = GIB // 2  # Taken before a worker looks, so it counts only against what is free.
_LIBRARY_BYTES = GIB // 4  # Loaded kernels, cuBLAS's workspace and the allocator's rounding.
_COLLECTIVE_BYTES = GIB // 2  # NCCL's buffers and ours. An estimate.
_LATENT_SCRATCH_BYTES = GIB // 2  # The most for a prompt's expanded keys and values, or for an indexer's scores.
_MOST_SLOTS = 2**31 - 1


@dataclass(frozen=True)
class RankMemory:
    """In bytes. The KV cache gets what is left of the allowance."""

    allowance: int
    weights: int
    tables: int  # Each request's row, and the rotary angles.
    working: int  # Scratch, graphs and libraries: the only part that is estimated.
    kv_per_token: int

    @property
    def left(self) -> int:
        return self.allowance - self.weights - self.tables - self.working


@dataclass(frozen=True)
class Layout:
    """One replica of a model, on cards of one kind."""

    settings: Settings
    spec: ModelSpec
    card: Card
    unconverted: Unconverted = field(default_factory=dict)
    shared_cards: int | None = None  # How many all ranks are squeezed onto, under SHARDLINE_SHARE_GPUS.

    @property
    def dtype(self) -> str:
        return choose_dtype(self.settings.dtype, self.spec.dtype, self.card)

    @property
    def value_bytes(self) -> int:
        return DTYPE_BYTES[self.dtype]

    @property
    def cache_bytes(self) -> int:
        return self.value_bytes if self.settings.kv_cache_dtype == "auto" else 1

    @property
    def step_tokens(self) -> int:
        return self.settings.max_num_batched_tokens or default_step_tokens(self.card.memory_bytes)

    @property
    def drafts(self) -> bool:
        return bool(self.settings.speculation and self.settings.speculation.has_head)

    def draft_copy_bytes(self, shard: Shard) -> int:
        """A draft head's own embedding and head. No config says whether they are stored; most are, but not GLM-5's."""
        stored = self.settings.load_format != "dummy" and self.spec.architecture != ARCHITECTURES["glm_moe_dsa"]
        return (self.drafts and stored) * 2 * len(shard.vocab) * self.spec.hidden * self.value_bytes

    @cached_property
    def shards(self) -> list[Shard]:
        placement = self.settings.expert_placement_strategy if self.settings.enable_expert_parallel else None
        return plan_shards(self.spec, self.settings.tensor_parallel_size, placement)

    @cached_property
    def ranks(self) -> list[RankMemory]:
        spec, card, count = self.spec, self.card, len(self.shards)
        sharers = -(-count * self.settings.data_parallel_size // self.shared_cards) if self.shared_cards else 1
        free = max(0, card.memory_bytes - card.taken_bytes - CONTEXT_BYTES * sharers)
        allowance = min(int(card.memory_bytes * self.settings.gpu_memory_utilization), free) // sharers
        return [
            RankMemory(
                allowance,
                weight_bytes(spec, shard, rank, count, self.value_bytes, self.unconverted, self.drafts)
                + self.draft_copy_bytes(shard),
                self._table_bytes(),
                self._working_bytes(shard),
                self._kv_bytes_per_token(shard),
            )
            for rank, shard in enumerate(self.shards)
        ]

    @property
    def room_blocks(self) -> int:
        """The KV blocks that the tightest rank has room for."""
        size = self.settings.block_size
        blocks = min(max(0, rank.left) // max(1, rank.kv_per_token * size) for rank in self.ranks)
        return min(blocks, _MOST_SLOTS // size)

    @property
    def kv_tokens(self) -> int:
        return min(self.room_blocks, self.settings.num_gpu_blocks_override or _MOST_SLOTS) * self.settings.block_size

    @property
    def needed_tokens(self) -> int:
        """Of KV cache, without which `serve` stops."""
        size = self.settings.block_size
        return size * max(-(-(self.settings.max_model_len or 1) // size), self.settings.num_gpu_blocks_override or 1)

    @property
    def fits(self) -> bool:
        return self.kv_tokens >= self.needed_tokens

    @property
    def longest_context(self) -> int:
        return min(self.kv_tokens, self._context)

    def _kv_bytes_per_token(self, shard: Shard) -> int:
        spec, latent, layers = self.spec, self.spec.latent, self.spec.layers + self.drafts
        if not latent:
            return layers * len(shard.kv_heads) * (spec.head_dim + spec.value_dim) * self.cache_bytes
        index_keys = sum(indexer.width for layer in range(layers) if (indexer := latent.indexer_at(layer)))
        return layers * latent.row_width * self.cache_bytes + index_keys * self.value_bytes

    @property
    def _context(self) -> int:
        return self.settings.max_model_len or self.spec.max_context

    def _table_bytes(self) -> int:
        """As worker/row_state.py and worker/layers/rope.py allocate them, in 32 bits."""
        settings, spec, context = self.settings, self.spec, self._context
        row = 2 * spec.vocab + context + -(-context // settings.block_size)
        return 4 * (settings.max_num_seqs * row + context * spec.rope.width(spec.head_dim))

    def _working_bytes(self, shard: Shard) -> int:
        settings = self.settings
        total = self._scratch_bytes(shard, self.step_tokens, eager=True) + _LIBRARY_BYTES + GRAPH_BYTES
        if not settings.enforce_eager and settings.kernels == "auto":
            largest = max(largest_graph_tokens(self.spec, len(self.shards), self.card), settings.max_num_seqs)
            graphed = min(self.step_tokens, largest)
            total += self._scratch_bytes(shard, graphed, eager=False)
        total += self.drafts * self.step_tokens * self.spec.hidden * self.value_bytes  # Kept for the head's cache.
        return total + (len(self.shards) > 1) * _COLLECTIVE_BYTES

    def _sampler_bytes(self, shard: Shard, tokens: int, eager: bool) -> int:
        rows, speculation, vocab = self.settings.max_num_seqs, self.settings.speculation, self.spec.vocab
        verified = speculation.most_rows(rows, self.step_tokens) * speculation.width if speculation else 0
        draws = min(tokens, max(rows, verified))
        filtered = draws if eager else min(draws, max(MOST_GRAPHED_FILTERS, verified))
        gathered = 2 * vocab * self.value_bytes if len(self.shards) > 1 else 0
        # Of two float32 copies, one finds a gap.
        return draws * len(shard.vocab) * self.value_bytes + filtered * (gathered + 4 * vocab)

    def _scratch_bytes(self, shard: Shard, tokens: int, eager: bool) -> int:
        """One layer's outputs and the sampler's."""
        spec, mixture, value = self.spec, self.spec.mixture, self.value_bytes
        product_input = 1 if spec.fp8 else value
        feed_forward = len(shard.intermediate) * (2 * value + product_input)
        if mixture:
            choice = len(shard.experts.width) * product_input + spec.hidden * value
            experts = (mixture.top_k + mixture.shared) * choice + 8 * mixture.routed
            feed_forward = max(experts, feed_forward if len(mixture.layers) < spec.layers else 0)
        stream = 4 * spec.hidden * value  # A block's input, its norm, and the residual before and after.
        attention = self._attention_scratch_bytes(shard, tokens, eager)
        stages = (tokens * feed_forward, attention, self._sampler_bytes(shard, tokens, eager))
        if eager and self.settings.kernels == "auto":  # They take turns in one block.
            return int(SCRATCH_SLACK * (tokens * stream + max(stages)))
        return tokens * stream + sum(stages)  # torch keeps freed memory in its first sizes.

    def _attention_scratch_bytes(self, shard: Shard, tokens: int, eager: bool) -> int:
        spec, latent, heads, value = self.spec, self.spec.latent, len(shard.heads), self.value_bytes
        key_and_value = spec.head_dim + spec.value_dim
        if not latent:
            return tokens * (heads * spec.head_dim + (heads + len(shard.kv_heads)) * key_and_value) * value
        # Without the expanded form, a head also has its absorbed query and its mix of latents.
        values = latent.query_rank + latent.row_width + heads * (key_and_value + latent.row_width + latent.rank)
        if indexer := latent.indexer:
            values += 2 * indexer.heads * indexer.width
            scores = min(_LATENT_SCRATCH_BYTES, 4 * tokens * self._context)
            return tokens * (values * value + 4 * indexer.top_k) + scores
        expanded = (tokens + self._context) * heads * (latent.plain + spec.value_dim) * value
        return tokens * values * value + eager * min(_LATENT_SCRATCH_BYTES, expanded)
