"""What can be known about a gang's hardware without trying it."""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from shardline.system.process import installed_version
from shardline.worker.collectives.rank_info import Seat
from shardline.worker.device import usable_cores

_MOST_RANKS = 8  # Each thread of the kernel holds a piece of every rank's row.


def describe_rank(seat: Seat) -> dict[str, Any]:
    """All that the outcome of a trial depends on, here. Firmware and IOMMU settings change only with a new boot."""
    facts: dict[str, Any] = {
        "host": socket.gethostname(),
        "boot": _read("/proc/sys/kernel/random/boot_id"),
        "device": seat.device_name,
        "shape": [seat.hidden, seat.dtype_name],
        "versions": {package: installed_version(package) for package in ("shardline", "torch", "triton")},
    }
    if not seat.on_gpu:
        # Ranks name their memory by process id, and two containers can have one host name.
        return facts | {"view": _pid_namespace(), "cores": usable_cores(), "threads": torch.get_num_threads()}
    return facts | {
        "view": [torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")],
        "gpu": str(torch.cuda.get_device_properties(seat.device).uuid),
        "driver": _read("/proc/driver/nvidia/version"),
        "nccl": str(torch.cuda.nccl.version()),  # type: ignore[no-untyped-call]
        "nccl_variables": {name: value for name, value in os.environ.items() if name.startswith("NCCL_")},
    }


def find_obstacle(seat: Seat, gang: list[dict[str, Any]], has_kernels: bool) -> str | None:
    """Why this rank cannot use our all-reduce, given `describe_rank` of all."""
    if len({(rank["host"], rank["boot"]) for rank in gang}) > 1:
        return "the workers span hosts"
    if any(rank.get("view") != gang[0].get("view") for rank in gang):
        return f"the workers do not see the same {'GPUs' if seat.on_gpu else 'processes'}"
    if sys.platform != "linux":
        return "ours needs Linux"
    if not seat.on_gpu:
        return None
    if torch.version.hip:
        return "ours needs NVIDIA GPUs"
    if seat.ranks > _MOST_RANKS:
        return f"ours serves at most {_MOST_RANKS} GPUs"
    if not has_kernels:
        return "ours needs the Triton kernels"
    for peer in (torch.device(rank["device"]) for rank in gang):
        if peer != seat.device and not torch.cuda.can_device_access_peer(seat.device, peer):
            return f"the driver gives GPU {seat.device.index} no peer access to GPU {peer.index}"
    return None


def _read(path: str) -> str | None:
    with suppress(OSError):
        return Path(path).read_text().strip()
    return None


def _pid_namespace() -> str | None:
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return None
