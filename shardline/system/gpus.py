"""This machine's GPUs, as the driver lists them. Without torch, which takes seconds to import."""

import os
import runpy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

BROKEN_DRIVER_ADVICE = "See what nvidia-smi says. After an update of the driver, restart the machine."
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_AMD_DEVICES = Path("/dev/dri")


@dataclass(frozen=True)
class Gpu:
    index: int  # As nvidia-smi counts, whatever is hidden.
    uuid: str
    name: str
    vendor: Literal["nvidia", "amd"]
    capability: int  # 90 for sm_90, 94 for gfx942.
    memory_bytes: int  # What programs can have: the driver keeps some of what nvidia-smi shows.
    free_bytes: int


def find_gpus() -> list[Gpu]:
    """The GPUs that a worker would see, in its order. Never raises: with no driver there are none."""
    gpus = installed_gpus()
    filters: list[str | None] = [os.environ.get("CUDA_VISIBLE_DEVICES")]
    if gpus and gpus[0].vendor == "amd":
        filters = [os.environ.get("ROCR_VISIBLE_DEVICES"), os.environ.get("HIP_VISIBLE_DEVICES", filters[0])]
    elif os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        gpus.sort(key=lambda gpu: -gpu.capability)  # A guess at CUDA's "fastest first". It matters for mixed cards.
    for listed in filters:
        gpus = gpus if listed is None else _select(gpus, listed)
    return gpus


def installed_gpus() -> list[Gpu]:
    """All GPUs, even hidden ones. A card that is split by MIG counts as its instances."""
    for find in (_nvidia_gpus, _amd_gpus):
        with suppress(Exception):  # Drivers fail in many ways, and all mean that the GPUs cannot be told.
            if gpus := list(find()):
                return gpus
    return []


@contextmanager
def nvml() -> Iterator[Any]:
    """NVIDIA's management library, started. Unlike CUDA, it takes no GPU memory."""
    import pynvml

    pynvml.nvmlInit()
    try:
        yield pynvml
    finally:
        pynvml.nvmlShutdown()


def why_torch_cannot_use(gpu: Gpu) -> str | None:
    """The mismatch between torch's build and this GPU or its driver, if there is one."""
    found = find_spec("torch")
    if not (found and found.origin):
        return "torch is not installed"
    build = runpy.run_path(str(Path(found.origin).with_name("version.py")))
    if not build.get("hip" if gpu.vendor == "amd" else "cuda"):
        return f"torch {build['__version__']} is not built for {gpu.vendor.upper()} GPUs"
    if gpu.vendor == "nvidia":
        with suppress(Exception), nvml() as api:
            newest = api.nvmlSystemGetCudaDriverVersion() // 1000
            if int(build["cuda"].split(".")[0]) > newest:
                return f"torch is built for CUDA {build['cuda']}, but the driver runs only CUDA {newest}"
    return None


def explain_unusable_gpus() -> str | None:
    """For when torch finds no GPU: the cause and the fix. None if the machine has none, or all are hidden."""
    if gpus := find_gpus():
        gpu = gpus[0]
        if reason := why_torch_cannot_use(gpu):
            fix = "Update the driver, or install" if "driver" in reason else "Install"
            return f"torch cannot use the {gpu.name}: {reason}. {fix} a matching torch from pytorch.org/get-started."
        if gpu.vendor == "amd":
            return f"torch cannot start ROCm on the {gpu.name}. Check that this user may open /dev/kfd and /dev/dri."
        return (
            f"torch cannot start CUDA on the {gpu.name}, though the driver lists it. "
            "Check that the nvidia_uvm module is loaded and, on a host with NVSwitch, that Fabric Manager runs."
        )
    return explain_broken_driver()


def explain_broken_driver() -> str | None:
    """The cause and the fix if NVML fails. None if it works, there is no driver, or all GPUs are hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        with nvml():
            return None
    except Exception as error:
        return None if is_driver_absent(error) else f"NVIDIA's driver does not answer: {error}. {BROKEN_DRIVER_ADVICE}"


def is_driver_absent(error: Exception) -> bool:
    """Whether an error from `nvml` means that there is no driver, as opposed to a broken one."""
    absences = ("NVMLError_LibraryNotFound", "NVMLError_DriverNotLoaded")
    return isinstance(error, ImportError) or type(error).__name__ in absences


def _select(gpus: list[Gpu], listed: str) -> list[Gpu]:
    """By CUDA's rules: an entry is an index or the start of a UUID, and the first bad one ends the list."""
    chosen = []
    for entry in map(str.strip, listed.split(",")):
        if entry.isdecimal() and len(entry) < 10:
            matches = gpus[int(entry) :][:1]
        else:
            matches = [gpu for gpu in gpus if entry.startswith(("GPU-", "MIG-")) and gpu.uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen


def _nvidia_gpus() -> Iterator[Gpu]:
    with nvml() as api:
        for index in range(api.nvmlDeviceGetCount()):
            card = api.nvmlDeviceGetHandleByIndex(index)
            major, minor = api.nvmlDeviceGetCudaComputeCapability(card)
            for device in _mig_instances(api, card) or [card]:
                uuid, name = api.nvmlDeviceGetUUID(device), api.nvmlDeviceGetName(device)
                try:
                    memory = api.nvmlDeviceGetMemoryInfo(device, api.nvmlMemory_v2)
                except api.NVMLError:  # Drivers before 510 do not say what they reserve.
                    memory = api.nvmlDeviceGetMemoryInfo(device)
                usable = memory.total - getattr(memory, "reserved", 0)
                yield Gpu(index, uuid, name, "nvidia", major * 10 + minor, usable, memory.free)


def _mig_instances(api: Any, card: Any) -> list[Any]:
    instances = []
    with suppress(api.NVMLError):  # The card has no MIG.
        for slot in range(api.nvmlDeviceGetMaxMigDeviceCount(card)):
            with suppress(api.NVMLError):  # The slot is empty.
                instances.append(api.nvmlDeviceGetMigDeviceHandleByIndex(card, slot))
    return instances


def _amd_gpus() -> Iterator[Gpu]:
    index = 0
    for node in sorted(_AMD_NODES.iterdir(), key=lambda node: int(node.name)):
        with suppress(OSError):  # A container may list GPUs that it was not given.
            facts = _properties(node)
            render = f"renderD{facts.get('drm_render_minor')}"
            if facts.get("simd_count") and (_AMD_DEVICES / render).exists():
                version, memory = facts["gfx_target_version"], _properties(node / "mem_banks/0")["size_in_bytes"]
                major, minor, step = version // 10000, version // 100 % 100, version % 100
                uuid, name = f"GPU-{facts.get('unique_id', 0):016x}", f"AMD gfx{major}{minor:x}{step:x}"
                used = 0
                with suppress(OSError):
                    device = Path("/sys/class/drm", render, "device")
                    used = int((device / "mem_info_vram_used").read_text())
                    name = (device / "product_name").read_text().strip() or name
                yield Gpu(index, uuid, name, "amd", major * 10 + minor, memory, max(0, memory - used))
                index += 1


def _properties(folder: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, (folder / "properties").read_text().splitlines())}
