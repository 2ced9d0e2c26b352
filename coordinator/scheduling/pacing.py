"""How far to plan ahead: enough that the device never waits, yet little enough that arrivals do not."""

import math
from collections.abc import Sequence
from itertools import islice

from shardline.coordinator.scheduling.messages import StepPlan

MIN_IN_FLIGHT = 2
MAX_IN_FLIGHT = 4
MAX_REPEAT = 8
_STEP_SECONDS = 0.004  # A message's round trip through Python must fit well inside this.
_BACKLOG_SECONDS = 0.010
_GATHERING_SECONDS = 0.010  # About ten requests can be read in this time.
_SMOOTHING = 0.25


class Pacer:
    """Estimates device time from recent results. Until there are some, every step counts as long."""

    def __init__(self) -> None:
        self.decode_pass_seconds = math.inf
        self._prefill_token_seconds = self._least_token_seconds = math.inf

    def observe(self, plan: StepPlan, busy_seconds: float) -> None:
        if plan.prefill_counts:
            seconds = busy_seconds / plan.token_count
            self._prefill_token_seconds = _blend(self._prefill_token_seconds, seconds)
            self._least_token_seconds = min(self._least_token_seconds, seconds)
        else:
            self.decode_pass_seconds = _blend(self.decode_pass_seconds, busy_seconds / plan.repeat)

    def decode_repeat(self) -> int:
        if self.decode_pass_seconds * MAX_REPEAT <= _STEP_SECONDS:
            return MAX_REPEAT
        return max(1, round(_STEP_SECONDS / self.decode_pass_seconds))

    def wants_step(self, in_flight: Sequence[StepPlan]) -> bool:
        if len(in_flight) < MIN_IN_FLIGHT:
            return True
        backlog = sum(self._estimate(plan) for plan in islice(in_flight, 1, None))
        return len(in_flight) < MAX_IN_FLIGHT and backlog < _BACKLOG_SECONDS

    def gathering_seconds(self, first: StepPlan) -> float:
        """How long the step after an idle device's first can safely wait for the rest of a burst of requests."""
        spare = self._least_token_seconds * first.token_count - _STEP_SECONDS
        return min(spare, _GATHERING_SECONDS) if 0 < spare < math.inf else 0.0

    def _estimate(self, plan: StepPlan) -> float:
        if plan.prefill_counts:
            return max(self.decode_pass_seconds, self._prefill_token_seconds * plan.token_count)
        return self.decode_pass_seconds * plan.repeat


def _blend(average: float, sample: float) -> float:
    return sample if average == math.inf else average + _SMOOTHING * (sample - average)
