"""Running the checks in turn, each under a deadline."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import IO

from shardline.doctor.findings import MARK, Finding
from shardline.doctor.host import examine_host
from shardline.errors import ConfigError
from shardline.system.process import spawn

_TRIAL_STAGES = 12  # Starting, up to four trials of ours, and one of NCCL or gloo alone. Few can hang in one run.
_REAP_SECONDS = 5
_HUNG_ADVICE = "If nvidia-smi hangs too, reset the GPU or restart the machine. If it is only slow, raise --timeout."


def examine(device: str, ranks: int | None, hidden: int, seconds: float) -> Iterator[Finding]:
    yield from examine_host()
    found = []
    if device != "cpu":
        found += run_check("driver", "shardline.doctor.driver", [[]], seconds)
        yield from found
    has_gpus = any(finding.check == "gpu" for finding in found)
    software = run_check("software", "shardline.worker.tools.doctor", [["cuda" if has_gpus else device]], seconds)
    yield from software
    if any(finding.status == "error" for finding in software):
        return
    gpus = sum(finding.check == "kernel" for finding in software)
    ranks = ranks or gpus or 2
    if 0 < gpus < ranks and os.environ.get("SHARDLINE_SHARE_GPUS") != "1":
        raise ConfigError(
            f"--ranks is {ranks}, but {gpus} GPU(s) are visible. "
            f"Pass --ranks {gpus}, or set SHARDLINE_SHARE_GPUS=1 to let ranks share them."
        )
    if ranks == 1:
        advice = "To check the sums on one GPU, run SHARDLINE_SHARE_GPUS=1 shardline doctor --ranks 2."
        text = f"{'One GPU' if gpus == 1 else 'One rank'} needs none, so none was tried."
        yield Finding("all-reduce", "ok", text, advice if gpus == 1 else None)
        return
    # Bound here because torch, left to itself, would listen on every interface.
    with socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN) as listener:
        gang = [ranks, f"127.0.0.1:{listener.getsockname()[1]}", listener.fileno(), "cuda" if gpus else "cpu"]
        arguments = [[rank, *gang, hidden, seconds] for rank in range(ranks)]
        yield from run_check(
            "all-reduce", "shardline.worker.tools.doctor_gang", arguments, seconds * _TRIAL_STAGES, [listener.fileno()]
        )


def run_check(
    check: str, module: str, arguments: Sequence[Sequence[object]], seconds: float, descriptors: Sequence[int] = ()
) -> list[Finding]:
    """Run `module` once for each list of arguments. Returns the first one's findings, plus any crash or hang."""
    with ExitStack() as stack:
        outputs: dict[subprocess.Popen[bytes], IO[bytes]] = {}
        for own in arguments:
            output = stack.enter_context(tempfile.TemporaryFile())  # A pipe could fill.
            process = spawn(module, json.dumps(own), stdout=output, stderr=output, pass_fds=descriptors)
            stack.callback(_end, process)
            outputs[process] = output
        first, deadline = next(iter(outputs)), time.monotonic() + seconds
        while first.poll() is None and not any(each.poll() for each in outputs) and time.monotonic() < deadline:
            time.sleep(0.02)
        if "NCCL_DEBUG" in os.environ:
            sys.stderr.writelines(f"{line}\n" for output in outputs.values() for line in _other_output(output))
        lines = _lines(outputs[first])
        findings = [Finding(**json.loads(line.removeprefix(MARK))) for line in lines if line.startswith(MARK)]
        if first.returncode == 0:
            return findings
        crashed = next((process for process in outputs if process.returncode), None)
        if crashed is None:
            return [*findings, Finding(check, "error", f"The check hung for {seconds:g} s.", _HUNG_ADVICE)]
        said = _other_output(outputs[crashed])
        text = f"The check ended with status {crashed.returncode}" + (f": {said[-1].strip()}" if said else ".")
        return [*findings, Finding(check, "error", text, "A worker would fail alike. Check the install and `dmesg`.")]


def _lines(output: IO[bytes]) -> list[str]:
    written = os.pread(output.fileno(), os.fstat(output.fileno()).st_size, 0)  # The writer shares our position.
    return written.decode(errors="replace").splitlines()


def _other_output(output: IO[bytes]) -> list[str]:
    return [line for line in _lines(output) if line.strip() and not line.startswith(MARK)]


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    assert process.stdin
    process.stdin.close()
    with suppress(subprocess.TimeoutExpired):  # One that is stuck in the driver may never go.
        process.wait(_REAP_SECONDS)
