"""The defaults that depend on the device. Workers, `plan` and `tune` must agree on them."""

from typing import Protocol

LARGE_GPU_STEP_TOKENS = 8192


class Device(Protocol):
    @property
    def vendor(self) -> str: ...

    @property
    def capability(self) -> int: ...


def choose_dtype(wanted: str, stored: str, device: Device) -> str:
    if wanted != "auto":
        return wanted
    if device.vendor == "cpu":
        return "float32"  # Most CPUs have no fast 16-bit products.
    if stored == "bfloat16" and device.vendor == "nvidia" and device.capability < 80:
        return "float16"
    return stored


def default_step_tokens(gpu_bytes: int | None) -> int:
    """Enough to keep a GPU (or with None, a CPU) busy, and few enough that a long prompt stalls no other stream."""
    if gpu_bytes is None:
        return 512
    return LARGE_GPU_STEP_TOKENS if gpu_bytes > 60 * 2**30 else 2048
