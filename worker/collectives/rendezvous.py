"""How ranks find each other: a key-value store first, and through it torch's backend (NCCL, or gloo on CPUs)."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import Store, TCPStore  # type: ignore[attr-defined]

# A backstop. The coordinator notices a lost rank long before, and ends the others.
DEADLINE = timedelta(minutes=30)


@dataclass(frozen=True)
class RankInfo:
    """A rank and its gang. Plain data, since a trial passes it to a probe process as JSON."""

    rank: int
    ranks: int
    rendezvous: str
    device_name: str  # Such as "cuda:1".
    hidden: int
    dtype_name: str
    namespace: str = ""  # Of the keys in the store, if these ranks are only one pipeline stage of a gang.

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
    def backend(self) -> str:
        return "NCCL" if self.on_gpu else "gloo"


class GangStore:
    """The gang's TCP store, under a key prefix. All ranks must make the same calls to `exchange`."""

    def __init__(self, info: RankInfo, prefix: str, listening_fd: int | None = None) -> None:
        host, port = info.rendezvous.rsplit(":", 1)
        is_server = listening_fd is not None
        server = TCPStore(host.strip("[]"), int(port), None, is_server, DEADLINE, master_listen_fd=listening_fd)
        self.raw: Store = dist.PrefixStore(info.namespace + prefix, server)  # type: ignore[attr-defined]
        self._info, self._round = info, 0

    def exchange(self, value: object = None) -> list[Any]:
        """Every rank's value, through JSON. Also a barrier."""
        self._round += 1
        self.raw.set(f"{self._round}/{self._info.rank}", json.dumps(value))
        return [json.loads(self.raw.get(f"{self._round}/{rank}")) for rank in range(self._info.ranks)]

    def first_error(self, problem: str | None) -> str | None:
        """The problem of the lowest rank that has one."""
        return next(filter(None, self.exchange(problem)), None)


def configure_backend(workarounds: Sequence[str]) -> None:
    """Call it before the backend's first use: NCCL reads its variables only once."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    os.environ.update(dict(workaround.split("=") for workaround in workarounds))


def start_backend(info: RankInfo, store: GangStore, workarounds: Sequence[str]) -> None:
    configure_backend(workarounds)
    dist.init_process_group(
        info.backend.lower(),
        store=store.raw,
        rank=info.rank,
        world_size=info.ranks,
        timeout=DEADLINE,
        device_id=info.device if info.on_gpu else None,
    )
