"""Checking the all-reduces' sums and timing them, in a trial's probe process."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, product

import torch
import torch.distributed as dist
from torch import Tensor

from shardline.kernels.layouts import Norm
from shardline.worker.collectives.peers import Peers
from shardline.worker.collectives.rendezvous import GangStore, RankInfo
from shardline.worker.collectives.table import BACKEND, algorithms, sizes
from shardline.worker.failures import PeerAccessError

_HOST_SAMPLES = 10
_GRAPH_SAMPLES, _CALLS_IN_A_GRAPH = 3, 8


def check_backend(info: RankInfo) -> None:
    for count in (1, 1 << 20 if info.on_gpu else 2):  # NCCL changes protocol with the size.
        x = torch.full((count,), info.rank + 1.0, device=info.device)
        dist.all_reduce(x)
        if not (x == sum(range(info.ranks + 1))).all():
            raise PeerAccessError(f"worker {info.rank} got a wrong sum")


def check_peers(info: RankInfo, peers: Peers) -> None:
    """Every call has inputs of its own, so that a stale mailbox shows.

    The calls are queued back to back, as in a step. Waiting for each would give late stores the time to land.
    """
    most = sizes(info)[-1]
    noise = torch.randn(most, info.hidden, generator=torch.Generator().manual_seed(0)).to(info.device, info.dtype)
    norm, calls, expected = Norm(noise[0], 1e-5), [], []
    for call, (tokens, algorithm) in enumerate(product((1, most, 3, most, most), algorithms(info))):
        residual, *parts = (noise[:tokens].roll(call + shift, 1) for shift in range(info.ranks + 1))
        expected.append(sum((part.float() for part in parts[1:]), parts[0].float()).to(info.dtype) + residual)
        calls.append((parts[info.rank], residual, norm, algorithm))
    sums = [peers.reduce_add_norm(*arguments)[1] for arguments in calls]
    peers.watch()()
    if not all(map(torch.equal, sums, expected)):
        raise PeerAccessError(f"worker {info.rank} got a wrong sum")


def time_by_size(
    info: RankInfo, store: GangStore, peers: "Peers | None", add_rms_norm: Callable[..., object] | None
) -> Iterator[dict[str, float]]:
    """The slowest rank's seconds a call, for each algorithm and the backend, at each size. Ours need `peers`."""

    def with_backend(x: Tensor, residual: Tensor, norm: Norm) -> None:
        dist.all_reduce(x)
        if add_rms_norm:
            add_rms_norm(x, residual, norm)

    contenders: dict[str, Callable[[Tensor, Tensor, Norm], object]] = {}
    if peers:
        contenders |= {name: partial(peers.reduce_add_norm, algorithm=name) for name in algorithms(info)}
    contenders[BACKEND] = with_backend
    measure = _time_in_a_graph if info.on_gpu else _time_on_the_host
    for tokens in sizes(info):
        x = torch.zeros(tokens, info.hidden, dtype=info.dtype, device=info.device)
        here = {name: measure(partial(run, x, x, Norm(x[0], 1e-5))) for name, run in contenders.items()}
        if peers:
            peers.watch()()
        everywhere = store.exchange(here)
        yield {name: max(rank[name] for rank in everywhere) for name in here}


def _time_on_the_host(call: Callable[[], object]) -> float:
    """The fastest call: on a busy machine, the others time the scheduler."""
    marks = []
    for _ in range(_HOST_SAMPLES + 1):
        call()
        marks.append(time.perf_counter())
    return min(end - start for start, end in pairwise(marks))


def _time_in_a_graph(call: Callable[[], object]) -> float:
    """In a CUDA graph, as decode steps run it. Eagerly, we would be timing Python."""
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
