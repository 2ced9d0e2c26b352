"""Keeping the main thread out of blocking gRPC.

Signal handlers raise there, between any two lines. Inside gRPC that can leave a lock held or a call half begun, and
closing the channel then hangs. So the main thread only waits on a SimpleQueue, which an exception cannot damage.
"""

import _thread
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar, cast

_T = TypeVar("_T")


def uninterrupted(action: Callable[[], _T]) -> _T:
    """An interrupt ends the wait for `action`, which itself runs on."""
    if threading.current_thread() is not threading.main_thread() or sys.is_finalizing():
        return action()
    outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def run() -> None:
        try:
            outcome.put((action(), None))
        except BaseException as error:
            outcome.put((None, error))

    try:
        # Thread.start would take a lock here.
        _thread.start_new_thread(contextvars.copy_context().run, (run,))
    except RuntimeError:  # Some releases of Python start no threads in atexit's handlers.
        return action()
    result, error = outcome.get()
    if error is not None:
        raise error
    return cast(_T, result)


class ReadAhead(Iterator[_T]):
    """The items of `source`, which a thread reads as fast as they come."""

    def __init__(self, source: Iterator[_T]) -> None:
        self._items: SimpleQueue[_T | None] = SimpleQueue()
        self.ending: Exception | None = None  # What `source` raised at last, perhaps StopIteration.
        threading.Thread(target=self._read, args=(source,), name="shardline-stream", daemon=True).start()

    def __next__(self) -> _T:
        if (self.ending is None or not self._items.empty()) and (item := self._items.get()) is not None:
            return item
        assert self.ending is not None
        raise self.ending

    def _read(self, source: Iterator[_T]) -> None:
        try:
            while True:
                self._items.put(next(source))
        except Exception as ending:
            self.ending = ending
            self._items.put(None)
