"""One API key cannot starve another: a real front before a real engine, whose steps the test runs."""

import asyncio
import threading
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from shardline import AsyncClient, QueueFullError
from shardline.cli.command_line import parse_settings
from shardline.contracts.sampling import Sampling
from shardline.coordinator.engine.interface import Submission
from shardline.coordinator.engine.quota import has_room
from shardline.coordinator.front import service
from shardline.coordinator.front.turns import FairSemaphore, FairThreads
from shardline.errors import ConfigError
from tests.coordinator.front.scripted import serving
from tests.coordinator.replicas import LocalEngine, ManualGang, new_engine, submit, submit_all

KEYS = ["key-a", "key-b"]
ONE_TOKEN = Sampling(1, seed=0)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def ask_as_b(server, api: str) -> int:
    """How many tokens it got."""
    if api == "grpc":
        async with AsyncClient(server.front.grpc_address, api_key="key-b") as client:
            return len((await client.generate([7], max_tokens=2, ignore_eos=True)).token_ids)
    async with server.session("key-b") as http:
        response = await http.post("/v1/completions", json={"prompt": [7], "max_tokens": 2, "ignore_eos": True})
        assert response.status == 200
        return (await response.json())["usage"]["completion_tokens"]


@asynccontextmanager
async def stalled_upload(server, sent: bytes = b""):
    host, port = server.front.http_url.removeprefix("http://").split(":")
    reader, writer = await asyncio.open_connection(host, port)
    headers = f"Host: {host}\r\nAuthorization: Bearer key-a\r\nContent-Type: application/json\r\nContent-Length: 999999"
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n".encode() + sent)
    try:
        yield reader
    finally:
        writer.close()


async def test_stalled_uploads_in_every_place_keep_only_their_own_key_out():
    async with serving(api_key=KEYS) as server, AsyncExitStack() as uploads:
        for _ in range(1280):
            await uploads.enter_async_context(stalled_upload(server))
        await until(lambda: server.front.service.open_calls == 1280)
        async with stalled_upload(server) as one_more:
            assert b" 429 " in await one_more.readline()
        assert [await ask_as_b(server, api) for api in ("http", "grpc")] == [2, 2]


async def test_large_uploads_leave_another_key_its_share_of_the_bytes(monkeypatch):
    monkeypatch.setattr(service, "MAX_PREPARING_BYTES", 700_000)
    body, statuses = b'{"prompt": "a"}'.ljust(340_000), []
    async with serving(api_key=KEYS) as server, stalled_upload(server, b" " * 690_000):
        await until(lambda: server.front.service._preparing_bytes.total() == 690_000)
        for key in KEYS:
            async with server.session(key) as http:
                response = await http.post("/v1/completions", data=body, headers={"Content-Type": "application/json"})
                statuses.append(response.status)
    assert statuses == [429, 200]


@pytest.mark.parametrize("api", ["http", "grpc"])
@pytest.mark.parametrize(
    ("requests", "fields"), [(1, {"prompt": [[1]] * 8, "n": 128}), (16, {"prompt": [1], "priority": -1})], ids=str
)
async def test_a_key_is_answered_in_a_few_steps_while_another_fills_the_rows_and_the_queue(api, requests, fields):
    choices = requests * len(fields["prompt"]) * fields.get("n", 1)
    async with serving(api_key=KEYS) as server, server.session("key-a") as http:
        server.front.service.engine = LocalEngine(engine := new_engine(choices))
        gang, body = ManualGang(engine, rows=4), {"max_tokens": 500, "ignore_eos": True, **fields}
        hogs = [asyncio.ensure_future(http.post("/v1/completions", json=body)) for _ in range(requests)]
        await until(lambda: gang.replica.load == choices)
        await gang.answer(8)
        for _ in range(4):  # The places of those that have started.
            submit(engine, [1], ONE_TOKEN, client=1)
        assert engine.stats().running == 4 and (await http.post("/v1/completions", json=body)).status == 429
        asking = asyncio.create_task(ask_as_b(server, api))
        await until(lambda: asking.done() or gang.replica.load > choices + 4)
        await gang.answer(8)
        assert await asyncio.wait_for(asking, 60) == 2
        assert not any(hog.done() for hog in hogs)
        for hog in hogs:
            hog.cancel()


async def test_a_full_queue_still_has_an_equal_share_for_each_key_and_takes_all_choices_or_none():
    def admitted(client: int, choices: int) -> bool:
        try:
            return len(submit_all(engine, Submission([([1], ONE_TOKEN)] * choices, client))) == choices
        except QueueFullError:
            return False

    ManualGang(engine := new_engine(12))
    assert [admitted(1, choices) for choices in (10, 3, 2, 1)] == [True, False, True, False]
    assert [admitted(2, choices) for choices in (1, 6, 5, 1)] == [True, False, True, False]
    assert [admitted(3, choices) for choices in (12, 1)] == [True, False]
    assert engine.stats().waiting == 12 + 6 + 12


def test_a_client_that_holds_nothing_takes_no_share():
    assert has_room(12, {1: 12, 2: 5, 3: 0}, 2) and not has_room(12, {1: 12, 2: 5, 3: 1}, 2)


async def test_a_backlog_for_the_threads_or_the_loop_delays_only_its_own_key():
    async def in_thread(client):
        await threads.run(client, lambda: (released.wait(), order.append(client)))

    async def in_turn(client):
        asyncio.get_running_loop().call_soon((await turns.acquire(client)).close)
        order.append(client)

    threads, turns, released = FairThreads(1, "test"), FairSemaphore(2), threading.Event()
    for work in (in_thread, in_turn):
        order = []
        asyncio.get_running_loop().call_later(0, released.set)
        await asyncio.gather(*map(work, [1] * 50 + [2]))
        assert order.index(2) <= 4


def test_only_the_operator_makes_priorities_count_across_keys():
    given = ([], ["--scheduling-policy", "fcfs"], ["--scheduling-policy", "priority"])
    assert [parse_settings(["m", *flags]).scheduling_policy for flags in given] == ["fair", "fair", "priority"]
    with pytest.raises(ConfigError, match="fair, priority"):
        parse_settings(["m", "--scheduling-policy", "lottery"])
