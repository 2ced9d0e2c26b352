"""Blocking work, such as a download, that an exit does not wait for."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")
_THREAD_NAME = "shardline-background"


def start(work: Callable[[], _Result]) -> Future[_Result]:
    outcome: Future[_Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # A panic in a Rust extension is not an Exception.
            outcome.set_exception(error)

    threading.Thread(target=run, name=_THREAD_NAME, daemon=True).start()
    return outcome


def exit_now_if_busy(status: int) -> None:
    """Skip the interpreter's shutdown if work is unfinished: it aborts on a thread inside native code."""
    if any(thread.name == _THREAD_NAME for thread in threading.enumerate()):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
