"""`shardline serve` and `shardline coordinator`: the same coordinator, with and without workers of its own."""

import contextlib
import signal

from shardline.cli.flags import with_settings
from shardline.errors import ConfigError
from shardline.logs import configure_logging
from shardline.settings import Settings


@with_settings()
def serve(settings: Settings) -> None:
    """Serve a model over HTTP (the OpenAI API) and gRPC."""
    _run(settings, own_workers=True)


@with_settings(without=())
def coordinator(settings: Settings) -> None:
    """Serve a model on the workers that `shardline worker` brings from other hosts."""
    if settings.data_parallel_size > 1:
        raise ConfigError(
            "A coordinator takes no --data-parallel-size: every gang that joins is a replica. "
            f"Start {settings.data_parallel_size * settings.tensor_parallel_size} ranks with `shardline worker`."
        )
    _run(settings, own_workers=False)


def _run(settings: Settings, own_workers: bool) -> None:
    configure_logging(settings.log_format)
    # Until the event loop takes the signals over, both mean a quiet exit.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        from shardline.coordinator.serve import run

        run(settings, own_workers)
