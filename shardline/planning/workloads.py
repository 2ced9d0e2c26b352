"""The workloads that `plan` predicts and `bench` measures."""

from dataclasses import dataclass
from typing import Literal

Shapes = list[tuple[int, int]]  # Tokens in and out, of requests that are sent at once.


@dataclass(frozen=True)
class Workload:
    shapes: Shapes
    unit: Literal["ms/token", "ms", "tokens/s"]
    runs: int  # The figure is from their median.

    @property
    def context(self) -> int:
        return max(tokens_in + tokens_out for tokens_in, tokens_out in self.shapes)

    def figure(self, seconds: float, first_token_seconds: float) -> float:
        tokens_out = sum(out for _, out in self.shapes)
        if self.unit == "ms/token":
            return (seconds - first_token_seconds) / (tokens_out - 1) * 1e3
        return seconds * 1e3 if self.unit == "ms" else tokens_out / seconds

    @property
    def first_token_shapes(self) -> Shapes:
        return [(tokens_in, 1) for tokens_in, _ in self.shapes]


WORKLOADS = {
    "chat": Workload([(128, 257)], "ms/token", 3),
    "long": Workload([(30000, 257)], "ms/token", 2),
    "prefill": Workload([(8192, 1)], "ms", 3),
    "batch64": Workload([(1024, 256)] * 64, "tokens/s", 2),
    "mixed": Workload([(100 + 397 * i % 925, 100 + 631 * i % 925) for i in range(256)], "tokens/s", 1),
}
