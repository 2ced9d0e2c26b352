"""Draw docs/performance.svg from the main table of docs/performance.md: python scripts/plot_performance.py"""

import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
CELL = re.compile(r"\*\*([\d.,]+)\*\* / ([\d.,]+|none) / ([\d.,]+)")
COLOURS = {"Shardline": "#0072b2", "vLLM": "#e69f00"}

Shares = tuple[float, float | None]  # Of the floor's speed: ours, and vLLM's if it has a figure.


def read_table(page: str) -> tuple[list[str], dict[str, list[Shares]]]:
    """The workloads, and each model's shares in their order."""
    rows = [[cell.strip() for cell in line.strip("| ").split("|")] for line in page.splitlines()]
    first = next(index for index, row in enumerate(rows) if len(row) > 1 and CELL.fullmatch(row[1]))
    headings, models = rows[first - 2][1:], {}
    for model, *cells in rows[first:]:
        if not cells:
            break
        models[model] = [shares(heading, cell) for heading, cell in zip(headings, cells, strict=True)]
    return [heading.split()[0].strip("`") for heading in headings], models


def shares(heading: str, cell: str) -> Shares:
    if not (match := CELL.fullmatch(cell)):
        raise SystemExit(f"The cell '{cell}' is not of the form **ours** / vLLM / floor.")
    ours, vllm, floor = (None if text == "none" else float(text.replace(",", "")) for text in match.groups())
    power = 1 if heading.endswith("/s") else -1  # The other units are times.
    return (ours / floor) ** power, vllm and (vllm / floor) ** power


def draw(workloads: list[str], models: dict[str, list[Shares]]) -> Figure:
    figure = Figure(figsize=(2 + 1.7 * len(workloads), 1.2 + 0.45 * len(models)), layout="constrained")
    figure.suptitle("Speed as a share of the floor's; longer is faster")
    for column, axes in enumerate(figure.subplots(ncols=len(workloads), sharey=True)):
        for side, (name, colour) in enumerate(COLOURS.items()):
            places = [row - 0.2 + 0.4 * side for row in range(len(models))]
            found = [cells[column][side] or 0 for cells in models.values()]
            bars = axes.barh(places, found, height=0.38, color=colour, label=name)
            axes.bar_label(bars, [f"{share:.0%}" if share else "no figure" for share in found], padding=2, size=8)
        axes.set(title=workloads[column], xlim=(0, 1.2), xticks=[], ylim=(len(models) - 0.5, -0.5))
        axes.set_yticks(range(len(models)), models)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(COLOURS))
    return figure


if __name__ == "__main__":
    chart = draw(*read_table((DOCS / "performance.md").read_text(encoding="utf-8")))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):  # The same table gives the same file.
        chart.savefig(DOCS / "performance.svg", metadata={"Date": None})
