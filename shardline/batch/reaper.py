"""Ending a private Ray's processes with the driver, even after SIGKILL. Ray's agents would outlive their raylet."""

import contextlib
import os
import secrets
import sys
from collections.abc import Iterator

import psutil

from shardline.system.process import spawn

_MARK = "SHARDLINE_BATCH_RUN"


@contextlib.contextmanager
def reaping() -> Iterator[None]:
    """Kills every process that is started inside, and their descendants, when the block or this process ends.

    Orphans have no parent to find them by, so they are known by a variable that they inherit.
    """
    token = secrets.token_hex(16)
    with spawn(__name__, token):
        os.environ[_MARK] = token
        try:
            yield
        finally:
            del os.environ[_MARK]


def _kill_marked(token: str) -> bool:
    """Kill the processes that carry the token. Returns whether there were any."""
    found = False
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(_MARK) == token:
                process.kill()
                psutil.wait_procs([process], timeout=0.01)
                found = True
    return found


if __name__ == "__main__":
    sys.stdin.buffer.read()  # Until the system closes the driver's end.
    for _ in range(20):  # One may start another just before it dies.
        if not _kill_marked(sys.argv[1]):
            break
