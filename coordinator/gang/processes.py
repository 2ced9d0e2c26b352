"""Starting and ending the worker processes of this machine."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import shardline

# -P keeps the working directory off the path, where a user's own `torch.py` or `kernels/` would shadow ours.
WORKER_COMMAND = (sys.executable, "-P", "-m", "shardline.worker")
_REAP_SECONDS = 10.0


class WorkerProcesses:
    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []

    def spawn(self, command: Sequence[str], coordinator: str, ranks: int, join_token: str) -> None:
        environment = _environment() | {"SHARDLINE_JOIN_TOKEN": join_token}
        for rank in range(ranks):
            arguments = ["--coordinator", coordinator, "--rank", str(rank), "--ranks", str(ranks)]
            # In a session of its own, a worker does not see the terminal's Ctrl-C.
            process = subprocess.Popen(
                [*command, *arguments], env=environment, stdin=subprocess.DEVNULL, start_new_session=True
            )
            self._processes.append(process)

    def describe_exit(self, rank: int) -> str | None:
        """How the rank's process ended, or None while it lives."""
        code = self._processes[rank].poll()
        if code is None:
            return None
        if code >= 0:
            return f"exited with status {code}."
        if code == -signal.SIGKILL:
            return "was killed (SIGKILL). If nobody killed it, the machine may have run out of memory."
        return f"was killed by signal {-code} ({signal.strsignal(-code)})."

    def kill(self, rank: int) -> None:
        """Kill a rank, with any compiler that it has started."""
        if rank < len(self._processes) and self._processes[rank].poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._processes[rank].pid, signal.SIGKILL)

    async def end(self, grace_seconds: float) -> None:
        """Give the processes this long to exit by themselves, then kill them."""
        try:
            await self._wait(grace_seconds)
        finally:
            for rank in range(len(self._processes)):
                self.kill(rank)
        await self._wait(_REAP_SECONDS)

    async def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while None in [process.poll() for process in self._processes] and time.monotonic() < deadline:
            await asyncio.sleep(0.02)


def _environment() -> dict[str, str]:
    # A worker's children never use gRPC, whose fork handlers would only log a line at each launch.
    environment = {"GRPC_ENABLE_FORK_SUPPORT": "0", **os.environ}
    package_root = Path(shardline.__file__).parent.parent.resolve()
    # `python -m shardline` in a checkout finds the package through the very entry that -P removes.
    if Path(sys.path[0]).resolve() == package_root:
        paths = [str(package_root), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment
