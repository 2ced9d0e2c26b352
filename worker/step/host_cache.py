"""A rank's part of the host KV cache: pinned memory, and the threads that copy blocks to and from it beside the steps.

The copies are DMA, since a copy kernel would keep SMs from the steps' persistent kernels.
"""

import ctypes
import mmap
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from queue import Queue
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardline.system.host_memory import GIB, free_host_bytes
from shardline.v1.worker_pb2 import Transfer
from shardline.worker.cuda_driver import call_driver
from shardline.worker.pinning import map_memory, pin

PIN_BYTES = 32 << 20  # At a time: the driver's lock may hold up the steps' launches meanwhile.
BURST_BYTES = 64 << 20  # Queued at a time: a step's own uploads and results may wait for the same copy engine.
_BURST_BLOCKS = 128  # Far fewer than fill a stream's queue, after which a call would block.
_PAUSE_SECONDS = 1.0
_KEPT_STEPS = 32
_MAX_PITCH = 2**31 - 1
_HOST, _DEVICE = 1, 2  # CUmemorytype.


class _Side(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_size_t) for name in ("x", "y")),
        ("kind", ctypes.c_int),
        *((name, ctypes.c_uint64) for name in ("host", "device", "array")),
        ("pitch", ctypes.c_size_t),
    )


class _Copy2D(ctypes.Structure):
    """CUDA_MEMCPY2D."""

    _fields_ = (("source", _Side), ("target", _Side), ("width", ctypes.c_size_t), ("height", ctypes.c_size_t))


class HostPool:
    """A slot holds one block: its pages of each of the pool's `planes` in turn."""

    def __init__(
        self, planes: Sequence[Tensor], slots: int, device: torch.device, spawn: Callable[[Callable[[], None]], None],
        on_done: Callable[[int], None],
    ) -> None:  # fmt: skip
        """`on_done` gets the id of each transfer that has ended, in another thread."""
        self._planes, self._device, self._on_done = planes, device, on_done
        self._on_gpu = device.type == "cuda"
        self._starts = np.cumsum([0, *(plane.shape[0] * plane.shape[2] for plane in planes)]).tolist()
        self._slot_bytes = self._starts[-1] + -self._starts[-1] % mmap.PAGESIZE
        self._memory = map_memory(max(1, slots * self._slot_bytes))
        self._slots = torch.from_numpy(self._memory)[: slots * self._slot_bytes].view(slots, self._slot_bytes)
        self.pinned_slots = 0 if self._on_gpu and self._slot_bytes else slots
        self._step_ends: deque[tuple[int, Any]] = deque(maxlen=_KEPT_STEPS)
        self._queues: dict[bool, Queue[tuple[Transfer, Any]]] = {to_host: Queue() for to_host in (True, False)}
        self.note_step(-1)
        for queue in self._queues.values():
            spawn(partial(self._serve, queue))

    def grow(self, spare_bytes: int, note: Callable[[str], None]) -> None:
        """Pin all slots, for as long as the host has `spare_bytes` free besides. Call it in a thread of its own."""
        while self.pinned_slots < len(self._slots):
            size = (
                f"The host KV cache has stopped growing at {self.pinned_slots * self._slot_bytes / GIB:.1f} GiB a rank"
            )
            if free_host_bytes() < spare_bytes:
                note(f"{size}, until more of the host's memory is free.")
                time.sleep(_PAUSE_SECONDS)
                continue
            torch.cuda.set_device(self._device)  # A new thread starts on GPU 0, and would open a context there.
            for _ in range(8):
                stop = min(self.pinned_slots + max(1, PIN_BYTES // self._slot_bytes), len(self._slots))
                if stop == self.pinned_slots:
                    break
                try:
                    pin(self._memory[self.pinned_slots * self._slot_bytes : stop * self._slot_bytes])
                except RuntimeError as error:
                    note(f"{size}, since the driver pins no more ({error}).")
                    return
                self.pinned_slots = stop

    def note_step(self, step_id: int) -> None:
        """Call it once the step has been launched."""
        self._step_ends.append((step_id, self._mark()))

    def submit(self, transfer: Transfer, after_all: bool = False) -> None:
        """With `after_all`, it waits for all that has been launched, and not only for its step."""
        ends = [end for step_id, end in self._step_ends if step_id <= transfer.after_step]
        # A step that is no longer kept has ended before the oldest that is.
        end = self._mark() if after_all else ends[-1] if ends else self._step_ends[0][1]
        self._queues[transfer.to_host].put((transfer, end))

    def drain(self) -> None:
        """Let an earlier coordinator's transfers end, since the next knows nothing of them."""
        for queue in self._queues.values():
            queue.join()
        self._step_ends.clear()
        self.note_step(-1)

    def _mark(self) -> Any:
        """An event on the steps' stream. On a CPU, what has been launched has ended."""
        if not self._on_gpu:
            return None
        event: Any = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record()
        return event

    def _serve(self, queue: Queue[tuple[Transfer, Any]]) -> None:
        stream = None
        if self._on_gpu:
            torch.cuda.set_device(self._device)
            # torch hands out each priority's streams in a circle, and one of the default's is the steps'.
            torch.cuda.set_stream(stream := torch.cuda.Stream(priority=-1))  # type: ignore[no-untyped-call]
            stream.synchronize()  # It makes the context current, for the driver.
        while True:
            transfer, step_end = queue.get()
            if step_end:
                step_end.synchronize()
            blocks, slots = (np.frombuffer(ids, np.int32).tolist() for ids in (transfer.blocks, transfer.slots))
            burst = min(max(1, BURST_BYTES // max(1, self._slot_bytes)), _BURST_BLOCKS)
            for first in range(0, len(blocks), burst):
                pairs = list(zip(blocks[first : first + burst], slots[first : first + burst], strict=True))
                for plane, start in zip(self._planes, self._starts, strict=False):
                    has_dma = stream and not torch.version.hip and (len(plane) == 1 or plane.stride(0) <= _MAX_PITCH)
                    (self._copy_by_dma if has_dma else self._copy_by_torch)(plane, start, pairs, transfer.to_host)
                if stream:
                    stream.synchronize()
            self._on_done(transfer.id)
            queue.task_done()

    def _copy_by_torch(self, plane: Tensor, start: int, pairs: list[tuple[int, int]], to_host: bool) -> None:
        """On a GPU, torch gathers each block's pages with a short kernel."""
        height, _, width = plane.shape
        for block, slot in pairs:
            on_device = plane[:, block].view(torch.int32)
            on_host = self._slots[slot, start : start + height * width].view(torch.int32).view_as(on_device)
            (on_host.copy_(on_device, non_blocking=True) if to_host else on_device.copy_(on_host, non_blocking=True))

    def _copy_by_dma(self, plane: Tensor, start: int, pairs: list[tuple[int, int]], to_host: bool) -> None:
        """One strided copy takes a block's pages of all layers."""
        (height, _, width), stream = plane.shape, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        copy, pages, slots = _Copy2D(width=width, height=height), plane.data_ptr(), self._slots.data_ptr() + start
        on_device, on_host = (copy.source, copy.target) if to_host else (copy.target, copy.source)
        on_device.kind, on_device.pitch = _DEVICE, plane.stride(0) if height > 1 else width
        on_host.kind, on_host.pitch = _HOST, width
        for block, slot in pairs:
            on_device.device, on_host.host = pages + block * width, slots + slot * self._slot_bytes
            call_driver("cuMemcpy2DAsync_v2", ctypes.byref(copy), stream, keep_interpreter=True)
