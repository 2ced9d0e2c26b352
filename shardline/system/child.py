"""A `shardline` command as a child process that cannot outlive its parent, even one that is killed with -9."""

import contextlib
import json
import logging
import os
import runpy
import threading
from collections.abc import Callable, Mapping, Sequence
from subprocess import PIPE, STDOUT, TimeoutExpired

from shardline.contracts.notify import FD_VARIABLE, Addresses
from shardline.system.process import end_when_stdin_closes, spawn

_PARTING_SECONDS = 2.0  # From logging a fatal error to exiting.


class Child:
    def __init__(self, args: Sequence[str], environment: Mapping[str, str], on_log: Callable[[int, str], None]) -> None:
        """`on_log` gets the level and the message of each log entry but those of requests, in a thread of its own.

        The error with which the child ends is not among them: it is `last_error`, for the parent to report once.
        """
        self.last_error: str | None = None
        self.addresses = Addresses()  # Of a coordinator.
        ours, theirs = os.pipe()
        args, env = [args[0], "--log-format=json", *args[1:]], {**environment, FD_VARIABLE: str(theirs)}
        self._process = spawn(__name__, *args, env=env, pass_fds=[theirs], stdout=PIPE, stderr=STDOUT)
        os.close(theirs)
        threading.Thread(target=self._read_addresses, args=(ours,), daemon=True).start()
        self._relay = threading.Thread(target=self._relay_log, args=(on_log,), daemon=True)
        self._relay.start()

    def ended(self, wait_seconds: float | None = 0) -> int | None:
        """The exit status, once the log has been read too. None if it still runs."""
        if self._still_runs_after(wait_seconds):
            return None
        self._relay.join(_PARTING_SECONDS)
        return self._process.returncode

    def terminate(self) -> int | None:
        """Send SIGTERM, and return the exit status. Unlike `stop`, it waits until a server's workers have ended."""
        self._process.terminate()
        return self.ended(None)

    def stop(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        if self.ended(5) is None:
            self._process.kill()
            self._process.wait()

    def _still_runs_after(self, seconds: float | None) -> bool:
        with contextlib.suppress(TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode is None

    def _read_addresses(self, descriptor: int) -> None:
        with open(descriptor) as lines:
            for line in lines:
                self.addresses = Addresses(**json.loads(line))

    def _relay_log(self, on_log: Callable[[int, str], None]) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                try:
                    entry = json.loads(line)
                    level, message = logging.getLevelNamesMapping()[entry["level"].upper()], entry["message"]
                    if level == logging.INFO and "request_id" in entry:
                        continue
                    message += f"\n{entry['traceback']}" if "traceback" in entry else ""
                except (ValueError, KeyError, TypeError):  # A library wrote it.
                    level, message = logging.INFO, line.decode(errors="replace").rstrip()
                if level >= logging.ERROR:
                    self.last_error = message
                if level < logging.ERROR or self._still_runs_after(_PARTING_SECONDS):
                    on_log(level, message)


if __name__ == "__main__":
    end_when_stdin_closes()
    runpy.run_module("shardline", run_name="__main__")
