"""Our all-reduce between one host's NVIDIA GPUs: the kernel, and the buffers that it works on."""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from shardline.kernels import all_reduce
from shardline.kernels.layouts import Norm
from shardline.kernels.runtime.launcher import Launcher
from shardline.worker.collectives.rendezvous import DEADLINE, RankInfo
from shardline.worker.collectives.table import TWO_SHOT
from shardline.worker.cuda_driver import call_driver
from shardline.worker.failures import ExpiredWaitError

# A multiple of the driver's page, so that a buffer shares its IPC mapping with no other allocation.
_PAGE_BYTES = 2 << 20
_LAZY_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * 64),)


class SharedBuffer:
    """CUDA IPC memory, never freed since peers may still store into it. `torch.as_tensor` views it as bytes.

    It comes from the driver, since torch's sharing keeps files in /dev/shm, which a killed process leaves behind.
    """

    def __init__(self, size: int) -> None:
        address, handle = ctypes.c_uint64(), _Handle()
        call_driver("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
        call_driver("cuIpcGetMemHandle", ctypes.byref(handle), address)
        self.address, self.handle = address.value, bytes(handle).hex()
        data = (self.address, False)  # Not read-only.
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": data, "version": 2}


def open_buffer(handle: str) -> int:
    """The address here of another process's SharedBuffer."""
    address, opaque = ctypes.c_uint64(), _Handle.from_buffer_copy(bytes.fromhex(handle))
    call_driver("cuIpcOpenMemHandle_v2", ctypes.byref(address), opaque, ctypes.c_uint(_LAZY_ENABLE_PEER_ACCESS))
    return address.value


class CudaPeers:
    """As HostPeers, in one kernel that a CUDA graph can hold."""

    def __init__(self, info: RankInfo, rows: int, launcher: Launcher) -> None:
        self._launcher, self._mailbox_bytes = launcher, info.hidden * info.dtype.itemsize
        self._mail = all_reduce.Mailboxes(
            info.rank,
            buffers=torch.zeros(info.ranks, dtype=torch.int64, device=info.device),
            turns=torch.zeros(rows, dtype=torch.int32, device=info.device),
            patience=torch.zeros(1, dtype=torch.int64, device=info.device),
        )
        self.set_patience(DEADLINE.total_seconds())
        size = all_reduce.buffer_bytes(info.ranks, rows, info.hidden, info.dtype)
        self._buffer = SharedBuffer(size + -size % _PAGE_BYTES)
        self._alarm = torch.as_tensor(self._buffer, device=info.device).fill_(all_reduce.EMPTY_BYTE)[:1]
        self._alarm_on_host = torch.full((1,), all_reduce.EMPTY_BYTE, dtype=torch.uint8).pin_memory()
        torch.cuda.synchronize()  # Empty before any peer can store into it.
        self.handle = self._buffer.handle

    def attach(self, handles: list[str]) -> None:
        addresses = [
            self._buffer.address if rank == self._mail.rank else open_buffer(handle)
            for rank, handle in enumerate(handles)
        ]
        self._mail.buffers.copy_(torch.tensor(addresses))

    def set_patience(self, seconds: float) -> None:
        self._patience = seconds
        self._mail.patience.fill_(int(seconds * 1e9))

    def reduce_add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm, algorithm: str) -> tuple[Tensor, Tensor]:
        return all_reduce.reduce_add_norm(self._launcher, self._mail, x, residual, norm, algorithm == TWO_SHOT)

    def sum_floats(self, x: Tensor) -> Tensor:
        return all_reduce.sum_floats(self._launcher, self._mail, x, self._mailbox_bytes)

    def watch(self) -> Callable[[], None]:
        """A rank that times out sets all ranks' alarms before its logits reach them, so reading our own is enough."""
        self._alarm_on_host.copy_(self._alarm, non_blocking=True)
        copied = torch.Event()
        copied.record()

        def check() -> None:
            copied.synchronize()
            if self._alarm_on_host.item() != all_reduce.EMPTY_BYTE:
                raise ExpiredWaitError(self._patience)

        return check
