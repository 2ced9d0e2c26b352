"""How far a GPU's logprobs may lie from the dequantised weights' in float32. test_fp8_bounds.py derives the bound."""

from pathlib import Path

import torch

from tests.checkpoints import edit_tensors

TOP = 20  # The likeliest tokens of each position count.
RMS_BOUND = 0.1


def rms_error(reported: torch.Tensor, ids: torch.Tensor, expected: torch.Tensor) -> float:
    """A mean, not a maximum: rounding may tip a router's choice, and that one position then moves a long way."""
    return (reported - expected.gather(1, ids)).square().mean().sqrt().item()


def add_cache_scales(folder: Path) -> None:
    scales = {"k_scale": 0.04, "v_scale": 0.02}
    names = {f"model.layers.{layer}.self_attn.{name}": scale for layer in (0, 1) for name, scale in scales.items()}
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.tensor(scale) for name, scale in names.items()}))
