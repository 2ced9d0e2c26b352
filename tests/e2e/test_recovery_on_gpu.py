"""Recovery and profiling with a worker that holds a CUDA context and replays graphs."""

import pytest

from tests.checkpoints import save_random_checkpoint
from tests.e2e.recovery import (
    CONTEXT,
    TOKENS_AFTER,
    assert_undisturbed,
    endless_stream,
    take_trace,
    wait_for_loss,
    wait_for_tokens,
)
from tests.serving import serve

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_random_checkpoint(tmp_path_factory.mktemp("model"), "llama", max_position_embeddings=CONTEXT)
    memory = ("--gpu-memory-utilization", 0.4, "--num-gpu-blocks-override", 1024, "--max-num-seqs", 8)
    flags = ("--device", "cuda", "--dtype", "float32", "--skip-tokenizer-init", "--enable-profiler", *memory)
    with serve(folder, *flags) as server:
        yield server


def test_the_stream_of_a_killed_worker_resumes_exactly(server):
    worker = server.workers()[0]
    with endless_stream(server) as tokens:
        wait_for_tokens(tokens, 20)
        worker.kill()
        wait_for_loss(server, 1)
        resumed = wait_for_tokens(tokens, len(tokens) + TOKENS_AFTER)
    assert server.metric("resumed_requests_total") == 1 and server.workers()[0].pid != worker.pid
    assert_undisturbed(server, resumed)


def test_a_trace_holds_cuda_kernels_and_serving_goes_on(server):
    losses = server.metric("gang_restarts_total")
    with endless_stream(server) as tokens:
        events = take_trace(server, "seconds=0.5")
        wait_for_tokens(tokens, len(tokens) + TOKENS_AFTER)
    kernels = [event for event in events if event.get("cat") == "kernel"]
    assert len({kernel["name"] for kernel in kernels}) > 3 and sum(kernel["dur"] for kernel in kernels) > 0
    assert server.metric("gang_restarts_total") == losses
