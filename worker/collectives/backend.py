"""The collectives that torch provides: NCCL on GPUs, gloo on CPUs."""

import os
import re
import sys
from collections.abc import Sequence

import torch.distributed as dist

from shardline.worker.collectives.rank_info import DEADLINE, Meeting, Seat

# Each turns off a transport of NCCL that some hosts offer and cannot run.
NO_NVLS, NO_P2P, NO_SHM = "NCCL_NVLS_ENABLE=0", "NCCL_P2P_DISABLE=1", "NCCL_SHM_DISABLE=1"


def next_workaround(tried: Sequence[str], failure: str) -> str | None:
    """What to turn off as well, the least costly first. Shared memory goes only if NCCL complains of it."""
    lacks_shm = re.search("/dev/shm|shared memory", failure)
    return next((each for each in [*([NO_SHM] if lacks_shm else []), NO_NVLS, NO_P2P] if each not in tried), None)


def start_library(seat: Seat, meeting: Meeting, workarounds: Sequence[str]) -> None:
    """Once in a process: NCCL reads its variables only once."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    for workaround in workarounds:
        variable, value = workaround.split("=")
        os.environ[variable] = value
    dist.init_process_group(
        seat.library.lower(),
        store=meeting.store,
        rank=seat.rank,
        world_size=seat.ranks,
        timeout=DEADLINE,
        device_id=seat.device if seat.on_gpu else None,
    )
