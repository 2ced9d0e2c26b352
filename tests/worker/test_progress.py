"""A step's progress counts what the GPU has finished, and costs short steps nothing."""

import time

import pytest
import torch

from shardline.models.offload import Offload, Pool, Stack
from shardline.worker.collectives import Group
from shardline.worker.collectives.progress import GpuProgress


def marks(tokens, hidden, layers, spans_hosts, offload=None):
    progress = GpuProgress(torch.device("cpu"))
    progress.spans_hosts, progress.offload = spans_hosts, offload
    for _ in range(2 * layers):
        progress.note_all_reduce(torch.empty(tokens, hidden, device="meta"))
    return progress.finished_marks


def test_marks_are_as_frequent_as_a_step_can_be_slow():
    assert marks(1, 8192, 10_000, False) == marks(255, 8192, 10_000, False) == 0
    assert marks(2048, 4096, 32, False) == 8
    assert marks(2048, 8192, 80, True) == 160
    assert marks(1, 8192, 80, True) == 5


def test_a_short_step_that_fetches_experts_is_marked_too():
    """Qwen3-235B-A22B-FP8 on one small card: 200 tokens fetch over 200 GiB, which outlasts --worker-timeout."""
    offload = Offload((Pool(Stack(128, 3 * 4096 * 1536, 8 / 128, 2**31, ""), tuple(range(94)), absent=126),))
    assert marks(200, 4096, 94, False, offload) == 47
    assert marks(1, 4096, 94, False, offload) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("graphed", [False, True])
def test_progress_rises_while_the_gpu_works_and_stands_while_it_hangs(graphed):
    x, group = torch.empty(8192, 8192, dtype=torch.uint8, device="cuda"), Group()

    def step():
        for _ in range(8):
            torch.cuda._sleep(200_000_000)  # Cycles: a tenth of a second or more.
            group.all_reduce(x, None, None)

    with torch.cuda.stream(torch.cuda.Stream()):
        group.gpu_progress, run = GpuProgress(x.device), step
        step()
        torch.cuda.synchronize()
        if graphed:
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            step()
            graph.capture_end()
            run = graph.replay
        for _ in range(2):
            torch.cuda._sleep(3_000_000_000)  # As a hung kernel, for over a second.
            run()
            launched = group.progress()
            time.sleep(0.5)
            assert group.progress() == launched
            seen = set()
            while not torch.cuda.current_stream().query():
                seen.add(group.progress())
            assert len(seen) >= 5 and group.progress() == launched + 8
