"""Our all-reduce between one host's NVIDIA GPUs: the kernel, and the buffers that it works on."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardline.kernels import all_reduce
from shardline.kernels.layouts import Norm
from shardline.kernels.runtime.launcher import Launcher
from shardline.worker.collectives.cuda_ipc import SharedBuffer, open_buffer
from shardline.worker.collectives.errors import ExpiredWaitError
from shardline.worker.collectives.rank_info import DEADLINE, Seat
from shardline.worker.collectives.table import TWO_SHOT

# A multiple of the driver's page, so that a buffer shares its IPC mapping with no other allocation.
_PAGE_BYTES = 2 << 20


class CudaPeers:
    def __init__(self, seat: Seat, rows: int, launcher: Launcher) -> None:
        self._launcher = launcher
        self._mail = all_reduce.Mailboxes(
            seat.rank,
            buffers=torch.zeros(seat.ranks, dtype=torch.int64, device=seat.device),
            turns=torch.zeros(rows, dtype=torch.int32, device=seat.device),
            patience=torch.zeros(1, dtype=torch.int64, device=seat.device),
        )
        self.set_patience(DEADLINE.total_seconds())
        size = all_reduce.buffer_bytes(seat.ranks, rows, seat.hidden, seat.dtype)
        self._buffer = SharedBuffer(size + -size % _PAGE_BYTES)
        self._alarm = torch.as_tensor(self._buffer, device=seat.device).fill_(all_reduce.EMPTY_BYTE)[:1]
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

    def watch(self) -> Callable[[], None]:
        """A rank that gives up raises every rank's alarm before its logits can reach them, so one copy sees all."""
        self._alarm_on_host.copy_(self._alarm, non_blocking=True)
        copied = torch.Event()
        copied.record()

        def check() -> None:
            copied.synchronize()
            if self._alarm_on_host.item() != all_reduce.EMPTY_BYTE:
                raise ExpiredWaitError(self._patience)

        return check
