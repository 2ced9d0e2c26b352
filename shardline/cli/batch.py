"""`shardline batch`."""

import os
import signal
from typing import Annotated

from shardline.config.flags import Flag
from shardline.config.settings import COORDINATOR_ONLY, Settings
from shardline.system.logs import configure_logging

# A job's server is private, so it picks its own ports and has no other clients.
_FOR_CLIENTS = ("host", "port", "grpc_port", "allowed_origins", "ssl_certfile", "ssl_keyfile")
_FOR_OPERATORS = ("kv_events_config", "enable_log_requests", "enable_profiler")
_INTERRUPTED = 130


def batch(
    settings: Annotated[Settings, (*COORDINATOR_ONLY, *_FOR_CLIENTS, *_FOR_OPERATORS)],
    input: Annotated[str, Flag("A JSONL, CSV or Parquet file, or a folder of them: a path, s3:// or gs://.", "-i")],
    output: Annotated[str, Flag("A name ending in .jsonl for one file, or else a folder of parts.", "-o")],
    max_tokens: Annotated[
        int | None, Flag("The longest reply, for rows that do not say. By default, all that fits.")
    ] = None,
    temperature: Annotated[float | None, Flag("The temperature, for rows that do not say.")] = None,
    address: Annotated[
        str | None, Flag("Run as a job on the Ray cluster with this dashboard URL.", metavar="URL")
    ] = None,
    endpoint: Annotated[
        str | None, Flag("Send the rows to this running server, and start no workers.", metavar="URL")
    ] = None,
    concurrency: Annotated[
        int | None, Flag("Rows in flight. By default, twice --max-num-seqs for each replica.")
    ] = None,
    placement_timeout: Annotated[
        float | None, Flag("Seconds to wait for a Ray cluster to grow large enough for a gang.")
    ] = None,
) -> None:
    """Answer a file of requests on Ray. After any crash, the same command resumes."""
    configure_logging(settings.log_format)
    from shardline.batch import require_ray
    from shardline.batch.objects import parse_location
    from shardline.batch.options import Options

    options = Options(settings, max_tokens, temperature, endpoint, concurrency, placement_timeout)
    paths = parse_location("--input", input), parse_location("--output", output)
    require_ray()
    if address is None and os.environ.get("RAY_ADDRESS", "").startswith(("http://", "https://")):
        address = os.environ["RAY_ADDRESS"]  # As `ray job submit` reads it.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        if address is not None:
            from shardline.batch.submit import submit_job

            raise SystemExit(submit_job(address, options, *paths))
        from shardline.batch.job import run_job

        run_job(options, *paths)
    except KeyboardInterrupt:
        raise SystemExit(_INTERRUPTED) from None
