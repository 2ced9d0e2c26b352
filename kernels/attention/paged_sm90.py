"""Launching prefill.cu and decode.cu."""

import math

import torch
from torch import Tensor

from shardline.kernels.layouts import Batch, KVCache
from shardline.kernels.runtime.launcher import Launcher
from shardline.kernels.runtime.nvrtc import CudaKernel, TensorMap

_WIDTH, _PAGE = 128, 64
_STAGES = 4  # On an H100, both 3 and 6 were slower in a model: they change which kernels can run beside it.


def paged_attention(gpu: Launcher, q: Tensor, batch: Batch, cache: KVCache, scale: float) -> Tensor:
    assert q.is_contiguous()
    _, kv_heads, block_size, _ = cache.keys.shape
    group, rows, out = q.shape[1] // kv_heads, len(batch.blocks), torch.empty_like(q)
    shape = (("KV_HEADS", kv_heads), ("GROUP", group), ("BLOCK", block_size), ("BLOCK_STRIDE", cache.block_stride))
    args = (
        *(TensorMap(cache.as_rows(pages).view(-1, _PAGE, _WIDTH), _PAGE) for pages in cache[:2]), q, out,
        *batch.entries, batch.context_lens, batch.blocks, gpu.counters, batch.blocks.stride(0), len(batch.context_lens),
        scale * math.log2(math.e),
    )  # fmt: skip
    if batch.max_chunks:
        gpu.launch_cuda(CudaKernel("attention/prefill", q.dtype, shape), *args)
    slots = 2 * gpu.platform.sms * group
    partials, log_weights = (q.new_empty(size, dtype=torch.float32) for size in (slots * _WIDTH, slots))
    shared_bytes = _STAGES * 4 * _PAGE * _WIDTH + 16 * group * (_WIDTH + 8) + 8 * rows + 1024  # Its struct Shared.
    constants = (*shape, ("MOST_ENTRIES", rows), ("STAGES", _STAGES))
    gpu.launch_cuda(CudaKernel("attention/decode", q.dtype, constants, 160, shared_bytes), *args, partials, log_weights)
    return out
