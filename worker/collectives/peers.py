"""The interface of our peer-memory all-reduce, and opening it on all ranks or on none."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from shardline.kernels.layouts import Norm
from shardline.worker.collectives.host_peers import HostPeers
from shardline.worker.collectives.rendezvous import GangStore, RankInfo
from shardline.worker.failures import PeerAccessError

if TYPE_CHECKING:
    from shardline.kernels.runtime.launcher import Launcher


class Peers(Protocol):
    """Memory that the ranks share, for up to a fixed number of rows. Raises OSError if there is none to be had."""

    handle: Any  # What the other ranks need to reach this one's memory.

    def attach(self, handles: list[Any]) -> None: ...

    def set_patience(self, seconds: float) -> None:
        """Bound each wait for another rank. Until this is called, ranks may lag as they do while loading."""

    def reduce_add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm, algorithm: str) -> tuple[Tensor, Tensor]:
        """Sum x over the ranks, in float32 and in rank order, round to its dtype, then add_rms_norm."""

    def watch(self) -> Callable[[], None]:
        """A check, for any thread to call, that raises PeerError if a wait expired in the work queued so far."""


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
