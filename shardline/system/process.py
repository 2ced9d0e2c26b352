"""Facts about this process, and tying its life to its parent's."""

import ctypes
import signal
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None  # Loaded now, since that is unsafe after a fork.


def die_with_parent() -> None:
    """Even while stopped or stuck. Linux alone can."""
    if _LIBC:
        _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def installed_version(package: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(package)
    return None
