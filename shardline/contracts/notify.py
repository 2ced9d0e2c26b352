"""How a coordinator tells the program that started it where it listens, in the manner of sd_notify."""

import json
import os
from dataclasses import asdict, dataclass

FD_VARIABLE = "SHARDLINE_NOTIFY_FD"


@dataclass(frozen=True)
class Addresses:
    workers: str | None = None  # Once workers can join.
    http: str | None = None  # This and the next, once requests are served.
    grpc: str | None = None


def has_listener() -> bool:
    return FD_VARIABLE in os.environ


def notify(addresses: Addresses) -> None:
    """One JSON object a line. Each replaces the one before."""
    if has_listener():
        os.write(int(os.environ[FD_VARIABLE]), f"{json.dumps(asdict(addresses))}\n".encode())
