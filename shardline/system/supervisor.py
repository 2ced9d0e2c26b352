"""Keeping this machine's rank processes alive. A hung CUDA context cannot be rescued, so recovery is a new process."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from shardline.contracts.worker import RankOptions
from shardline.system.process import PYTHON_MODULE, child_environment

log = logging.getLogger(__name__)

RANK_COMMAND = (*PYTHON_MODULE, "shardline.worker")
_TICK_SECONDS = 0.05
_LONGEST_TICK_SECONDS = 0.5  # A longer one means that this process was paused too.
_REAP_SECONDS = 10.0
_LEAST_LIFE_SECONDS = 1.0  # So that a rank which cannot even start does not spin.
_MOST_FALSE_STARTS = 5
_PIPE_BYTES = 1 << 16


@dataclass
class Slot:
    index: int
    process: subprocess.Popen[bytes] | None = None
    started_at: float = 0.0
    stopped_seconds: float = 0.0
    killed_as_frozen: bool = False
    holding: bool = False
    refusal: str | None = None
    running: bool = False
    false_starts: int = 0  # Crashes in a row before `running`. No coordinator counts those.


class _LinePipe:
    def __init__(self) -> None:
        self._reading_fd, self.writing_fd = os.pipe()
        os.set_blocking(self._reading_fd, False)
        self._unread = b""

    def read(self) -> list[str]:
        with contextlib.suppress(BlockingIOError):
            self._unread += os.read(self._reading_fd, _PIPE_BYTES)
        *lines, self._unread = self._unread.split(b"\n")
        return [line.decode(errors="replace") for line in lines]

    def close(self) -> None:
        os.close(self._reading_fd)
        os.close(self.writing_fd)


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
        self._events, self._output = _LinePipe(), _LinePipe()
        self._options = replace(options, events_fd=self._events.writing_fd)
        self._on_exit, self._on_note = on_exit, on_note
        self._frozen_seconds, self._command = frozen_seconds, command
        self._restarting = True
        self._ticked_at = time.monotonic()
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
        self._relay_output()
        self._events.close()
        self._output.close()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._tick()

    def _tick(self) -> None:
        ended = [slot for slot in self.slots if slot.process and slot.process.poll() is not None]
        self._read_events()  # After polling, so that a rank's last words are in.
        self._relay_output()
        for slot in ended:
            assert slot.process is not None
            process, slot.process, slot.holding = slot.process, None, False
            ending = describe_exit(process.returncode)
            if slot.killed_as_frozen:
                ending = f"is frozen: a signal stopped it for {self._frozen_seconds:g} s."
            if slot.killed_as_frozen or process.returncode:
                self._on_exit(slot.index, process.pid, ending)
            has_crashed = process.returncode not in (0, -signal.SIGKILL, -signal.SIGTERM)
            slot.false_starts = slot.false_starts + 1 if has_crashed and not slot.running else 0
            if slot.false_starts == _MOST_FALSE_STARTS:
                slot.refusal = f"A rank crashed on starting {_MOST_FALSE_STARTS} times in a row. The last {ending}"
        now = time.monotonic()
        elapsed, self._ticked_at = min(now - self._ticked_at, _LONGEST_TICK_SECONDS), now
        for slot in self.slots:
            if slot.process:
                self._kill_if_frozen(slot, slot.process.pid, elapsed)
            elif self._restarting and slot.refusal is None and now - slot.started_at > _LEAST_LIFE_SECONDS:
                self._spawn(slot, now)

    def _spawn(self, slot: Slot, now: float) -> None:
        slot.started_at, slot.stopped_seconds, slot.killed_as_frozen, slot.running = now, 0.0, False, False
        try:
            slot.process = subprocess.Popen(
                [*self._command, "--slot", str(slot.index)],
                env=child_environment() | self._options.to_environment(),
                stdin=subprocess.DEVNULL,
                stdout=self._output.writing_fd,
                stderr=self._output.writing_fd,
                pass_fds=[self._options.events_fd],
                start_new_session=True,  # So that it does not see the terminal's Ctrl-C.
            )
        except OSError as error:
            self._on_exit(slot.index, 0, f"could not be started: {error.strerror}.")

    def _kill_if_frozen(self, slot: Slot, pid: int, elapsed: float) -> None:
        """A stopped process can neither be dismissed nor notice its own silence."""
        slot.stopped_seconds = slot.stopped_seconds + elapsed if is_stopped(pid) else 0.0
        if slot.stopped_seconds > self._frozen_seconds:
            self.kill(pid)
            slot.killed_as_frozen = True

    def _relay_output(self) -> None:
        """What torch and NCCL print goes through the log, and so takes its format."""
        for line in filter(None, self._output.read()):
            log.info("%s", line)

    def _read_events(self) -> None:
        for index, event, text in map(json.loads, self._events.read()):
            if event == "running":
                self.slots[index].running = True
            elif event == "holding":
                self.slots[index].holding = True
            elif event == "refused":
                self.slots[index].refusal = text
            else:
                self._on_note(text)


def is_stopped(pid: int) -> bool:
    try:
        return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:  # It has just exited.
        return False


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}."
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL). If nobody killed it, the machine may have run out of memory."
    return f"was killed by signal {-code} ({signal.strsignal(-code)})."
