"""The table of rotary angles, with its long-context scalings."""

import math

import torch
from torch import Tensor

from shardline.kernels.layouts import Rope
from shardline.models.rope import RopeSpec


def build_rope(spec: RopeSpec, positions: int, device: torch.device) -> Rope:
    # Angles are rounded to float32 as in training, though float64 would be nearer the formula.
    frequencies = 1 / spec.theta ** (torch.arange(0, spec.dim, 2, dtype=torch.float32) / spec.dim)
    slowed = _slowed_share(spec, frequencies)
    frequencies = frequencies * (1 - slowed) + frequencies / spec.factor * slowed
    position = torch.arange(positions, dtype=torch.float32, device=device)
    angles = position[:, None] * frequencies[: spec.rotated_pairs].to(device)
    query_scales = 1 + spec.query_growth * (position // spec.original_context).log1p() if spec.query_growth else None
    cos_sin = torch.stack([angles.cos(), angles.sin()], 1) * spec.amplitude
    return Rope(cos_sin, spec.interleaved, query_scales, spec.dim // 2 - spec.rotated_pairs, bool(spec.mrope_axes))


def _slowed_share(spec: RopeSpec, frequencies: Tensor) -> Tensor:
    """How far each frequency moves towards being divided by the factor, from 0 to 1."""
    if spec.kind == "llama3":
        turns = frequencies * spec.original_context / math.tau
        return ((spec.fast_turns - turns) / (spec.fast_turns - spec.slow_turns)).clamp(0, 1)
    if spec.kind == "yarn":
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(spec.original_context / (turns * math.tau), spec.theta)
            for turns in (spec.fast_turns, spec.slow_turns)
        )
        if spec.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return ((torch.arange(pairs) - first) / ((last - first) or 1e-3)).clamp(0, 1)
    return torch.full_like(frequencies, spec.kind in ("linear", "proportional"))
