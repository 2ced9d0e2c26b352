"""Reading keys and certificates again when their files change."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable
from typing import TypeVar

from shardline.errors import ConfigError

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0  # Polling also sees a network file system change, and the link that Kubernetes swaps.

_Value = TypeVar("_Value")


async def watch(
    what: str, files: Iterable[str | None], value: _Value, read: Callable[[], _Value], use: Callable[[_Value], None]
) -> None:
    """Until cancelled, call `use` with each new value that `read` finds in the files. `value` is the one in force."""
    paths = [os.path.expanduser(file) for file in files if file]
    if not paths or any(os.path.exists(path) and not os.path.isfile(path) for path in paths):  # A pipe is read once.
        return
    seen = handled = None
    has_failed = False
    while True:
        await asyncio.sleep(POLL_SECONDS)
        before, seen = seen, await asyncio.to_thread(_stamps, paths)
        if seen != before or seen == handled:  # Half of a file, or of a pair, is not read: they must first be at rest.
            continue
        handled = seen
        try:
            new = await asyncio.to_thread(read)
        except Exception as error:  # Only our own messages are sure to quote no secret.
            cause = error if isinstance(error, ConfigError) else type(error).__name__
            log.error("Cannot reload %s, so the last good version stays in force. %s", what, cause)
            has_failed = True
            continue
        if (new != value or has_failed) and await asyncio.to_thread(_stamps, paths) == seen:
            use(value := new)
            log.info("Reloaded %s.", what)
            has_failed = False


def _stamps(paths: list[str]) -> list[object]:
    stamps: list[object] = []
    for path in paths:
        try:
            status = os.stat(path)
            stamps.append((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        except OSError as error:
            stamps.append(error.errno)
    return stamps
