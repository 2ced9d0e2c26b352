"""`shardline doctor`: can this machine serve, and what holds it back?"""

import json
import textwrap
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from shardline.config.flags import Flag
from shardline.config.settings import Device
from shardline.errors import ConfigError

if TYPE_CHECKING:
    from shardline.doctor.findings import Finding

_INDENT = " " * 24


def doctor(
    ranks: Annotated[
        int | None, Flag("Ranks for the all-reduce. By default one a GPU, or 2 on the CPU.", least=1, most=64)
    ] = None,
    hidden_size: Annotated[int, Flag("The width of the rows to sum, as in your model.", least=1, most=32768)] = 4096,
    device: Annotated[Device, Flag("auto takes the GPUs, if there are any.")] = "auto",
    timeout: Annotated[float, Flag("Seconds after which a step counts as hung.", least=1, most=1200)] = 90,
    as_json: Annotated[bool, Flag("Print JSON, not text.", name="--json")] = False,
) -> None:
    """Check the driver, GPUs, topology, shared memory and peer access, and time the all-reduce."""
    from shardline.doctor.examination import examine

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
