"""`shardline doctor`: can this machine serve, and what holds it back?"""

import json
import textwrap
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from shardline.errors import ConfigError

if TYPE_CHECKING:
    from shardline.doctor.findings import Finding

_INDENT = " " * 24


def doctor(
    ranks: Annotated[
        int | None, typer.Option(help="Ranks for the all-reduce. By default one a GPU, or 2 on the CPU.")
    ] = None,
    hidden_size: Annotated[int, typer.Option(help="The width of the rows to sum: your model's hidden_size.")] = 4096,
    device: Annotated[str, typer.Option(help="auto, cuda or cpu.")] = "auto",
    timeout: Annotated[float, typer.Option(help="Seconds after which a step counts as hung.")] = 90,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not text.")] = False,
) -> None:
    """Check the driver, GPUs, topology, shared memory and peer access, and time the all-reduce."""
    from shardline.doctor.examination import examine

    for flag, value, most in (
        ("--ranks", ranks, 64),
        ("--hidden-size", hidden_size, 32768),
        ("--timeout", timeout, 1200),
    ):
        if value is not None and not 1 <= value <= most:
            raise ConfigError(f"{flag} is {value}; it must be from 1 to {most}.")
    if device not in ("auto", "cuda", "cpu"):
        raise ConfigError(f"--device is {device!r}; it must be one of auto, cuda, cpu.")
    findings = []
    for finding in examine(device, ranks, hidden_size, timeout):
        findings.append(finding)
        if not as_json:
            print(format_finding(finding), flush=True)
    errors = [finding for finding in findings if finding.status == "error"]
    if as_json:
        print(json.dumps({"version": 1, "ok": not errors, "findings": list(map(asdict, findings))}), flush=True)
    if errors:
        raise ConfigError(f"Serving could not work. {errors[0].text}")


def format_finding(finding: "Finding") -> str:
    def wrapped(text: str, first: str) -> list[str]:
        printable = "".join(letter if letter.isprintable() else " " for letter in text)  # Some is libraries' output.
        return textwrap.wrap(printable, 120, initial_indent=first, subsequent_indent=_INDENT, break_on_hyphens=False)

    lines = wrapped(finding.text, f"{finding.status:<9}{finding.check:<15}")
    lines += wrapped(finding.advice or "", _INDENT)
    if finding.timings:
        _, *names = finding.timings[0]
        lines.append(f"{_INDENT}tokens" + "".join(f"{name + ', us':>20}" for name in names))
        for row in finding.timings:
            lines.append(f"{_INDENT}{row['tokens']:>6}" + "".join(f"{row[name]:>20,.1f}" for name in names))
    return "\n".join(lines)
