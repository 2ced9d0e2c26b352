"""LoRA adapters on the device, and which of them each row of a matmul takes."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

TILE_ROWS = 64
MOST_SEGMENTS = 3
# Up to so many tokens, each row reads its adapter by itself. Few rows share an adapter's expert, so that lasts longer.
UNGROUPED_TOKENS, UNGROUPED_MOE_TOKENS = 32, 128


class Lora(NamedTuple):
    """One matmul's factors in every slot. Its outputs are segments, one for each projection, with an A each.

    A dense matmul has one expert. Ranks past a slot's own hold anything.
    """

    a: Tensor  # [slots, most ranks, experts, segments, inputs]. The last three are contiguous.
    b: Tensor  # [slots, most ranks, experts, outputs], already scaled. The first two strides are those of `a`.
    ranks: Tensor  # [slots]
    edges: tuple[int, ...]  # Where each segment's outputs end.


class LoraRows(NamedTuple):
    """A row's group is slot * experts + expert, or -1 for the base model alone."""

    groups: Tensor  # [rows]. Sorted, if there are tiles.
    order: Tensor | None = None  # [rows]: the row at each place of the sorted `groups`.
    tiles: Tensor | None = None  # Where each begins among those. It ends with its group, or after TILE_ROWS.

    @staticmethod
    def tiled(groups: Tensor, count: int) -> "LoraRows":
        """There are `count` groups besides -1. Spare tiles begin past the last row."""
        rows, (groups, order) = len(groups), groups.sort(stable=True)
        place = torch.arange(rows, device=groups.device)
        begun = ((place - torch.searchsorted(groups, groups)) % TILE_ROWS == 0).cumsum(0)
        return LoraRows(groups, order, torch.searchsorted(begun, place[: rows // TILE_ROWS + count + 1], right=True))


class MoeLoras(NamedTuple):
    router: Lora | None
    gate_up: Lora | None  # None if `down` is.
    down: Lora | None
    groups: Tensor  # [slots + 1, places + 1]: the group of a slot's expert. The last of each axis is for -1.


class LoraBatch(NamedTuple):
    slots: Tensor  # [tokens]: each one's adapter, or -1.
    rows: LoraRows  # For dense matmuls.
    # By the address of the base weights: for an MoE, of its router's.
    loras: Mapping[int, Lora]
    moes: Mapping[int, MoeLoras]
