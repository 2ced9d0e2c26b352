"""Shared memory and limits, which containers set too low."""

import os
import re
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

from shardline.doctor.findings import Finding, warn_if
from shardline.system import rdma

GIB = 2**30
_ENOUGH_OPEN_FILES = 4096  # A connection for each request that runs or waits by default, with room to spare.
_CAP_IPC_LOCK = 14


def examine_host(shared_memory: Path = Path("/dev/shm")) -> Iterator[Finding]:
    yield _shared_memory(shared_memory)
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # The server raises its own limit to this.
    text = f"Open files: {'unlimited' if files < 0 else f'{files:,}'}."
    advice = "Every connection takes one. Raise the hard limit: in Docker, --ulimit nofile=65536."
    yield warn_if(0 <= files < _ENOUGH_OPEN_FILES, "limits", text, advice)
    locked = resource.RLIM_INFINITY if _may_lock_any_amount() else resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    text = f"Locked memory: {'unlimited' if locked == resource.RLIM_INFINITY else f'{locked / 2**20:,.4g} MiB'}."
    advice = "Between hosts, NCCL over InfiniBand needs `ulimit -l unlimited`: in Docker, --ulimit memlock=-1."
    yield warn_if(locked != resource.RLIM_INFINITY and rdma.DEVICES.exists(), "limits", text, advice)
    yield _network()


def _may_lock_any_amount() -> bool:
    status = Path("/proc/self/status")
    found = re.search(r"CapEff:\s*(\w+)", status.read_text()) if status.exists() else None
    return bool(found and int(found[1], 16) >> _CAP_IPC_LOCK & 1)


def _network() -> Finding:
    """A machine with no adapter gets no warning: most gangs stay on one host."""
    if (obstacle := rdma.find_obstacle()) is None:
        return Finding("network", "ok", "Ranks on several hosts can use RDMA.")
    text = f"Ranks on several hosts would fall back to TCP: {obstacle}"
    return warn_if(rdma.has_adapter(), "network", text, "A gang on one host is not affected.")


def _shared_memory(folder: Path) -> Finding:
    advice = (
        "NCCL needs it between GPUs; one GPU or the CPU does not. In Docker pass --shm-size 2g, "
        "and in Kubernetes mount an emptyDir with medium: Memory there."
    )
    if not os.access(folder, os.W_OK):
        return Finding("shared memory", "warning", f"{folder} is missing or cannot be written.", advice)
    usage = shutil.disk_usage(folder)
    text = f"{folder} has {usage.free / GIB:.2f} of {usage.total / GIB:.2f} GiB free."
    return warn_if(usage.free < GIB // 2, "shared memory", text, advice)
