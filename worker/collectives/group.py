"""Collectives over the gang: NCCL on GPUs, gloo on CPUs, nothing for a gang of one."""

import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.layouts import Norm
from shardline.kernels.ops import Ops
from shardline.worker.link import PeerError

# A backstop. The coordinator notices a lost rank long before, and ends the others.
_DEADLINE = timedelta(minutes=30)


class Group:
    def __init__(self, ops: Ops, rank: int = 0, size: int = 1) -> None:
        self._ops, self.rank, self.size = ops, rank, size

    def connect(
        self,
        rendezvous: str,
        listener: socket.socket | None,
        device: torch.device,
        launcher: object,
        hidden: int,
        dtype: str,
        disabled: bool,
    ) -> None:
        if self.size == 1:
            return
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
        host, port = rendezvous.rsplit(":", 1)
        listening = listener.detach() if listener else None
        with _blaming_peers():
            store = dist.TCPStore(  # type: ignore[attr-defined]
                host, int(port), self.size, listening is not None, _DEADLINE, master_listen_fd=listening
            )
            on_gpu = device.type == "cuda"
            dist.init_process_group(
                "nccl" if on_gpu else "gloo",
                store=store,
                rank=self.rank,
                world_size=self.size,
                timeout=_DEADLINE,
                device_id=device if on_gpu else None,
            )

    def start_serving(self) -> str:
        return f"All-reduce: {dist.get_backend()}."

    def watch(self) -> Callable[[], None]:
        return lambda: None

    def reduce_add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        """Sum x over the ranks, then add_rms_norm. May overwrite x."""
        with _blaming_peers():
            dist.all_reduce(x)
        return self._ops.add_rms_norm(x, residual, norm)

    def gather_columns(self, x: Tensor, widths: list[int]) -> Tensor:
        """Join each rank's [rows, widths[rank]] side by side."""
        if self.size == 1:
            return x
        padded = F.pad(x, (0, max(widths) - x.shape[1]))
        parts = [torch.empty_like(padded) for _ in widths]
        with _blaming_peers():
            dist.all_gather(parts, padded)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)


@contextmanager
def _blaming_peers() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise PeerError(f"A collective failed: {str(error).strip().splitlines()[0]}") from error
