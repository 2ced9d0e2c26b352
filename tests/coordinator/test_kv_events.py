"""KV events, from real schedulers over fake workers to a subscriber."""

import asyncio
import random
from contextlib import asynccontextmanager

import msgpack
import pytest
import zmq
import zmq.asyncio

from shardline.config.cache_groups import CacheGroups
from shardline.config.settings import Settings
from shardline.config.speculation import Speculation
from shardline.contracts.sampling import Sampling
from shardline.coordinator import kv_events
from shardline.coordinator.engine.interface import Submission
from shardline.coordinator.kv_events import EventSource, Publisher
from shardline.coordinator.scheduling.cache.index import CacheIndex
from shardline.coordinator.scheduling.request import Request
from shardline.errors import ConfigError
from tests.batch.running import free_port
from tests.coordinator.fake_worker import POISON
from tests.coordinator.replicas import BLOCK_SIZE, ManualGang, new_engine, submit_all
from tests.coordinator.scheduling.test_cache_groups import BLOCK, Rig, text
from tests.kv_subscriber import Index, subscribe

TOPIC = "kv@10.0.0.1:8000@m"


@pytest.mark.parametrize("speculation", [None, Speculation("mtp", 2)], ids=["plain", "mtp"])
@pytest.mark.parametrize(
    ("groups", "tables"),
    [
        (CacheGroups(), [0]),
        (CacheGroups((0,), 3), [0]),
        (CacheGroups((32, 0, 32, 0)), [1, 3]),
        (CacheGroups((32, 64)), [1]),
    ],
    ids=["paged", "hybrid", "mixed", "windows"],
)
def test_the_events_give_exactly_the_blocks_in_two_pools(groups, tables, speculation):
    rng, index, follower = random.Random(0), CacheIndex(False, lambda: None), Index()
    source, prefixes, removed = EventSource(index, BLOCK), {}, 0
    suffixes = [table.to_bytes(2) for table in tables] if len(groups.windows) > 1 else [b""]

    def new_rig():
        rig = Rig(groups, blocks=24 * len(groups.windows), step_tokens=64, speculation=speculation)
        rig.scheduler.report_cache_to(index)
        return rig

    rigs, lookahead = [new_rig(), new_rig()], speculation.lookahead if speculation else 0
    for turn in range(40):
        prompts = [text(rng.randrange(1, 120), rng.randrange(4)) + text(rng.randrange(40), turn) for _ in range(3)]
        prompts[0] += [POISON] * (turn % 9 == 0)
        for request in rng.choice(rigs).run(*prompts, max_tokens=rng.randrange(1, 30)):
            keys = Request(request.tokens, request.sampling).block_keys(
                0, len(request.tokens) // BLOCK, BLOCK, lookahead
            )
            prefixes |= {key: tuple(request.tokens[: count * BLOCK]) for count, key in enumerate(keys, 1)}
        if turn % 15 == 14:
            rigs.pop(0).scheduler.report_cache_to(None)
            rigs.append(new_rig())
        if turn % 7 == 6:
            follower.apply(source.start_over())
        while index.changed:
            follower.apply(events := source.take())
            removed += sum(event["type"] == "BlockRemoved" for event in events)
        pools = [rig.scheduler._pool for rig in rigs]
        cached = {key for key in prefixes for pool in pools if all(key + suffix in pool for suffix in suffixes)}
        assert follower.prefixes.keys() == set(map(source.hash_of, cached))
        assert all(follower.prefixes[source.hash_of(key)] in (prefixes[key], None) for key in cached)
    assert removed > 10 and any(follower.prefixes.values())


def test_a_parent_that_was_cached_again_is_still_sent_before_its_child():
    index, rig, follower = CacheIndex(False, lambda: None), Rig(CacheGroups()), Index()
    rig.scheduler.report_cache_to(index)
    rig.run(text(4 * BLOCK + 1))
    rig.scheduler._pool.forget([next(iter(index.entries))])
    rig.run(text(BLOCK + 1))
    source = EventSource(index, BLOCK)
    follower.apply(source.start_over() + source.take())
    assert follower.cached_length(text(4 * BLOCK), BLOCK) == 4 * BLOCK


def config(**given):
    return Settings("m", kv_events_config={"enable_kv_cache_events": True, "topic": TOPIC, **given}).kv_events


@asynccontextmanager
async def serving(**given):
    publisher, engine = Publisher(config(**given), BLOCK_SIZE), new_engine()
    engine.cache_index = publisher.index
    async with publisher.running("127.0.0.1"):
        yield engine


async def answer(engine, gang, prompt, **submission):
    submit_all(engine, Submission([(prompt, Sampling(1, 0))], **submission))
    await gang.finish()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(kv_events, "_RESEND_SECONDS", 0.01)


@pytest.mark.parametrize("subscriber_listens", [False, True])
async def test_a_subscriber_follows_a_late_start_a_lost_gang_and_a_new_process(subscriber_listens):
    port = free_port()
    ours, theirs = f"tcp://{'127.0.0.1' if subscriber_listens else '*'}:{port}", f"tcp://127.0.0.1:{port}"
    async with serving(endpoint=ours) as engine:
        await answer(engine, gang := ManualGang(engine), text(1001))
        with subscribe(theirs, subscriber_listens) as subscriber:
            await until(lambda: subscriber.read().cached_length(text(1001), BLOCK_SIZE) == 1000)
            engine.remove_replica(gang.replica, "It died.")
            await until(lambda: not subscriber.read().prefixes)
            assert {frames[0] for frames in subscriber.received} == {TOPIC.encode()}
            counts = [int.from_bytes(frames[1]) for frames in subscriber.received]
            assert counts == list(range(counts[0], counts[-1] + 1))
    with subscribe(theirs, subscriber_listens) as subscriber:
        subscriber.prefixes[2**63] = (1, 2, 3, 4)  # Of a process that was killed.
        async with serving(endpoint=ours) as engine:
            await until(lambda: not subscriber.read().prefixes)
            await answer(engine, ManualGang(engine), text(9))
            await until(lambda: len(subscriber.read().prefixes) == 2)
        await until(lambda: not subscriber.read().prefixes)


@pytest.mark.parametrize("keyed", [False, True])
async def test_private_prompts_give_only_hashes_that_cannot_be_guessed(tmp_path, keyed):
    hashes = []
    for run in range(2):
        async with serving(
            endpoint=f"ipc://{tmp_path}/{run}", **{"publish_keyed_tokens": True} if keyed else {}
        ) as engine:
            with subscribe(f"ipc://{tmp_path}/{run}") as subscriber:
                await answer(engine, gang := ManualGang(engine), [1] * 5)
                await answer(engine, gang, [2] * 5, client=1)
                await answer(engine, gang, [3] * 5, cache_salt=b"salt")
                await answer(engine, gang, [4] * 5, client=1, cache_salt=b"salt")
                await until(lambda: len(subscriber.read().prefixes) == 4)
        events = [event for frames in subscriber.received for event in msgpack.unpackb(frames[2])[1]]
        assert {token for event in events for token in event.get("token_ids", ())} == ({1, 2} if keyed else {1})
        hashes += subscriber.prefixes
    assert len(set(hashes)) == 8


async def test_missed_batches_are_replayed_and_older_ones_bring_the_whole_index_again(tmp_path):
    live, replay = f"ipc://{tmp_path}/a", f"ipc://{tmp_path}/b"
    async with serving(endpoint=live, replay_endpoint=replay, buffer_steps=3) as engine:
        with subscribe(live) as subscriber, zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as asker:
            await until(lambda: subscriber.read().has_started)
            await answer(engine, ManualGang(engine), text(1001))
            await until(lambda: len(subscriber.read().prefixes) == 250)
            asker.connect(replay)
            for malformed in ([b""], [b"", b"7"], [b"", b"", bytes(8)]):
                await asker.send_multipart(malformed)
            sent = subscriber.received[:]
            for start, wanted in ((sent[-2][1], sent[-2:]), (b"\x7f" * 8, []), (bytes(8), sent[-3:])):
                await asker.send_multipart([b"", start])
                for frames in (*wanted, [b"", b"\xff" * 8, b""]):
                    assert await asker.recv_multipart() == [b"", *frames]
            await until(lambda: len(subscriber.read().received) == 2 * len(sent))
            assert len(subscriber.prefixes) == 250


async def test_a_subscriber_that_reads_nothing_holds_nothing_up(tmp_path):
    async with serving(endpoint=f"ipc://{tmp_path}/a", hwm=1) as engine:
        with zmq.Context() as context, context.socket(zmq.SUB) as stuck:
            stuck.rcvhwm, stuck.linger = 1, 0
            stuck.subscribe("")
            stuck.connect(f"ipc://{tmp_path}/a")
            await until(lambda: stuck.poll(0))
            gang = ManualGang(engine)
            for seed in range(40):
                await answer(engine, gang, text(2000, seed))
            await until(lambda: not engine.cache_index.changed)


async def test_a_taken_port_is_named():
    endpoint = f"tcp://*:{free_port()}"
    with pytest.raises(ConfigError, match=r"Cannot open tcp://127\.0\.0\.1:\d+: Address already in use"):
        async with serving(endpoint=endpoint, replay_endpoint=endpoint):
            pass


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"enable_kv_cache_events": None}, "lacks enable_kv_cache_events"),
        ({"publish_keyed_tokens": "false"}, "true or false"),
        ({"publisher": "nats"}, "zmq or null"),
        ({"endpoint": "5556"}, "tcp://"),
        ({"replay_endpoint": "tcp://*:70000"}, "tcp://"),
        ({"hwm": 0}, "from 1"),
        ({"port": 1}, 'has "port"'),
    ],
)
def test_a_wrong_config_is_refused(given, message):
    with pytest.raises(ConfigError, match=message):
        config(**given)


def test_events_are_off_unless_asked_for():
    off = {"enable_kv_cache_events": False, "publisher": "zmq", "replay_endpoint": None}
    assert Settings("m").kv_events is config(**off) is config(publisher="null") is None
