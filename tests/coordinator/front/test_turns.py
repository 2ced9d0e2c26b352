"""How a burst of requests shares a front's event loop with the streams under way."""

import asyncio

from shardline.coordinator.front.request import read_request
from shardline.coordinator.front.service import INLINE_PER_TURN
from shardline.errors import QueueFullError


async def test_a_burst_is_prepared_a_few_at_a_time_and_only_while_there_is_room(server):
    prepared, request, prepare = [], read_request([[5]], {}), server.front.service.prepare
    burst = [asyncio.create_task(prepare(1, lambda n=n: (request, prepared.append(n)))) for n in range(100)]
    while (before := len(prepared)) < 50:
        await asyncio.sleep(0)
        assert len(prepared) - before <= INLINE_PER_TURN
    server.engine.no_room = QueueFullError("Full.")
    outcomes = await asyncio.gather(*burst, return_exceptions=True)
    assert prepared == list(range(before))
    assert [outcome is server.engine.no_room for outcome in outcomes] == [False] * before + [True] * (100 - before)
