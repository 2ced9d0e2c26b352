"""How far the GPU has got within a step, which launches cannot tell: a CUDA graph is one launch for all of it."""

import torch
from torch import Tensor

from shardline.models.offload import Offload

# A mark is two small launches that nothing on the host waits for. Marks are spaced by the elements all-reduced.
_MARK_ELEMENTS = 2**26
_LEAST_ELEMENTS = 2**18  # What a small sum counts as, for its latency.
_NETWORK_WEIGHT = 8  # Between hosts, a mark follows every 16 MiB of 16-bit values, or every 32 sums.
_LEAST_TOKENS = 256  # On one host, a shorter step is slow only if it fetches experts.
_MARK_FETCHED_BYTES = 2**32


class GpuProgress:
    """A counter that the GPU raises and copies to pinned memory, in stream order. Both can be captured in a graph."""

    def __init__(self, device: torch.device) -> None:
        self.spans_hosts = False
        self.offload: Offload | None = None
        self._unmarked = 0
        self._next = torch.zeros(1, dtype=torch.int64, device=device).add_(1)  # Loads the kernel before any step.
        self._on_host = torch.zeros(1, dtype=torch.int64, pin_memory=device.type == "cuda")
        self._view = self._on_host.numpy()

    @property
    def finished_marks(self) -> int:
        """Makes no CUDA call, so it answers while the GPU hangs."""
        return int(self._view[0])

    def note_all_reduce(self, x: Tensor) -> None:
        """Queue a mark, if enough work has been queued since the last."""
        if self.spans_hosts or len(x) >= _LEAST_TOKENS:
            self._unmarked += max(x.numel(), _LEAST_ELEMENTS) * (_NETWORK_WEIGHT if self.spans_hosts else 1)
        if self.offload:
            sums = 2 * sum(len(pool.layers) for pool in self.offload.pools)
            self._unmarked += int(self.offload.missed_bytes(len(x)) / sums / _MARK_FETCHED_BYTES * _MARK_ELEMENTS)
        if self._unmarked >= _MARK_ELEMENTS:
            self._unmarked = 0
            self._on_host.copy_(self._next, non_blocking=True)
            self._next.add_(1)  # Last, since a programmatic dependent launch may follow, and that needs a kernel.
