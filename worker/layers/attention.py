"""Multi-head and grouped-query attention over a paged KV cache."""

import torch
from torch import Tensor

from shardline.kernels.elementwise.reference import rms_norm
from shardline.kernels.layouts import Batch, Cache, Entries, KVCache, Norm, Output, QkvLayout
from shardline.models.attention import Attention
from shardline.models.sublayer import Scope
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.lora import with_adapters
from shardline.worker.layers.residual import AllReduceAddNorm, HiddenStates, select_logits_tokens


class CacheFormat:
    """The dtype of a layer's pages, and for FP8 the checkpoint's scale of each of `kinds`: "k" and perhaps "v"."""

    def __init__(self, build: BuildContext, module: Scope, kinds: str) -> None:
        weights, prefix = build.weights, module.prefix
        self._dtype, self._device = torch.float8_e4m3fn if build.fp8_cache else weights.dtype, weights.device
        self._scales = []
        for kind in "kv":
            spellings = (f"{kind}_scale", f"{kind}_proj.{kind}_scale", f"{kind}_proj.output_scale", "kv_scale")
            names = [prefix + spelling for spelling in spellings]
            weights.inventory.skip(*names, f"{prefix}q_scale", f"{prefix}prob_scale")
            if build.fp8_cache and kind in kinds:
                self._scales.append(weights.scale(*names))

    @property
    def scales(self) -> list[float]:
        return [scale.value for scale in self._scales]

    def pages(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._device)


class QkNorm:
    """The Q and K norms over all heads, which lie on all ranks. Even a rank with no heads must call it."""

    def __init__(self, build: BuildContext, spec: Attention, q_norm: Norm, k_norm: Norm) -> None:
        self._ops, self._group, self._norms = build.ops, build.group, (q_norm, k_norm)
        self._whole_widths = (spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim)
        # Of the ranks that hold the same KV head, only the one with its first query head counts it.
        counts_keys = build.shard.heads(spec.heads, spec.kv_heads)[0].start % (spec.heads // spec.kv_heads) == 0
        self._widths = (len(q_norm.weight), len(k_norm.weight) * counts_keys)

    def __call__(self, qkv: Tensor) -> Tensor:
        if not qkv.shape[-1]:
            self._group.sum_floats(qkv.new_zeros(len(qkv), 2, dtype=torch.float32))
            return qkv
        squares = self._group.sum_floats(self._ops.qk_squares(qkv, *self._widths))
        return self._ops.qk_norm(qkv, squares, *self._norms, self._whole_widths)


class AttentionLayer:
    verifies_singly = True  # Several tokens an entry would take the prefill kernel, which has no split-KV.

    def __init__(
        self, build: BuildContext, spec: Attention, scope: Scope, norm: AllReduceAddNorm, form: Output
    ) -> None:
        self._ops, self._norm, self._form, self._rope = build.ops, norm, form, build.rope(spec.rope)
        self._format = CacheFormat(build, scope.within(spec.module), "kv")
        held, kv_heads = build.weights.declare(spec.tensors(scope)), scope.shard.heads(spec.heads, spec.kv_heads)[1]
        self._kv_heads, self._widths = len(kv_heads), (spec.head_dim, spec.value_dim)
        self._scale, self._window = spec.scale or spec.head_dim**-0.5, spec.window
        tower = build.spec.tower
        self._is_bidirectional = tower and (tower.bidirectional_windows if spec.window else tower.bidirectional_full)
        self._layout = QkvLayout(spec.gated, spec.k_eq_v, scope.norm_eps if spec.v_norm else None)
        self._qkv, self._output = held["qkv"], held["output"]
        self._qk_norm = QkNorm(build, spec, held.pop("q_norm"), held.pop("k_norm")) if spec.norms_span_heads else None
        self._q_norm, self._k_norm = held.get("q_norm"), held.get("k_norm")
        self._sinks, self._sink_logits = [], held.get("sink_logits")
        if spec.sinks:
            keys = held["sink_keys"]
            if k_norm := self._k_norm:  # They have no position, so they get no RoPE.
                build.weights.after_loading(lambda: keys.copy_(rms_norm(keys, k_norm)))
            values = held["sink_values"] if spec.sinks.values else keys.new_zeros(*keys.shape[:2], spec.value_dim)
            self._sinks = [each[:, kv_heads.start : kv_heads.stop] for each in (keys, values)]

    def new_cache(self, blocks: int, block_size: int) -> KVCache:
        keys, values = (self._format.pages(blocks, self._kv_heads, block_size, width) for width in self._widths)
        key_scale, value_scale = self._format.scales or (1.0, 1.0)
        cache = KVCache(keys, values, key_scale, value_scale, *self._sinks)
        return cache._replace(sink_logits=self._sink_logits, window=self._window)

    def fill_cache(self, kv: Tensor, batch: Batch, cache: Cache) -> None:
        """Cache tokens that do not attend. kv: their QKV projection, without the queries."""
        assert isinstance(cache, KVCache)
        if self._kv_heads:
            self._ops.rope_and_cache(kv, batch, cache, self._rope, self._q_norm, self._k_norm, self._layout)

    def __call__(self, states: HiddenStates, batch: Batch, cache: Cache) -> HiddenStates:
        """Caches all tokens. Returns only those at the batch's logits indices, if it has any."""
        assert isinstance(cache, KVCache)
        ops = with_adapters(self._ops, batch)
        x, residual = ops.norm_linear(*self._norm(states), self._qkv, Output.PARTIALS)
        if self._qk_norm:
            x = self._qk_norm(x)
        if self._kv_heads:
            x = self._ops.rope_and_cache(x, batch, cache, self._rope, self._q_norm, self._k_norm, self._layout)
        if batch.logits_indices is not None:
            # In this order: under PDL, decode attention reads the batch before the previous kernel ends.
            batch = _as_decodes(batch)
            x, residual = select_logits_tokens(batch, x, residual)
        if self._kv_heads:
            q, x = x, self._ops.paged_attention(x, batch, cache, self._scale)
            images = batch.images if self._is_bidirectional and batch.logits_indices is None else None
            if images and images.bidirectional is not None:
                self._ops.attend_within_images(q, x, batch, cache, self._scale, images.bidirectional, images.longest)
            x = x.flatten(1)
            del q
        return HiddenStates(*ops.output_projection(x, residual, self._output, self._form), states.top_k_slots)


def _as_decodes(batch: Batch) -> Batch:
    """The batch as decodes: each entry attends with its last token alone."""
    rows, starts = batch.entries
    one_each = torch.arange(len(starts), dtype=starts.dtype, device=starts.device)
    return batch._replace(entries=Entries(rows, one_each), max_chunks=0)
