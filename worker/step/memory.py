"""How much memory a rank may take, and how much of that is left for the KV pool."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from shardline.config.settings import Settings
from shardline.errors import ConfigError
from shardline.models.defaults import GRAPH_BYTES, SCRATCH_SLACK
from shardline.system.host_memory import GIB, free_host_bytes

_CPU_POOL_BYTES = 4 * GIB


class Memory:
    """A rank's memory budget. Create it before anything is loaded."""

    def __init__(self, device: torch.device, settings: Settings, host_ranks: int = 1) -> None:
        self._device, self._ranks, self._scratch_bytes = device, host_ranks, 0
        self._sized_by_user = settings.num_gpu_blocks_override is not None
        if device.type == "cpu":
            self.allowance = free_host_bytes() // self._ranks
            return
        self._sharers = -(-self._ranks // torch.cuda.device_count())
        self._free_at_start, total = torch.cuda.mem_get_info(device)
        self.allowance = min(int(total * settings.gpu_memory_utilization), self._free_at_start) // self._sharers

    def check_weights_fit(self, weight_bytes: int) -> None:
        if weight_bytes > self.allowance:
            advice = (
                "Pass --dtype bfloat16, or use a smaller model."
                if self._device.type == "cpu"
                else "Raise --tensor-parallel-size or --gpu-memory-utilization, or free the GPU of other programs."
            )
            raise ConfigError(
                f"Each worker's weights take about {weight_bytes / GIB:.1f} GiB, "
                f"but it may use only {self.allowance / GIB:.0f} GiB. {advice}"
            )

    @contextmanager
    def sizing_scratch(self) -> Iterator[None]:
        """Measure the peak scratch memory of the warm-up inside. GPUs only."""
        torch.cuda.reset_peak_memory_stats()
        yield
        self._scratch_bytes = int(SCRATCH_SLACK * (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()))

    def lay_out_scratch(self) -> None:
        """Leave one free block in torch's cache. Asked tensor by tensor, it takes up to twice as much, in pieces."""
        torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._device)

    def pool_bytes(self, warm_ups: Iterable[Callable[[], None]], weight_bytes: int, one_context_bytes: int) -> int:
        """The KV pool's size. Each warm-up stands for steps with scratch memory of their own: eager, or graphs."""
        if self._device.type == "cpu":
            # The host has other work: half of what is free at most, and no more than is useful.
            half = (self.allowance - weight_bytes) // 2
            return half if self._sized_by_user else min(half, max(_CPU_POOL_BYTES // self._ranks, one_context_bytes))
        torch.cuda.empty_cache()
        scratch_bytes = 0
        for warm_up in warm_ups:
            at_rest = torch.cuda.memory_reserved()
            warm_up()
            torch.cuda.synchronize()
            scratch_bytes += torch.cuda.memory_reserved() - at_rest
            torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(self._device)[0]
        # The driver's figure also counts NCCL and loaded kernels, but cannot tell sharers of one GPU apart.
        used = max(torch.cuda.memory_reserved(), (self._free_at_start - free) // self._sharers)
        return max(0, self.allowance - used - scratch_bytes - GRAPH_BYTES)


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Turn OOM into a ConfigError. Only torch has a type for it: the driver, Triton and cuBLAS have messages."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        says_so = re.search("out of memory|OUT_OF_MEMORY|ALLOC_FAILED", str(error))
        if not isinstance(error, torch.OutOfMemoryError) and not says_so:
            raise
        raise ConfigError(
            "The GPU ran out of memory while starting. Lower --max-num-seqs, --max-num-batched-tokens or "
            "--gpu-memory-utilization, or free the GPU of other programs."
        ) from error
