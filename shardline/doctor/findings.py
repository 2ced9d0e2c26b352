"""What a check reports, and how it gets from the check's process to the doctor."""

import json
import os
import sys
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Literal, NoReturn

from shardline.system.process import end_when_stdin_closes

Status = Literal["ok", "warning", "error"]  # With an error, serving could not work.
MARK = "shardline-finding "  # Libraries print too.
_INDENT = " " * 24


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    text: str
    advice: str | None = None
    # The all-reduce's microseconds, by number of tokens and by implementation.
    timings: list[dict[str, float]] = field(default_factory=list)

    def __str__(self) -> str:
        def wrapped(text: str, first: str) -> list[str]:
            shown = "".join(char if char.isprintable() else " " for char in text)  # It may quote a library's output.
            return textwrap.wrap(shown, 120, initial_indent=first, subsequent_indent=_INDENT, break_on_hyphens=False)

        lines = wrapped(self.text, f"{self.status:<9}{self.check:<15}")
        lines += wrapped(self.advice or "", _INDENT)
        if self.timings:
            _, *names = self.timings[0]
            lines.append(f"{_INDENT}tokens" + "".join(f"{name + ', us':>20}" for name in names))
            for row in self.timings:
                lines.append(f"{_INDENT}{row['tokens']:>6}" + "".join(f"{row[name]:>20,.1f}" for name in names))
        return "\n".join(lines)


def warn_if(condition: object, check: str, text: str, advice: str) -> Finding:
    return Finding(check, "warning", text, advice) if condition else Finding(check, "ok", text)


def run_as_check(examine: Callable[..., Iterable[Finding]]) -> NoReturn:
    """The entry point of a check's process. Each finding is sent at once, so that a later hang does not lose it."""
    end_when_stdin_closes()
    for finding in examine(*json.loads(sys.argv[1])):
        print(f"\n{MARK}{json.dumps(asdict(finding))}", flush=True)
    os._exit(0)  # Tidying up after a failed collective may hang.
