"""The collectives that layers and the sampler call. A gang of one needs no setting up."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.layouts import Norm
from shardline.system import rdma
from shardline.worker.collectives.peers import Peers, open_peers
from shardline.worker.collectives.progress import GpuProgress
from shardline.worker.collectives.rendezvous import GangStore, RankInfo
from shardline.worker.collectives.selection import agree_on_table
from shardline.worker.failures import PeerAccessError, PeerError, headline

if TYPE_CHECKING:
    from shardline.kernels.runtime.launcher import Launcher

# Half of what the coordinator allows a step, so that the error names the all-reduce.
_PATIENCE_SECONDS = {"cuda": 30, "cpu": 300}


class Group:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.gpu_progress: GpuProgress | None = None
        self._sums = 0  # Two a layer, on any number of ranks.
        self._spans_hosts = False
        self._peers: Peers | None = None
        self._store: GangStore | None = None

    def progress(self) -> int:
        """A counter that rises while a step advances, on the host or on the GPU. Any thread may read it."""
        return self._sums + (self.gpu_progress.finished_marks if self.gpu_progress else 0)

    def open_store(
        self, rendezvous: str, listener: socket.socket | None, device: torch.device, hidden: int, dtype: str,
        namespace: str = "",
    ) -> None:  # fmt: skip
        """Connect to the gang's store, which is enough for `exchange`."""
        self._info = RankInfo(self.rank, self.size, rendezvous, str(device), hidden, dtype, namespace)
        self._store = GangStore(self._info, "gang", listener.detach() if listener else None)

    def choose_collectives(self, launcher: "Launcher | None", backend_only: bool) -> None:
        """Choose the all-reduce for each number of tokens, and start it. Call `open_store` first."""
        info, store = self._info, self._store
        assert store is not None
        self._table = table = agree_on_table(info, store, backend_only, launcher is not None)
        self._spans_hosts = len({*store.exchange(socket.gethostname())}) > 1
        if self.gpu_progress:
            self.gpu_progress.spans_hosts = self._spans_hosts
        try:
            self._peers = open_peers(info, store, table.rows, launcher) if table.ours else None
        except PeerAccessError as error:
            self._table = replace(table, ours=[], reason=f"peer access failed: {error}")

    def prepare_links(self) -> GangStore:
        """In place of `choose_collectives`, for all ranks of a gang with stages: find what NCCL needs to reach them."""
        assert self._store is not None
        agree_on_table(self._info, self._store, disabled=True, has_kernels=False, only_links=True)
        self._spans_hosts = len({*self.exchange(socket.gethostname())}) > 1
        return self._store

    def start_serving(self) -> str:
        """From now on the ranks keep in step, so a long wait is a fault. Returns a line for the log."""
        if self._peers:
            self.watch()()
            self._peers.set_patience(_PATIENCE_SECONDS[self._info.device.type])
        return self._table.describe(self._info.backend)

    def describe_network(self) -> str | None:
        """A line for the log, if the gang spans hosts. All ranks must call it, after `choose_collectives`."""
        if not self._spans_hosts:
            return None
        if not self._info.on_gpu:
            return "Between hosts, gloo uses TCP."
        for host, reason in self.exchange([socket.gethostname(), rdma.explain_fallback()]):
            if reason:
                return f"Between hosts, NCCL has fallen back to TCP, which is far slower than RDMA. On {host}, {reason}"
        return "Between hosts, NCCL uses RDMA."

    def exchange(self, value: object) -> list[Any]:
        """Every rank's value. It bypasses the collectives, so another thread may call it while they are stuck."""
        return self._store.exchange(value) if self._store else [value]

    def watch(self) -> Callable[[], None]:
        """Call after queueing a step. The check that it returns must pass before the step's tokens are sent."""
        return self._peers.watch() if self._peers else lambda: None

    def all_reduce(
        self, x: Tensor, residual: Tensor | None, norm: Norm | None
    ) -> tuple[Tensor, Tensor | None, Norm | None]:
        """All-reduce x, perhaps in place. Returns x, the residual, and the norm if it is still to be applied.

        Our own kernel also adds the residual and applies the norm. After NCCL or gloo, the next op fuses them.
        """
        self._sums += 1
        if self.gpu_progress:
            self.gpu_progress.note_all_reduce(x)
        if norm and self._peers and (algorithm := self._table.algorithm(len(x))):
            assert x.shape[1] == self._info.hidden and x.dtype == self._info.dtype
            return *self._peers.reduce_add_norm(x, residual, norm, algorithm), None
        if self.size > 1:
            with blaming_peers():
                dist.all_reduce(x)
        return x, residual, norm

    def sum_floats(self, x: Tensor) -> Tensor:
        """All-reduce a few float32 values a token, perhaps in place."""
        # Our buffers have rows of the hidden size, which must then hold whole float32 values.
        if self._peers and self._table.algorithm(len(x)) and self._info.hidden % 8 == 0:
            return self._peers.sum_floats(x)
        if self.size > 1:
            with blaming_peers():
                dist.all_reduce(x)
        return x

    def sum_any(self, x: Tensor) -> Tensor:
        """All-reduce x of any width in place, outside graphs."""
        self._sums += 1
        if self.gpu_progress:
            self.gpu_progress.note_all_reduce(x)
        if self.size > 1:
            with blaming_peers():
                dist.all_reduce(x)
        return x

    def gather_columns(self, x: Tensor, widths: list[int]) -> Tensor:
        """Join each rank's [rows, widths[rank]] side by side."""
        if self.size == 1:
            return x
        padded = F.pad(x, (0, max(widths) - x.shape[1]))
        parts = [torch.empty_like(padded) for _ in widths]
        with blaming_peers():
            dist.all_gather(parts, padded)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)


@contextmanager
def blaming_peers() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise PeerError(f"A collective failed: {headline(error)}") from error
