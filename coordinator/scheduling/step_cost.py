"""A linear model of a step's time, fitted online to the steps that hold prompt chunks."""

from operator import mul
from typing import NamedTuple

_MEMORY = 0.98  # The weight that a measurement keeps at each later one.
_RIDGE = 1e-3  # Steps that are all alike do not determine the weights.


class StepWork(NamedTuple):
    tokens: int
    chunk_pairs: int  # The (query, key) pairs of its prompt chunks.
    decode_keys: int  # The keys that its decodes read.


class StepCost:
    """Least squares on relative errors, so that a stalled step counts for little. No weight is negative."""

    def __init__(self) -> None:
        self._weights = [0.0] * (len(StepWork._fields) + 1)  # The last is the fixed cost.
        self._equations = [[0.0] * (len(self._weights) + 1) for _ in self._weights]  # Normal equations, augmented.

    def seconds(self, work: StepWork) -> float:
        """Zero until a step has been measured."""
        return float(sum(map(mul, self._weights, (*work, 1))))

    def observe(self, work: StepWork, seconds: float) -> None:
        if seconds <= 0:
            return
        sample = [each / seconds for each in (*work, 1, seconds)]
        self._equations = [
            [_MEMORY * old + own * each for old, each in zip(row, sample, strict=True)]
            for row, own in zip(self._equations, sample, strict=False)
        ]
        used = [index for index, row in enumerate(self._equations) if row[index] > 1e-6]
        while min((weights := self._solve(used)).values(), default=0) < 0:
            used = [index for index in used if weights[index] >= 0]
        self._weights = [weights.get(index, 0.0) for index in range(len(self._weights))]

    def _solve(self, used: list[int]) -> dict[int, float]:
        """Gauss-Jordan elimination, for these weights alone. A positive definite system needs no pivoting."""
        rows = {index: list(self._equations[index]) for index in used}
        for index, row in rows.items():
            row[index] *= 1 + _RIDGE
        for index, pivot in rows.items():
            for row in rows.values():
                if row is not pivot:
                    factor = row[index] / pivot[index]
                    row[:] = [own - factor * each for own, each in zip(row, pivot, strict=True)]
        return {index: row[-1] / row[index] for index, row in rows.items()}
