"""How requests and readers share the event loop with the steps."""

import asyncio

import pytest

from shardline.contracts.sampling import Sampling
from shardline.coordinator.engine.streams import READERS_PER_TURN, RequestStream, WakeQueue
from shardline.coordinator.front.service import INLINE_PER_TURN
from shardline.coordinator.scheduling.request import Request
from shardline.errors import QueueFullError


async def test_a_burst_is_prepared_a_few_at_a_time_and_only_while_there_is_room(server):
    prepared = []
    burst = [asyncio.create_task(server.front._service.prepare(1, lambda n=n: prepared.append(n))) for n in range(100)]
    while (before := len(prepared)) < 50:
        await asyncio.sleep(0)
        assert len(prepared) - before <= INLINE_PER_TURN
    server.engine.no_room = QueueFullError("Full.")
    outcomes = await asyncio.gather(*burst, return_exceptions=True)
    assert prepared == list(range(before))
    assert outcomes == [None] * before + [server.engine.no_room] * (100 - before)


async def test_the_end_of_a_reply_does_not_wait_behind_streams_under_way():
    queue = WakeQueue(device_is_busy=lambda: True)
    requests = [Request([1], Sampling(9, seed=0)) for _ in range(40)]
    streams = [RequestStream(request, queue, lambda request: None) for request in requests]
    for token in (5, 6):
        for request in requests:
            request.tokens.append(token)
        reads = [asyncio.create_task(stream.read()) for stream in streams]
        await (asyncio.gather(*reads) if token == 5 else asyncio.sleep(0))
    requests[-1].tokens.append(7)
    requests[-1].finish_reason = "stop"
    streams[-1].notify()
    assert (await reads[-1]).token_ids == [6, 7]
    assert sum(read.done() for read in reads) <= 2 * READERS_PER_TURN
    assert [chunk.token_ids for chunk in await asyncio.gather(*reads[:-1])] == [[6]] * 39


@pytest.mark.parametrize("streams", [256, 400, 4096])
async def test_a_round_of_all_streams_has_as_many_pauses_however_many_they_are(streams):
    loop, pauses = asyncio.get_running_loop(), []
    queue = WakeQueue(device_is_busy=lambda: pauses.append(None))  # It is asked before each pause.
    readers = [loop.create_future() for _ in range(2 * streams)]
    for index, reader in enumerate(readers[:streams]):
        queue.push(reader, is_urgent=False)
        reader.add_done_callback(lambda _, later=readers[streams + index]: queue.push(later, is_urgent=False))
    await readers[streams - 1]
    assert len(pauses) == pytest.approx(256 / READERS_PER_TURN, abs=2)
    await readers[-1]


async def test_cheap_readers_wake_more_at_a_time():
    loop, queue = asyncio.get_running_loop(), WakeQueue(device_is_busy=lambda: True)
    readers = [loop.create_future() for _ in range(100)]
    for reader in readers:
        queue.push(reader, is_urgent=False, cost=0.25)
    await asyncio.sleep(0)
    assert sum(reader.done() for reader in readers) == 4 * READERS_PER_TURN
    await readers[-1]


async def test_a_burst_of_new_replies_does_not_starve_the_streams_under_way():
    loop, queue = asyncio.get_running_loop(), WakeQueue(device_is_busy=lambda: False)
    under_way, *burst = (loop.create_future() for _ in range(1000))
    for reader in (*burst, under_way):
        queue.push(reader, is_urgent=reader is not under_way)
    await under_way
    assert sum(reader.done() for reader in burst) <= 2 * READERS_PER_TURN
    await burst[-1]
