"""The host's side of absorbed.cu, expanded.cu and choose.cu."""

from typing import Any

import torch
from torch import Tensor

from shardline.kernels.fused.launcher import Launcher
from shardline.kernels.hopper.nvrtc import Boxes, Program
from shardline.kernels.layouts import Latent, LatentCache
from shardline.kernels.tiles import AttentionTiles

HOPPER_TILES = AttentionTiles(64, 64, 12, 2)
_RANK, _ROW = 512, 576
_BINS = 2048


def hopper_takes_latents(gpu: Launcher, absorbed: Tensor, cache: LatentCache) -> bool:
    return gpu.runs_hopper_programs and (absorbed.shape[2], cache.rows.shape[2], cache.rows.itemsize) == (
        _RANK,
        _ROW,
        2,
    )


def hopper_absorbed(gpu: Launcher, dtype: torch.dtype, shape: dict[str, int], args: tuple[Any, ...]) -> None:
    gpu.launch_program(Program("absorbed", dtype, tuple(shape.items())), *args)


def hopper_takes_expanded(gpu: Launcher, q: Tensor, cache: LatentCache, latent: Latent) -> bool:
    _, up_rows, rank = latent.up.shape
    widths_fit = latent.plain in (128, 192) and up_rows - latent.plain in (128, 256)
    is_aligned = q.stride(0) % 8 == 0 and q.data_ptr() % 16 == 0
    is_usual = (rank, cache.rows.shape[2], q.itemsize) == (_RANK, _ROW, 2)
    return gpu.runs_hopper_programs and widths_fit and is_aligned and is_usual


def hopper_expanded(
    gpu: Launcher, expanded: Tensor, gathered: Tensor, shape: dict[str, int], args: tuple[Any, ...]
) -> None:
    boxes = (Boxes(rows[None], 64) for rows in (expanded, gathered))
    gpu.launch_program(Program("expanded", expanded.dtype, tuple(shape.items())), *boxes, *args)


def hopper_chooses(gpu: Launcher, sizes: dict[str, int]) -> bool:
    return (
        gpu.runs_hopper_programs
        and sizes["TOP_K"] <= _BINS
        and _choice_bytes(sizes) <= gpu.platform.shared_memory_bytes
    )


def hopper_choose(gpu: Launcher, dtype: torch.dtype, sizes: dict[str, int], args: tuple[Any, ...]) -> None:
    gpu.launch_program(Program("choose", dtype, tuple(sizes.items()), 1024, _choice_bytes(sizes)), *args)


def _choice_bytes(sizes: dict[str, int]) -> int:
    """Of its struct Shared."""
    values = max(sizes["TOP_K"] * sizes["GROUP"], sizes["SPAN"] // sizes["GROUP"])
    return 4 * (values + _BINS + sizes["TOP_K"]) + 1024
