"""The host's memory, and the budget within which a rank pins it: for offloaded weights, then for the host KV cache."""

from pathlib import Path

import psutil

from shardline.errors import ConfigError
from shardline.system import cgroups

GIB = 2**30
_RANK_BYTES = 3 * GIB  # A rank's process, with torch, CUDA and the loader's buffers.
_SPARE_SHARE = 0.1  # For the coordinator, the page cache and other programs.


def total_host_bytes(cgroup: Path = cgroups.ROOT) -> int:
    """The host's memory, within the container's limit if there is one."""
    return min([int(psutil.virtual_memory().total), *cgroups.memory_limits(cgroup)])


def free_host_bytes(cgroup: Path = cgroups.ROOT) -> int:
    """The host's available memory, within the container's limit if there is one."""
    return min([int(psutil.virtual_memory().available), *cgroups.memory_headrooms(cgroup)])


class HostBudget:
    """One rank's equal share of what a host can pin. It follows from the total, so a restarted rank gets the same."""

    def __init__(self, ranks: int, total_bytes: int | None = None) -> None:
        """`ranks` are all that run on the host. `total_bytes` are by default this machine's."""
        self.ranks, self.total = ranks, total_host_bytes() if total_bytes is None else total_bytes
        self.spare = int(_SPARE_SHARE * self.total)  # Of the host: what should stay free.
        self.share = max(0, (self.total - self.spare) // ranks - _RANK_BYTES)
        self.taken = 0

    def total_for(self, share: int) -> int:
        """The host memory with which each rank could pin `share`."""
        return int((share + _RANK_BYTES) * self.ranks / (1 - _SPARE_SHARE)) + 1

    @property
    def left(self) -> int:
        return self.share - self.taken

    def take(self, size: int, what: str, fix: str) -> None:
        """Count `size` bytes that this rank is about to pin, or raise ConfigError. `fix` is a sentence."""
        if size > self.left:
            raise ConfigError(
                f"{what} would pin {size / GIB:.1f} GiB of host memory for each worker, but each may pin only "
                f"{self.left / GIB:.1f} GiB of the {self.total / GIB:.0f} GiB here. {fix}"
            )
        self.taken += size
