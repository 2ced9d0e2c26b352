"""What a check reports, and how it gets from the check's process to the doctor."""

import json
import os
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Literal, NoReturn

Status = Literal["ok", "warning", "error"]  # With an error, serving could not work.
MARK = "shardline-finding "  # Libraries print too.


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    text: str
    advice: str | None = None
    # Of the all-reduce: for each number of tokens, each contender's microseconds.
    timings: list[dict[str, float]] = field(default_factory=list)


def run_as_check(examine: Callable[..., Iterable[Finding]]) -> NoReturn:
    """A check's main. Each finding is sent at once, so that a later hang does not lose it."""

    def end_with_the_doctor() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=end_with_the_doctor, daemon=True).start()
    for finding in examine(*json.loads(sys.argv[1])):
        print(f"\n{MARK}{json.dumps(asdict(finding))}", flush=True)
    os._exit(0)  # Tidying up after a failed collective may hang.
