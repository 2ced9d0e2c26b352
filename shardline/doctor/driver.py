"""What the driver says of itself, the GPUs and the links between them."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any

from shardline.doctor.findings import Finding, run_as_check, warn_if
from shardline.system.gpus import BROKEN_DRIVER_ADVICE, Gpu, find_gpus, installed_gpus, is_driver_absent, nvml

GIB = 2**30
_NVLINK = "NVLink"
_ACROSS_SOCKETS = "PCIe across CPU sockets"
# By NVML's nvmlGpuTopologyLevel_t.
_PATHS = {
    0: "one board",
    10: "one PCIe switch",
    20: "several PCIe switches",
    30: "PCIe through the CPU",
    40: "PCIe through the CPU",
    50: _ACROSS_SOCKETS,
}


def examine_driver() -> Iterator[Finding]:
    gpus, installed = find_gpus(), installed_gpus()
    is_amd = bool(installed) and installed[0].vendor == "amd"
    yield Finding("driver", "ok", "AMD's amdgpu.") if is_amd else _nvidia_driver()
    if installed and not gpus:
        names = [f"{kind}_VISIBLE_DEVICES" for kind in ("CUDA", "HIP", "ROCR")]
        hiding = " and ".join(f"{name}={os.environ[name]!r}" for name in names if name in os.environ)
        text = f"{hiding} hides all {len(installed)} GPU(s), so serving would use the CPU."
        yield Finding("driver", "warning", text, "Unset it, or list indices from 0.")
    yield from map(_occupancy, gpus)
    if len({(gpu.name, gpu.capability) for gpu in gpus}) > 1:
        advice = "A gang goes at its slowest card's pace. Choose alike ones with CUDA_VISIBLE_DEVICES."
        yield Finding("topology", "warning", "The GPUs are of different kinds.", advice)
    if gpus and not is_amd:
        with nvml() as api:
            cards = {gpu.index: api.nvmlDeviceGetHandleByIndex(gpu.index) for gpu in gpus}
            yield from (_slot(api, index, card) for index, card in cards.items())
            yield from _links(api, cards)


def _nvidia_driver() -> Finding:
    try:
        with nvml() as api:
            version, cuda = api.nvmlSystemGetDriverVersion(), api.nvmlSystemGetCudaDriverVersion()
    except Exception as error:
        if is_driver_absent(error):
            advice = (
                "Without one, serving uses the CPU. If there is a GPU, install its driver; in Docker, pass --gpus all."
            )
            return Finding("driver", "warning", "No GPU driver was found.", advice)
        return Finding("driver", "error", f"NVIDIA's driver does not answer: {error}.", BROKEN_DRIVER_ADVICE)
    return Finding("driver", "ok", f"NVIDIA {version}, for CUDA up to {cuda // 1000}.{cuda % 1000 // 10}.")


def _occupancy(gpu: Gpu) -> Finding:
    taken = max(0, gpu.memory_bytes - gpu.free_bytes)
    text = f"GPU {gpu.index}: {gpu.name}, {gpu.memory_bytes / GIB:.1f} GiB, {taken / GIB:.1f} in use."
    advice = "Serving can use only what is free. nvidia-smi lists the programs that hold the rest."
    return warn_if(taken > gpu.memory_bytes // 20, "gpu", text, advice)


def _slot(api: Any, index: int, card: Any) -> Finding:
    # The generation drops while a card is idle, so only the most that it can reach says anything.
    generation = _ask(lambda: api.nvmlDeviceGetMaxPcieLinkGeneration(card))
    lanes = _ask(lambda: api.nvmlDeviceGetCurrPcieLinkWidth(card))
    most_lanes = _ask(lambda: api.nvmlDeviceGetMaxPcieLinkWidth(card))
    bus = _ask(lambda: api.nvmlDeviceGetPciInfo(card).busId[-12:].lower())
    node = _ask(lambda: int(Path("/sys/bus/pci/devices", bus, "numa_node").read_text()))
    facts = [f"PCIe {generation}.0 x{lanes}" if generation and lanes else "its PCIe link is not told"]
    facts += [] if node in (None, -1) else [f"NUMA node {node}"]
    advice = f"The card has {most_lanes} lanes. Fewer slow loading and the all-reduce; check its slot and riser."
    narrow = lanes and most_lanes and lanes < most_lanes
    return warn_if(narrow, "topology", f"GPU {index}: {', '.join(facts)}.", advice)


def _links(api: Any, cards: dict[int, Any]) -> Iterator[Finding]:
    def path(first: Any, second: Any) -> str:
        nvlink = _ask(lambda: api.nvmlDeviceGetP2PStatus(first, second, api.NVML_P2P_CAPS_INDEX_NVLINK))
        if nvlink == api.NVML_P2P_STATUS_OK:
            return _NVLINK
        level = _ask(lambda: api.nvmlDeviceGetTopologyCommonAncestor(first, second))
        return _PATHS.get(level, "A path that the driver does not tell")

    pairs: dict[str, list[str]] = {}
    for first, second in combinations(cards, 2):
        pairs.setdefault(path(cards[first], cards[second]), []).append(f"{first}-{second}")
    for name, joined in pairs.items():
        text = f"{name[0].upper()}{name[1:]} between {'all GPUs' if len(pairs) == 1 else ', '.join(joined)}."
        advice = "That is the slowest path. If the model fits one socket's GPUs, run a replica on each with -dp."
        yield warn_if(name == _ACROSS_SOCKETS, "topology", text, advice)


def _ask(question: Callable[[], Any]) -> Any:
    """The answer, or None if the driver has none, as in many virtual machines."""
    with suppress(Exception):
        return question()
    return None


if __name__ == "__main__":
    run_as_check(examine_driver)
