from xml.etree import ElementTree

import pytest

from shardline.bench.load import LoadReport
from shardline.bench.load_stats import summarize
from shardline.bench.plot import check_plot_path, draw
from tests.bench.test_load_stats import chunk, recorded


def shapes(svg, tag):
    return list(ElementTree.fromstring(svg).iter(f"{{http://www.w3.org/2000/svg}}{tag}"))


def test_points_lie_where_the_axes_say():
    results = [
        summarize(rate, [recorded({ttft: chunk("a", tokens, "length")})], 1, [])
        for rate, ttft, tokens in [(8, 2.0, 400), (2, 0.05, 100)]
    ]
    svg = draw(LoadReport(results=results))
    labels = {label.text: label for label in shapes(svg, "text")}
    dots = [(float(dot.get("cx")), float(dot.get("cy"))) for dot in shapes(svg, "circle") if dot.get("r") == "4"]
    assert dots[1] == pytest.approx((float(labels["400"].get("x")), float(labels["2,000"].get("y")) - 4))
    assert dots[0] == pytest.approx((70 + (dots[1][0] - 70) / 4, float(labels["50"].get("y")) - 4))
    assert "Not measured" in labels


def test_a_servers_text_stays_text_and_odd_results_are_drawn():
    uncounted = summarize(1, [recorded({1: chunk("a"), 1 + 1e-9: chunk("b", finish="stop")})], 1, [])
    svg = draw(LoadReport(model="<script>&\x00", url="u", results=[uncounted, summarize(2, [], 1, [])]))
    assert {r"<script>&\x00 at u", "Requests a second"} <= {label.text for label in shapes(svg, "text")}


def test_checking_the_path_changes_nothing(tmp_path):
    (tmp_path / "old.svg").write_text("old")
    check_plot_path(tmp_path / "old.svg")
    check_plot_path(tmp_path / "new.svg")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"old.svg": "old"}
