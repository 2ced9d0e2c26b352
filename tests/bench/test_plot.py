import sys
from xml.etree import ElementTree

import pytest

from shardline.bench.load import LoadReport
from shardline.bench.load_stats import summarize
from shardline.bench.plot import check_plot_path, draw, write_plot
from shardline.errors import ConfigError
from tests.bench.test_load_stats import chunk, recorded


def test_points_lie_where_the_axes_say():
    results = [
        summarize(rate, [recorded({ttft: chunk("a", tokens, "length")})], 1, [])
        for rate, ttft, tokens in [(8, 2.0, 400), (2, 0.05, 100)]
    ]
    first, between, _ = draw(LoadReport(results=results)).axes
    assert first.lines[0].get_xydata().ravel().tolist() == pytest.approx([100, 50, 400, 2000])
    assert [label.get_text() for label in first.texts] == ["2", "8"]
    assert between.get_title().endswith("not measured")


def test_a_servers_text_stays_text_and_odd_results_are_drawn(tmp_path):
    uncounted = summarize(1, [recorded({1: chunk("a"), 1 + 1e-9: chunk("b", finish="stop")})], 1, [])
    report = LoadReport(model="<script>&$^$\x00", url="u", results=[uncounted, summarize(2, [], 1, [])])
    write_plot(tmp_path / "plot.svg", report)
    texts = {label.text for label in ElementTree.parse(tmp_path / "plot.svg").iter("{http://www.w3.org/2000/svg}text")}
    assert {r"<script>&$^$\x00 at u", "Requests a second"} <= texts


def test_a_missing_matplotlib_is_named_before_the_run(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ConfigError, match="pip install matplotlib"):
        check_plot_path(tmp_path / "plot.svg")


def test_checking_the_path_changes_nothing(tmp_path):
    (tmp_path / "old.svg").write_text("old")
    check_plot_path(tmp_path / "old.svg")
    check_plot_path(tmp_path / "new.svg")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"old.svg": "old"}
