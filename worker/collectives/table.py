"""Which all-reduce runs for how many tokens, and the cache of such tables. A bad cache only costs a new trial."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from shardline.system.files import cache_folder
from shardline.worker.collectives.rendezvous import RankInfo

ONE_SHOT, TWO_SHOT, SHARED_MEMORY = "one-shot", "two-shot", "shared memory"
BACKEND = "backend"
_VERSION = 1  # Of the cache's files. Raise it when the format, the trial or the kernel changes.


@dataclass(frozen=True)
class AllReduceTable:
    reason: str
    # (most tokens, our algorithm), ascending. The backend takes what is beyond the last.
    ours: list[tuple[int, str]] = field(default_factory=list)
    workarounds: tuple[str, ...] = ()  # The variables that NCCL needs here.
    backend_failure: str = ""  # How it fails without them.

    @property
    def rows(self) -> int:
        return self.ours[-1][0] if self.ours else 0

    def algorithm(self, tokens: int) -> str | None:
        return next((algorithm for most, algorithm in self.ours if tokens <= most), None)

    def describe(self, backend: str) -> str:
        ends = [max(run) for _, run in groupby(self.ours, lambda entry: entry[1])]
        ranges = [f"{algorithm} up to {most} token{'s' * (most > 1)}" for most, algorithm in ends]
        choice = ", ".join([*ranges, f"{backend} beyond"]) if ranges else f"{backend} for all sizes"
        text = f"All-reduce: {choice} ({self.reason})."
        if self.workarounds:
            text += f" {backend} runs with {' '.join(self.workarounds)}, as its trial failed: {self.backend_failure}."
        return text


def sizes(info: RankInfo) -> tuple[int, ...]:
    """The token counts that are timed. Each stands for those between it and the one before."""
    return (1, 2, 4, 8, 16, 32, 64, 128, 256) if info.on_gpu else (1, 8, 64, 512)


def algorithms(info: RankInfo) -> tuple[str, ...]:
    return (ONE_SHOT, TWO_SHOT) if info.on_gpu else (SHARED_MEMORY,)


def load_table(info: RankInfo, key: object) -> AllReduceTable | None:
    with suppress(OSError, RuntimeError, ValueError, TypeError, KeyError):
        saved = json.loads(table_path(key).read_text())
        fields = saved["table"]
        ours = [(most, algorithm) for most, algorithm in fields["ours"]]
        usable = all(most in sizes(info) and algorithm in algorithms(info) for most, algorithm in ours)
        if saved["version"] == _VERSION and usable and ours == sorted(ours):
            return AllReduceTable(str(fields["reason"]), ours)
    return None


def save_table(key: object, table: AllReduceTable) -> None:
    """Workarounds are not stored: only a trial in which nothing failed is cached."""
    fields = {"reason": table.reason, "ours": table.ours}
    with suppress(OSError, RuntimeError):  # The latter for a user with no home.
        path = table_path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps({"version": _VERSION, "key": key, "table": fields}, indent=1))
        draft.replace(path)


def table_path(key: object) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return cache_folder() / f"all-reduce-{digest[:16]}.json"
