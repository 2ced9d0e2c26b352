import asyncio

import pytest

from shardline.coordinator.engine import Engine
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from shardline.coordinator.streams import READERS_PER_TURN
from shardline.errors import GenerationError, QueueFullError, UnavailableError
from shardline.sampling import Sampling
from tests.coordinator.fake_worker import POISON, FakeWorker, expected_output


class ManualGang:
    """Holds steps back until the test answers them."""

    def __init__(self, max_rows=64, max_queued_requests=64, dtype="float32"):
        self.steps = asyncio.Queue()
        self.abandoned = None
        self.scheduler = Scheduler(Limits(512, 4, max_rows, 256))
        self.engine = Engine(
            self.scheduler, self, max_model_len=64, max_queued_requests=max_queued_requests, dtype=dtype
        )
        self._worker = FakeWorker(4)

    def send_step(self, step):
        self.steps.put_nowait(step)

    def abandon(self, error):
        self.abandoned = error

    async def answer(self, steps=1):
        for _ in range(steps):
            self.engine.on_result(self._worker.run(await self.steps.get()))


async def test_tokens_that_wait_for_a_reader_come_in_one_chunk():
    gang, sampling = ManualGang(), Sampling(5, seed=1, logprobs=1)
    stream = gang.engine.submit([1, 2, 3], sampling)
    await gang.answer(2)
    first = await stream.read()
    await gang.answer(3)
    last = await stream.read()
    expected = expected_output([1, 2, 3], sampling)
    assert (first.token_ids, first.finish_reason) == (expected[:2], None)
    assert (last.token_ids, last.finish_reason) == (expected[2:], "length")
    assert [each.logprob for each in first.logprobs + last.logprobs] == [-token for token in expected]


async def test_the_next_step_leaves_first_and_readers_wake_a_few_at_a_time():
    gang = ManualGang()
    reads = [asyncio.create_task(gang.engine.submit([n], Sampling(9, seed=0)).read()) for n in range(40)]
    while gang.steps.qsize() < 2:
        await asyncio.sleep(0)
    await gang.answer()
    assert gang.steps.qsize() == 2
    woken = 0
    while woken < len(reads):
        await asyncio.sleep(0)
        done = [read.done() for read in reads]
        assert done == sorted(done, reverse=True) and sum(done) - woken <= READERS_PER_TURN
        woken = sum(done)


async def test_a_first_token_does_not_wait_behind_streams_under_way():
    gang = ManualGang()
    earlier = [gang.engine.submit([n], Sampling(9, seed=0)) for n in range(20)]
    await gang.answer()
    await asyncio.gather(*(stream.read() for stream in earlier))
    newcomer = gang.engine.submit([30], Sampling(9, seed=0))
    await gang.answer(4)
    reads = [asyncio.create_task(stream.read()) for stream in (*earlier, newcomer)]
    await reads[-1]
    assert sum(read.done() for read in reads) <= READERS_PER_TURN
    await asyncio.gather(*reads)


async def test_a_cancelled_read_loses_no_token():
    gang, sampling = ManualGang(), Sampling(1, seed=0)
    stream = gang.engine.submit([1], sampling)
    read = asyncio.create_task(stream.read())
    await gang.answer()
    read.cancel()
    assert (await stream.read()).token_ids == expected_output([1], sampling)


async def test_closing_frees_the_row_for_a_waiting_request_and_ends_a_pending_read():
    gang = ManualGang(max_rows=1)
    running, dropped, kept = (gang.engine.submit([n], Sampling(3, seed=0)) for n in range(3))
    read = asyncio.create_task(dropped.read())
    await gang.answer()
    for stream in (running, dropped, running):
        stream.close()
    with pytest.raises(UnavailableError, match="closed"):
        await read
    while gang.engine.stats().waiting or gang.engine.stats().running:
        await gang.answer()
    assert (await kept.read()).finish_reason == "length"
    assert gang.engine.stats().kv_usage == 0


async def test_a_full_queue_refuses_until_it_drains():
    gang = ManualGang(max_queued_requests=2)
    for _ in range(2):
        gang.engine.submit([1], Sampling(3, seed=0))
    with pytest.raises(QueueFullError, match="--max-queued-requests"):
        gang.engine.submit([1], Sampling(3, seed=0))
    await gang.answer()
    gang.engine.submit([1], Sampling(3, seed=0))
    assert gang.engine.stats().waiting == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
async def test_nan_logits_fail_only_their_request(dtype):
    gang = ManualGang(dtype=dtype)
    bad, good = (gang.engine.submit(prompt, Sampling(2, seed=0)) for prompt in ([POISON], [1]))
    await gang.answer(2)
    with pytest.raises(GenerationError, match="NaN") as failure:
        await bad.read()
    assert ("--dtype bfloat16" in str(failure.value)) == (dtype == "float16")
    assert (await good.read()).finish_reason == "length"
    assert gang.engine.failure is None


async def test_shutting_down_delivers_earlier_tokens_then_the_reason():
    gang = ManualGang()
    stream = gang.engine.submit([1], Sampling(9, seed=0))
    await gang.answer()
    gang.engine.shut_down("Worker 1 died.")
    await gang.answer()
    assert len((await stream.read()).token_ids) == 1
    with pytest.raises(UnavailableError, match="Worker 1 died"):
        await stream.read()
    with pytest.raises(UnavailableError, match="Worker 1 died"):
        gang.engine.submit([1], Sampling(9, seed=0))


async def test_a_bug_in_planning_ends_the_service_rather_than_hanging_it():
    gang = ManualGang()
    gang.scheduler.plan = lambda: 1 / 0
    gang.engine.submit([1], Sampling(9, seed=0))
    await asyncio.sleep(0)
    assert isinstance(gang.abandoned, ZeroDivisionError)
