"""Starting the server under test, and gathering the report."""

import asyncio
import json
import logging
import os
import re
import secrets
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from shardline.bench.workloads import Load
from shardline.config.settings import Settings
from shardline.errors import ConfigError
from shardline.models.spec import DTYPE_BYTES, ModelSpec
from shardline.planning.roofline import PeakRates, floor
from shardline.planning.workloads import find_workload
from shardline.sdk.async_client import AsyncClient
from shardline.system.keys import KEY_VARIABLE

log = logging.getLogger(__name__)

_READY = re.compile(r"Serving .* at (?P<http>\S+) and grpc://(?P<grpc>\S+)")


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    floor: float | None  # The best that the hardware allows, in the same unit.
    device_busy: float | None = None  # This and the next two are as in Measurement.
    distinct_experts: float | None = None
    draft_acceptance: float | None = None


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
    workloads = {name: find_workload(name) for name in names if name != "start"}
    starts, found = [], {}
    # The server has our flags and our environment, so it would take a key from either. It is always given one.
    key = settings.api_key[0].strip() if settings.api_key else secrets.token_hex(16)
    environment = os.environ | {KEY_VARIABLE: key}
    with tempfile.TemporaryDirectory() as empty_cache:
        if "start" in names:
            environment |= {"TRITON_CACHE_DIR": empty_cache}
            async with _serving(serve_args, environment, spec, json_schema) as (_, seconds):
                starts.append(Figure("start, empty caches", seconds, "s", None))
        async with _serving(serve_args, environment, spec, json_schema) as (load, seconds):
            if "start" in names:
                starts.append(Figure("start, filled caches", seconds, "s", None))
            for name, workload in workloads.items():
                found[name] = await load.measure(workload)
                log.info("%s: %.5g %s", name, found[name].value, workload.unit)
    device, dtype, peak = await _measure_peak_rates(settings, spec)
    figures = [
        Figure(name, value, workloads[name].unit, floor(workloads[name], spec, peak), *details)
        for name, (value, *details) in found.items()
    ]
    hardware = (device, settings.tensor_parallel_size, dtype, peak.bytes_per_second, peak.flops)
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
    launched = time.perf_counter()
    command = (sys.executable, "-m", "shardline", "serve", *args)
    server = await asyncio.create_subprocess_exec(
        *command, env=environment, stdout=sys.stderr.fileno(), stderr=asyncio.subprocess.PIPE
    )
    address: asyncio.Future[re.Match[str] | None] = asyncio.get_running_loop().create_future()

    async def relay_log() -> None:
        assert server.stderr
        async for raw in server.stderr:
            line = raw.decode(errors="replace").rstrip()
            log.info("%s", line)
            if not address.done() and (ready := _READY.fullmatch(_message(line))):
                address.set_result(ready)
        if not address.done():
            address.set_result(None)

    relay = asyncio.create_task(relay_log())
    try:
        if (target := await address) is None:
            raise ConfigError("The server did not start; its reason is above.")
        async with AsyncClient(target["grpc"], api_key=environment[KEY_VARIABLE]) as client:
            load = Load(client, target["http"], environment[KEY_VARIABLE], spec.vocab, json_schema)
            await load.run([[(128, 8)]])
            yield load, time.perf_counter() - launched
    finally:
        with suppress(ProcessLookupError):
            server.terminate()
        await server.wait()
        await relay


def _message(line: str) -> str:
    """What a line of the log says, in either format."""
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(line)["message"])
    return line


async def _measure_peak_rates(settings: Settings, spec: ModelSpec) -> tuple[str, str, PeakRates]:
    """In a process of its own, once the server has let go of the device."""
    command = (sys.executable, "-m", "shardline.worker.tools.peak_rates", settings.for_workers(), spec.dtype)
    probe = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    output, _ = await probe.communicate()
    if probe.returncode:
        raise ConfigError("The device's bandwidth and peak rate could not be measured; the reason is above.")
    found = json.loads(output.splitlines()[-1])
    value_bytes = DTYPE_BYTES[found["dtype"]]
    cache_bytes = value_bytes if settings.kv_cache_dtype == "auto" else 1
    peak = PeakRates(found["bytes_per_second"], found["flops"], value_bytes, cache_bytes)
    return found["device"], found["dtype"], peak
