"""Multi-head latent attention, and the indexer that makes it sparse, from `config.json`."""

from dataclasses import dataclass

from shardline.checkpoint.config_fields import Fields


@dataclass(frozen=True)
class IndexerSpec:
    layers: frozenset[int]  # The others attend to the keys that the nearest earlier one chose. Has the draft head's.
    heads: int
    width: int
    top_k: int
    interleaved: bool  # Its rope, which has the attention's angles.


@dataclass(frozen=True)
class LatentSpec:
    query_rank: int  # 0 if queries are projected straight from the hidden state.
    rank: int
    plain: int  # The dimensions of a query or key, from the first, that do not turn.
    turning: int
    scale: float  # Of the scores.
    indexer: IndexerSpec | None

    @property
    def row_width(self) -> int:
        """What a layer caches of a token, apart from the indexer's key."""
        return self.rank + self.turning

    def indexer_at(self, layer: int) -> IndexerSpec | None:
        return self.indexer if self.indexer and layer in self.indexer.layers else None


def parse_latent(fields: Fields, head_gain: float, indexer: IndexerSpec | None) -> LatentSpec:
    plain, turning = fields.get("qk_nope_head_dim", int), fields.get("qk_rope_head_dim", int)
    if indexer and indexer.width < turning:
        raise fields.refuse("index_head_dim", f"it must be at least qk_rope_head_dim ({turning})")
    return LatentSpec(
        query_rank=fields.get("q_lora_rank", int) if indexer else fields.count("q_lora_rank", 0),
        rank=fields.get("kv_lora_rank", int),
        plain=plain,
        turning=turning,
        scale=(plain + turning) ** -0.5 * head_gain**2,
        indexer=indexer,
    )


def parse_indexer(fields: Fields, layers: int, interleaved: bool) -> IndexerSpec:
    fields.require(indexer_rope_interleave=interleaved)  # transformers has one layout for each family.
    return IndexerSpec(
        layers=_choosing_layers(fields, layers) | {layers},
        heads=fields.get("index_n_heads", int),
        width=fields.get("index_head_dim", int),
        top_k=fields.get("index_topk", int),
        interleaved=interleaved,
    )


def _choosing_layers(fields: Fields, layers: int) -> frozenset[int]:
    key = fields.spelling("indexer_types", "index_topk_pattern")
    if key in fields.values:
        kinds = ("F", "S") if isinstance(fields.values[key], str) else ("full", "shared")
        choosing = fields.layers_marked(key, layers, *kinds)
    else:
        key = "index_skip_topk_offset"
        offset, period = fields.count(key, 2), fields.count("index_topk_freq", 1) or 1
        choosing = frozenset(layer for layer in range(layers) if max(layer - offset + 1, 0) % period == 0)
    if 0 not in choosing:
        raise fields.refuse(key, "the first layer has no earlier one to share with, so it needs an indexer")
    return choosing
