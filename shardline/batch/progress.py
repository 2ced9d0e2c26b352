"""How far a job has come: a bar on a terminal, and otherwise a line in the log now and then."""

import logging
import sys
import time
from collections import deque
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from rich import progress
from rich.console import Console

from shardline.batch.answers import token_counts
from shardline.batch.rows import Outcome

log = logging.getLogger(__name__)

_RATE_SECONDS = 60.0
_LOG_SECONDS = 10.0


@dataclass
class Tally:
    rows: int = 0
    errors: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0  # From the first row's sending to the latest answer.

    def count(self, outcome: Outcome) -> None:
        self.rows += 1
        if outcome.code is not None:
            self.errors += 1
        elif usage := token_counts(outcome.body):
            self.prompt_tokens += usage["prompt_tokens"]
            self.completion_tokens += usage["completion_tokens"]

    @property
    def timed_tokens(self) -> int:
        """Those generated, or with a pooling model those read."""
        return self.completion_tokens or self.prompt_tokens

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: value + getattr(other, name) for name, value in vars(self).items()})


class Progress:
    """`show` takes this run's tally so far. `saved` is the rows of earlier runs."""

    def __init__(self, total: int, saved: int, bar: bool = True) -> None:
        self._total, self._saved = total, saved
        self._recent: deque[tuple[float, Tally]] = deque()
        self._logged_at = 0.0
        self._bar = None
        if bar and sys.stderr.isatty():
            columns = progress.BarColumn(None), progress.TextColumn("{task.description}", markup=False)
            self._bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, expand=True)
            self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def summary(self) -> str:
        tally = self._recent[-1][1]
        seconds = max(tally.seconds, 1e-3)
        return (
            f"Read {tally.prompt_tokens:,} tokens and generated {tally.completion_tokens:,} in {seconds:,.1f} s: "
            f"{tally.timed_tokens / seconds:,.0f} tokens/s."
        )

    def show(self, tally: Tally) -> None:
        now = time.monotonic()
        if not self._recent:
            self._logged_at = now
        self._recent.append((now, tally))
        while now - self._recent[0][0] > _RATE_SECONDS:
            self._recent.popleft()
        done = min(self._saved + tally.rows, self._total)  # A block that Ray runs again is counted twice.
        text = f"{done:,} of {self._total:,} rows, {tally.errors:,} errors{self._pace(self._total - done)}"
        if self._bar is not None:
            self._bar.update(self._task, completed=done, description=text)
            self._bar.start()
        elif now - self._logged_at >= _LOG_SECONDS:
            log.info("%s", text)
            self._logged_at = now

    def _pace(self, rows_left: int) -> str:
        (then, before), (now, tally) = self._recent[0], self._recent[-1]
        if tally.timed_tokens == before.timed_tokens:
            return ""
        tokens_a_second = (tally.timed_tokens - before.timed_tokens) / (now - then)
        left = timedelta(seconds=round(rows_left * (now - then) / (tally.rows - before.rows)))
        return f", {tokens_a_second:,.0f} tokens/s, {left} left"
