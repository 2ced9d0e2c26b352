"""`shardline batch --address`: run the same command as a job on a Ray cluster, and follow it to its end."""

import asyncio
import logging
import os
import shlex
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from shardline.batch.objects import Location, as_argument
from shardline.batch.options import Options
from shardline.errors import ConfigError, UnavailableError
from shardline.system.logs import printable

log = logging.getLogger(__name__)

_RECONNECT_SECONDS = 60.0
_COMMAND_NOT_FOUND = 127


def submit_job(address: str, options: Options, input_path: Location, output_path: Location) -> int:
    """Returns the job's exit status. Ctrl-C stops the job."""
    client = _connect(address)
    key = options.server().api_key if options.endpoint else None
    try:
        job = client.submit_job(
            entrypoint=entrypoint(options, input_path, output_path),
            runtime_env={"env_vars": {"SHARDLINE_API_KEY": key}} if key else {},
        )
    except (OSError, RuntimeError) as error:
        raise UnavailableError(f"{address} did not take the job: {error}") from error
    log.info("Submitted %s to %s.", job, address)
    try:
        info = _follow(client, job)
    except KeyboardInterrupt:
        client.stop_job(job)
        log.info("Told Ray to stop %s. The same command resumes.", job)
        raise
    status = info.driver_exit_code
    if info.status == JobStatus.SUCCEEDED:
        return 0
    if status == _COMMAND_NOT_FOUND:
        raise ConfigError("The cluster has no `shardline` on its PATH. Install 'shardline[ray]' on every node.")
    if info.status == JobStatus.FAILED and status is not None and 0 < status < 128:
        return int(status)  # Its log has said why.
    # After its first line, Ray's message quotes the log again.
    cause = (info.message or "").partition("\n")[0].partition(", last available logs")[0]
    raise UnavailableError(f"The job {job} {info.status.lower()}: {cause.rstrip('.')}. The same command resumes.")


def entrypoint(options: Options, input_path: Location, output_path: Location) -> str:
    """The job runs in another folder, so paths are made absolute."""
    settings = options.settings
    if settings.chat_template is not None and os.path.isfile(settings.chat_template):
        settings = replace(settings, chat_template=os.path.abspath(settings.chat_template))
    if options.endpoint is None and os.path.isdir(settings.model) and not os.path.isabs(settings.model):
        # Rows may name the model as it was given.
        settings = replace(settings, model=os.path.abspath(settings.model), served_model_name=options.model_names)
    sources = {name: os.path.abspath(at) if os.path.isdir(at) else at for name, at in settings.adapter_sources.items()}
    settings = replace(settings, lora_modules=[f"{name}={source}" for name, source in sources.items()])
    paths = f"--input={as_argument(input_path)}", f"--output={as_argument(output_path)}"
    flags = [*paths, *replace(options, settings=settings).flags()]
    command = shlex.join(["shardline", "batch", *flags, "--", settings.model])
    # For a cluster that was started from this same environment without activating it.
    return f'PATH="$PATH":{shlex.quote(str(Path(sys.executable).parent))} {command}'


def _connect(address: str) -> JobSubmissionClient:
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # Ray's client would prefer either to the address given.
        os.environ.pop(name, None)
    logging.getLogger(JobSubmissionClient.__module__).setLevel(logging.WARNING)
    url = address if "://" in address else f"http://{address}"
    wanted = "--address takes the URL of Ray's dashboard, such as http://127.0.0.1:8265."
    if not url.startswith(("http://", "https://")):
        raise ConfigError(wanted)
    try:
        return JobSubmissionClient(url)
    except AuthenticationError as error:
        raise ConfigError(
            f"{address} needs the cluster's token. Run `ray get-auth-token` on its head node, save the token in a "
            "file here, and set RAY_AUTH_TOKEN_PATH to that file."
        ) from error
    except (OSError, RuntimeError, ValueError) as error:
        raise UnavailableError(f"No Ray cluster answers at {address}. {wanted}") from error


def _follow(client: JobSubmissionClient, job: str) -> Any:
    shown, heard_at = 0, time.monotonic()

    async def show_log() -> None:
        nonlocal shown
        received = 0
        async for text in client.tail_job_logs(job):  # Each call starts from the top.
            sys.stderr.write(printable(text[max(0, shown - received) :]))
            received += len(text)
            shown = max(shown, received)

    while True:
        try:
            client.get_job_info(job)
            try:
                asyncio.run(show_log())
            finally:
                heard_at = time.monotonic()
            if (info := client.get_job_info(job)).status.is_terminal():
                return info
        except (OSError, RuntimeError, aiohttp.ClientError) as error:
            if time.monotonic() - heard_at > _RECONNECT_SECONDS:
                raise UnavailableError(
                    f"Lost touch with the cluster, where the job may still run. See `ray job status {job}`."
                ) from error
        time.sleep(1)
