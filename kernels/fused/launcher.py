"""Launching Triton kernels on one GPU, overlapped with their predecessors where it allows."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from shardline.kernels.selection import Platform
from shardline.kernels.tiles import tiles_for

_COUNTERS = 1 << 19


class Launcher:
    def __init__(self, platform: Platform, device: torch.device) -> None:
        self.platform = platform
        self.tiles = tiles_for(platform)
        self.overlap = platform.vendor == "nvidia" and platform.capability >= 90
        # Zero between launches: programs count their arrival here, and the last one resets it.
        self.counters = torch.zeros(_COUNTERS, dtype=torch.int32, device=device)
        self._compile_only = False

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """A kernel with an OVERLAP parameter starts while the one before it still runs: see await_inputs."""
        if "OVERLAP" in kernel.arg_names:
            options["OVERLAP"] = self.overlap
            if self.overlap:
                options["launch_pdl"] = True
        self._run(kernel, grid, args, options)

    def _run(
        self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        kernel.run(*args, grid=grid, warmup=self._compile_only, **options)

    @contextmanager
    def compiling(self, threads: int) -> Iterator[None]:
        """Inside, launches run nothing and leave their outputs undefined; their kernels compile in parallel."""
        self._compile_only = True
        try:
            with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool):
                yield
        finally:
            self._compile_only = False


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel start, and wait until all earlier ones have ended.

    Until then a program may read only weights and the step's Batch, and write nothing. At least one program of
    every launch must call this, or the kernel could end before its predecessors.
    """
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


def ceil_div(total: int, each: int) -> int:
    """Triton's own helpers cost microseconds a call on the host."""
    return -(-total // each)


def power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()
