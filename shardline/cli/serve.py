"""`shardline serve` and `shardline coordinator`: the same coordinator, with and without workers of its own."""

import contextlib
import logging
import os
import signal
from typing import Annotated

from shardline.config.settings import COORDINATOR_ONLY, Settings
from shardline.errors import ConfigError
from shardline.system.logs import configure_logging

log = logging.getLogger(__name__)


def serve(settings: Annotated[Settings, COORDINATOR_ONLY]) -> None:
    """Serve a model over HTTP (the OpenAI API) and gRPC."""
    _run(settings, own_workers=True)


def coordinator(settings: Annotated[Settings, ()]) -> None:
    """Serve a model on the workers that `shardline worker` brings from other hosts."""
    if settings.data_parallel_size > 1:
        raise ConfigError(
            "A coordinator takes no --data-parallel-size: every gang that joins is a replica. "
            f"Start {settings.total_ranks} ranks with `shardline worker`."
        )
    _run(settings, own_workers=False)


def _run(settings: Settings, own_workers: bool) -> None:
    configure_logging(settings.log_format)
    check_that_no_key_was_meant(settings)
    # Until the event loop takes the signals over, both mean a quiet exit.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        from shardline.coordinator.serve import run

        run(settings, own_workers)


def check_that_no_key_was_meant(settings: Settings) -> None:
    if settings.api_key or settings.api_key_file:
        return
    if "SHARDLINE_API_KEY" in os.environ:  # As after `$(cat missing-file)`.
        raise ConfigError("SHARDLINE_API_KEY is empty. Put a key in it, or unset it.")
    if "VLLM_API_KEY" in os.environ:  # vLLM takes this to mean no key, and its users' scripts rely on that.
        log.warning("VLLM_API_KEY is empty, so the server needs no key.")
