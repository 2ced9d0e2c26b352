"""Telling a request that kills gangs from those that were only there.

Such a request kills again at the same place, since its seed is fixed. So requests that see two losses in a row become
suspects, and each then runs alone until it has drawn a few tokens. One that loses two gangs alone is failed.
"""

from typing import Literal

from shardline.coordinator.scheduling.request import Losses, Request

Verdict = Literal["clear", "suspect", "guilty"]

_CLEARING_TOKENS = 8


def is_cleared(request: Request) -> bool:
    return request.ended or len(request.tokens) >= request.losses.length + _CLEARING_TOKENS


def record_loss(request: Request, alone: bool) -> None:
    """The request was in a step that its gang never finished."""
    before = Losses() if is_cleared(request) else request.losses
    request.losses = Losses(before.in_a_row + 1, before.alone + alone, len(request.tokens))


def verdict(request: Request) -> Verdict:
    losses = request.losses
    if losses.in_a_row < 2 or is_cleared(request):
        return "clear"
    return "guilty" if losses.in_a_row > 2 and losses.alone >= 2 else "suspect"
