"""How collectives fail."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardline.worker.failures import PeerError, headline


class PeerAccessError(Exception):
    """The ranks cannot reach each other's memory, so the library must take over."""


class ExpiredWaitError(PeerError):
    def __init__(self, seconds: float) -> None:
        super().__init__(
            f"The all-reduce waited over {seconds:g} s for a worker. "
            "If this happens again, pass --disable-custom-all-reduce."
        )


@contextmanager
def blaming_peers() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise PeerError(f"A collective failed: {headline(error)}") from error
