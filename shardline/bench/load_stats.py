"""The figures for one request rate, from recorded exchanges. docs/load-testing.md defines each."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import quantiles

from shardline.bench.exchange import Exchange

_HARMLESS_LAG_MS = 10


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p99: float


@dataclass(frozen=True)
class RateResult:
    offered_requests_per_second: float | None  # None is all at once: JSON has no infinity.
    seconds: float
    sent: int
    succeeded: int
    refused: int
    failed: dict[str, int]
    unfinished: int
    requests_per_second: float
    input_tokens: int | None
    output_tokens: int | None
    output_tokens_per_second: float | None
    tokens_per_chunk: float | None
    ttft_ms: Percentiles | None
    itl_ms: Percentiles | None
    tpot_ms: Percentiles | None
    send_lag_ms: Percentiles | None
    read_lag_ms: Percentiles | None

    @property
    def label(self) -> str:
        return f"{self.offered_requests_per_second or math.inf:g}"


def summarize(rate: float, exchanges: Sequence[Exchange], seconds: float, read_lags: Sequence[float]) -> RateResult:
    ended = [each for each in exchanges if each.ended is not None]
    good = [each for each in ended if each.failure is None]
    failed = Counter(each.failure for each in ended if each.failure)
    refused = failed.pop("http_429", 0)
    output_tokens = _total([each.output_tokens for each in good])
    per_token = [
        (each.arrivals[-1] - each.arrivals[0]) / (each.output_tokens - each.first_chunk_tokens)
        for each in good
        if len(each.arrivals) > 1 and each.output_tokens and each.output_tokens > each.first_chunk_tokens
    ]
    return RateResult(
        offered_requests_per_second=rate if math.isfinite(rate) else None,
        seconds=seconds,
        sent=len(exchanges),
        succeeded=len(good),
        refused=refused,
        failed=dict(failed.most_common()),
        unfinished=len(exchanges) - len(ended),
        requests_per_second=len(good) / seconds,
        input_tokens=_total([each.input_tokens for each in good]),
        output_tokens=output_tokens,
        output_tokens_per_second=None if output_tokens is None else output_tokens / seconds,
        tokens_per_chunk=output_tokens / sum(len(each.arrivals) for each in good) if output_tokens else None,
        ttft_ms=_milliseconds([each.arrivals[0] - each.scheduled for each in good]),
        itl_ms=_milliseconds(later - earlier for each in good for earlier, later in pairwise(each.arrivals)),
        tpot_ms=_milliseconds(per_token),
        send_lag_ms=_milliseconds([each.sent - each.scheduled for each in exchanges]),
        read_lag_ms=_milliseconds(read_lags),
    )


def caveats(result: RateResult, exchanges: Sequence[Exchange], output_len: int) -> list[str]:
    """What a reader must know before trusting these figures."""
    found = []
    for kind, count in result.failed.items():
        reason = next(each.reason for each in exchanges if each.failure == kind)
        found.append(f"{count} of {result.sent} requests failed as {kind}; the first: {reason}")
    if "client_limit" in result.failed:
        found.append("the generator ran out of sockets, which is not the server's fault. Raise `ulimit -Hn`.")
    lags = [
        lag.p99
        for lag, inflated in ((result.send_lag_ms, result.ttft_ms), (result.read_lag_ms, result.itl_ms))
        if lag and lag.p99 > max(_HARMLESS_LAG_MS, inflated.p99 / 10 if inflated else 0)
    ]
    if lags:
        found.append(
            f"the generator could not keep up: it ran {max(lags):.0f} ms late (p99), and the latencies include that. "
            "Give it an idle core, or share the rate among several."
        )
    if result.output_tokens is None:
        found.append("the server did not report usage, so the figures that need token counts are left out.")
    elif result.output_tokens < result.succeeded * output_len:
        mean = result.output_tokens / result.succeeded
        found.append(f"replies averaged {mean:.1f} tokens, not {output_len}: the server ended them early.")
    if result.unfinished:
        found.append(f"{result.unfinished} unfinished requests are left out, which flatters the latencies.")
    return [f"At rate {result.label}, {caveat}" for caveat in found]


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _milliseconds(seconds: Iterable[float]) -> Percentiles | None:
    # Not NumPy's, which imports a module on first use: by then there may be no file descriptor left.
    values = list(seconds)
    cuts = quantiles(values, n=100, method="inclusive") if len(values) > 1 else values * 99
    return Percentiles(cuts[49] * 1000, cuts[98] * 1000) if cuts else None
