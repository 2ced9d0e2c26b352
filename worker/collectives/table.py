"""Which all-reduce runs for how many tokens, and why."""

from dataclasses import dataclass, field
from itertools import groupby

from shardline.worker.collectives.rank_info import Seat

ONE_SHOT, TWO_SHOT, SHARED_MEMORY = "one-shot", "two-shot", "shared memory"
LIBRARY = "library"


@dataclass(frozen=True)
class Table:
    reason: str
    # (most tokens, our algorithm), ascending. The library takes what is beyond the last.
    ours: list[tuple[int, str]] = field(default_factory=list)
    workarounds: tuple[str, ...] = ()  # The variables that NCCL needs here.
    library_failure: str = ""  # How it fails without them.

    @property
    def rows(self) -> int:
        return self.ours[-1][0] if self.ours else 0

    def algorithm(self, tokens: int) -> str | None:
        return next((algorithm for most, algorithm in self.ours if tokens <= most), None)

    def describe(self, library: str) -> str:
        ends = [max(run) for _, run in groupby(self.ours, lambda entry: entry[1])]
        ranges = [f"{algorithm} up to {most} token{'s' * (most > 1)}" for most, algorithm in ends]
        choice = ", ".join([*ranges, f"{library} beyond"]) if ranges else f"{library} for all sizes"
        text = f"All-reduce: {choice} ({self.reason})."
        if self.workarounds:
            text += f" {library} runs with {' '.join(self.workarounds)}, as its trial failed: {self.library_failure}."
        return text


def sizes(seat: Seat) -> tuple[int, ...]:
    """The token counts that are timed. Each stands for those between it and the one before."""
    return (1, 2, 4, 8, 16, 32, 64, 128, 256) if seat.on_gpu else (1, 8, 64, 512)


def algorithms(seat: Seat) -> tuple[str, ...]:
    return (ONE_SHOT, TWO_SHOT) if seat.on_gpu else (SHARED_MEMORY,)


def forced_table(seat: Seat, reason: str) -> Table:
    small, large = algorithms(seat)[0], algorithms(seat)[-1]
    return Table(reason, [(8, small), (sizes(seat)[-1], large)])


def fastest_table(seat: Seat, seconds: list[dict[str, float]]) -> Table:
    """`seconds` holds the time of each algorithm and of LIBRARY for each of `sizes`, at least until LIBRARY wins."""
    ours = []
    for tokens, times in zip(sizes(seat), seconds, strict=False):
        fastest = min(times, key=times.__getitem__)
        if fastest == LIBRARY:
            break
        ours.append((tokens, fastest))
    our_time = min(seconds[0][algorithm] for algorithm in algorithms(seat))
    figures = f"for one token ours took {our_time * 1e6:.0f} us and {seat.library} {seconds[0][LIBRARY] * 1e6:.0f} us"
    return Table(figures if ours else f"ours is slower: {figures}", ours)
