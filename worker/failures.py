"""Putting a rank's exception into one line for the coordinator."""

import re
import traceback

from shardline.errors import ShardlineError
from shardline.v1.worker_pb2 import Failure

_FRAMES = 5


class PeerError(Exception):
    """Another rank is gone or stuck, so this rank's failure is not the root cause."""


class PeerAccessError(Exception):
    """The ranks cannot reach each other's memory, so NCCL or gloo must take over."""


class ExpiredWaitError(PeerError):
    def __init__(self, seconds: float) -> None:
        super().__init__(
            f"The all-reduce waited over {seconds:g} s for a worker. "
            "If this happens again, pass --disable-custom-all-reduce."
        )


def headline(error: Exception) -> str:
    """An error's first line. For NCCL, whose first line only names a place in torch, its own reason further down."""
    text = str(error).strip() or type(error).__name__
    reason = re.search(r"^Last error: *\n(.+)", text, re.MULTILINE)
    return (reason[1] if reason else text.splitlines()[0]).rstrip(". ")


def describe_failure(error: Exception) -> Failure:
    if isinstance(error, ShardlineError | PeerError):
        return Failure(message=str(error), secondary=isinstance(error, PeerError))
    *outer, innermost = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in outer if not re.search(r"packages/(torch|triton)/", frame.filename)]
    lines = [f"  in {frame.name}, {frame.filename}:{frame.lineno}" for frame in [*ours, innermost][-_FRAMES:]]
    name = type(error).__name__
    return Failure(message=f"{name}: {headline(error)}" if str(error).strip() else name, traceback="\n".join(lines))
