"""Random values for `--load-format dummy`."""

import torch
from torch import Tensor

from shardline.kernels.quant.reference import LIMITS, to_fp8

_PERIOD = 4_194_319  # Larger tensors repeat, which is as quick as copying. A prime, so that no two rows are alike.


class Noise:
    def __init__(self, device: torch.device, rank: int) -> None:
        self._own = torch.Generator(device).manual_seed(1 + rank)
        self._common = torch.Generator(device).manual_seed(0)

    def fill(self, target: Tensor, deviation: float, replicated: bool = False) -> None:
        """What is `replicated` comes out the same on all ranks, if they all ask for it in the same order."""
        flat = target.view(-1)
        if not len(flat):
            return
        values = torch.empty(min(len(flat), _PERIOD), device=target.device)
        values.normal_(0, deviation, generator=self._common if replicated else self._own)
        values = to_fp8(values, target.dtype) if target.dtype in LIMITS else values.to(target.dtype)
        _repeat(flat, values)

    def choose(self, target: Tensor, choices: list[int]) -> None:
        """Fill with uniform draws from `choices`."""
        flat, table = target.view(-1), torch.tensor(choices, dtype=target.dtype, device=target.device)
        draws = torch.randint(len(table), (min(len(flat), _PERIOD),), generator=self._own, device=target.device)
        _repeat(flat, table[draws])


def _repeat(flat: Tensor, values: Tensor) -> None:
    rest = len(flat) % len(values)
    flat[: len(flat) - rest].view(-1, len(values)).copy_(values)
    flat[len(flat) - rest :].copy_(values[:rest])
