"""openPangu Pro MoE v2: learned sinks, keys wider than values, and a norm after each block as well as before it."""

from shardline.checkpoint.inventory import projection
from shardline.kernels.elementwise.reference import rms_norm
from shardline.kernels.formats import Matrix
from shardline.kernels.layouts import Norm, Rope
from shardline.models.sharding import joined_rows
from shardline.worker.layers import Attention, BlockEntry, Rank
from shardline.worker.models.moe import MixtureLlama


class SinkAttention(Attention):
    def __init__(self, rank: Rank, name: str, entry: BlockEntry, rope: Rope) -> None:
        super().__init__(rank, name, entry, rope)
        spec = rank.spec
        self._k_norm = rank.norm(f"{name}.k_layernorm", spec.head_dim)
        if spec.sinks:
            self._load_sinks(rank, name, self._k_norm)

    def _load_sinks(self, rank: Rank, name: str, norm: Norm) -> None:
        spec, weights, held = rank.spec, rank.weights, rank.shard.kv_heads
        keys = weights.whole(f"{name}.param_sink_key", spec.sinks, spec.kv_heads, spec.head_dim)
        weights.after_loading(lambda: keys.copy_(rms_norm(keys, norm)))  # They have no position, so they never turn.
        shape = (spec.sinks, spec.kv_heads, spec.value_dim)
        values = weights.whole(f"{name}.param_sink_value", *shape) if spec.sink_values else keys.new_zeros(shape)
        self._sinks = keys[:, held.start : held.stop], values[:, held.start : held.stop]

    def _projections(self, rank: Rank, name: str, parts: list[tuple[int, range]]) -> Matrix:
        """One tensor holds all queries, then all keys, then all values."""
        shape = (rank.spec.hidden, sum(outputs for outputs, _ in parts))
        return rank.weights.matrix([projection(f"{name}.qkv_proj", *shape, rows) for rows in joined_rows(parts)])


class Pangu(MixtureLlama):
    def _attention(self, rank: Rank, index: int, name: str, entry: BlockEntry, rope: Rope) -> Attention:
        return SinkAttention(rank, name, entry, rope)

    def _entry_after(self, rank: Rank, layer: str | None, norm: str) -> BlockEntry:
        closing = f"{layer}.post_mlp_layernorm" if layer and rank.spec.sandwich_norms else None
        return BlockEntry(rank, norm, closing)

    def _feed_forward_entry(self, rank: Rank, layer: str) -> BlockEntry:
        if rank.spec.sandwich_norms:
            return BlockEntry(rank, f"{layer}.pre_mlp_layernorm", closing=f"{layer}.post_attention_layernorm")
        return super()._feed_forward_entry(rank, layer)
