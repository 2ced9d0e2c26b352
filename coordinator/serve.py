"""The life of one coordinator, and of its own workers if it has any, from launch to exit."""

import asyncio
import logging
import secrets
import signal
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from typing import Any

import uvloop

from shardline.config.settings import Settings
from shardline.contracts.notify import Addresses, notify
from shardline.contracts.worker import RankOptions
from shardline.coordinator.cluster.cluster import Cluster
from shardline.coordinator.cluster.faults import GangError
from shardline.coordinator.engine.channel import STOPPING
from shardline.coordinator.front.launch import prepare_launch
from shardline.coordinator.fronts import Fronts
from shardline.errors import ConfigError
from shardline.system.supervisor import Supervisor

log = logging.getLogger(__name__)

_LINGER_SECONDS = 1.0


def run(settings: Settings, own_workers: bool) -> None:
    """Serve until a signal says to stop. Raises ShardlineError if serving cannot start or go on."""
    if own_workers:
        settings = replace(settings, worker_host="127.0.0.1", worker_port=0, join_token=secrets.token_hex(32))
    elif settings.worker_port in {settings.port, settings.grpc_port} - {0}:
        raise ConfigError(f"--worker-port is {settings.worker_port}, which is a public port too; it must differ.")
    try:
        uvloop.run(_serve(settings, own_workers))
    except GangError as error:
        if error.traceback:
            log.info("The failure was raised:\n%s", error.traceback.rstrip())
        raise


async def _serve(settings: Settings, own_workers: bool) -> None:
    stop_soon, stop_now = _stop_signals()
    async with AsyncExitStack() as cleanup:
        cluster = Cluster(settings)
        cleanup.push_async_callback(cluster.close)
        if settings.kv_events:
            from shardline.coordinator.kv_events import Publisher

            publisher = Publisher(settings.kv_events, settings.block_size)
            cluster.engine.cache_index = publisher.index
            await cleanup.enter_async_context(publisher.running(settings.host))
        address = await cluster.port.open(own_workers)
        if own_workers:
            options = RankOptions(address, "own", settings.total_ranks, settings.join_token, device=settings.device)
            cluster.supervisor = Supervisor(options, cluster.note_exit, frozen_seconds=settings.worker_timeout)
            cleanup.push_async_callback(cluster.supervisor.end)
            cleanup.callback(cluster.stop_watching)  # Or it would take their ends for losses.
            cluster.supervisor.start()
        else:
            log.info("Workers join at %s", address)
            notify(Addresses(workers=address))

        fronts = Fronts(prepare_launch(settings, cleanup.enter_context(ExitStack())), cluster)
        cleanup.push_async_callback(fronts.close)
        await asyncio.sleep(0)  # Their processes start.

        # Imported only now, while the workers and the fronts are busy with their own imports.
        from shardline.coordinator.start_up import start_up

        starting = asyncio.create_task(start_up(settings, cluster, fronts))
        cleanup.callback(starting.cancel)
        await _first_of(starting, stop_soon, cluster.failed)
        if starting.done():
            starting.result()
            notify(Addresses(address, fronts.launch.http_url, fronts.launch.grpc_address))
            await _first_of(stop_soon, cluster.failed)
            if not stop_now.done() and not cluster.failed.done():
                drained = asyncio.create_task(_drain(settings, cluster, fronts))
                cleanup.callback(drained.cancel)
                seconds = settings.drain_delay + settings.drain_timeout
                await _first_of(drained, stop_now, cluster.failed, timeout=seconds)
        cluster.engine.close("stopped", STOPPING)
        # A signal to a whole cgroup also kills ranks that are still starting, which is no failure.
        if cluster.failed.done() and (starting.done() or not stop_soon.done()):
            raise cluster.failed.result()


async def _drain(settings: Settings, cluster: Cluster, fronts: Fronts) -> None:
    engine = cluster.engine
    if settings.drain_delay:
        log.info("Taking requests for %g s more, while load balancers turn away.", settings.drain_delay)
        engine.leave()
        await asyncio.sleep(settings.drain_delay)
    else:
        engine.close("draining", STOPPING)
    if (stats := engine.stats()).running + stats.waiting:
        log.info("Finishing requests for up to %g s. A second signal stops now.", settings.drain_timeout)
    await fronts.idle()
    if settings.drain_delay:
        # A reply that began before the signal has left its connection open, and the next request may be on its way.
        await asyncio.sleep(_LINGER_SECONDS)
        engine.close("draining", STOPPING)
        await fronts.idle()


def _stop_signals() -> tuple[asyncio.Future[None], asyncio.Future[None]]:
    """The first SIGTERM asks to stop soon. A second, or SIGINT, asks to stop now as well."""
    loop = asyncio.get_running_loop()
    soon: asyncio.Future[None] = loop.create_future()
    now: asyncio.Future[None] = loop.create_future()

    def on_signal(number: int) -> None:
        for requested in (soon, now) if soon.done() or number == signal.SIGINT else (soon,):
            if not requested.done():
                requested.set_result(None)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal, number)
    return soon, now


async def _first_of(*futures: asyncio.Future[Any], timeout: float | None = None) -> None:
    await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
