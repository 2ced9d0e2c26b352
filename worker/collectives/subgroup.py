"""The collectives of consecutive ranks that split one MLA cache."""

from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardline.worker.collectives.group import blaming_peers

_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # Later torches warn of the old name.


class Subgroup:
    """Tensors are contiguous, and travel as bytes. All ranks of a stage must make their first call together."""

    def __init__(self, size: int) -> None:
        self._size = size

    def gather_parts(self, x: Tensor) -> Tensor:
        """All-gather. Returns [ranks, *x.shape]."""
        out = x.new_empty(self._size, *x.shape)
        with blaming_peers():
            _all_gather(_as_bytes(out), _as_bytes(x), self._group)
        return out

    def swap_parts(self, x: Tensor) -> Tensor:
        """All-to-all: `x[i]` goes to rank i, and place i of the result comes from it."""
        out = torch.empty_like(x)
        with blaming_peers():
            dist.all_to_all_single(_as_bytes(out), _as_bytes(x), group=self._group)
        return out

    @cached_property
    def _group(self) -> Any:
        return None if self._size == dist.get_world_size() else dist.new_subgroups(self._size)[0]


def _as_bytes(x: Tensor) -> Tensor:
    return x.view(-1).view(torch.uint8)
