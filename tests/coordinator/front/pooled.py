"""A real front, engine, scheduler and rank of a pooling model, all in the test's process."""

import asyncio
import socket
from collections import Counter, defaultdict
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from shardline.coordinator.cluster.capacity import fit_capacity
from shardline.coordinator.engine.channel import Channel
from shardline.coordinator.engine.engine import Engine
from shardline.coordinator.engine.interface import ClusterStatus
from shardline.coordinator.engine.remote import RemoteEngine
from shardline.coordinator.engine.replica import Replica
from shardline.coordinator.engine.streams import Outbox
from shardline.coordinator.front.served_model import ServedModel
from shardline.coordinator.preflight import check_model
from shardline.coordinator.scheduling.scheduler import Limits
from shardline.worker.process.encoder_startup import startup_for
from tests.coordinator.front.scripted import Server, listening, settings


def _replica(given, model: ServedModel, folder, engine: Engine) -> Replica:
    startup = startup_for(model.spec)(model.settings_for_workers(given), folder, 0, 0, 1)
    loaded = startup.load(lambda *_: None)
    capacity = fit_capacity(given, model.spec, [loaded])
    startup.finish(capacity.num_blocks)
    limits = Limits(capacity.num_blocks, given.block_size, given.max_num_seqs, loaded.max_step_tokens)
    limits = replace(limits, groups=capacity.groups)

    def run(step):
        asyncio.get_running_loop().call_soon(engine.on_result, replica, startup.runner.run(step).wait())

    replica = Replica(limits.for_model(model.spec), capacity.max_model_len, loaded.dtype, run, None, None)
    return replica


@asynccontextmanager
async def pooling(folder, **flags):
    """Yields a Server, whose `engine.usage` is what the front has reported of each tenant."""
    flags = {"model": str(folder), "served_model_name": ["m"], "device": "cpu", "num_gpu_blocks_override": 64} | flags
    given = settings(**flags)
    source, spec = check_model(given)
    model, engine = ServedModel.load(source.folder, spec, given), Engine(given.queue_limit(pools=True))
    engine.add_replica(_replica(given, model, source.folder, engine))
    engine.usage = defaultdict(Counter)
    ours, theirs = [await Channel.open(end) for end in socket.socketpair()]
    outbox, remote = Outbox(partial(ours.tell, "news")), RemoteEngine(theirs)
    remote.state = engine.state("fp_0")
    handlers = {
        "submit": lambda submission, numbers: engine.submit(submission, outbox, numbers),
        "abort": partial(engine.abort, outbox),
        "check_room": engine.check_room,
        "report": lambda: (engine.stats(), ClusterStatus([], 0, None)),
        "record_usage": lambda usages: [engine.usage[name].update(usage) for name, usage in usages.items()],
        "tenant_usage": dict,
    }
    ends = asyncio.gather(ours.serve(handlers), theirs.serve(remote.handlers))
    async with listening(given) as front:
        front.service.start(model, remote)
        yield Server(front, engine)
    ours.close()
    await ends
