"""Multi-head latent attention (MLA), dense or sparse."""

import torch

from shardline.kernels.layouts import Batch, Cache, Indexer, MlaCache, MlaWeights, Output
from shardline.models.mla import Mla
from shardline.models.sublayer import Scope
from shardline.worker.layers.attention import CacheFormat
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.lora import with_adapters
from shardline.worker.layers.mla_lora import KvUpLora
from shardline.worker.layers.residual import AllReduceAddNorm, HiddenStates, select_logits_tokens


class MlaLayer:
    verifies_singly = False

    def __init__(self, build: BuildContext, spec: Mla, scope: Scope, norm: AllReduceAddNorm, form: Output) -> None:
        self._ops, self._spec, self._norm, self._form, self._rope = build.ops, spec, norm, form, build.rope(spec.rope)
        module, heads = scope.within(spec.module), len(scope.shard.heads(spec.heads)[0])
        self._format, held = CacheFormat(build, module, "k"), build.weights.declare(spec.tensors(scope))
        self._split = build.split_cache
        self._down, self._output = held["down"], held["output"]
        self._q_norm, self._q_up, self._q_width = held.get("q_norm"), held.get("q_up"), heads * spec.head_dim
        kv_up = held["kv_up"].values.view(heads, spec.nope_dim + spec.value_dim, spec.kv_rank)
        self._kv = MlaWeights(held["kv_norm"], kv_up, spec.nope_dim, spec.scale)
        if spec.indexer:
            self._indexer = Indexer(held["index_norm"], held["index_bias"], spec.top_k)
            self._index_weights = held["index_weights"]
            self._index_rope = self._rope._replace(interleaved=spec.indexer.interleaved)
        elif spec.top_k and module.first_stored("indexer.k_norm.weight"):  # --hf-overrides has made it share a top-k.
            scope.inventory.skip_module(f"{module.prefix}indexer")

    def new_cache(self, blocks: int, block_size: int) -> MlaCache:
        block_size = self._split.page_rows(block_size) if self._split else block_size
        rows = self._format.pages(blocks, block_size, self._spec.row_width)
        return MlaCache(rows, self._kv.up.new_empty(blocks, block_size, self._spec.index_dim), *self._format.scales)

    def __call__(self, states: HiddenStates, batch: Batch, cache: Cache) -> HiddenStates:
        assert isinstance(cache, MlaCache)
        lora = KvUpLora.of(self._ops, batch, self._kv)
        if split := self._split:
            split.begin(batch, self._spec, may_gather=lora is None)
        ops = with_adapters(self._ops, batch)
        spec, inputs, slots, counts = self._spec, self._norm(states), states.top_k_slots, None
        projected, residual = ops.norm_linear(*inputs, self._down)  # Q, the indexer's key, then the cache's row.
        if not self._q_width:
            return HiddenStates(*select_logits_tokens(batch, torch.zeros_like(residual), residual))
        q_end = spec.q_rank or self._q_width
        q, row_start = projected[:, :q_end], q_end + spec.index_dim
        if self._q_up is not None:
            q = ops.norm_linear(q, None, self._q_norm, self._q_up)[0]  # Q, then the indexer's.
        if spec.indexer:
            key, weights = projected[:, q_end:row_start], ops.norm_linear(*inputs, self._index_weights)[0]
            asked, indexer = (q[:, self._q_width :], key, weights), (self._indexer, self._index_rope)
            if split:
                slots, counts = split.choose(*asked, cache, *indexer)
            else:
                slots = ops.dsa_topk(*asked, batch, cache, *indexer)
        kv = projected[:, row_start : row_start + spec.row_width]
        q, chosen = q[:, : self._q_width], slots if spec.top_k else None
        if split:
            x = split.attend(q, kv, cache, self._kv, self._rope, spec.heads, chosen, counts, lora)
        elif lora:
            x = lora.attend(q, kv, batch, cache, self._rope, chosen)
        else:
            x = ops.mla_attention(q, kv, batch, cache, self._kv, self._rope, chosen)
        return HiddenStates(
            *ops.output_projection(*select_logits_tokens(batch, x, residual), self._output, self._form), slots
        )
