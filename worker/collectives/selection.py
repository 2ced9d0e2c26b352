"""Choosing a gang's all-reduce table: from its topology, from the cache, or from a trial."""

import os
import re
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardline.errors import ConfigError
from shardline.system.process import installed_version
from shardline.worker.collectives import table as tables
from shardline.worker.collectives.rendezvous import GangStore, RankInfo, configure_backend, start_backend
from shardline.worker.collectives.table import BACKEND, AllReduceTable, algorithms, sizes
from shardline.worker.collectives.trial import Outcome, TrialPlan, run_trial
from shardline.worker.device import usable_cores
from shardline.worker.failures import PeerError, headline

FORCE = "SHARDLINE_FORCE_CUSTOM_ALL_REDUCE"
_MOST_RANKS = 8  # Each thread of the kernel holds a piece of every rank's row.
# Each turns off a transport of NCCL that some hosts offer and cannot run.
NO_NVLS, NO_P2P, NO_SHM = "NCCL_NVLS_ENABLE=0", "NCCL_P2P_DISABLE=1", "NCCL_SHM_DISABLE=1"
_TRIED = {"start": "starting the trial", "backend": "the trial", "sums": "peer access", "timing": "timing ours"}


def agree_on_table(
    info: RankInfo, store: GangStore, disabled: bool, has_kernels: bool, only_links: bool = False
) -> AllReduceTable:
    """All ranks get the same table. Also starts the backend, with the table's workarounds.

    With `only_links`, the backend is just configured, for the links between pipeline stages.
    """
    start: Callable[[Sequence[str]], None]
    start = configure_backend if only_links else partial(start_backend, info, store)
    gang = store.exchange(describe_rank(info))
    obstacle = store.first_error("--disable-custom-all-reduce" if disabled else find_obstacle(info, gang, has_kernels))
    if obstacle and not info.on_gpu:
        start(())  # Unlike NCCL, gloo has no transports that need trying.
        return AllReduceTable(obstacle)
    forced = any(store.exchange(os.environ.get(FORCE) == "1"))
    key = {"gang": gang, "obstacle": obstacle, "forced": forced}
    # Only rank 0 reads, so that a file that changes meanwhile cannot split the gang.
    found = tables.load_table(info, key) if info.rank == 0 else None
    if cached := store.exchange(found and [found.reason, found.ours])[0]:
        try:
            start(())
        except RuntimeError as error:  # NVLink SHARP can break within a boot, as when Fabric Manager restarts.
            with suppress(OSError, RuntimeError):
                tables.table_path(key).unlink()
            raise PeerError(
                f"{info.backend} no longer starts as it did here: {headline(error)}. "
                "Start again, and a new trial will look for a workaround."
            ) from error
        return AllReduceTable(f"{cached[0]}; cached", cached[1])
    table, clean = table_from_trials(info, obstacle, forced, partial(run_trial, info))
    # A failure may be a passing one, such as a busy machine, and must not slow every later start's serving.
    if clean and info.rank == 0:
        tables.save_table(key, table)
    start(table.workarounds)
    return table


def table_from_trials(
    info: RankInfo, obstacle: str | None, forced: bool, trial: Callable[[TrialPlan], Outcome]
) -> tuple[AllReduceTable, bool]:
    """Returns the table, and whether nothing failed on the way to it."""
    plan = TrialPlan("backend" if obstacle else "sums" if forced else "timing")
    outcome, backend_failure = trial(plan), ""
    while info.on_gpu and outcome.failure and outcome.stage == "backend":
        backend_failure = backend_failure or outcome.failure
        if not (workaround := next_workaround(plan.workarounds, outcome.failure)):
            at_first = f" At first: {backend_failure}." * (backend_failure != outcome.failure)
            raise ConfigError(
                f"NCCL cannot sum over these GPUs, even with {' '.join(plan.workarounds)}: {outcome.failure}. "
                f"Run `shardline doctor` with NCCL_DEBUG=INFO, or pass --tensor-parallel-size 1.{at_first}"
            )
        plan = replace(plan, workarounds=(*plan.workarounds, workaround))
        outcome = trial(plan)
    if outcome.failure:
        table = AllReduceTable(f"{_TRIED[outcome.stage]} failed: {outcome.failure}")
    elif obstacle:
        table = AllReduceTable(obstacle)
    elif outcome.seconds:
        table = _fastest_table(info, outcome.seconds)
    else:
        ours = [(8, algorithms(info)[0]), (sizes(info)[-1], algorithms(info)[-1])]
        table = AllReduceTable(f"{FORCE}=1, and the sums are right", ours)
    table = replace(table, workarounds=plan.workarounds, backend_failure=backend_failure)
    return table, not backend_failure and not outcome.failure


def _fastest_table(info: RankInfo, seconds: list[dict[str, float]]) -> AllReduceTable:
    """`seconds` holds the time of each algorithm and of BACKEND for each of `sizes`, at least until BACKEND wins."""
    ours = []
    for tokens, times in zip(sizes(info), seconds, strict=False):
        fastest = min(times, key=times.__getitem__)
        if fastest == BACKEND:
            break
        ours.append((tokens, fastest))
    our_time = min(seconds[0][algorithm] for algorithm in algorithms(info))
    figures = f"for one token ours took {our_time * 1e6:.0f} us and {info.backend} {seconds[0][BACKEND] * 1e6:.0f} us"
    return AllReduceTable(figures if ours else f"ours is slower: {figures}", ours)


def next_workaround(tried: Sequence[str], failure: str) -> str | None:
    """The next NCCL transport to turn off, the least costly first. Shared memory goes only if NCCL complains of it."""
    lacks_shm = re.search("/dev/shm|shared memory", failure)
    return next((each for each in [*([NO_SHM] if lacks_shm else []), NO_NVLS, NO_P2P] if each not in tried), None)


def describe_rank(info: RankInfo) -> dict[str, Any]:
    """All that a trial depends on at this rank: the cache's key. Firmware and IOMMU settings change only at a boot."""
    facts: dict[str, Any] = {
        "host": socket.gethostname(),
        "boot": _read_proc("/proc/sys/kernel/random/boot_id"),
        "device": info.device_name,
        "shape": [info.hidden, info.dtype_name],
        "versions": {package: installed_version(package) for package in ("shardline", "torch", "triton")},
    }
    if not info.on_gpu:
        # Ranks name their memory by process id, and two containers can have one host name.
        view = _read_proc("/proc/self/ns/pid", link=True)
        return facts | {"view": view, "cores": usable_cores(), "threads": torch.get_num_threads()}
    return facts | {
        "view": [torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")],
        "gpu": str(torch.cuda.get_device_properties(info.device).uuid),
        "driver": _read_proc("/proc/driver/nvidia/version"),
        "nccl": str(torch.cuda.nccl.version()),  # type: ignore[no-untyped-call]
        "nccl_variables": {name: value for name, value in os.environ.items() if name.startswith("NCCL_")},
    }


def find_obstacle(info: RankInfo, gang: list[dict[str, Any]], has_kernels: bool) -> str | None:
    """Why this rank cannot use our all-reduce, given `describe_rank` of all."""
    if len({(rank["host"], rank["boot"]) for rank in gang}) > 1:
        return "the workers span hosts"
    if any(rank.get("view") != gang[0].get("view") for rank in gang):
        return f"the workers do not see the same {'GPUs' if info.on_gpu else 'processes'}"
    if sys.platform != "linux":
        return "ours needs Linux"
    if not info.on_gpu:
        return None
    if torch.version.hip:
        return "ours needs NVIDIA GPUs"
    if info.ranks > _MOST_RANKS:
        return f"ours serves at most {_MOST_RANKS} GPUs"
    if not has_kernels:
        return "ours needs the Triton kernels"
    for peer in (torch.device(rank["device"]) for rank in gang):
        if peer != info.device and not torch.cuda.can_device_access_peer(info.device, peer):
            return f"the driver gives GPU {info.device.index} no peer access to GPU {peer.index}"
    return None


def _read_proc(path: str, link: bool = False) -> str | None:
    with suppress(OSError):
        return os.readlink(path) if link else Path(path).read_text().strip()
    return None
