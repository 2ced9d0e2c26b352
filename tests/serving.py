"""Running `shardline serve` as a real process."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil
import pytest

SHARDLINE = (sys.executable, "-m", "shardline")
_READY_LINE = re.compile(r"^Serving (.+) at (http://\S+) and grpc://(\S+)$", re.MULTILINE)


def wait_until(condition: Callable[[], object], what: str, seconds: float = 240):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return outcome


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def with_fault(fault: str) -> dict[str, str]:
    """An environment in which workers fail as this function of tests/worker/faults/sitecustomize.py says."""
    return {"PYTHONPATH": str(Path(__file__).parent / "worker" / "faults"), "TEST_FAULT": fault}


class Server:
    """A launched server. `model_name`, `http_url` and `grpc_address` are set by `wait_ready`."""

    def __init__(self, process: subprocess.Popen, log_file: Path, marker: str):
        self.process = process
        self._log_file = log_file
        self._marker = marker

    @property
    def log(self) -> str:
        """Standard output and error so far, the workers' included."""
        return self._log_file.read_text()

    def wait_ready(self) -> None:
        wait_until(lambda: _READY_LINE.search(self.log) or self.process.poll() is not None, "the ready line")
        ready = _READY_LINE.search(self.log)
        assert ready, f"serve exited with {self.process.returncode}:\n{self.log}"
        self.model_name, self.http_url, self.grpc_address = ready.groups()

    def wait_exit(self) -> int:
        """The exit status, having checked that no worker is left."""
        status = self.process.wait(240)
        assert not self.workers(), "a worker outlived serve"
        return status

    def workers(self) -> dict[int, psutil.Process]:
        """This server's live workers by slot, orphans included."""
        found = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                command = process.cmdline()
                if "shardline.worker" in command and process.environ().get("TEST_SERVER") == self._marker:
                    found[int(command[command.index("--slot") + 1])] = process
        return found

    def metric(self, name: str) -> float:
        """The value of one Prometheus sample, named without its `shardline_` prefix."""
        with urllib.request.urlopen(f"{self.http_url}/metrics", timeout=30) as reply:
            lines = reply.read().decode().splitlines()
        return float(dict(line.rsplit(" ", 1) for line in lines if line)[f"shardline_{name}"])


@contextlib.contextmanager
def launch(
    model: str | Path,
    *flags: object,
    command: Sequence[str] = SHARDLINE,
    env: dict[str, str] | None = None,
    cwd: Path | None = None,
) -> Iterator[Server]:
    """Start a server on free ports and on the CPU, unless `flags` say otherwise. Does not wait for it."""
    defaults = ["--port", "0", "--grpc-port", "0", "--device", "cpu"]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [*command, "serve", str(model), *defaults, *map(str, flags)],
            stdout=log,
            stderr=log,
            env=os.environ | {"TEST_SERVER": log.name} | (env or {}),
            cwd=cwd,
        )
        server = Server(process, Path(log.name), marker=log.name)
        try:
            yield server
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()
            process.wait()
            for worker in server.workers().values():
                worker.kill()
            print(server.log)  # pytest shows it if the test failed.


@contextlib.contextmanager
def serve(model: str | Path, *flags: object, **options) -> Iterator[Server]:
    """`launch`, and wait until it serves."""
    with launch(model, *flags, **options) as server:
        server.wait_ready()
        yield server
