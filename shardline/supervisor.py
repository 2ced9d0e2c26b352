"""Keeping this machine's rank processes alive. A hung CUDA context cannot be rescued, so recovery is a new process."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import shardline
from shardline.worker_contract import RankOptions

# -P keeps the working directory off the path, where a user's own `torch.py` or `kernels/` would shadow ours.
RANK_COMMAND = (sys.executable, "-P", "-m", "shardline.worker")
_TICK_SECONDS = 0.05
_REAP_SECONDS = 10.0
_LEAST_LIFE_SECONDS = 1.0  # So that a rank which cannot even start does not spin.


@dataclass
class Slot:
    index: int
    process: subprocess.Popen[bytes] | None = None
    started_at: float = 0.0
    stopped_at: float | None = None
    killed_as_frozen: bool = False
    holding: bool = False
    refusal: str | None = None


class Supervisor:
    """Call `start`, and `end` in any case."""

    def __init__(
        self,
        options: RankOptions,
        on_exit: Callable[[int, int, str], None],
        on_note: Callable[[str], None] = lambda text: None,
        frozen_seconds: float = 9,
        command: Sequence[str] = RANK_COMMAND,
    ) -> None:
        """`on_exit` gets the slot, the pid and how it ended, for every rank that did not exit of its own accord."""
        self.slots = [Slot(index) for index in range(options.slots)]
        self._events, events_fd = os.pipe()
        os.set_blocking(self._events, False)
        self._unread = b""
        self._options = replace(options, events_fd=events_fd)
        self._on_exit, self._on_note = on_exit, on_note
        self._frozen_seconds, self._command = frozen_seconds, command
        self._restarting = True
        self._watcher: asyncio.Task[None] | None = None

    @property
    def finished(self) -> bool:
        return not any(slot.process or (self._restarting and slot.refusal is None) for slot in self.slots)

    def start(self) -> None:
        self._tick()
        self._watcher = asyncio.create_task(self._watch())

    def leave(self) -> None:
        """Ask every rank to drain its gang and exit."""
        self._restarting = False
        for slot in self.slots:
            if slot.process:
                slot.process.terminate()

    def kill(self, pid: int) -> None:
        """Kill a rank, with any compiler that it has started."""
        if any(slot.process and slot.process.pid == pid for slot in self.slots):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)

    async def end(self) -> None:
        """Kill all ranks. They hold nothing that the operating system does not free."""
        if self._watcher:
            self._watcher.cancel()
        processes = [slot.process for slot in self.slots if slot.process]
        for process in processes:
            self.kill(process.pid)
        deadline = time.monotonic() + _REAP_SECONDS
        while None in [process.poll() for process in processes] and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        os.close(self._events)
        os.close(self._options.events_fd)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._tick()

    def _tick(self) -> None:
        ended = [slot for slot in self.slots if slot.process and slot.process.poll() is not None]
        self._read_events()  # After polling, so that a rank's last words are in.
        for slot in ended:
            assert slot.process is not None
            process, slot.process, slot.holding = slot.process, None, False
            if slot.killed_as_frozen:
                self._on_exit(
                    slot.index, process.pid, f"is frozen: a signal stopped it for {self._frozen_seconds:g} s."
                )
            elif process.returncode:
                self._on_exit(slot.index, process.pid, _describe_exit(process.returncode))
        now = time.monotonic()
        for slot in self.slots:
            if slot.process:
                self._kill_if_frozen(slot, slot.process.pid, now)
            elif self._restarting and slot.refusal is None and now - slot.started_at > _LEAST_LIFE_SECONDS:
                self._spawn(slot, now)

    def _spawn(self, slot: Slot, now: float) -> None:
        slot.started_at, slot.stopped_at, slot.killed_as_frozen = now, None, False
        try:
            slot.process = subprocess.Popen(
                [*self._command, "--slot", str(slot.index)],
                env=_environment() | self._options.to_environment(),
                stdin=subprocess.DEVNULL,
                pass_fds=[self._options.events_fd],
                start_new_session=True,  # So that it does not see the terminal's Ctrl-C.
            )
        except OSError as error:
            self._on_exit(slot.index, 0, f"could not be started: {error.strerror}.")

    def _kill_if_frozen(self, slot: Slot, pid: int, now: float) -> None:
        """A stopped process can neither be dismissed nor notice its own silence."""
        if not _is_stopped(pid):
            slot.stopped_at = None
        elif slot.stopped_at is None:
            slot.stopped_at = now
        elif now - slot.stopped_at > self._frozen_seconds:
            self.kill(pid)
            slot.killed_as_frozen = True

    def _read_events(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._unread += os.read(self._events, 1 << 16)
        *lines, self._unread = self._unread.split(b"\n")
        for index, event, text in map(json.loads, lines):
            if event == "holding":
                self.slots[index].holding = True
            elif event == "refused":
                self.slots[index].refusal = text
            else:
                self._on_note(text)


def _is_stopped(pid: int) -> bool:
    try:
        return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:  # It has just exited.
        return False


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}."
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL). If nobody killed it, the machine may have run out of memory."
    return f"was killed by signal {-code} ({signal.strsignal(-code)})."


def _environment() -> dict[str, str]:
    # A rank's children never use gRPC, whose fork handlers would only log a line at each launch.
    environment = {"GRPC_ENABLE_FORK_SUPPORT": "0", "GRPC_VERBOSITY": "NONE", **os.environ}
    package_root = Path(shardline.__file__).parent.parent.resolve()
    # `python -m shardline` in a checkout finds the package through the very entry that -P removes.
    if Path(sys.path[0]).resolve() == package_root:
        paths = [str(package_root), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment
