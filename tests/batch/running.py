"""Running `shardline batch`, and Ray clusters for it, as real processes that reach nothing but loopback."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
from huggingface_hub import constants

from tests.serving import SHARDLINE, wait_until

RAY = str(Path(sys.executable).with_name("ray"))


def private_environment(home: Path) -> dict[str, str]:
    """For processes whose Ray keeps to `home` and to loopback, and which `descendants` can find."""
    # Without this file, Ray asks cloud metadata services where it is, even with usage reporting off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
        "HOME": str(home),
        "HF_HOME": constants.HF_HOME,
        "RAY_TMPDIR": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # `ray start` would report that reporting is off.
        "TEST_BATCH": str(home),
    }


@contextlib.contextmanager
def private_home() -> Iterator[dict[str, str]]:
    """Yields the environment, and afterwards kills whatever still runs in it."""
    # Ray puts sockets in it, whose paths must be short.
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp", ignore_cleanup_errors=True) as home:
        environment = private_environment(Path(home))
        try:
            yield environment
        finally:
            for process in descendants(environment):
                with contextlib.suppress(psutil.Error):
                    process.kill()


def descendants(environment: dict[str, str], *words: str) -> list[psutil.Process]:
    """The live processes of this environment, orphans included, whose command has these arguments."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("TEST_BATCH") == environment["TEST_BATCH"] and {*words} <= {*process.cmdline()}:
                found.append(process)
    return found


def wait_until_all_end(environment: dict[str, str]) -> None:
    try:
        wait_until(lambda: not descendants(environment), "all processes to end", 60)
    except AssertionError as error:
        for process in descendants(environment):
            with contextlib.suppress(psutil.Error):
                error.add_note(f"Still {process.status()}: {' '.join(process.cmdline())[:200]}")
        raise


class Run:
    """One command, with its output in `log`."""

    def __init__(self, environment, *command):
        self._log = Path(environment["HOME"]) / f"{secrets.token_hex(4)}.log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), env=environment, stdout=log, stderr=log, start_new_session=True
            )

    @property
    def log(self) -> str:
        return self._log.read_text()

    def wait_for(self, condition, what):
        with self._log_on_timeout():
            outcome = wait_until(lambda: condition() or self.process.poll() is not None, what, 400)
        assert self.process.poll() is None, f"it ended before {what}:\n{self.log}"
        return outcome

    def ends(self, status=0) -> str:
        with self._log_on_timeout():
            self.process.wait(400)
        assert self.process.returncode == status, self.log
        assert "Traceback" not in self.log, self.log
        return self.log

    @contextlib.contextmanager
    def _log_on_timeout(self):
        try:
            yield
        except (AssertionError, subprocess.TimeoutExpired) as timeout:
            timeout.add_note(self.log)
            raise


def batch(environment, *args) -> Run:
    return Run(environment, *SHARDLINE, "batch", *args)


def write_rows(path: Path, rows) -> Path:
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def results(path: Path) -> list[dict]:
    files = sorted(path.glob("part-*.jsonl")) if path.is_dir() else [path]
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def free_port() -> int:
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        return taken.getsockname()[1]


@dataclass
class RayCluster:
    environment: dict[str, str]  # With the token.
    dashboard: str
    address: str

    def add_node(self, *flags) -> Run:
        environment = self.environment | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}  # Else it refuses a second node.
        return self.start(environment, "--address", self.address, "--node-ip-address", "127.0.0.3", *flags)

    def start(self, environment, *flags) -> Run:
        ports = ["--dashboard-agent-listen-port", free_port(), "--min-worker-port", 0, "--max-worker-port", 0]
        node = Run(environment, RAY, "start", "--block", "--disable-usage-stats", *ports, *flags)
        node.wait_for(lambda: "Ray runtime started" in node.log, "Ray's start")
        return node


@contextlib.contextmanager
def ray_cluster(*head_flags, host="127.0.0.1") -> Iterator[RayCluster]:
    """With token authentication, as users' clusters have."""
    with private_home() as environment:
        token = Path(environment["HOME"]) / "token"
        token.write_text(secrets.token_hex(32))
        environment |= {"RAY_AUTH_TOKEN_PATH": str(token), "PYTHONUNBUFFERED": "1"}
        port, dashboard = free_port(), free_port()
        cluster = RayCluster(environment, f"http://127.0.0.1:{dashboard}", f"{host}:{port}")
        ports = ["--port", port, "--dashboard-port", dashboard, "--ray-client-server-port", free_port()]
        head = cluster.start(environment, "--head", "--node-ip-address", host, *ports, *head_flags)
        try:
            yield cluster
        finally:
            head.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                head.process.wait(10)
