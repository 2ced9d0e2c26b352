"""The collectives that torch provides: NCCL on GPUs, gloo on CPUs."""

import os
import sys

import torch.distributed as dist

from shardline.worker.collectives.seat import DEADLINE, Meeting, Seat


def start_library(seat: Seat, meeting: Meeting, peer_transport: bool) -> None:
    """Once in a process: NCCL reads its variables only once."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    if not peer_transport:
        os.environ["NCCL_P2P_DISABLE"] = "1"
    dist.init_process_group(
        seat.library.lower(),
        store=meeting.store,
        rank=seat.rank,
        world_size=seat.ranks,
        timeout=DEADLINE,
        device_id=seat.device if seat.on_gpu else None,
    )
