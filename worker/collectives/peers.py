"""Our shared-memory all-reduce for CPUs. `open_peers` sets up that or the GPU's, and fails on all ranks together."""

import mmap
import os
import select
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor

from shardline.kernels.elementwise.reference import add_rms_norm
from shardline.kernels.layouts import Norm
from shardline.worker.collectives.rendezvous import DEADLINE, GangStore, RankInfo
from shardline.worker.failures import ExpiredWaitError, PeerAccessError

if TYPE_CHECKING:
    from shardline.kernels.runtime.launcher import Launcher
    from shardline.worker.collectives.cuda_peers import CudaPeers

Peers: TypeAlias = "HostPeers | CudaPeers"


class HostPeers:
    """Rows in shared memory, and a pipe a rank as its doorbell. Raises OSError if there is no memory to share.

    Waiting in the operating system frees the core for a rank that is behind, and orders memory on any architecture.
    The memory and the pipes have no names, so they go with the last process that holds them, however it ends.
    """

    def __init__(self, info: RankInfo, rows: int) -> None:
        self._info, self._turn, self._expired = info, 0, False
        self._patience = DEADLINE.total_seconds()
        memory = os.memfd_create("shardline-all-reduce")
        # Reserved now, since running out on first touch would be a SIGBUS.
        os.posix_fallocate(memory, 0, 2 * rows * info.hidden * info.dtype.itemsize)
        self._doorbell, ringer = os.pipe()
        self._poller = select.poll()
        self._poller.register(self._doorbell, select.POLLIN)
        self.handle = [f"/proc/{os.getpid()}/fd/{descriptor}" for descriptor in (memory, ringer)]

    def attach(self, handles: list[list[str]]) -> None:
        self._parts = [self._map(memory) for memory, _ in handles]
        # Opened for reading too, so that ringing a dead rank ends in an expired wait like any other.
        self._ringers = [
            os.open(ringer, os.O_RDWR) for rank, (_, ringer) in enumerate(handles) if rank != self._info.rank
        ]

    def set_patience(self, seconds: float) -> None:
        """Bound each wait for another rank. Until this is called, ranks may lag as they do while loading."""
        self._patience = seconds

    def reduce_add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm, algorithm: str) -> tuple[Tensor, Tensor]:
        """Sum x over the ranks, in float32 and in rank order, round to its dtype, then add_rms_norm."""
        return add_rms_norm(self.sum_floats(x).to(x.dtype), residual, norm)

    def sum_floats(self, x: Tensor) -> Tensor:
        """Sum x over the ranks, in float32 and in rank order. Its rows may be smaller than the model's."""
        self._check()
        # Two sets in turn: a rank can be one call ahead of another, but not two.
        parts = [part[self._turn, : len(x)].view(x.dtype)[:, : x.shape[1]] for part in self._parts]
        self._turn ^= 1
        parts[self._info.rank].copy_(x)
        self._barrier()
        total = parts[0].to(torch.float32, copy=True)
        for part in parts[1:]:
            total += part
        return total

    def watch(self) -> Callable[[], None]:
        """A check, for any thread to call, that raises if a wait expired in the work queued so far."""
        return self._check

    def _map(self, path: str) -> Tensor:
        with open(path, "r+b") as file:
            return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=self._info.dtype).view(2, -1, self._info.hidden)

    def _barrier(self) -> None:
        """Wait for a byte from each peer. One from the next call counts too: its sender has passed this barrier."""
        for ringer in self._ringers:
            os.write(ringer, b"!")
        awaited = len(self._ringers)
        while awaited:
            self._expired = not self._poller.poll(self._patience * 1000)
            self._check()
            awaited -= len(os.read(self._doorbell, awaited))

    def _check(self) -> None:
        if self._expired:
            raise ExpiredWaitError(self._patience)


def open_peers(info: RankInfo, store: GangStore, rows: int, launcher: "Launcher | None") -> Peers:
    @contextmanager
    def on_all_ranks(action: str) -> Iterator[None]:
        problem = None
        try:
            yield
        except OSError as error:
            problem = f"worker {info.rank} cannot {action}: {error}"
        if problem := store.first_error(problem):
            raise PeerAccessError(problem)

    with on_all_ranks("share its memory"):
        if info.on_gpu:
            from shardline.worker.collectives.cuda_peers import CudaPeers  # Not before it is needed: it loads Triton.

            assert launcher is not None
            peers: Peers = CudaPeers(info, rows, launcher)
        else:
            peers = HostPeers(info, rows)
    with on_all_ranks("open its peers' memory"):
        peers.attach(store.exchange(peers.handle))
    return peers
