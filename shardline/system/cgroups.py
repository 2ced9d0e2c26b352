"""The limits that a container, a systemd unit or a Slurm job puts on this process, under cgroup v1 or v2."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def cpu_quotas(root: Path = ROOT) -> Iterator[float]:
    """In cores, for each cgroup that sets one."""
    for folder in _folders(root, "cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # The other version, or a quota of "max".
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:
                    yield quota / period


def memory_limits(root: Path = ROOT) -> Iterator[int]:
    """In bytes, for each cgroup that sets one."""
    for folder in _folders(root, "memory"):
        for limit in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                yield int((folder / limit).read_text())


def memory_headrooms(root: Path = ROOT) -> Iterator[int]:
    """The bytes left under each limit. Cached files can be dropped, so they count as free."""
    for folder in _folders(root, "memory"):
        for limit, held in (("memory.max", ("anon", "shmem")), ("memory.limit_in_bytes", ("total_rss", "total_shmem"))):
            with suppress(OSError, ValueError):
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit).read_text()) - sum(int(stats.get(name, 0)) for name in held)


def _folders(root: Path, controller: str) -> set[Path]:
    """This process's cgroup and all above it. A container may have its own mounted at the root."""
    folders = {root, root / controller}
    with suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()):
            if not controllers or controller in controllers.split(","):
                mount, own = root / controller if controllers else root, Path(path.lstrip("/"))
                folders.update(mount / each for each in (own, *own.parents))
    return folders
