"""Launching kernels on one GPU, with programmatic dependent launch (PDL) where the GPU has it."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from shardline.kernels.dispatch import Dispatcher
from shardline.kernels.runtime import nvrtc


class Launcher:
    def __init__(self, dispatcher: Dispatcher, device: torch.device, gemv_tokens: int = 4) -> None:
        """Steps of over `gemv_tokens` tokens, or of over 4, take GEMMs."""
        self.dispatcher, self.platform, self.gemv_tokens = dispatcher, dispatcher.platform, gemv_tokens
        self.pdl = self.platform.vendor == "nvidia" and self.platform.capability >= 90
        self.has_fp8 = self.platform.has_fp8
        # Both are zero between uses: the last program to read a count clears it.
        self.counters = torch.zeros(1 << 19, dtype=torch.int32, device=device)
        self.expert_counts = torch.zeros(1 << 16, dtype=torch.int32, device=device)
        self._compilers: ThreadPoolExecutor | None = None
        self._cuda_kernels: set[nvrtc.CudaKernel] = set()
        self._variants: dict[tuple[Any, ...], Any] = {}

    def loadable(self, values: Tensor) -> Tensor:
        """FP8 in a format that this GPU has no type for is passed as bytes, which the kernels convert themselves."""
        if values.itemsize > 1 or (self.has_fp8 and values.dtype == getattr(torch, self.platform.fp8_dtype)):
            return values
        return values.view(torch.uint8)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """A kernel with a PDL parameter starts while the one before it still runs: see await_inputs."""
        if "PDL" in kernel.arg_names:
            options["PDL"] = self.pdl
            if self.pdl:
                options["launch_pdl"] = True
        self._run(kernel, grid, args, options)

    def _run(self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> None:
        """Triton's own `run` costs more a launch, and far more for a variant that is still compiling."""
        if not isinstance(kernel, triton.JITFunction):  # Interpreted.
            kernel.run(*args, grid=grid, warmup=self._compilers is not None, **options)
            return
        driver = triton.runtime.driver.active
        device = driver.get_current_device()
        bound, specialisation, settings = kernel.device_caches[device][-1](*args, **options)
        key = (kernel.fn, device, *specialisation, *settings.items())
        if self._compilers is not None:
            if key not in self._variants:
                kernel.run(*args, grid=grid, warmup=True, **options)
                self._variants[key] = None
        elif (variant := self._variants.get(key)) is None:
            self._variants[key] = kernel.run(*args, grid=grid, warmup=False, **options)
        else:
            stream, no_hooks = driver.get_current_stream(device), (None,) * 3
            variant.run(
                *(*grid, 1, 1)[:3], stream, variant.function, variant.packed_metadata, *no_hooks, *bound.values()
            )

    def launch_cuda(self, kernel: nvrtc.CudaKernel, *args: Any) -> None:
        """Launch a persistent CUDA kernel, with one block an SM."""
        if self._compilers is None:
            nvrtc.launch_cuda(kernel, self.platform.sms, args)
        self.prepare_cuda(kernel)

    def prepare_cuda(self, kernel: nvrtc.CudaKernel) -> None:
        """Inside `compiling`, build a kernel that a later step may launch."""
        if self._compilers is not None and kernel not in self._cuda_kernels:
            self._cuda_kernels.add(kernel)
            self._compilers.submit(nvrtc.compile_kernel, kernel)

    @contextmanager
    def compiling(self, threads: int) -> Iterator[None]:
        """Inside, launches run nothing and leave their outputs undefined; their kernels compile in parallel."""
        self._compilers = pool = ThreadPoolExecutor(threads)
        with_stubs = SimpleNamespace(submit=lambda task: pool.submit(_compile_with_stub, task))
        try:
            with pool, triton.AsyncCompileMode(with_stubs):
                yield
        finally:
            self._compilers = None


def _compile_with_stub(task: Callable[[], Any]) -> Any:
    """Triton 3.6 builds a C module for each signature. Left to the first launches, it would build one at a time."""
    kernel = task()
    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
    return kernel


@triton.jit
def await_inputs(PDL: tl.constexpr, THEN_LAUNCH: tl.constexpr = False) -> None:
    """PDL: let the next kernel start, and wait until all earlier ones have ended.

    Until then a program may read only weights and the step's Batch, and write nothing. At least one program of
    every launch must call this, or the kernel could end before its predecessors.
    With THEN_LAUNCH the next kernel starts only after the wait, so it may also read what those earlier ones wrote.
    """
    if PDL:
        if not THEN_LAUNCH:
            gdc_launch_dependents()
        gdc_wait()
        if THEN_LAUNCH:
            gdc_launch_dependents()


@triton.jit
def launch_dependents(PDL: tl.constexpr) -> None:
    """PDL: let the next kernel start now, for a kernel that is long in reaching await_inputs."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def prefetch(rows: tl.tensor, first: tl.tensor, end: tl.tensor, LINES: tl.constexpr) -> None:
    """Ask L2 for a few cache lines of each row, from column `first`. Safe before await_inputs; NVIDIA only."""
    line: tl.constexpr = 1024 // rows.dtype.element_ty.primitive_bitwidth
    at = rows[:, None] + tl.minimum(first + tl.arange(0, LINES) * line, end - 1)[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [at], tl.int32, is_pure=False, pack=1)


@triton.jit
def arrives_last(counter: tl.tensor, expected: tl.tensor) -> tl.tensor:
    """True in the last of `expected` programs, which may then read what the others stored, bypassing its cache."""
    tl.debug_barrier()  # Every thread's stores precede the arrival.
    last = tl.atomic_add(counter, 1, sem="acq_rel") == expected - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def find_owner(tiles: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Given the number of tiles that each owner has, laid end to end: who owns `tile`, and their first tile."""
    before = tl.cumsum(tiles, 0) <= tile
    return tl.sum(before.to(tl.int32)), tl.sum(tl.where(before, tiles, 0))


def ceil_div(total: int, each: int) -> int:
    """Triton's own helpers cost microseconds a call on the host."""
    return -(-total // each)


def power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()
