"""`shardline coordinator` and `shardline worker` as real processes, on this host or on those of network.py."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from tests.serving import wait_until

SHARDLINE = (sys.executable, "-m", "shardline")
SIMULATED_WORKER = (sys.executable, str(Path(__file__).parents[2] / "scripts" / "simulated_worker.py"))
PATIENCE_SECONDS = 180


class ThisHost:
    address = "127.0.0.1"
    command: Sequence[str] = ()

    def connect(self, port: int) -> socket.socket:
        return socket.create_connection((self.address, port), PATIENCE_SECONDS)


HERE = ThisHost()


class Process:
    def __init__(self, command: Sequence[object], log_file: Path, env: dict[str, str] | None, host) -> None:
        self.host, self._log_file = host, log_file
        inherited = {name: value for name, value in os.environ.items() if name != "SHARDLINE_JOIN_TOKEN"}
        # One thread a rank, as several workers share the cores without knowing it.
        env = inherited | {"TEST_PROCESS": str(log_file), "OMP_NUM_THREADS": "1"} | (env or {})
        with log_file.open("wb") as log:
            self.process = subprocess.Popen([*host.command, *map(str, command)], stdout=log, stderr=log, env=env)

    @property
    def log(self) -> str:
        return self._log_file.read_text()

    def wait_for(self, pattern: str, times: int = 1):
        """What the last match in the log captures."""

        def has_ended_or_said() -> bool:
            return self.process.poll() is not None or len(re.findall(pattern, self.log)) >= times

        wait_until(has_ended_or_said, f"{pattern!r} in {self._log_file.name}", PATIENCE_SECONDS)
        found = re.findall(pattern, self.log)
        assert len(found) >= times, f"it exited with {self.process.returncode} before {pattern!r}"
        return found[-1]

    def wait_exit(self) -> int:
        status = self.process.wait(PATIENCE_SECONDS)
        assert not self.ranks(), "a rank outlived its worker"
        return status

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def ranks(self) -> set[int]:
        """The pids of the live processes that this one has started, orphans included."""
        found = set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if "--slot" in process.cmdline() and process.environ().get("TEST_PROCESS") == str(self._log_file):
                    found.add(process.pid)
        return found


class Coordinator(Process):
    @property
    def worker_address(self) -> str:
        return f"{self.host.address}:{self.wait_for(r'Workers join at [0-9.]+:([0-9]+)')}"

    def wait_serving(self) -> int:
        """Returns the HTTP port."""
        return int(self.wait_for(r"Serving \S+ at http://[\d.]+:(\d+)"))

    def status(self) -> dict:
        with self._ask("GET", "/status") as reply:
            return json.load(reply)

    def metric(self, name: str) -> float:
        with self._ask("GET", "/metrics") as reply:
            return float(re.findall(rf"^shardline_{name} (\S+)", reply.read().decode(), re.MULTILINE)[0])

    def wait_gangs(self, *states: str) -> None:
        wanted = sorted(states)
        wait_until(lambda: sorted(gang["state"] for gang in self.status()["gangs"]) == wanted, f"gangs {wanted}")

    def stream(self, tokens: int, seed: int = 0) -> "Stream":
        options = {"max_tokens": tokens, "seed": seed, "ignore_eos": True, "return_token_ids": True, "stream": True}
        return Stream(self._ask("POST", "/v1/completions", {"prompt": [5 + seed, 6, 7], **options}))

    def generate(self, tokens: int, seed: int = 0) -> list[int]:
        return self.stream(tokens, seed).finish()

    def _ask(self, method: str, path: str, body: object = None) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection(self.host.address)
        connection.sock = self.host.connect(self.wait_serving())
        headers = {"Content-Type": "application/json", "Connection": "close"}
        connection.request(method, path, body and json.dumps(body), headers)
        reply = connection.getresponse()
        assert reply.status == 200, reply.read()
        return reply


class Stream:
    """Made once the first token has come."""

    def __init__(self, reply: http.client.HTTPResponse) -> None:
        self._rest = self._read(reply)
        self._first = next(self._rest)

    def finish(self) -> list[int]:
        return [self._first, *self._rest]

    def _read(self, reply: http.client.HTTPResponse) -> Iterator[int]:
        with reply:
            for line in reply:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    assert "error" not in event, event
                    yield from event["choices"][0].get("token_ids") or ()


class Processes:
    """Starts them, and `close` kills them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._started: list[Process] = []

    def coordinator(self, model, *flags, port=0, host=HERE, env=None) -> Coordinator:
        ports = ("--host", host.address, "--port", 0, "--grpc-port", 0, "--worker-port", port)
        command = (*SHARDLINE, "coordinator", model, "--skip-tokenizer-init", "--device", "cpu", *ports, *flags)
        return self.start(*command, host=host, env=env, kind=Coordinator)

    def worker(self, address: str, *flags, host=HERE, env=None) -> Process:
        return self.start(*SHARDLINE, "worker", "--coordinator", address, "--device", "cpu", *flags, host=host, env=env)

    def start(self, *command, host=HERE, env=None, kind=Process):
        self._started.append(kind(command, self._folder / f"{len(self._started)}.log", env, host))
        return self._started[-1]

    def close(self) -> None:
        for started in self._started:
            started.kill()
            for pid in started.ranks():
                with contextlib.suppress(psutil.Error):
                    psutil.Process(pid).kill()
            print(f"--- {' '.join(started.process.args)}\n{started.log}")  # pytest shows it if the test failed.


def free_port() -> int:
    """For a worker that starts before its coordinator."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
