"""Our all-reduce between real processes: `python -m tests.worker.all_reduce_ranks BACKEND CASE...`.

BACKEND is "host", "gpu", or "interpreter" for the GPU's kernel on shared host memory. A case is RANKS,HIDDEN,DTYPE.
One set of processes serves all cases, since starting them takes longer than the sums.
"""

import mmap
import os
import signal
import socket
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch

from shardline.kernels import all_reduce
from shardline.kernels.elementwise.reference import add_rms_norm
from shardline.kernels.layouts import Norm
from shardline.worker.collectives.peers import open_peers
from shardline.worker.collectives.rendezvous import GangStore, RankInfo
from shardline.worker.collectives.table import ONE_SHOT, TWO_SHOT
from shardline.worker.failures import ExpiredWaitError
from tests.kernels.cases import assert_close, make_launcher, randn, random_norm


def run_ranks(backend, *cases, seconds=240):
    """Fails with all that the ranks printed, unless every case passes."""
    command = [sys.executable, "-m", "tests.worker.all_reduce_ranks", backend, *cases]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **options) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = process.communicate()[0]
    assert process.returncode == 0 and output.count("passed") == len(cases), output


def launch_all_reduce(launcher):
    """For compiling ahead of time."""
    x, turns = randn(5, 4096, dtype=torch.bfloat16), torch.zeros(5, dtype=torch.int32)
    mail = all_reduce.Mailboxes(0, torch.zeros(8, dtype=torch.int64), turns, torch.zeros(1, dtype=torch.int64))
    all_reduce.reduce_add_norm(launcher, mail, x, x, random_norm(4096, x.dtype), True)
    all_reduce.sum_floats(launcher, mail, randn(5, 2), 8192)


class InterpretedPeers:
    """CudaPeers, with host memory in place of CUDA IPC."""

    def __init__(self, info, store, rows):
        memory = os.memfd_create("mailboxes")
        size = all_reduce.buffer_bytes(info.ranks, rows, info.hidden, info.dtype)
        os.write(memory, bytes([all_reduce.EMPTY_BYTE]) * size)
        self._buffers = [
            torch.frombuffer(mmap.mmap(os.open(path, os.O_RDWR), 0), dtype=torch.uint8)
            for path in store.exchange(f"/proc/{os.getpid()}/fd/{memory}")
        ]
        addresses = torch.tensor([buffer.data_ptr() for buffer in self._buffers])
        self._mail = all_reduce.Mailboxes(
            info.rank, addresses, torch.zeros(rows, dtype=torch.int32), torch.tensor([10**12])
        )
        self._launcher, self._mailbox_bytes = make_launcher(), info.hidden * info.dtype.itemsize
        self._launcher.watch.also_reachable = self._buffers

    def set_patience(self, seconds):
        self._mail.patience.fill_(int(seconds * 1e5))  # An interpreted poll takes 10 ms, not 1 us.

    def reduce_add_norm(self, x, residual, norm, algorithm):
        return all_reduce.reduce_add_norm(self._launcher, self._mail, x, residual, norm, algorithm == TWO_SHOT)

    def sum_floats(self, x):
        return all_reduce.sum_floats(self._launcher, self._mail, x, self._mailbox_bytes)

    def watch(self):
        def check():
            if self._buffers[self._mail.rank][0] != all_reduce.EMPTY_BYTE:
                raise ExpiredWaitError(0)

        return check


class Call:
    """One all-reduce, with inputs that every rank can work out."""

    def __init__(self, info, tokens, algorithm, has_residual=True):
        self._info, self._algorithm, self._has_residual = info, algorithm, has_residual
        # Each rank's part, the residual, and the gains.
        self._inputs = torch.empty(info.ranks + 2, tokens, info.hidden, dtype=info.dtype)
        self._x, self._residual, self._gains = (torch.empty_like(self._inputs[0], device=info.device) for _ in range(3))

    def fill(self, seed):
        # Over a wide range of sizes, so that the order of the sum shows in its bits.
        self._inputs.normal_(generator=torch.Generator().manual_seed(seed))
        self._inputs[:-1] *= self._inputs[:-1].square()
        for tensor, index in ((self._x, self._info.rank), (self._residual, -2), (self._gains, -1)):
            tensor.copy_(self._inputs[index])

    def run(self, peers):
        residual = self._residual if self._has_residual else None
        self._outputs = peers.reduce_add_norm(self._x, residual, Norm(self._gains[0], 1e-5), self._algorithm)

    def check(self, store):
        *parts, residual, gains = self._inputs
        total = sum(part.float() for part in parts).to(self._info.dtype)
        expected = add_rms_norm(total, residual if self._has_residual else None, Norm(gains[0], 1e-5))
        normed, summed = (output.cpu() for output in self._outputs)
        wrong = (summed != expected[1]).nonzero()
        assert not len(wrong), (
            f"{self._info}, {self._algorithm}, {len(summed)} tokens: {len(wrong)} wrong sums, from {wrong[0]} to "
            f"{wrong[-1]}; the first is {summed[tuple(wrong[0])]}, not {expected[1][tuple(wrong[0])]}"
        )
        assert_close(normed, expected[0])
        assert len(set(store.exchange(zlib.crc32(normed.view(torch.uint8).numpy())))) == 1, "the ranks' bits differ"


class FloatsCall:
    """As Call, for two float32 values a token."""

    def __init__(self, info, tokens):
        self._rank, self._parts = info.rank, torch.empty(info.ranks, tokens, 2)
        self._x = torch.empty(tokens, 2, device=info.device)

    def fill(self, seed):
        self._parts.normal_(generator=torch.Generator().manual_seed(seed)).pow_(5)
        self._x.copy_(self._parts[self._rank])

    def run(self, peers):
        self._total = peers.sum_floats(self._x)

    def check(self, store):
        assert torch.equal(self._total.cpu(), sum(self._parts))


def check_sums(info, store, peers, rows):
    """Back to back, with sizes and algorithms changing, as a rank that runs ahead would find them."""
    shapes = [(1, ONE_SHOT), (rows, TWO_SHOT), (2, TWO_SHOT), (rows, ONE_SHOT), (1, TWO_SHOT), (3, ONE_SHOT)]
    calls = [Call(info, 3, TWO_SHOT, has_residual=False), *(Call(info, *shape) for shape in shapes)]
    if info.hidden % 8 == 0:
        calls[2:2], calls[5:5] = [FloatsCall(info, rows)], [FloatsCall(info, 2)]

    def run_all():
        for call in calls:
            call.run(peers)

    def check(run, seed):
        for index, call in enumerate(calls):
            call.fill(100 * seed + index)
        run()
        peers.watch()()
        for call in calls:
            call.check(store)

    check(run_all, 0)
    if info.on_gpu and "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ:  # Under memcheck, nothing can be captured.
        print(f"rank {info.rank} of {info.ranks}: right when eager", flush=True)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run_all()
        # An odd number of calls, so the second replay finds each set of mailboxes in the other's place.
        for seed in (1, 2):
            check(graph.replay, seed)


def check_nan_is_delivered(info, peers):
    """Even the NaN that looks like an empty mailbox."""
    x = torch.full((1, info.hidden * info.dtype.itemsize), 0xFF, dtype=torch.uint8, device=info.device).view(info.dtype)
    _, summed = peers.reduce_add_norm(x, x, Norm(x[0], 1e-5), TWO_SHOT)
    peers.watch()()
    assert summed.isnan().all()


def check_expiry(info, store, peers, alarms_peers):
    call = Call(info, 2, ONE_SHOT)
    call.fill(0)
    store.exchange()
    if info.rank == 1:  # Alone. The second wait would outlast the test, did it not give up at once.
        for patience in (0.2, 3600):
            peers.set_patience(patience)
            with pytest.raises(ExpiredWaitError):
                call.run(peers)
                peers.watch()()
    store.exchange()
    if alarms_peers:
        with pytest.raises(ExpiredWaitError):
            peers.watch()()


def run_rank(rank, backend, cases, rendezvous):
    torch.set_num_threads(1)
    device = f"cuda:{rank % torch.cuda.device_count()}" if backend == "gpu" else "cpu"
    if backend == "gpu":
        torch.cuda.set_device(device)
    rows = 150 if backend == "gpu" else 5  # More than there are programs.
    for ranks, hidden, dtype in cases:
        if rank >= ranks:
            continue
        info = RankInfo(rank, ranks, rendezvous, device, hidden, dtype)
        store = GangStore(info, f"{ranks},{hidden},{dtype}")
        if backend == "interpreter":
            peers = InterpretedPeers(info, store, rows)
        else:
            peers = open_peers(info, store, rows, make_launcher())
            peers.set_patience(60)
        check_sums(info, store, peers, rows)
        check_nan_is_delivered(info, peers)
        check_expiry(info, store, peers, alarms_peers=backend != "host")
        store.exchange()
        if rank == 0:
            print(f"{info} passed", flush=True)


def main(backend, *texts):
    cases = [(int(ranks), int(hidden), dtype) for ranks, hidden, dtype in (text.split(",") for text in texts)]
    listener = socket.create_server(("127.0.0.1", 0))
    rendezvous = f"127.0.0.1:{listener.getsockname()[1]}"
    processes = torch.multiprocessing.start_processes(
        run_rank,
        (backend, cases, rendezvous),
        max(cases)[0],
        join=False,
        start_method="spawn" if torch.cuda.is_available() else "fork",
    )
    host = GangStore(RankInfo(0, 1, rendezvous, "cpu", 0, ""), "host", listener.detach())
    while not processes.join():
        pass
    del host


if __name__ == "__main__":
    main(*sys.argv[1:])
