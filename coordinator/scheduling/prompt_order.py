"""The order in which prompts are read when all have room: earliest deadline first, so short ones pass long ones.

Time is counted in prompt tokens read. A prompt is due half of its uncached length after it arrived, so only
those that arrive soon after it can pass it.
"""

from collections.abc import Sequence

from shardline.coordinator.scheduling.cache.manager import Hit
from shardline.coordinator.scheduling.request import Request

MOST_REORDERED = 8  # A longer queue keeps its order.
# Prompts this short delay a long one little, so they are due before they arrive.
_SHORT_TOKENS, _HEAD_START = 512, 32_768


def deadline(request: Request, hit: Hit) -> int:
    tokens = len(request.tokens) - hit.tokens
    return request.queued_at + (tokens // 2 if tokens > _SHORT_TOKENS else -_HEAD_START)


def most_urgent(waiting: dict[Request, Hit], reading: Sequence[Request], block_size: int) -> Request | None:
    """The waiting request to start now, or None to go on with the last of those that are being read."""
    ready = (each for each in waiting if not any(_follows(each, other, block_size) for other in reading))
    first = min(ready, key=lambda each: deadline(each, waiting[each]), default=None)
    if first and reading and deadline(first, waiting[first]) >= reading[-1].deadline:
        return None
    return first


def _follows(request: Request, other: Request, block_size: int) -> bool:
    """Whether the request starts with blocks that the other is yet to compute, so that it gains by waiting."""
    end = other.computed - other.computed % block_size + block_size
    return request.root_key == other.root_key and request.content(0, end) == other.content(0, end)
