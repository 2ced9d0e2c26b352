"""Checks every access that an interpreted kernel makes, since a stray or early one seldom shows in its result.

It sees neither the CUDA kernels nor the threads inside a program: those are compute-sanitizer's.
"""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from numpy.lib.stride_tricks import as_strided
from triton.runtime.interpreter import interpreter_builder as builder

from shardline.kernels.runtime import launcher


class MemoryWatch:
    """Follows one stream of launches. It knows only their writes, so it misses an early read of what torch wrote."""

    def __init__(self):
        self.also_reachable = []  # Tensors that kernels are given by address.
        # By address: each storage that a kernel which may still be running has written, and a flag for each byte.
        self._unsettled = {}

    @contextmanager
    def launch(self, args, is_overlapped):
        self._views = [_View(each) for each in _tensors((*args, *self.also_reachable)) if each.numel()]
        self._is_overlapped, self._waited = is_overlapped, set()
        if not is_overlapped:
            self.settle()
        load, store, atomic = builder.create_masked_load, builder.create_masked_store, builder.create_atomic_rmw
        accesses = {
            "create_masked_load": lambda at, mask, *rest, **more: load(self._read(at, mask), mask, *rest, **more),
            "create_masked_store": lambda at, value, mask, *rest: store(self._write(at, mask), value, mask, *rest),
            "create_atomic_rmw": lambda op, at, by, mask, *rest: atomic(op, self._write(at, mask), by, mask, *rest),
        }
        with (
            patch.multiple(builder, **accesses),
            patch.multiple(launcher, gdc_launch_dependents=lambda: None, gdc_wait=self._wait),
            patch.object(tl, "inline_asm_elementwise", _skip_prefetch),
        ):
            yield
        assert self._waited or not is_overlapped, "no program waits, so the kernel may end before those before it"

    def settle(self):
        """A kernel without PDL, such as NCCL's, starts when all before it have ended."""
        self._unsettled.clear()

    def _wait(self):
        self._waited.add(builder.grid_idx)

    def _is_early(self):
        return self._is_overlapped and builder.grid_idx not in self._waited

    def _read(self, pointers, mask):
        storage, offsets = self._locate(pointers, mask)
        if storage is not None and self._is_early() and storage.data_ptr() in self._unsettled:
            _, written = self._unsettled[storage.data_ptr()]
            assert not written[offsets].any(), "a read before await_inputs, of what a running kernel writes"
        return pointers

    def _write(self, pointers, mask):
        storage, offsets = self._locate(pointers, mask)
        if storage is not None:
            assert not self._is_early(), "a write before await_inputs"
            if storage.data_ptr() not in self._unsettled:  # Holding the storage keeps its address from being reused.
                self._unsettled[storage.data_ptr()] = storage, np.zeros(storage.nbytes(), bool)
            self._unsettled[storage.data_ptr()][1][offsets] = True
        return pointers

    def _locate(self, pointers, mask):
        """The storage that an access touches, and each element's offset in it. All must lie in one tensor."""
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if not addresses.size:
            return None, addresses
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        first, end = int(addresses.min()), int(addresses.max()) + size
        for view in self._views:
            if view.start <= first and end <= view.end and not view.skips(addresses):
                return view.storage, addresses - view.storage.data_ptr()
        raise AssertionError("an access outside the kernel's tensors")


class _View:
    """The memory of one tensor. A slice of columns has gaps."""

    def __init__(self, tensor):
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        self.storage, self._itemsize = tensor.untyped_storage(), tensor.itemsize
        self.start, self.end = tensor.data_ptr(), tensor.data_ptr() + span * tensor.itemsize
        self._gaps = None
        if not tensor.is_contiguous():
            self._gaps = np.ones(span, bool)
            as_strided(self._gaps, tensor.shape, tensor.stride())[...] = False

    def skips(self, addresses):
        return self._gaps is not None and self._gaps[(addresses - self.start) // self._itemsize].any()


def _tensors(values):
    for value in values:
        if isinstance(value, tuple):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor):
            yield value


def _skip_prefetch(assembly, *args, **options):
    """The interpreter runs no assembly. A prefetch is only a hint, wherever it points."""
    assert assembly.startswith("prefetch")
