"""What our all-reduce looks like on any device, and opening it on all ranks or on none."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from shardline.kernels.layouts import Norm
from shardline.worker.collectives.errors import PeerAccessError
from shardline.worker.collectives.host_peers import HostPeers
from shardline.worker.collectives.rank_info import Meeting, Seat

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


def open_peers(seat: Seat, meeting: Meeting, rows: int, launcher: "Launcher | None") -> Peers:
    complaint = None
    try:
        peers = _allocate(seat, rows, launcher)
    except OSError as error:
        complaint = f"worker {seat.rank} cannot share its memory: {error}"
    if not (complaint := meeting.first_complaint(complaint)):
        handles = meeting.exchange(peers.handle)
        try:
            peers.attach(handles)
        except OSError as error:
            complaint = f"worker {seat.rank} cannot open its peers' memory: {error}"
        complaint = meeting.first_complaint(complaint)
    if complaint:
        raise PeerAccessError(complaint)
    return peers


def _allocate(seat: Seat, rows: int, launcher: "Launcher | None") -> Peers:
    if not seat.on_gpu:
        return HostPeers(seat, rows)
    from shardline.worker.collectives.cuda_peers import CudaPeers  # Not before it is needed: it loads Triton.

    assert launcher is not None
    return CudaPeers(seat, rows, launcher)
