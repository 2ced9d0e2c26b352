"""Expert offload: an LRU cache of experts on the GPU, which kernels fill from pinned host memory."""

from shardline.kernels.dispatch import triton_op

FETCH_EXPERTS = triton_op("offload.fetch", "fetch_experts")
