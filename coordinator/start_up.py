"""From launched workers to open front doors. Whatever can be refused before loading is refused first."""

import asyncio
import gc
import ipaddress
import logging
import os
from contextlib import AsyncExitStack
from pathlib import Path

from shardline import background, hub
from shardline.checkpoint import read_headers
from shardline.coordinator.capacity import Capacity, check_context, fit_capacity
from shardline.coordinator.engine import Engine
from shardline.coordinator.front import Front
from shardline.coordinator.gang.gang import Gang
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from shardline.model_spec import ModelSpec, load_model_spec
from shardline.progress import byte_progress
from shardline.settings import Settings
from shardline.v1 import worker_pb2

log = logging.getLogger(__name__)


async def start_up(settings: Settings, gang: Gang, cleanup: AsyncExitStack) -> Engine:
    """Returns once requests are being served. What must be closed afterwards goes on `cleanup`."""
    front = await Front.bind(settings)
    cleanup.push_async_callback(front.stop)
    _warn_if_unreachable(settings.host)
    folder, spec = await asyncio.wrap_future(background.start(lambda: _prepare_model(settings)))
    loading = asyncio.create_task(_start_engine(settings, gang, folder, spec))
    cleanup.callback(loading.cancel)
    reading_tokenizer = asyncio.wrap_future(background.start(lambda: front.load(folder, spec)))
    engine, _ = await asyncio.gather(loading, reading_tokenizer)
    # A full collection over the objects of start-up would stall the loop for tens of milliseconds.
    gc.freeze()
    await front.start(engine)
    log.info("Serving %s at %s and grpc://%s", front.model_name, front.http_url, front.grpc_address)
    return engine


def _prepare_model(settings: Settings) -> tuple[Path, ModelSpec]:
    source = hub.locate(settings.model, settings.revision)
    spec = load_model_spec(source.folder, settings.hf_overrides)
    check_context(settings, spec)
    has_weights = settings.load_format != "dummy"
    source.download(weights=has_weights, tokenizer=not settings.skip_tokenizer_init)
    if has_weights:
        read_headers(source.folder)
    return source.folder, spec


async def _start_engine(settings: Settings, gang: Gang, folder: Path, spec: ModelSpec) -> Engine:
    log.info("Loading %s on %s", spec.architecture, _count(settings.tensor_parallel_size, "worker"))
    with byte_progress("Loading weights") as report:
        loaded = await gang.load(settings, folder, report)
    capacity = fit_capacity(settings, spec, loaded)
    _log_memory(settings, spec, loaded, capacity)
    log.info("%s", await gang.allocate(capacity.num_blocks))
    limits = Limits(
        num_blocks=capacity.num_blocks,
        block_size=settings.block_size,
        max_rows=settings.max_num_seqs,
        max_step_tokens=min(rank.max_step_tokens for rank in loaded),
        prefix_caching=settings.enable_prefix_caching,
    )
    engine = Engine(
        Scheduler(limits),
        gang,
        max_model_len=capacity.max_model_len,
        max_queued_requests=settings.max_queued_requests,
        dtype=loaded[0].dtype,
    )
    gang.start_stepping(engine.on_result)
    return engine


def _log_memory(settings: Settings, spec: ModelSpec, loaded: list[worker_pb2.Loaded], capacity: Capacity) -> None:
    log.info(
        "Loaded %.2f GiB of %s weights on %s. KV cache: %s tokens in %s (%.2f GiB).",
        sum(rank.weight_bytes for rank in loaded) / 2**30,
        loaded[0].dtype,
        loaded[0].device_name,
        f"{capacity.num_blocks * settings.block_size:,}",
        _count(capacity.num_blocks, "block"),
        capacity.num_blocks * sum(rank.block_bytes for rank in loaded) / 2**30,
    )
    if settings.max_model_len is None and capacity.max_model_len < spec.max_context:
        log.warning(
            "The context is fitted to the KV cache: %s tokens, of the model's %s.",
            f"{capacity.max_model_len:,}",
            f"{spec.max_context:,}",
        )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _warn_if_unreachable(host: str) -> None:
    try:
        on_loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        on_loopback = host == "localhost"
    in_container = "KUBERNETES_SERVICE_HOST" in os.environ or any(
        Path(marker).exists() for marker in ("/.dockerenv", "/run/.containerenv")
    )
    if on_loopback and in_container:
        log.warning("Nothing outside this container can reach %s. To allow it, pass --host 0.0.0.0.", host)
