"""A real scheduler and a real runner on the CPU, in the test's own process."""

from collections import deque
from pathlib import Path
from queue import SimpleQueue

from shardline.config.settings import Settings
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from shardline.v1.worker_pb2 import Vocabulary
from shardline.worker.process.startup import Startup

BLOCK_SIZE = 16


class Driver:
    def __init__(
        self,
        folder: Path,
        vocabulary: Vocabulary | None = None,
        *,
        blocks=64,
        step_tokens=64,
        drafts: dict | None = None,
    ):
        settings = Settings(
            str(folder),
            device="cpu",
            dtype="float32",
            block_size=BLOCK_SIZE,
            max_num_seqs=6,
            max_num_batched_tokens=step_tokens,
            speculative_config=drafts or {},
        )
        startup = Startup(settings, folder, 0, 0, 1)
        startup.load(lambda *_: None)
        startup.finish(blocks)
        self.runner, self.compiles, self._vocabulary = startup.runner, 0, vocabulary
        groups = self.runner.pool.layout.groups
        self.limits = Limits(blocks, BLOCK_SIZE, 6, step_tokens, speculation=settings.speculation, groups=groups)
        self.scheduler = Scheduler(self.limits)

    def run(self, requests: list[Request], steps: int = 10_000) -> list[Request]:
        """Steps are planned as far ahead as the scheduler will, and said to be quick, so that they repeat."""
        scheduler, pending, replies = self.scheduler, deque(), SimpleQueue()
        for request in requests:
            scheduler.add(request)
        for _ in range(steps):
            while orders := scheduler.plan_compiles():
                for order in orders:
                    if not self.compiles:
                        order.vocabulary.CopyFrom(self._vocabulary)
                    self.compiles += 1
                    self.runner.matchers.compile(order, replies.put)
                    scheduler.record_compiled(replies.get(timeout=60))
            pending += (self.runner.run(step).wait() for step in iter(scheduler.plan, None))
            if not pending:
                break
            pending[0].busy_seconds = 0.001
            scheduler.record(pending.popleft())
            scheduler.check()
        return requests
