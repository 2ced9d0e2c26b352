"""Draw docs/performance.svg from the main table of docs/performance.md: python scripts/plot_performance.py"""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
CELL = re.compile(r"\*\*([\d.,]+)\*\* / ([\d.,]+|none) / ([\d.,]+)")
COLOURS = {"Shardline": "#0072b2", "vLLM": "#e69f00", "The floor": "#e4e7eb"}
LEFT, TOP, PANEL, FLOOR, ROW, BAR = 150, 70, 140, 124, 36, 13  # In pixels. FLOOR is the length of a bar of 100%.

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


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {style}>{escape(words)}</text>'


def bar(x: float, y: float, length: float, name: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{length:.1f}" height="{BAR}" fill="{COLOURS[name]}"/>'


def draw(workloads: list[str], models: dict[str, list[Shares]]) -> str:
    width, height, bold = LEFT + PANEL * len(workloads), TOP + ROW * len(models) + 4, 'font-weight="bold"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" font-size="12" fill="#1f2328">',
        f'<rect width="{width}" height="{height}" rx="6" fill="white"/>',  # So that it reads on a dark page too.
        text(14, 26, "Speed as a share of the floor's; longer is faster", f'font-size="14" {bold}'),
    ]
    for place, name in enumerate(COLOURS):
        x = width - 280 + 92 * place
        parts += [bar(x, 15, BAR, name), text(x + BAR + 5, 26, name)]
    parts += [text(LEFT + PANEL * column, TOP - 10, workload, bold) for column, workload in enumerate(workloads)]
    for row, (model, cells) in enumerate(models.items()):
        parts.append(text(LEFT - 10, TOP + ROW * row + BAR + 5, model, 'text-anchor="end"'))
        for column, cell in enumerate(cells):
            for place, (name, share) in enumerate(zip(("Shardline", "vLLM"), cell, strict=True)):
                x, y, length = LEFT + PANEL * column, TOP + ROW * row + (BAR + 1) * place, FLOOR * (share or 0)
                inside = length > 30
                style = 'font-size="10"' + ' fill="white"' * (inside and name == "Shardline")
                label = text(x + 3 + length * (not inside), y + 10, f"{share:.0%}" if share else "no figure", style)
                parts += [bar(x, y, FLOOR, "The floor"), bar(x, y, length, name), label]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    chart = draw(*read_table((DOCS / "performance.md").read_text(encoding="utf-8")))
    (DOCS / "performance.svg").write_text(chart, encoding="utf-8")
