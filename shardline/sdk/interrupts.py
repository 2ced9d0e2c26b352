"""Keeping the main thread out of blocking gRPC.

Signal handlers raise there, between any two lines. Inside gRPC that can leave a lock held or a call half begun, and
closing the channel then hangs. So the main thread only waits on a SimpleQueue, which an exception cannot damage.
"""

import _thread
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar, cast

_T = TypeVar("_T")
_POLL_SECONDS = 0.1  # Only a POSIX signal ends a wait by itself, and not `_thread.interrupt_main`, for one.


def start_in_background(action: Callable[[], object]) -> bool:
    """Takes no lock, as Thread.start would. False if Python starts no more threads, being about to exit."""

    def start() -> None:
        try:  # A bare thread that touched `threading` would stay in its list for ever.
            threading.Thread(target=action, name="shardline-call", daemon=True).start()
        except RuntimeError:
            action()

    if sys.is_finalizing():
        return False
    try:
        _thread.start_new_thread(start, ())
    except RuntimeError:
        return False
    return True


def uninterrupted(action: Callable[[], _T]) -> _T:
    """An interrupt ends the wait for `action`, which itself runs on."""
    outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    context = contextvars.copy_context()

    def run() -> None:
        try:
            outcome.put((context.run(action), None))
        except BaseException as error:
            outcome.put((None, error))

    if threading.current_thread() is not threading.main_thread() or not start_in_background(run):
        return action()
    result, error = _take(outcome)
    try:
        if error is not None:
            raise error
    finally:
        del error  # A cycle through its traceback would keep the caller's other streams open.
    return cast(_T, result)


class ReadAhead(Generic[_T]):
    """The items of `source`, which a thread reads as fast as they come."""

    def __init__(self, source: Iterator[_T]) -> None:
        self._items: SimpleQueue[_T | None] = SimpleQueue()
        self.has_ended = False
        self.failure: Exception | None = None
        threading.Thread(target=self._read, args=(source,), name="shardline-stream", daemon=True).start()

    def take(self) -> _T | None:
        """None after the last item."""
        return None if self.has_ended and self._items.empty() else _take(self._items)

    def _read(self, source: Iterator[_T]) -> None:
        try:
            for item in source:
                self._items.put(item)
        except Exception as failure:
            self.failure = failure
        self.has_ended = True
        self._items.put(None)


def _take(queue: SimpleQueue[_T]) -> _T:
    while True:
        try:
            return queue.get(timeout=_POLL_SECONDS)
        except Empty:
            continue
