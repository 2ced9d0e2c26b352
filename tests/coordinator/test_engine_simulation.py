"""Seeded random traffic over replicas that join, drain, fail and are killed by requests."""

import asyncio
import random
from array import array
from collections import Counter, deque
from dataclasses import dataclass, field, fields

import pytest

from shardline.contracts.sampling import Sampling
from shardline.coordinator.engine import routing
from shardline.coordinator.engine.interface import EngineStats
from shardline.errors import GenerationError, UnavailableError
from tests.coordinator.fake_worker import POISON, VOCAB, expected_output
from tests.coordinator.replicas import BLOCK_SIZE, ManualGang, new_engine, read_all, submit

REQUESTS, CONTEXT = 30, 64
TOTALS = {each.name for each in fields(EngineStats)} - {"running", "waiting", "kv_usage"}


@dataclass
class Client:
    prompt: list[int]
    sampling: Sampling
    kills_at: int | None  # A gang dies in the step that draws this token of the reply.
    tokens: list[int] = field(default_factory=list)
    aborted: bool = False
    kills: int = 0


class Gang(ManualGang):
    def __init__(self, engine, rng: random.Random):
        self.results, self.dead, self._rows = deque(), False, {}
        super().__init__(
            engine,
            rows=rng.choice([1, 4, 32]),
            blocks=CONTEXT // BLOCK_SIZE * rng.choice([1, 2, 10]),
            step_tokens=rng.choice([3, 17, 200]),
            context=CONTEXT,
            pass_seconds=rng.choice([0.0003, 0.02]),
        )

    def run_step(self, killers: dict[int, Client]) -> None:
        step = self.steps.popleft()
        result = self.worker.run(step)
        self._rows |= {new.row: [new.seed, len(new.tokens) // 4 - new.prompt_length] for new in step.new_rows}
        for row, token in zip(array("i", step.rows) * step.repeat, array("i", result.tokens), strict=True):
            seed, drawn = self._rows[row]
            self._rows[row][1] += token >= 0
            if token >= 0 and seed in killers and killers[seed].kills_at == drawn:
                self.dead = True
                killers[seed].kills += 1
                return
        self.results.append(result)


class Simulation:
    def __init__(self, seed: int):
        self.rng, self.engine, self.seen = random.Random(seed), new_engine(), Counter()
        self.gangs = [Gang(self.engine, self.rng) for _ in range(self.rng.randint(1, 3))]
        self.wanted_gangs, self.keys = len(self.gangs), 1 + seed % 3
        self.clients, self.killers = [], {}
        self.streams, self.readers = [], []

    async def run(self) -> None:
        events = {self.submit: 30, self.abort: 1, self.lose: 1, self.drain: 2, self.join: 10}
        events |= {self.run_step: 200, self.report: 200, self.remove: 20}
        before = self.engine.stats()
        for _ in range(200_000):
            if len(self.readers) == REQUESTS and all(reader.done() for reader in self.readers):
                break
            self.rng.choices(list(events), list(events.values()))[0]()
            if self.rng.random() < 0.5:
                await asyncio.sleep(0)
            stats = self.engine.stats()
            assert all(getattr(stats, name) >= getattr(before, name) for name in TOTALS), "a total fell"
            before = stats
        else:
            pytest.fail("the requests never ended")
        for gang in self.gangs:
            if not gang.dead:  # One may still hold the probe that it got when it joined.
                while gang.results:
                    gang.report(gang.results.popleft())
                await gang.finish()
            gang.replica.scheduler.check()
        for gang in [gang for gang in self.gangs if gang.dead]:
            self.engine.remove_replica(gang.replica)
        stats = self.engine.stats()
        assert (stats.running, stats.waiting, stats.kv_usage) == (0, 0, 0)
        assert not self.engine._feeds and not self.engine._homes and not self.engine._trials
        self.seen += Counter(preemptions=stats.preemptions, resumed=stats.resumed_requests)
        for client, reader in zip(self.clients, self.readers, strict=True):
            self.check_reply(client, reader.exception())

    def check_reply(self, client: Client, error: Exception | None) -> None:
        expected = [] if POISON in client.prompt else expected_output(client.prompt, client.sampling)
        assert client.tokens == (expected[: len(client.tokens)] if error else expected)
        if client.aborted and isinstance(error, UnavailableError):
            self.seen["aborted"] += 1
        elif POISON in client.prompt:
            assert isinstance(error, GenerationError) and "NaN" in str(error)
            self.seen["not finite"] += 1
        elif client.kills_at is not None:
            assert isinstance(error, GenerationError) and str(error).endswith("not tried again. The last: It died.")
            assert 0 < client.kills <= 5  # Four, and one more if it gets further or moves before a loss is noticed.
            self.seen["convicted"] += 1
        else:
            assert error is None

    def submit(self) -> None:
        rng = self.rng
        if len(self.clients) == REQUESTS:
            return
        length = rng.randint(1, CONTEXT - 1)
        shared = rng.choice(self.clients).prompt if self.clients and rng.random() < 0.5 else []
        prompt = (shared + [rng.randrange(VOCAB) for _ in range(length)])[:length]
        stops = frozenset(rng.sample(range(VOCAB), rng.choice([0, 0, 2])))
        kind, seed = rng.random(), len(self.clients) + 1
        client = Client(prompt, Sampling(rng.randint(1, CONTEXT - length), seed, stop_token_ids=stops), None)
        if kind < 0.02:
            prompt[-1] = POISON
        elif kind < 0.07 and POISON not in prompt:
            client.kills_at = rng.randrange(len(expected_output(prompt, client.sampling)))
            self.killers[seed] = client
        self.clients.append(client)
        self.streams.append(submit(self.engine, prompt, client.sampling, client=seed % self.keys))
        self.readers.append(asyncio.create_task(read_all(self.streams[-1], client.tokens)))

    def abort(self) -> None:
        if self.clients:
            index = self.rng.randrange(len(self.clients))
            self.clients[index].aborted = True
            self.streams[index].close()

    def lose(self) -> None:
        """Never under a request that has lost a gang alone before: at the second, it is taken for the cause."""
        gang = self.pick(lambda gang: not gang.dead)
        if gang and not any(request.losses.alone for request in gang.replica.scheduler.requests_in_flight()):
            self.end(gang, "It died.")

    def drain(self) -> None:
        if gang := self.pick(lambda gang: not gang.replica.draining):
            self.engine.drain_replica(gang.replica)

    def join(self) -> None:
        if sum(not gang.replica.draining for gang in self.gangs) < self.wanted_gangs:
            self.gangs.append(Gang(self.engine, self.rng))

    def run_step(self) -> None:
        if gang := self.pick(lambda gang: gang.steps and not gang.dead):
            gang.run_step(self.killers)

    def report(self) -> None:
        if gang := self.pick(lambda gang: gang.results):
            gang.report(gang.results.popleft())
            gang.replica.scheduler.check()
            assert not gang.bugs
            self.seen["trials"] += any(request.losses.in_a_row for request in self.engine._trials.values())

    def remove(self) -> None:
        """A death is noticed late, and a drain may run out of time."""
        is_late = self.rng.random() < 0.2
        if gang := self.pick(lambda gang: gang.dead):
            self.end(gang, "It died.")
        elif gang := self.pick(lambda gang: gang.replica.draining and (is_late or not gang.replica.load)):
            self.seen["drained late" if gang.replica.load else "drained"] += 1
            self.end(gang, None)

    def end(self, gang: Gang, cause: str | None) -> None:
        self.gangs.remove(gang)
        self.engine.remove_replica(gang.replica, cause)
        assert not gang.bugs

    def pick(self, condition) -> Gang | None:
        return self.rng.choice([gang for gang in self.gangs if condition(gang)] or [None])


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 300), marks=pytest.mark.full)], ids=str)
async def test_only_killers_fail_and_every_other_reply_is_exact(seeds, monkeypatch):
    seen, transfers = Counter(), routing.transfers

    def counted_transfers(replicas):
        for transfer in transfers(replicas):
            seen["transfers"] += 1
            yield transfer

    monkeypatch.setattr(routing, "transfers", counted_transfers)
    monkeypatch.setattr("shardline.coordinator.scheduling.pacing._GATHERING_SECONDS", 0)  # Time would make runs differ.
    for seed in seeds:
        simulation = Simulation(seed)
        try:
            await simulation.run()
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
        seen.update(+simulation.seen)
    outcomes = {"aborted", "not finite", "convicted", "drained", "drained late"}
    assert set(seen) == outcomes | {"preemptions", "resumed", "transfers", "trials"}
