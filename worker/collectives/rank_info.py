"""A rank's place in its gang, and how the ranks tell each other things before they have collectives."""

import json
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import Store, TCPStore  # type: ignore[attr-defined]

# A backstop. The coordinator notices a lost rank long before, and ends the others.
DEADLINE = timedelta(minutes=30)


@dataclass(frozen=True)
class Seat:
    """Plain data, so that a probe can take the same seat."""

    rank: int
    ranks: int
    rendezvous: str
    device_name: str  # Such as "cuda:1".
    hidden: int
    dtype_name: str

    @property
    def device(self) -> torch.device:
        return torch.device(self.device_name)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def library(self) -> str:
        return "NCCL" if self.on_gpu else "gloo"


class Meeting:
    """A named corner of the gang's key-value store. All ranks must make the same calls to `exchange`."""

    def __init__(self, seat: Seat, name: str, listening_fd: int | None = None) -> None:
        host, port = seat.rendezvous.rsplit(":", 1)
        is_server = listening_fd is not None
        server = TCPStore(host.strip("[]"), int(port), None, is_server, DEADLINE, master_listen_fd=listening_fd)
        self.store: Store = dist.PrefixStore(name, server)  # type: ignore[attr-defined]
        self._seat, self._round = seat, 0

    def exchange(self, value: object = None) -> list[Any]:
        """Every rank's value, through JSON. Also a barrier."""
        self._round += 1
        self.store.set(f"{self._round}/{self._seat.rank}", json.dumps(value))
        return [json.loads(self.store.get(f"{self._round}/{rank}")) for rank in range(self._seat.ranks)]

    def first_complaint(self, complaint: str | None) -> str | None:
        """That of the lowest rank that has one."""
        return next(filter(None, self.exchange(complaint)), None)
