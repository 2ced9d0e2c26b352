"""The layer of multi-head latent attention. Ranks split its heads, and each holds the whole cache."""

import torch
from torch import Tensor

from shardline.checkpoint.inventory import projection
from shardline.kernels.layouts import Batch, Cache, Indexer, MlaCache, MlaWeights, Rope
from shardline.models.mla import IndexerSpec
from shardline.models.sharding import head_rows
from shardline.worker.layers import BlockEntry, CacheFormat, Rank, Stream, keep_wanted, split_inputs

_INDEXER_EPS = 1e-6  # Its LayerNorm does not take `rms_norm_eps`.


class LatentAttention:
    def __init__(self, rank: Rank, name: str, entry: BlockEntry, rope: Rope, layer: int) -> None:
        spec, weights, latent = rank.spec, rank.weights, rank.spec.latent
        assert latent
        self._ops, self._entry, self._rope = rank.ops, entry, rope
        self._format, self._row_width = CacheFormat(rank, name, "k"), latent.row_width
        indexer = latent.indexer_at(layer)
        self._chooser = _KeyChooser(rank, f"{name}.indexer", indexer, rope) if indexer else None
        self._index_width = indexer.width if indexer else 0
        if latent.indexer and not indexer and f"{name}.indexer.wk.weight" in weights.inventory.stored:
            weights.inventory.skip_module(f"{name}.indexer")  # --hf-overrides has made this layer share a choice.

        queries = head_rows(spec.heads, rank.shard.heads, spec.head_dim)
        self._query_width, self._query_norm = len(queries[1]), None
        first = [projection(f"{name}.q_proj", spec.hidden, *queries)]
        if latent.query_rank:
            first = [projection(f"{name}.q_a_proj", spec.hidden, latent.query_rank)]
            second = [projection(f"{name}.q_b_proj", latent.query_rank, *queries)]
            if indexer:
                first.append(projection(f"{name}.indexer.wk", spec.hidden, indexer.width))
                second.append(projection(f"{name}.indexer.wq_b", latent.query_rank, indexer.heads * indexer.width))
            self._query_norm = rank.norm(f"{name}.q_a_layernorm", latent.query_rank)
            self._second = weights.matrix(second)
        self._key_start = len(first[0].rows)
        # This one comes last because it ends inside a block of FP8 scales.
        last = projection(f"{name}.kv_a_proj_with_mqa", spec.hidden, latent.row_width)
        self._first = weights.matrix([*first, last], padded=True)

        up_rows = latent.plain + spec.value_dim
        up = weights.widened(
            projection(f"{name}.kv_b_proj", latent.rank, *head_rows(spec.heads, rank.shard.heads, up_rows))
        )
        norm = rank.norm(f"{name}.kv_a_layernorm", latent.rank)
        self._latent = MlaWeights(
            norm, up.view(len(rank.shard.heads), up_rows, latent.rank), latent.plain, latent.scale
        )
        values = head_rows(spec.heads, rank.shard.heads, spec.value_dim)
        self._output = split_inputs(rank, f"{name}.o_proj", *values, bias=False)
        self._block_output = rank.block_output

    def new_cache(self, blocks: int, block_size: int) -> MlaCache:
        rows = self._format.pages(blocks, block_size, self._row_width)
        return MlaCache(rows, self._latent.up.new_empty(blocks, block_size, self._index_width), *self._format.scales)

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch, cache: Cache) -> Stream:
        return self.attend(x, residual, batch, cache, None)[:2]

    def attend(
        self, x: Tensor, residual: Tensor | None, batch: Batch, cache: Cache, chosen: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """A sparse layer with no indexer attends to the slots that an earlier one has `chosen`, and passes them on."""
        assert isinstance(cache, MlaCache)
        ops, entered = self._ops, self._entry(x, residual)
        projected, residual = ops.norm_linear(*entered, self._first)
        if not self._query_width:
            return *keep_wanted(batch, torch.zeros_like(residual), residual), None
        q, row_start = projected[:, : self._key_start], self._key_start + self._index_width
        if self._query_norm:
            q = ops.norm_linear(q, None, self._query_norm, self._second)[0]
        if chooser := self._chooser:
            key, weights = projected[:, self._key_start : row_start], ops.norm_linear(*entered, chooser.weights)[0]
            chosen = ops.dsa_topk(q[:, self._query_width :], key, weights, batch, cache, chooser.indexer, chooser.rope)
        kv = projected[:, row_start : row_start + self._row_width]
        x = ops.mla_attention(q[:, : self._query_width], kv, batch, cache, self._latent, self._rope, chosen)
        return *ops.output_projection(*keep_wanted(batch, x, residual), self._output, self._block_output), chosen


class _KeyChooser:
    """The parts of an indexer that share no product with the attention's."""

    def __init__(self, rank: Rank, name: str, spec: IndexerSpec, rope: Rope) -> None:
        norm, bias = (
            rank.norm(f"{name}.k_norm", spec.width, _INDEXER_EPS),
            rank.weights.whole(f"{name}.k_norm.bias", spec.width),
        )
        self.indexer, self.rope = Indexer(norm, bias, spec.top_k), rope._replace(interleaved=spec.interleaved)
        self.weights = rank.weights.matrix(
            [projection(f"{name}.weights_proj", rank.spec.hidden, spec.heads)], quantisable=False
        )
