"""From open ports to fronts that serve. Whatever can be refused before loading is refused first."""

import asyncio
import gc
import logging
import os
import pickle
from pathlib import Path

from shardline.checkpoint.fingerprint import config_digest, weights_digest
from shardline.config.settings import Settings
from shardline.contracts.notify import has_listener
from shardline.contracts.system_fingerprint import setup_digest, system_fingerprint
from shardline.coordinator.adapters import complete_settings
from shardline.coordinator.cluster.capacity import plural
from shardline.coordinator.cluster.cluster import Cluster
from shardline.coordinator.cluster.lobby import Offer
from shardline.coordinator.front.served_model import ServedModel
from shardline.coordinator.fronts import Fronts
from shardline.coordinator.preflight import check_model, fetch_draft
from shardline.models.spec import ModelSpec
from shardline.planning.advice import check_fit
from shardline.system import background
from shardline.system.malloc import reuse_large_buffers
from shardline.system.ports import is_loopback
from shardline.system.progress import byte_progress
from shardline.v1.worker_pb2 import Model, Vocabulary

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 0.1


async def start_up(settings: Settings, cluster: Cluster, fronts: Fronts) -> None:
    """Returns once requests are being served."""
    launch = fronts.launch
    _warn_if_unreachable(launch.host)
    if (speculation := settings.speculation) and (forced := speculation.forced_acceptance) is not None:
        log.warning("Acceptance of drafts is forced to %.0f%%, right or not. This is only for timing.", 100 * forced)
    own_workers = cluster.supervisor is not None
    prepared = background.start(lambda: _prepare_model(settings, fronts, own_workers))
    spec, offer, vocabulary, setup = await asyncio.wrap_future(prepared)
    workers = plural(settings.total_ranks, "worker")
    log.info("Loading %s on %s" if own_workers else "Waiting to load %s on a gang of %s", spec.architecture, workers)
    if fronts.adapters:
        log.info("%s", fronts.adapters.describe())
        cluster.engine.serve_adapters(fronts.adapters.served)
    cluster.offer(offer, spec, vocabulary)
    fronts.fingerprint = lambda: system_fingerprint(setup, offer.weights_digest)
    # A full collection over the objects of start-up would stall the loop for tens of milliseconds.
    gc.freeze()
    if spec.tower:
        reuse_large_buffers()
    with byte_progress("Loading weights") as report:
        while not cluster.started.done():
            await asyncio.wait([cluster.started], timeout=_PROGRESS_SECONDS)
            if (progress := cluster.loaded_bytes)[1]:
                report(*progress)
    await fronts.loaded.wait()
    name = (settings.served_model_name or [settings.model])[0]
    log.info("Serving %s at %s and grpc://%s", name, launch.http_url, launch.grpc_address)


def _prepare_model(settings: Settings, fronts: Fronts, own_workers: bool) -> tuple[ModelSpec, Offer, Vocabulary, str]:
    """Also returns the `setup_digest`. Workers elsewhere fetch the weights themselves."""
    source, spec = check_model(settings)
    settings, fronts.adapters = complete_settings(settings, spec)
    folder, has_weights = source.folder, settings.load_format != "dummy"
    if own_workers:
        spec = check_fit(settings, spec)
    source.download(weights=False, tokenizer=not settings.skip_tokenizer_init)
    served = ServedModel.load(folder, spec, settings)
    fronts.load(pickle.dumps(served))
    definition = served.tokenizer.definition.decode() if served.tokenizer else ""  # For workers, to follow grammars.
    vocabulary = Vocabulary(tokenizer_json=definition, size=spec.vocab, eos_token_ids=served.eos_token_ids)
    told = served.settings_for_workers(settings)
    del served, definition  # They are large, and the download long.
    source.download(weights=has_weights and own_workers, tokenizer=False)
    model = Model(model=str(folder), settings_json=fetch_draft(told, own_workers).for_workers())
    if source.repo is not None and not own_workers:
        model.model, model.commit = source.repo, folder.name
    weights = None
    if has_weights and (own_workers or (source.repo is None and any(folder.glob("*.safetensors")))):
        weights = weights_digest(folder, spec.skipped)
    return spec, Offer(model, config_digest(folder), weights), vocabulary, setup_digest(settings, source)


def _warn_if_unreachable(host: str) -> None:
    in_container = "KUBERNETES_SERVICE_HOST" in os.environ or any(
        Path(marker).exists() for marker in ("/.dockerenv", "/run/.containerenv")
    )
    if is_loopback(host) and in_container and not has_listener():  # A batch job's coordinator is private.
        log.warning("Nothing outside this container can reach %s. To allow it, pass --host 0.0.0.0.", host)
