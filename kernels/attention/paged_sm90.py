"""Launching prefill.cu and decode.cu."""

import math
from typing import Any

import torch
from torch import Tensor

from shardline.kernels.attention import paged
from shardline.kernels.layouts import Batch, KVCache
from shardline.kernels.runtime.launcher import Launcher
from shardline.kernels.runtime.nvrtc import CudaKernel, TensorMap

_PAGE = 64
_RING_BYTES = 128 * 1024  # On an H100, 96 and 192 KiB were slower in a model: they change what can run beside it.
_MOST_IN_PACK = 8
_SLOTS_AN_SM, _PARTIAL_BYTES = 8, 34 * 1024  # Of split-KV in prefill.cu.

_Constants = tuple[tuple[str, int], ...]


def paged_attention(gpu: Launcher, q: Tensor, batch: Batch, cache: KVCache, scale: float) -> Tensor:
    out = torch.empty_like(q)
    shape, args = _arguments(gpu, q, out, batch, cache, scale)
    if batch.max_chunks:
        slots = _SLOTS_AN_SM * gpu.platform.sms
        partials = q.new_empty(slots * _PARTIAL_BYTES, dtype=torch.uint8)
        kernel = CudaKernel("attention/prefill", q.dtype, (*shape, ("SLOTS", slots)), headers=("attention/flash",))
        gpu.launch_cuda(kernel, *args, partials)
    _decode(gpu, q, batch, cache, shape, args)
    return out


def with_triton_prefill(gpu: Launcher, q: Tensor, batch: Batch, cache: KVCache, scale: float) -> Tensor:
    out = paged.paged_attention(gpu, q, batch, cache, scale, only_chunks=True)
    _decode(gpu, q, batch, cache, *_arguments(gpu, q, out, batch, cache, scale))
    return out


def _arguments(
    gpu: Launcher, q: Tensor, out: Tensor, batch: Batch, cache: KVCache, scale: float
) -> tuple[_Constants, tuple[Any, ...]]:
    """Those that both kernels take."""
    assert q.is_contiguous()
    _, kv_heads, block_size, width = cache.keys.shape
    group = q.shape[1] // kv_heads
    shape = (("KV_HEADS", kv_heads), ("GROUP", group), ("BLOCK", block_size), ("BLOCK_STRIDE", cache.block_stride))
    run_bytes = min(128, width * cache.keys.itemsize)
    return (*shape, ("UPCASTS", int(cache.keys.itemsize == 1))), (
        *(TensorMap(cache.as_rows(pages).view(-1, _PAGE, width), _PAGE, run_bytes) for pages in cache[:2]), q, out,
        *batch.entries, batch.context_lens, batch.blocks, gpu.counters, batch.blocks.stride(0), len(batch.context_lens),
        scale * cache.key_scale * math.log2(math.e), float(cache.value_scale),
    )  # fmt: skip


def _decode(gpu: Launcher, q: Tensor, batch: Batch, cache: KVCache, shape: _Constants, args: tuple[Any, ...]) -> None:
    _, kv_heads, _, width = cache.keys.shape
    group, rows = q.shape[1] // kv_heads, len(batch.blocks)
    # Four warps cannot keep up with memory when they upcast FP8 for a whole pack.
    warps = 8 if cache.keys.itemsize == 1 and width <= 128 and batch.prefixes is not None else 4

    def shared_bytes(pack: int) -> int:
        """Its struct Shared."""
        return _RING_BYTES + 4 * warps * pack * group * (width + 8) + (16 if pack > 1 else 8) * rows + 256 * warps

    pack = 1 if batch.prefixes is None or cache.window else min(_MOST_IN_PACK, 16 // group)
    if shared_bytes(pack) > gpu.platform.shared_memory_bytes:
        pack, warps = 1, 4
    slots = 2 * gpu.platform.sms * pack * group
    partials, log_weights = (q.new_empty(size, dtype=torch.float32) for size in (slots * width, slots))
    stages = _RING_BYTES // (2 * _PAGE * width * cache.keys.itemsize)
    constants = (
        *shape, ("WIDTH", width), ("MOST_ENTRIES", rows), ("STAGES", stages), ("PACK", pack), ("WARPS", warps),
        ("WINDOW", cache.window or 0), ("SINK_LOGITS", int(cache.sink_logits is not None)),
        ("GATED", int(q.shape[2] > width)),
    )  # fmt: skip
    kernel = CudaKernel("attention/decode", q.dtype, constants, 32 * (warps + 1), shared_bytes(pack))
    gpu.launch_cuda(kernel, *args, partials, log_weights, cache.sink_logits, batch.prefixes)
