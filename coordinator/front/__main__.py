"""A front's process. Its stdin is a socket: the Channel to the coordinator. It ends when that closes."""

import asyncio
import gc
import os
import pickle
import signal
import socket
import time
from functools import partial
from typing import Any

import uvloop

from shardline.coordinator.engine.channel import Channel
from shardline.coordinator.engine.remote import RemoteEngine
from shardline.coordinator.front.launch import Launch
from shardline.coordinator.front.listeners import Front
from shardline.coordinator.front.metrics import Counts
from shardline.system.logs import configure_logging
from shardline.system.process import die_with_parent


async def _serve() -> None:
    channel = await Channel.open(socket.socket(fileno=os.dup(0)))
    engine = RemoteEngine(channel)
    launched: asyncio.Future[Front] = asyncio.Future()

    def launch(launch: Launch, index: int) -> None:
        configure_logging(launch.settings.log_format)
        launched.set_result(front := Front(launch, index))
        handlers.update(listen=front.listen, idle=front.idle, certificate=front.use_certificate)
        handlers.update(keys=partial(setattr, front.service, "keys"))
        _count_cpu_time(front.service.counts, 0.0)

    async def load(model: bytes) -> None:
        launched.result().service.start(await asyncio.to_thread(pickle.loads, model), engine)
        gc.freeze()  # A full collection over the objects of start-up would stall the loop for tens of milliseconds.

    handlers: dict[str, Any] = {**engine.handlers, "launch": launch, "load": load}
    await channel.serve(handlers)
    if launched.done():
        await launched.result().stop()
    os._exit(0)  # Without waiting for threads that still tokenise.


def _count_cpu_time(counts: Counts, before: float) -> None:
    counts.add("cpu_seconds", (now := time.process_time()) - before)
    asyncio.get_running_loop().call_later(0.1, _count_cpu_time, counts, now)


if __name__ == "__main__":
    die_with_parent()
    # A signal to the whole cgroup must leave the fronts up while the coordinator drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    uvloop.run(_serve())
