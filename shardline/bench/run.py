"""Starting the server under test, and gathering the report."""

import asyncio
import json
import logging
import secrets
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from shardline.bench.load_table import format_number
from shardline.bench.workloads import Figure, Load
from shardline.config.settings import Settings
from shardline.errors import ConfigError
from shardline.models.spec import DTYPE_BYTES, ModelSpec
from shardline.planning.roofline import PeakRates, conversations_floor, floor
from shardline.planning.workloads import Workload, find_workload
from shardline.sdk.async_client import AsyncClient
from shardline.system.child import Child
from shardline.system.http_client import HttpClient
from shardline.system.keys import KEY_VARIABLE
from shardline.system.process import PYTHON_MODULE, child_environment

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.005  # It adds to the start-up time that is measured.


@dataclass(frozen=True)
class Report:
    model: str
    device: str
    ranks: int
    dtype: str
    bytes_per_second: float
    flops: float
    figures: list[Figure]
    forced_draft_acceptance: float | None
    json_schema: bool


async def run_benchmark(
    settings: Settings, serve_args: list[str], spec: ModelSpec, names: list[str], json_schema: bool
) -> Report:
    """`serve_args` is the command line that gives `settings`."""
    _check_flags(settings)
    serve_args = [f"--log-format={settings.log_format}", *serve_args]  # A Child's default, JSON, logs every request.
    workloads = {name: find_workload(name) for name in names if name != "start"}
    starts, figures = [], []
    # The server has our flags and our environment, so it would take a key from either. It is always given one.
    key = settings.api_key[0].strip() if settings.api_key else secrets.token_hex(16)
    environment = {KEY_VARIABLE: key}
    with tempfile.TemporaryDirectory() as empty_cache:
        if "start" in names:
            environment |= {"TRITON_CACHE_DIR": empty_cache}
            async with _serving(serve_args, environment, spec, json_schema) as (_, seconds):
                starts.append(Figure("start, empty caches", seconds, "s"))
        async with _serving(serve_args, environment, spec, json_schema) as (load, seconds):
            if "start" in names:
                starts.append(Figure("start, filled caches", seconds, "s"))
            for name, workload in workloads.items():
                new = (
                    [await load.measure(name, workload)]
                    if isinstance(workload, Workload)
                    else await load.converse(name, workload)
                )
                log.info("%s: %.5g %s", name, new[0].value, new[0].unit)
                figures += new
    device, dtype, peak = await _measure_peak_rates(settings, spec)
    floors = {
        name: floor(each, spec, peak) if isinstance(each, Workload) else conversations_floor(each, spec, peak)
        for name, each in workloads.items()
    }
    figures = [replace(each, floor=floors.get(each.name)) for each in figures]
    hardware = (device, settings.gang_size, dtype, peak.bytes_per_second, peak.flops)
    forced = settings.speculation.forced_acceptance if settings.speculation else None
    return Report(settings.model, *hardware, figures + starts, forced, json_schema)


def _check_flags(settings: Settings) -> None:
    if settings.data_parallel_size > 1:
        raise ConfigError(
            "The workloads and their floors are for one replica, so leave out --data-parallel-size. "
            "To load several, start `shardline serve` and pass its address to `shardline bench --url`."
        )
    if settings.ssl_certfile:
        raise ConfigError("The workloads run without TLS, so leave out --ssl-certfile, or use `shardline bench --url`.")


@asynccontextmanager
async def _serving(
    args: list[str], environment: dict[str, str], spec: ModelSpec, json_schema: bool
) -> AsyncIterator[tuple[Load, float]]:
    """Yields a load generator, and the seconds from launch to the first finished request."""
    launched, key = time.perf_counter(), environment[KEY_VARIABLE]
    server = Child(["serve", *args], environment, log.log)
    try:
        while not ((found := server.addresses).http and found.grpc):
            if server.ended() is not None:
                raise ConfigError("The server did not start; its reason is above.")
            await asyncio.sleep(_POLL_SECONDS)
        async with (
            AsyncClient(found.grpc, api_key=key, resume_timeout=0) as client,
            HttpClient(found.http, key) as http,
        ):
            load = Load(client, http, spec.vocab, json_schema, (await client.model_info()).adapters)
            await load.run([[(128, 8)]])
            yield load, time.perf_counter() - launched
    finally:
        if server.terminate() and server.last_error:  # The cause of whatever the client saw.
            raise ConfigError(server.last_error)


async def _measure_peak_rates(settings: Settings, spec: ModelSpec) -> tuple[str, str, PeakRates]:
    """In a process of its own, once the server has let go of the device."""
    command = (*PYTHON_MODULE, "shardline.worker.tools.peak_rates", settings.for_workers(), spec.dtype)
    probe = await asyncio.create_subprocess_exec(*command, env=child_environment(), stdout=asyncio.subprocess.PIPE)
    output, _ = await probe.communicate()
    if probe.returncode:
        raise ConfigError("The device's bandwidth and peak rate could not be measured; the reason is above.")
    found = json.loads(output.splitlines()[-1])
    value_bytes = DTYPE_BYTES[found["dtype"]]
    cache_bytes = value_bytes if settings.kv_cache_dtype == "auto" else 1
    peak = PeakRates(found["bytes_per_second"], found["flops"], value_bytes, cache_bytes)
    return found["device"], found["dtype"], peak


def format_table(report: Report) -> str:
    width = max(22, *(len(figure.name) for figure in report.figures))
    lines = [
        f"{report.model}, {report.dtype}, on {report.ranks} x {report.device} "
        f"({report.bytes_per_second / 1e12:.3g} TB/s, {report.flops / 1e12:.3g} TFLOP/s)",
        f"{'workload':<{width}}{'measured':>10}{'floor':>10}{'busy':>7}  unit",
    ]
    for figure in report.figures:
        floor = "" if figure.floor is None else format_number(figure.floor)
        busy = "" if figure.device_busy is None else f"{figure.device_busy:.0%}"
        unit = figure.unit
        if figure.distinct_experts is not None:
            unit = f"{unit:<10}{figure.distinct_experts:.1f} distinct experts a layer and step"
        if figure.draft_acceptance is not None:
            unit += f", {figure.draft_acceptance:.0%} of drafts accepted"
        lines.append(f"{figure.name:<{width}}{format_number(figure.value):>10}{floor:>10}{busy:>7}  {unit}")
    if report.json_schema:
        lines.append("Every reply was held to a JSON schema.")
    if report.forced_draft_acceptance is not None:
        lines.append(f"Acceptance of drafts was forced to {report.forced_draft_acceptance:.0%}. Floors assume none.")
    return "\n".join(lines)
