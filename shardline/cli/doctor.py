"""`shardline doctor`: can this machine serve, and what holds it back?"""

import json
from dataclasses import asdict
from typing import Annotated

from shardline.config.flags import Flag
from shardline.config.settings import Device
from shardline.errors import ConfigError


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
            print(finding, flush=True)
    errors = [finding for finding in findings if finding.status == "error"]
    if as_json:
        print(json.dumps({"version": 1, "ok": not errors, "findings": list(map(asdict, findings))}), flush=True)
    if errors:
        raise ConfigError(f"Serving could not work. {errors[0].text}")
