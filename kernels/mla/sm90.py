"""The host's side of absorbed.cu, expanded.cu and choose.cu."""

from typing import Any

import torch
from torch import Tensor

from shardline.kernels.attention.tiles import AttentionTiles
from shardline.kernels.dispatch import cuda_absorbs, cuda_chooses, cuda_expands
from shardline.kernels.layouts import MlaCache, MlaWeights
from shardline.kernels.runtime.launcher import Launcher
from shardline.kernels.runtime.nvrtc import CudaKernel, TensorMap

HOPPER_TILES = AttentionTiles(64, 64, 12, 2)
_BINS = 2048


def hopper_takes_latents(gpu: Launcher, absorbed: Tensor, rotated: Tensor, cache: MlaCache) -> bool:
    return _runs(gpu, absorbed) and cuda_absorbs(absorbed.shape[2], rotated.shape[2], cache.rows.itemsize == 1)


def hopper_absorbed(gpu: Launcher, dtype: torch.dtype, shape: dict[str, int], args: tuple[Any, ...]) -> None:
    gpu.launch_cuda(CudaKernel("mla/absorbed", dtype, tuple(shape.items())), *args)


def hopper_takes_expanded(gpu: Launcher, q: Tensor, rotated: Tensor, latent: MlaWeights) -> bool:
    _, up_rows, rank = latent.up.shape
    is_aligned = q.stride(0) % 8 == 0 and q.data_ptr() % 16 == 0
    return (
        _runs(gpu, q)
        and is_aligned
        and cuda_expands(rank, rotated.shape[2], latent.nope_dim, up_rows - latent.nope_dim)
    )


def hopper_expanded(
    gpu: Launcher, expanded: Tensor, gathered: Tensor, shape: dict[str, int], args: tuple[Any, ...]
) -> None:
    boxes = (TensorMap(rows[None], 64) for rows in (expanded, gathered))
    gpu.launch_cuda(CudaKernel("mla/expanded", expanded.dtype, tuple(shape.items())), *boxes, *args)


def hopper_chooses(gpu: Launcher, q: Tensor, span: int) -> bool:
    return _runs(gpu, q) and cuda_chooses(span)


def hopper_choose(gpu: Launcher, dtype: torch.dtype, sizes: dict[str, int], args: tuple[Any, ...]) -> None:
    values = max(sizes["TOP_K"] * sizes["GROUP"], sizes["SPAN"] // sizes["GROUP"])
    shared_bytes = 4 * (values + _BINS + sizes["TOP_K"]) + 1024  # Its struct Shared.
    gpu.launch_cuda(CudaKernel("mla/topk", dtype, tuple(sizes.items()), 1024, shared_bytes), *args)


def _runs(gpu: Launcher, queries: Tensor) -> bool:
    return gpu.runs_hopper_programs and queries.itemsize == 2
