"""Choosing this rank's device, and checking that it can run our kernels."""

import os
import shutil
import sysconfig
import tempfile
from pathlib import Path

import psutil
import torch

from shardline.errors import ConfigError
from shardline.kernels.platform import Platform
from shardline.kernels.runtime import nvrtc
from shardline.system import cgroups
from shardline.system.gpus import explain_unusable_gpus

SHARE_GPUS = "SHARDLINE_SHARE_GPUS"
TRITON_VERSIONS = ("3.6", "3.7", "3.8")  # The launcher reads Triton's private caches.


def usable_cores(cgroup: Path = cgroups.ROOT) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min([cores, *cgroups.cpu_quotas(cgroup)])))


def count_gpus(wanted: str, ranks: int) -> int:
    """How many GPUs this host's ranks may use; 0 for the CPU. Needs no model, so it can fail before a download."""
    if wanted == "cpu":
        return 0
    if not torch.cuda.is_available():
        if problem := explain_unusable_gpus():
            raise ConfigError(f"{problem} To serve on the CPU instead, pass --device cpu.")
        if wanted == "auto":
            return 0
        raise ConfigError(
            f"--device cuda: torch {torch.__version__} finds no usable GPU. "
            "Check the driver with nvidia-smi, or pass --device cpu."
        )
    gpus = torch.cuda.device_count()
    if ranks > gpus and os.environ.get(SHARE_GPUS) != "1":
        raise ConfigError(
            f"{ranks} workers need a GPU each, but {gpus} GPU(s) are visible. Pass --tensor-parallel-size {gpus} "
            f"with one replica (--ranks {gpus} to `shardline worker`), or --device cpu."
        )
    return gpus


def share_cores(ranks: int) -> None:
    """Divide the cores among the ranks. With more threads than cores, ranks run ten times slower."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(usable_cores(), psutil.cpu_count(logical=False) or 1) // ranks))


def claim_device(wanted: str, slot: int = 0, slots: int = 1) -> torch.device:
    """The device of one of this host's `slots` ranks."""
    gpus = count_gpus(wanted, slots)
    if not gpus:
        return torch.device("cpu")
    if slots > gpus:
        # NCCL refuses two ranks on one GPU unless it takes them for separate hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{slot}", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(slot % gpus)
    return torch.device("cuda", slot % gpus)


def describe_device(device: torch.device) -> Platform:
    if device.type == "cpu":
        return Platform("cpu")
    found = torch.cuda.get_device_properties(device)
    return Platform(
        "amd" if torch.version.hip else "nvidia",
        found.name,
        found.major * 10 + found.minor,
        getattr(found, "shared_memory_per_block_optin", 64 * 1024),
        found.multi_processor_count,
        has_nvrtc=found.major == 9 and nvrtc.is_usable(),
    )


def check_triton_toolchain() -> None:
    """Triton builds a small C module for its launches, and fails obscurely without these."""
    otherwise = "or pass --kernels reference, which is much slower."
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise ConfigError(f"Triton needs a C compiler. Install gcc, {otherwise}")
    if not (Path(sysconfig.get_config_var("INCLUDEPY")) / "Python.h").exists():
        raise ConfigError(f"Triton needs Python's headers. Install python3-dev, {otherwise}")
    try:
        import triton
    except ImportError as error:
        raise ConfigError(f"Triton cannot be imported ({error}). Install it, {otherwise}") from error
    if ".".join(triton.__version__.split(".")[:2]) not in TRITON_VERSIONS:
        raise ConfigError(
            f"Triton is {triton.__version__}, and Shardline needs {TRITON_VERSIONS[0]} to {TRITON_VERSIONS[-1]}. "
            f"Install a torch from 2.11 to 2.14 with the Triton that it brings, {otherwise}"
        )
    cache = Path(triton.knobs.cache.dir)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache).close()
    except OSError as error:
        raise ConfigError(
            f"Triton cannot write its cache in {cache} ({error.strerror}). Set TRITON_CACHE_DIR to a writable folder."
        ) from error
