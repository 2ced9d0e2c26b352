"""The size of the host KV cache. The coordinator, the workers and `plan` must agree on it."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from shardline.config.settings import Settings
from shardline.errors import ConfigError
from shardline.models.spec import ModelSpec
from shardline.system.host_memory import GIB, HostBudget

REQUEST_VARIABLE = "SHARDLINE_MEMORY_REQUEST"
_MOST_POOLS = 4  # By default. In coding agents' traces, five times the active KV keeps 99% of hits.


class HostRoom(NamedTuple):
    """One rank's, in bytes."""

    block_bytes: int
    most: int
    default: int


def default_bytes(budget: HostBudget, machine_ranks: int = 0) -> int:
    """Half of what a rank may still pin. A pod also stays within its request, past which it is first to be evicted.

    `machine_ranks` are all that this machine could run: other servers or workers may have its other GPUs.
    """
    text = os.environ.get(REQUEST_VARIABLE) or str(budget.total)
    if not text.isdecimal():
        raise ConfigError(f"{REQUEST_VARIABLE} is {text!r}; it must be a whole number of bytes.")
    total = min(int(text), budget.total)
    if machine_ranks > budget.ranks:
        total = min(total, psutil.virtual_memory().total * budget.ranks // machine_ranks)
    return max(0, HostBudget(budget.ranks, total).share - budget.taken) // 2


def count_host_blocks(settings: Settings, spec: ModelSpec, ranks: Sequence[HostRoom], gpu_blocks: int) -> int:
    """Of one replica. Every rank keeps its part of each."""
    ranks, size = [rank for rank in ranks if rank.block_bytes], settings.kv_offloading_size
    if size is None and spec.pooler:  # Its inputs seldom come again, and copying their KV could fill the link.
        return 0
    if not settings.enable_prefix_caching or not ranks or size == 0:
        return 0
    if size is None:
        return min(_MOST_POOLS * gpu_blocks, *(rank.default // rank.block_bytes for rank in ranks))
    block_bytes, most = sum(rank.block_bytes for rank in ranks), min(rank.most // rank.block_bytes for rank in ranks)
    blocks = int(size * GIB) // block_bytes
    if blocks > most:
        raise ConfigError(
            f"--kv-offloading-size is {size:g} GiB a replica, more than the host's memory allows. "
            f"Use {most * block_bytes * 10 // GIB / 10:g} or less, or give the workers more memory."
        )
    if not blocks:
        raise ConfigError(
            f"--kv-offloading-size is {size:g} GiB, less than one block ({block_bytes / GIB:.2g} GiB). "
            "Use more, or 0 for no host KV cache."
        )
    return blocks
