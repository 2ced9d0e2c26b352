"""Whether NCCL can use InfiniBand or RoCE here. Where it cannot, it falls back to TCP and says nothing."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

DEVICES, ADAPTERS = Path("/dev/infiniband"), Path("/sys/class/infiniband")
VERBS_LIBRARY = "libibverbs.so.1"


def has_adapter() -> bool:
    return any(ADAPTERS.glob("*"))


def find_obstacle() -> str | None:
    """Why NCCL would not use RDMA, and the fix."""
    if os.environ.get("NCCL_IB_DISABLE") == "1":
        return "NCCL_IB_DISABLE is 1. Unset it."
    if os.environ.get("NCCL_NET", "").lower() == "socket":
        return "NCCL_NET is Socket. Unset it."
    if not has_adapter():
        return "no InfiniBand or RoCE adapter is visible."
    if not any(os.access(device, os.R_OK | os.W_OK) for device in DEVICES.glob("uverbs*")):
        return (
            f"no device in {DEVICES} can be opened. In Docker pass --device {DEVICES}, "
            "and in Kubernetes ask for the RDMA device plugin's resource."
        )
    if not any(state.read_text().split()[-1] == "ACTIVE" for state in ADAPTERS.glob("*/ports/*/state")):
        return "no adapter has an active port. Check the cables and the subnet manager."
    try:
        ctypes.CDLL(VERBS_LIBRARY)
    except OSError:
        return f"{VERBS_LIBRARY} is missing. Install libibverbs1 and ibverbs-providers."
    return None


def explain_fallback() -> str | None:
    """Call it once NCCL has started: it holds the adapters that it uses open. None if it uses any."""
    for descriptor in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):  # Closed meanwhile.
            if (target := descriptor.readlink()).parent == DEVICES and target.name.startswith("uverbs"):
                return None
    return find_obstacle() or "NCCL has opened no adapter. Check NCCL_IB_HCA, or set NCCL_DEBUG=INFO to see why."
