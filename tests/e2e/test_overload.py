"""A real coordinator at ten times its queue limit."""

import asyncio
from collections import Counter

import pytest

from scripts.simulated_cluster import Chat, Outcome, caller, simulated_cluster, until
from tests.coordinator.front.text.checkpoints import smollm_folder

QUEUE = 10
SHORT = "Hello"
LONG = "Hello " * 500  # It is tokenised in a thread, while others pass it.


@pytest.fixture(scope="module")
def cluster():
    flags = ("--max-num-seqs", 1, "--max-queued-requests", QUEUE, "--worker-timeout", 600)
    with simulated_cluster(smollm_folder(), *flags, step_seconds=0.02) as cluster:
        yield cluster


@pytest.mark.parametrize("text", [SHORT, LONG], ids=["short", "long"])
@pytest.mark.parametrize("port", ["http_url", "grpc_address"])
async def test_exactly_the_excess_is_refused_at_once_and_the_rest_finish(cluster, port, text):
    before = cluster.metrics()
    async with asyncio.timeout(120), caller(getattr(cluster, port)) as door:
        # It needs 160 s of the only row, so no refusal can have waited for a request to end.
        running = asyncio.create_task(door.send(Chat(SHORT, 8000)))
        await until(lambda: cluster.metrics()["generation_tokens_total"] > before["generation_tokens_total"])
        burst = [asyncio.create_task(door.send(Chat(text, 2, streamed=n % 2 == 0))) for n in range(10 * QUEUE)]
        await until(lambda: sum(task.done() for task in burst) + cluster.metrics()["requests_waiting"] == len(burst))
        assert [task.result() for task in burst if task.done()] == [Outcome("refused")] * 9 * QUEUE
        assert running.cancel(), "it has ended"
        assert Counter(await asyncio.gather(*burst)) == {Outcome("refused"): 9 * QUEUE, Outcome("ok", 2): QUEUE}
    grown = {name: value - before.get(name, 0) for name, value in cluster.metrics().items()}
    outcomes = [grown[f'requests_total{{outcome="{outcome}"}}'] for outcome in ("queue_full", "length", "abort")]
    assert outcomes == [9 * QUEUE, QUEUE, 1]
    assert grown["requests_running"] == grown["requests_waiting"] == grown["kv_usage_ratio"] == 0
    # Each waited for all that were before it, and then had the one row to itself.
    queue, prefill = (grown[f"request_{part}_time_seconds_sum"] for part in ("queue", "prefill"))
    assert grown["request_queue_time_seconds_count"] == 1 + QUEUE and 0 < prefill < queue
    assert queue + prefill == pytest.approx(grown["time_to_first_token_seconds_sum"])
