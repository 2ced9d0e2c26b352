"""`shardline serve`: the life of one coordinator and its workers, from launch to exit."""

import asyncio
import logging
import signal
from contextlib import AsyncExitStack
from typing import Any

import uvloop

from shardline.coordinator.gang.faults import GangError
from shardline.coordinator.gang.gang import Gang
from shardline.coordinator.gang.processes import WORKER_COMMAND
from shardline.settings import Settings

log = logging.getLogger(__name__)


def run(settings: Settings) -> None:
    """Serve until a signal says to stop. Raises ShardlineError if serving cannot start or go on."""
    try:
        uvloop.run(_serve(settings))
    except GangError as error:
        if error.traceback:
            log.info("%s", error.traceback.rstrip())
        raise


async def _serve(settings: Settings) -> None:
    stop_requested = _stop_signal()
    async with AsyncExitStack() as cleanup:
        gang = Gang(settings.tensor_parallel_size)
        cleanup.push_async_callback(gang.stop)
        await gang.launch((*WORKER_COMMAND, "--device", settings.device))

        # Imported only now, while the workers are busy importing torch.
        from shardline.coordinator.start_up import start_up

        starting = asyncio.create_task(start_up(settings, gang, cleanup))
        cleanup.callback(starting.cancel)
        await _first_of(starting, stop_requested, gang.lost)
        if starting.done() and not isinstance(starting.exception(), GangError):
            engine = starting.result()
            await _first_of(stop_requested, gang.lost)
            engine.shut_down(str(gang.lost.result()) if gang.lost.done() else "The server is shutting down.")
        if not stop_requested.done():
            raise gang.lost.result()


def _stop_signal() -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    requested: asyncio.Future[None] = loop.create_future()

    def request_stop() -> None:
        if not requested.done():
            requested.set_result(None)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, request_stop)
    return requested


async def _first_of(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
