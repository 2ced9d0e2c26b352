"""The size of prompt chunks while replies stream, so that a long prompt does not freeze them."""

import math
from bisect import bisect_left
from collections.abc import Sequence

from shardline.coordinator.scheduling.messages import StepPlan
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.step_cost import StepCost, StepWork

GAP_SECONDS = 0.042
_DECODE_MULTIPLE = 2.5  # A step may take this many decode passes, so that prompts get over half of a slow device.
_FIXED_MULTIPLE = 1.25  # Of the time that a chunk of any size takes, as when it fetches all offloaded experts.
_SHORT_QUEUE = 4
_LEAST_SHARE = 16  # Under this fraction of a full step, GEMMs are inefficient.
# Prompts whose first token would come later than this take full steps, from an allowance that keeps those rare.
_LATE_SECONDS = 0.5
_STEPS_PER_FULL_STEP = 256
_MOST_FULL_STEPS = 6.0


def step_sizes(most: int) -> list[int]:
    """These need no padding in a CUDA graph, and fill whole GEMM tiles."""
    sizes = [32, 64, 128, 256, 384, 512, 768, *range(1024, most, 512)]
    return [size for size in sizes if most / _LEAST_SHARE <= size < most] + [most]


def causal_pairs(start: int, tokens: int) -> int:
    return tokens * start + tokens * (tokens + 1) // 2


class ChunkSizer:
    def __init__(self, max_step_tokens: int) -> None:
        self._sizes = step_sizes(max_step_tokens)
        self.cost = StepCost()
        self._in_backlog = False
        self._full_steps = _MOST_FULL_STEPS
        self._limit_seconds = math.inf  # Of the step that is being planned.

    def observe(self, plan: StepPlan, busy_seconds: float) -> None:
        self._full_steps = min(self._full_steps + 1 / _STEPS_PER_FULL_STEP, _MOST_FULL_STEPS)
        if plan.prefill_counts and not (plan.images and plan.images.new_images):  # The tower's time is not a chunk's.
            self.cost.observe(StepWork(plan.token_count, plan.chunk_pairs, plan.decode_keys), busy_seconds)

    def begin(
        self, plan: StepPlan, prefilling: Sequence[Request], waiting: int, decode_seconds: float, clock: int
    ) -> None:
        """Set the time limit of a plan that has its decodes. `clock` is that of `Request.queued_at`."""
        plan.decode_keys = sum(request.computed for request in plan.entries)
        streams = sum(request.is_streamed for request in plan.entries)
        # Once more requests wait than stream, throughput comes first, until the queue is short.
        self._in_backlog = waiting > max(_SHORT_QUEUE, 0 if self._in_backlog else streams)
        self._limit_seconds = math.inf
        if not streams or self._in_backlog:
            return
        if self._full_steps >= 1 and self._is_late(prefilling, clock):
            self._full_steps -= 1
            return
        # While every step has chunks, the measured time of a decode pass grows stale.
        fixed = self.cost.seconds(StepWork(0, 0, 0))
        decodes = max(decode_seconds, self.cost.seconds(StepWork(len(plan.entries), 0, plan.decode_keys)) - fixed)
        self._limit_seconds = max(GAP_SECONDS, _DECODE_MULTIPLE * decodes, _FIXED_MULTIPLE * fixed)

    def fit(self, plan: StepPlan, start: int, wanted: int) -> int:
        """How many of a prompt's `wanted` tokens from position `start` the plan has room for, perhaps none."""
        taken, sizes = plan.token_count, self._sizes
        if self._limit_seconds == math.inf:
            return min(wanted, sizes[-1] - taken)
        least = min(bisect_left(sizes, 2 * (len(plan.entries) - len(plan.prefill_counts))), len(sizes) - 1)
        for size in reversed(sizes[least : max(least, bisect_left(sizes, taken + wanted)) + 1]):
            tokens = max(0, min(wanted, size - taken))
            work = StepWork(taken + tokens, plan.chunk_pairs + causal_pairs(start, tokens), plan.decode_keys)
            if self.cost.seconds(work) <= self._limit_seconds:
                break
        return tokens

    def _is_late(self, prefilling: Sequence[Request], clock: int) -> bool:
        """Whether a full step would have work, and the first of these prompts will end late even so."""
        left = [(request.computed, len(request.tokens) - request.computed) for request in prefilling]
        if not left or 2 * sum(tokens for _, tokens in left) < self._sizes[-1]:
            return False
        tokens = clock - prefilling[0].queued_at + sum(tokens for _, tokens in left)
        return self.cost.seconds(StepWork(tokens, sum(causal_pairs(*each) for each in left), 0)) > _LATE_SECONDS
