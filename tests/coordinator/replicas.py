"""An Engine over fake workers, whose steps wait until a test runs them."""

import asyncio
import pickle
from collections import deque
from functools import partial

from shardline.config.settings import QueueLimit
from shardline.coordinator.engine.engine import Engine
from shardline.coordinator.engine.interface import ClusterStatus, Submission
from shardline.coordinator.engine.replica import Replica
from shardline.coordinator.engine.streams import Outbox, RequestStream
from shardline.coordinator.scheduling.scheduler import Limits
from shardline.v1.worker_pb2 import Compiled
from tests.coordinator.fake_worker import FakeWorker

BLOCK_SIZE = 4


def new_engine(max_queued_requests: int = 1000) -> Engine:
    return Engine(QueueLimit(max_queued_requests, "requests"))


def submit_all(engine, submission):
    """As a front does, but for the socket."""

    def deliver(batch):
        batch = pickle.loads(pickle.dumps(batch))
        for number, news in zip(batch[::2], batch[1::2], strict=True):
            streams[number].receive(news)

    outbox, numbers = Outbox(deliver), range(len(submission.choices))
    streams = [RequestStream(lambda is_unfinished, number=number: engine.abort(outbox, number)) for number in numbers]
    engine.submit(submission, outbox, numbers)
    return streams


def submit(engine, prompt, sampling, client=0):
    return submit_all(engine, Submission([(prompt, sampling)], client))[0]


class LocalEngine:
    """The RemoteEngine of a front in the test's own process."""

    def __init__(self, engine):
        self._engine = engine

    @property
    def state(self):
        return self._engine.state(None)

    async def submit(self, submission):
        return submit_all(self._engine, submission)

    async def check_room(self, client):
        self._engine.check_room(client)

    async def report(self):
        return self._engine.stats(), ClusterStatus([], 0, None)

    def record_usage(self, usages):
        pass

    async def tenant_usage(self):
        return {}


class ManualGang:
    def __init__(
        self, engine, *, rows=64, blocks=1024, step_tokens=4096, context=2048, dtype="float32", pass_seconds=0.01
    ):
        self.steps, self.compiles, self.bugs = deque(), deque(), []
        limits = Limits(blocks, BLOCK_SIZE, rows, step_tokens)
        self.replica = Replica(limits, context, dtype, self.steps.append, self.compiles.append, self.bugs.append)
        self.worker = FakeWorker(BLOCK_SIZE, pass_seconds)
        self.report = partial(engine.on_result, self.replica)
        self._report_compiled = partial(engine.on_compiled, self.replica)
        engine.add_replica(self.replica)

    async def answer(self, steps: int = 1) -> None:
        for _ in range(steps):
            if not self.steps:
                await asyncio.sleep(0)
            self.report(self.worker.run(self.steps.popleft()))

    async def compile(self, error: str = "") -> None:
        await asyncio.sleep(0)
        order = self.compiles.popleft()
        self.worker.grammars[order.slot] = order.grammar
        self._report_compiled(Compiled(slot=order.slot, error=error))

    async def finish(self) -> None:
        while self.replica.load or self.steps:
            await self.answer()


async def read_all(stream, tokens: list[int] | None = None) -> list[int]:
    tokens = [] if tokens is None else tokens
    while True:
        chunk = await stream.read()
        tokens += chunk.token_ids
        if chunk.finish_reason:
            return tokens
