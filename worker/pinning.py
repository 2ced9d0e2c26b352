"""Pinned host memory. torch's takes twice as long to get, is rounded up to a power of two, and is never given back."""

import mmap
import sys
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray


def map_memory(size: int) -> NDArray[np.uint8]:
    """Page-aligned bytes, which take no memory until they are touched."""
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK):  # A fork would copy every pinned page at once.
            with suppress(OSError):  # A kernel without them is only slower.
                mapping.madvise(advice)
    return np.frombuffer(mapping, np.uint8)


def pin(memory: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Pin whole pages of `map_memory`. Other threads' CUDA calls may wait meanwhile. No copy may span two such runs."""
    memory[:: mmap.PAGESIZE] = 0  # Or the driver would take the page faults, under its lock.
    _call_cuda("cudaHostRegister", memory.ctypes.data, memory.size, 0)
    return memory


def unpin(memory: NDArray[np.uint8]) -> None:
    _call_cuda("cudaHostUnregister", memory.ctypes.data)


def _call_cuda(function: str, *arguments: int) -> None:
    torch.cuda.check_error(getattr(torch.cuda.cudart(), function)(*arguments))  # type: ignore[no-untyped-call]
