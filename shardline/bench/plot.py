"""Latency against throughput, as an SVG file."""

import math
import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from shardline.bench.exchange import plain_line
from shardline.bench.load import LoadReport
from shardline.bench.load_stats import Percentiles, RateResult
from shardline.bench.load_table import describe_requests
from shardline.errors import ConfigError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANELS = {"ttft_ms": "Time to first token", "itl_ms": "Time between chunks (ITL)", "tpot_ms": "Time per token (TPOT)"}
_LEAST_MS = 0.01  # Chunks that are read together are 0 ms apart, which a log axis cannot show.


def check_plot_path(path: Path) -> None:
    """Fail before the run, and leave any earlier plot as it is."""
    if path.suffix.lower() != ".svg":
        raise ConfigError(f"--plot is '{path}'; the plot is an SVG file, so its name must end in .svg.")
    if not find_spec("matplotlib"):
        raise ConfigError("--plot needs matplotlib. Run `pip install matplotlib`, or install the `plot` extra.")
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else f"{path.parent}/", os.W_OK):
        raise ConfigError(f"Cannot write {path}. Choose another --plot, in a folder that exists.")


def write_plot(path: Path, report: LoadReport) -> None:
    from matplotlib import rc_context

    try:
        with rc_context({"svg.fonttype": "none"}):  # The viewer's fonts have the glyphs of any model's name.
            draw(report).savefig(path)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another --plot.") from error


def draw(report: LoadReport) -> "Figure":
    from matplotlib.figure import Figure

    results = sorted(report.results, key=lambda result: result.offered_requests_per_second or math.inf)
    figure = Figure(figsize=(13, 5), layout="constrained")
    figure.suptitle(f"{plain_line(f'{report.model} at {report.url}')}\n{describe_requests(report)}", parse_math=False)
    figure.supxlabel("Labels are the requests a second offered; * marks a rate where some did not succeed.", size=10)
    for axes, (name, title) in zip(figure.subplots(ncols=len(_PANELS)), _PANELS.items(), strict=True):
        points = [(result, ms) for result in results if (ms := getattr(result, name))]
        axes.set_title(f"{title}, ms" if points else f"{title}: not measured")
        if points:
            _draw_panel(axes, points)
    return figure


def _draw_panel(axes: "Axes", points: list[tuple[RateResult, Percentiles]]) -> None:
    by_tokens = all(result.output_tokens_per_second for result, _ in points)
    speeds = [(by_tokens and result.output_tokens_per_second) or result.requests_per_second for result, _ in points]
    for name in ("p50", "p99"):
        # Overload multiplies latency by hundreds, which would flatten every other point on a linear axis.
        axes.semilogy(speeds, [max(getattr(ms, name), _LEAST_MS) for _, ms in points], "o-", label=name)
    for speed, (result, ms) in zip(speeds, points, strict=True):
        label = result.label + "*" * (result.succeeded < result.sent)
        axes.annotate(label, (speed, max(ms.p99, _LEAST_MS)), (-4, 4), textcoords="offset points", ha="right")
    axes.set(xlabel="Output tokens a second" if by_tokens else "Requests a second", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
