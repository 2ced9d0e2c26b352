"""`shardline serve`."""

import contextlib
import signal

from shardline.cli.flags import with_settings
from shardline.settings import Settings


@with_settings()
def serve(settings: Settings) -> None:
    """Serve a model over HTTP (the OpenAI API) and gRPC."""
    # Until the event loop takes the signals over, both mean a quiet exit.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        from shardline.coordinator.serve import run

        run(settings)
