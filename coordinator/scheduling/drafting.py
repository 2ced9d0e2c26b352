"""Whether to speculate in the next step, from what speculating has saved or cost so far."""

import math

from shardline.coordinator.scheduling.messages import StepPlan

# Credit is time, counted in plain passes.
_MOST_CREDIT = 8.0  # What a run of bad drafts may lose before drafting stops.
_CREDIT_TO_RESUME = 2.0
_ALLOWANCE = 0.01  # What a plain pass earns: the share of the time that goes to trying again.
_PASSES_BETWEEN_TIMINGS = 256


class SpeculationGate:
    """Keeps a running credit: the time that speculation has saved, less what it has lost. At zero, it pauses."""

    def __init__(self, most_rows: int) -> None:
        self._most_rows = most_rows
        self._credit, self._drafting = _MOST_CREDIT, True
        self._passes = 0
        # Both by size of step:
        self._plain_seconds: dict[int, float] = {}
        self._next_timing: dict[int, int] = {}

    def should_speculate(self, rows: int) -> bool:
        """Also false now and then so that a pass without drafts is timed, as the baseline."""
        timed = self._passes < self._next_timing.get(_size(rows), 0)
        return self._drafting and rows <= self._most_rows and timed

    def note_plan(self, plan: StepPlan) -> None:
        """Like `observe`, only for steps without prompt chunks."""
        self._passes += plan.repeat
        if not plan.speculates:
            self._next_timing[_size(len(plan.entries))] = self._passes + _PASSES_BETWEEN_TIMINGS

    def observe(self, plan: StepPlan, busy_seconds: float, drawn: int) -> None:
        size, drawn_a_row = _size(len(plan.entries)), drawn / len(plan.entries)
        if not plan.speculates:
            if drawn_a_row > 0.8 * plan.repeat:  # Finished rows make a pass look cheap.
                self._plain_seconds[size] = busy_seconds / plan.repeat
            self._credit += _ALLOWANCE * plan.repeat
        elif plain_seconds := self._plain_seconds.get(size):
            gain = max(drawn_a_row, plan.repeat) - busy_seconds / plain_seconds
            self._credit += max(gain, -plan.most_drafts)  # Any more is a stall, not the drafts' doing.
        self._credit = min(self._credit, _MOST_CREDIT)
        self._drafting = self._credit > (0 if self._drafting else _CREDIT_TO_RESUME)


def _size(rows: int) -> int:
    """The bucket of a batch size. Those in one bucket are within a fifth of each other."""
    return round(4 * math.log2(rows))
