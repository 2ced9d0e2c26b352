"""Latency against throughput, as an SVG file: that needs no plotting library."""

import math
import os
from html import escape
from pathlib import Path

from shardline.bench.exchange import plain_line
from shardline.bench.load import LoadReport
from shardline.bench.load_stats import Percentiles, RateResult
from shardline.bench.load_table import describe_requests
from shardline.errors import ConfigError

_WIDTH, _HEIGHT = 1260, 470
_PANEL_WIDTH, _AXIS_WIDTH, _TOP, _BOTTOM = 420, 320, 110, 390
_COLOURS = {"p50": "#0072b2", "p99": "#d55e00"}


def check_plot_path(path: Path) -> None:
    """Fail before the run, and leave any earlier plot as it is."""
    if path.suffix.lower() != ".svg":
        raise ConfigError(f"--plot is '{path}'; the plot is an SVG file, so its name must end in .svg.")
    existed = os.path.lexists(path)
    _write(path, "", mode="a")
    if not existed:
        path.unlink()


def write_plot(path: Path, report: LoadReport) -> None:
    _write(path, draw(report), mode="w")


def _write(path: Path, text: str, mode: str) -> None:
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another --plot.") from error


def draw(report: LoadReport) -> str:
    results = sorted(report.results, key=lambda result: result.offered_requests_per_second or math.inf)
    note = "Each point is labelled with the requests a second offered; * marks a rate where some did not succeed."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(20, 30, f"{report.model} at {report.url}", "start", 'font-size="17" font-weight="bold"'),
        _text(20, 52, describe_requests(report), "start"),
        _text(20, _HEIGHT - 12, note, "start", 'fill="#555"'),
    ]
    for place, (name, colour) in enumerate(_COLOURS.items()):
        x = _WIDTH - 140 + 60 * place
        parts += [f'<circle cx="{x}" cy="48" r="5" fill="{colour}"/>', _text(x + 9, 52, name, "start")]
    panels = {
        "Time to first token, ms": [(result, result.ttft_ms) for result in results],
        "Time between chunks (ITL), ms": [(result, result.itl_ms) for result in results],
        "Time per output token (TPOT), ms": [(result, result.tpot_ms) for result in results],
    }
    for place, (title, points) in enumerate(panels.items()):
        parts += _panel(70 + place * _PANEL_WIDTH, title, [(result, ms) for result, ms in points if ms])
    return "\n".join([*parts, "</svg>\n"])


def _panel(left: int, title: str, points: list[tuple[RateResult, Percentiles]]) -> list[str]:
    middle = left + _AXIS_WIDTH / 2
    parts = [_text(middle, _TOP - 24, title, style='font-weight="bold"')]
    if not points:
        return [*parts, _text(middle, (_TOP + _BOTTOM) / 2, "Not measured")]
    by_tokens = all(result.output_tokens_per_second for result, _ in points)
    speeds = [(by_tokens and result.output_tokens_per_second) or result.requests_per_second for result, _ in points]
    x_ticks = _linear_ticks(max(speeds))
    # Overload multiplies latency by hundreds, which would flatten every other point on a linear axis.
    y_ticks = _log_ticks(min(ms.p50 for _, ms in points), max(ms.p99 for _, ms in points))

    def x(speed: float) -> float:
        return left + _AXIS_WIDTH * speed / x_ticks[-1]

    def y(ms: float) -> float:
        share = math.log(max(ms, y_ticks[0]) / y_ticks[0]) / math.log(y_ticks[-1] / y_ticks[0])
        return _BOTTOM - (_BOTTOM - _TOP) * share

    for tick in x_ticks:
        parts += [_line([(x(tick), _TOP), (x(tick), _BOTTOM)]), _text(x(tick), _BOTTOM + 18, f"{tick:,.10g}")]
    for tick in y_ticks:
        parts.append(_line([(left, y(tick)), (left + _AXIS_WIDTH, y(tick))]))
        parts.append(_text(left - 6, y(tick) + 4, f"{tick:,.10g}", "end"))
    parts.append(_text(middle, _BOTTOM + 40, "Output tokens a second" if by_tokens else "Requests a second"))
    for name, colour in _COLOURS.items():
        spots = [(x(speed), y(getattr(ms, name))) for speed, (_, ms) in zip(speeds, points, strict=True)]
        parts.append(_line(spots, colour, width=2))
        parts += [f'<circle cx="{cx:.1f}" cy="{cy:.1f}" r="4" fill="{colour}"/>' for cx, cy in spots]
    for speed, (result, ms) in zip(speeds, points, strict=True):
        parts.append(_text(x(speed) - 5, y(ms.p99) - 7, result.label + "*" * (result.succeeded < result.sent), "end"))
    return parts


def _round_numbers(low: float, high: float, digits: tuple[int, ...] = (1, 2, 5)) -> list[float]:
    """From the last at or below `low` to the first above `high`."""
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    numbers = [digit * 10.0**power for power in powers for digit in digits]
    first, last = max(n for n in numbers if n <= low), min(n for n in numbers if n > high)
    return [n for n in numbers if first <= n <= last]


def _linear_ticks(most: float) -> list[float]:
    step = _round_numbers(most / 5, most / 5)[-1]
    return [step * count for count in range(math.ceil(most / step) + 1)]


def _log_ticks(least: float, most: float) -> list[float]:
    least, most = max(least, 0.01), max(most, 0.01)  # Chunks that are read together are 0 ms apart.
    return _round_numbers(least, most, (1, 2, 5) if most / least < 1000 else (1,))


def _line(spots: list[tuple[float, float]], colour: str = "#ddd", width: int = 1) -> str:
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in spots)
    return f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def _text(x: float, y: float, text: str, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{escape(plain_line(text))}</text>'
