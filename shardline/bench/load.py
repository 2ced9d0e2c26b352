"""Open-loop load: each request leaves at its time, whatever has become of those before it."""

import asyncio
import contextlib
import logging
import math
import random
import resource
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter

from shardline.bench.endpoint import Endpoint, Target
from shardline.bench.exchange import Exchange, plain_line
from shardline.bench.load_stats import RateResult, caveats, summarize

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.01


@dataclass(frozen=True)
class Stage:
    rate: float
    requests: int

    @property
    def seconds(self) -> float:
        return self.requests / self.rate

    def send_times(self, seed: int) -> list[float]:
        """A Poisson process with a given count is that many uniform draws, so the rate offered is exact."""
        draws = random.Random(seed)
        return sorted(draws.random() * self.seconds for _ in range(self.requests))


@dataclass
class LoadReport:
    """Filled in as the run goes, so that it outlives Ctrl-C."""

    version: int = 1
    url: str = ""
    model: str = ""
    input_len: int = 0
    output_len: int = 0
    seed: int = 0
    ignore_eos: bool = True
    complete: bool = False
    results: list[RateResult] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


async def run_load(target: Target, stages: Sequence[Stage], seed: int, report: LoadReport) -> None:
    _allow_many_sockets()
    async with Endpoint(target) as endpoint:
        await endpoint.negotiate()
        report.url, report.model = f"{endpoint.base_url}/{endpoint.dialect.route}", endpoint.model
        report.input_len, report.output_len, report.seed = target.input_len, target.output_len, seed
        report.ignore_eos = endpoint.dialect.ignore_eos
        for stage in stages:
            pace = f"at {stage.rate:g} a second" if math.isfinite(stage.rate) else "at once"
            log.info("Sending %d requests to %s %s", stage.requests, plain_line(endpoint.model), pace)
            await _run_stage(endpoint, stage, report)
            if not (report.results[-1].succeeded or report.results[-1].refused):
                return  # The server is gone, and would only fail the other rates too.
        report.complete = True


async def _run_stage(endpoint: Endpoint, stage: Stage, report: LoadReport) -> None:
    exchanges: list[Exchange] = []
    read_lags: list[float] = []

    async def send(scheduled: float) -> None:
        exchanges.append(exchange := Exchange(scheduled, sent=perf_counter()))
        await endpoint.send(exchange)

    send_times = stage.send_times(report.seed)
    watcher = asyncio.create_task(_watch_lag(read_lags))
    start = perf_counter()
    end = None
    try:
        async with asyncio.TaskGroup() as requests:
            for offset in send_times:
                await _sleep_until(start + offset)
                requests.create_task(send(start + offset))
        end = max(start + stage.seconds, *(each.ended or 0 for each in exchanges))
    finally:
        watcher.cancel()
        if exchanges:
            result = summarize(stage.rate, exchanges, (end or perf_counter()) - start, read_lags)
            report.results.append(result)
            report.warnings += caveats(result, exchanges, report.output_len)


async def _sleep_until(moment: float) -> None:
    """Return at once if `moment` has passed: yielding would cap the rate at one request a loop iteration."""
    while (left := moment - perf_counter()) > 0:  # uvloop's timers count whole milliseconds, and can fire early.
        await asyncio.sleep(max(left, 0.001))


async def _watch_lag(lags: list[float]) -> None:
    """Sample how long a chunk would wait to be read. A stall counts once for every tick that it covers."""
    due = perf_counter()
    while True:
        await _sleep_until(due)
        now = perf_counter()
        while due <= now:
            lags.append(now - due)
            due += _TICK_SECONDS


def _allow_many_sockets() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
