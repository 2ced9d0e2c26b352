"""A load test's results, for a terminal."""

from shardline.bench.exchange import plain_line
from shardline.bench.load import LoadReport
from shardline.bench.load_stats import RateResult

_GROUPS = {
    "requests/s": ("offered", "achieved"),
    "output": ("tokens/s",),
    "TTFT ms": ("p50", "p99"),
    "ITL ms": ("p50", "p99"),
    "TPOT ms": ("p50", "p99"),
    "requests": ("ok", "429", "failed"),
}


def format_table(report: LoadReport) -> str:
    rows = [[name for names in _GROUPS.values() for name in names], *map(_cells, report.results)]
    widths = [max(5, *map(len, column)) + 2 for column in zip(*rows, strict=True)]
    remaining = iter(widths)
    groups = "".join(group.rjust(sum(next(remaining) for _ in names)) for group, names in _GROUPS.items())
    lines = ["".join(map(str.rjust, row, widths)) for row in rows]
    return "\n".join([f"{plain_line(report.model)} at {report.url}", describe_requests(report), groups, *lines])


def describe_requests(report: LoadReport) -> str:
    """The lengths as the server counted them, if it did."""
    counted = [result for result in report.results if result.input_tokens and result.output_tokens]
    if not counted:
        return f"{report.input_len} words in and up to {report.output_len} tokens out"
    requests = sum(result.succeeded for result in counted)
    tokens_in = sum(result.input_tokens or 0 for result in counted)
    tokens_out = sum(result.output_tokens or 0 for result in counted)
    chunks = sum((result.output_tokens or 0) / (result.tokens_per_chunk or 1) for result in counted)
    return (
        f"On average {tokens_in / requests:.0f} tokens in, {tokens_out / requests:.0f} out, "
        f"and {tokens_out / chunks:.1f} a chunk"
    )


def _cells(result: RateResult) -> list[str]:
    figures = [result.requests_per_second, result.output_tokens_per_second]
    for latency in (result.ttft_ms, result.itl_ms, result.tpot_ms):
        figures += [latency.p50, latency.p99] if latency else [None, None]
    counts = (result.succeeded, result.refused, sum(result.failed.values()))
    return [result.label, *map(format_number, figures), *map(str, counts)]


def format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.2f}"
