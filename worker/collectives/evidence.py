"""What a probe does with the collectives: check their sums, and time them."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, product

import torch
import torch.distributed as dist
from torch import Tensor

from shardline.kernels.layouts import Norm
from shardline.worker.collectives.errors import PeerAccessError
from shardline.worker.collectives.peers import Peers
from shardline.worker.collectives.rank_info import Meeting, Seat
from shardline.worker.collectives.table import LIBRARY, algorithms, sizes

_HOST_SAMPLES = 10
_GRAPH_SAMPLES, _CALLS_IN_A_GRAPH = 3, 8


def check_library(seat: Seat) -> None:
    for count in (1, 1 << 20 if seat.on_gpu else 2):  # NCCL changes protocol with the size.
        x = torch.full((count,), seat.rank + 1.0, device=seat.device)
        dist.all_reduce(x)
        if not (x == sum(range(seat.ranks + 1))).all():
            raise PeerAccessError(f"worker {seat.rank} got a wrong sum")


def check_peers(seat: Seat, peers: Peers) -> None:
    """Every call has inputs of its own, so that a stale mailbox shows.

    The calls are queued back to back, as in a step. Waiting for each would give late stores the time to land.
    """
    most = sizes(seat)[-1]
    noise = torch.randn(most, seat.hidden, generator=torch.Generator().manual_seed(0)).to(seat.device, seat.dtype)
    norm, calls, expected = Norm(noise[0], 1e-5), [], []
    for call, (tokens, algorithm) in enumerate(product((1, most, 3, most, most), algorithms(seat))):
        residual, *parts = (noise[:tokens].roll(call + shift, 1) for shift in range(seat.ranks + 1))
        expected.append(sum((part.float() for part in parts[1:]), parts[0].float()).to(seat.dtype) + residual)
        calls.append((parts[seat.rank], residual, norm, algorithm))
    sums = [peers.reduce_add_norm(*arguments)[1] for arguments in calls]
    peers.watch()()
    if not all(map(torch.equal, sums, expected)):
        raise PeerAccessError(f"worker {seat.rank} got a wrong sum")


def time_by_size(
    seat: Seat, meeting: Meeting, peers: Peers | None, add_rms_norm: Callable[[Tensor, Tensor, Norm], object] | None
) -> Iterator[dict[str, float]]:
    """The slowest rank's seconds a call, for each algorithm and the library, at each size. Ours need `peers`."""

    def with_library(x: Tensor, residual: Tensor, norm: Norm) -> None:
        dist.all_reduce(x)
        if add_rms_norm:
            add_rms_norm(x, residual, norm)

    contenders: dict[str, Callable[[Tensor, Tensor, Norm], object]] = {}
    if peers:
        contenders |= {name: partial(peers.reduce_add_norm, algorithm=name) for name in algorithms(seat)}
    contenders[LIBRARY] = with_library
    measure = _time_in_a_graph if seat.on_gpu else _time_on_the_host
    for tokens in sizes(seat):
        x = torch.zeros(tokens, seat.hidden, dtype=seat.dtype, device=seat.device)
        here = {name: measure(partial(run, x, x, Norm(x[0], 1e-5))) for name, run in contenders.items()}
        if peers:
            peers.watch()()
        everywhere = meeting.exchange(here)
        yield {name: max(rank[name] for rank in everywhere) for name in here}


def _time_on_the_host(call: Callable[[], object]) -> float:
    """The best call: on a busy machine, the others time the scheduler."""
    marks = []
    for _ in range(_HOST_SAMPLES + 1):
        call()
        marks.append(time.perf_counter())
    return min(end - start for start, end in pairwise(marks))


def _time_in_a_graph(call: Callable[[], object]) -> float:
    """As decode steps run it. Eagerly, we would be timing Python."""
    call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    for _ in range(_CALLS_IN_A_GRAPH):
        call()
    graph.capture_end()
    marks = [torch.Event(enable_timing=True) for _ in range(_GRAPH_SAMPLES + 1)]
    for mark in marks:  # The first replay only lines the ranks up.
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(marks)) / 1000 / _CALLS_IN_A_GRAPH
