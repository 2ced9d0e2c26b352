"""From an open worker port to open front doors. Whatever can be refused before loading is refused first."""

import asyncio
import gc
import logging
import os
from contextlib import AsyncExitStack
from functools import cache
from pathlib import Path

from shardline.checkpoint.fingerprint import config_digest, weights_digest
from shardline.config.settings import Settings
from shardline.contracts.notify import has_listener
from shardline.contracts.system_fingerprint import setup_digest, system_fingerprint
from shardline.coordinator.cluster.capacity import plural
from shardline.coordinator.cluster.cluster import Cluster
from shardline.coordinator.cluster.lobby import Offer
from shardline.coordinator.front.listeners import Front
from shardline.coordinator.preflight import check_model
from shardline.models.spec import ModelSpec
from shardline.planning import check_fit
from shardline.system import background
from shardline.system.ports import host_of, is_loopback
from shardline.system.progress import byte_progress
from shardline.v1.worker_pb2 import Model

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 0.1


async def start_up(settings: Settings, cluster: Cluster, cleanup: AsyncExitStack) -> Front:
    """Returns once requests are being served. What must be closed afterwards goes on `cleanup`."""
    front = await Front.bind(settings)
    cleanup.push_async_callback(front.stop)
    _warn_if_unreachable(host_of(front.grpc_address))
    own_workers = cluster.supervisor is not None
    prepared = background.start(lambda: _prepare_model(settings, front, own_workers))
    spec, offer, setup = await asyncio.wrap_future(prepared)
    workers = plural(settings.tensor_parallel_size * settings.data_parallel_size, "worker")
    log.info("Loading %s on %s" if own_workers else "Waiting to load %s on a gang of %s", spec.architecture, workers)
    cluster.offer(offer, spec)
    cluster.engine.vocabulary = cache(front.vocabulary)
    await front.start(cluster.engine, lambda: system_fingerprint(setup, offer.weights_digest))
    # A full collection over the objects of start-up would stall the loop for tens of milliseconds.
    gc.freeze()
    with byte_progress("Loading weights") as report:
        while not cluster.started.done():
            await asyncio.wait([cluster.started], timeout=_PROGRESS_SECONDS)
            if (progress := cluster.loaded_bytes)[1]:
                report(*progress)
    log.info("Serving %s at %s and grpc://%s", front.model_name, front.http_url, front.grpc_address)
    return front


def _prepare_model(settings: Settings, front: Front, own_workers: bool) -> tuple[ModelSpec, Offer, str]:
    """Also returns the `setup_digest`. Workers elsewhere fetch the weights themselves."""
    source, spec = check_model(settings)
    folder, has_weights = source.folder, settings.load_format != "dummy"
    if own_workers:
        check_fit(settings, spec)
    source.download(weights=False, tokenizer=not settings.skip_tokenizer_init)
    front.load(folder, spec)
    source.download(weights=has_weights and own_workers, tokenizer=False)
    model = Model(model=str(folder), settings_json=settings.for_workers())
    if source.repo is not None and not own_workers:
        model.model, model.commit = source.repo, folder.name
    weights = None
    if has_weights and (own_workers or (source.repo is None and any(folder.glob("*.safetensors")))):
        weights = weights_digest(folder)
    return spec, Offer(model, config_digest(folder), weights), setup_digest(settings, source)


def _warn_if_unreachable(host: str) -> None:
    in_container = "KUBERNETES_SERVICE_HOST" in os.environ or any(
        Path(marker).exists() for marker in ("/.dockerenv", "/run/.containerenv")
    )
    if is_loopback(host) and in_container and not has_listener():  # A batch job's coordinator is private.
        log.warning("Nothing outside this container can reach %s. To allow it, pass --host 0.0.0.0.", host)
