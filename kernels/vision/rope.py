"""A vision tower's RoPE, on its packed QKV projection."""

import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.runtime.launcher import Launcher, power_of_two


def rotate_patches(gpu: Launcher, qkv: Tensor, cos_sin: Tensor) -> None:
    assert qkv.is_contiguous() and cos_sin.is_contiguous()
    (patches, _, heads, _), (_, parts, _, pairs) = qkv.shape, cos_sin.shape
    gpu.launch(
        _rotate_patches, (patches,), qkv, cos_sin, HEADS=heads, PARTS=parts, PAIRS=pairs,
        PART_SPAN=power_of_two(2 * heads * parts), PAIR_SPAN=power_of_two(pairs),
    )  # fmt: skip


@triton.jit
def _rotate_patches(
    qkv: tl.tensor, cos_sin: tl.tensor, HEADS: tl.constexpr, PARTS: tl.constexpr, PAIRS: tl.constexpr,
    PART_SPAN: tl.constexpr, PAIR_SPAN: tl.constexpr,
) -> None:  # fmt: skip
    patch = tl.program_id(0).to(tl.int64)
    part, pair = tl.arange(0, PART_SPAN)[:, None], tl.arange(0, PAIR_SPAN)[None, :]
    real = (part < 2 * HEADS * PARTS) & (pair < PAIRS)
    angles = cos_sin + (patch * PARTS + part % PARTS) * 2 * PAIRS + pair
    at = qkv + (patch * 3 * HEADS * PARTS + part) * 2 * PAIRS + pair
    cos, sin = tl.load(angles, real), tl.load(angles + PAIRS, real)
    first, second = tl.load(at, real).to(tl.float32), tl.load(at + PAIRS, real).to(tl.float32)
    tl.store(at, first * cos - second * sin, real)
    tl.store(at + PAIRS, first * sin + second * cos, real)
