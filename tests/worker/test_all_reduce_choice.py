"""From evidence to a table, and the table's cache."""

import json
from dataclasses import replace
from queue import SimpleQueue
from unittest.mock import Mock

import pytest
import torch

from shardline.errors import ConfigError
from shardline.worker.collectives import choice
from shardline.worker.collectives.cache import load_table, save_table
from shardline.worker.collectives.choice import agree_on_table, weigh_evidence
from shardline.worker.collectives.errors import ExpiredWaitError
from shardline.worker.collectives.probe import Job, Outcome
from shardline.worker.collectives.seat import Seat
from shardline.worker.collectives.table import LIBRARY, ONE_SHOT, SHARED_MEMORY, TWO_SHOT, Table
from shardline.worker.collectives.topology import find_obstacle
from shardline.worker.results import report_results

GPU = Seat(0, 2, "", "cuda:0", 4096, "bfloat16")
CPU = replace(GPU, device_name="cpu")
TABLE = Table("measured", [(1, ONE_SHOT), (2, TWO_SHOT)])
HUNG = Outcome("library", "it hung for 60 s")


def timed(*microseconds):
    names = (ONE_SHOT, TWO_SHOT, LIBRARY)
    return Outcome("timing", seconds=[{n: us / 1e6 for n, us in zip(names, row, strict=True)} for row in microseconds])


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLINE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_each_size_gets_the_fastest_until_the_library_wins():
    table, clean = weigh_evidence(GPU, None, False, lambda _: timed((5, 8, 20), (6, 8, 20), (12, 9, 21), (40, 30, 25)))
    assert clean and [table.algorithm(tokens) for tokens in range(1, 6)] == [*[ONE_SHOT] * 2, *[TWO_SHOT] * 2, None]
    assert table.describe("NCCL") == (
        "All-reduce: one-shot up to 2 tokens, two-shot up to 4 tokens, NCCL beyond "
        "(for one token ours took 5 us and NCCL 20 us)."
    )


def test_a_slower_all_reduce_is_not_used():
    table, clean = weigh_evidence(GPU, None, False, lambda _: timed((30, 40, 20)))
    assert clean and not table.ours and table.reason.startswith("ours is slower")


@pytest.mark.parametrize(("second", "rows"), [(timed((5, 8, 20)), 1), (Outcome("sums", "it hung for 60 s"), 0)])
def test_a_hanging_nccl_is_retried_without_its_peer_transport(second, rows):
    trial = Mock(side_effect=[HUNG, second])
    table, clean = weigh_evidence(GPU, None, False, trial)
    assert [call.args[0] for call in trial.mock_calls] == [Job("timing", True), Job("timing", False)]
    assert not clean and not table.peer_transport and table.rows == rows
    assert "NCCL without its peer transport" in table.describe("NCCL")


def test_nccl_is_tried_even_where_ours_is_ruled_out():
    trial = Mock(side_effect=[HUNG, Outcome("library")])
    assert weigh_evidence(GPU, "a flag", False, trial)[0] == Table("a flag", peer_transport=False)
    trial.assert_called_with(Job("library", False))


def test_nccl_that_hangs_both_ways_stops_the_start():
    with pytest.raises(ConfigError, match="with or without its peer transport: it hung"):
        weigh_evidence(GPU, None, False, lambda _: HUNG)


def test_our_own_failure_leaves_nccl_its_peer_transport():
    trial = Mock(side_effect=[Outcome("sums", "a wrong sum")])
    assert weigh_evidence(GPU, None, False, trial) == (Table("peer access failed: a wrong sum"), False)


def test_a_trial_runs_once_for_each_shape(monkeypatch):
    trial = Mock(return_value=Outcome("timing", seconds=[{SHARED_MEMORY: 1, LIBRARY: 2}]))
    monkeypatch.setattr(choice, "run_trial", trial)
    alone = Mock(exchange=lambda value: [json.loads(json.dumps(value))], first_complaint=lambda complaint: complaint)
    first, second = (agree_on_table(CPU, alone, False, False) for _ in range(2))
    assert trial.call_count == 1 and second.describe("gloo") == first.describe("gloo").replace(").", "; cached).")
    agree_on_table(replace(CPU, hidden=8), alone, False, False)
    assert trial.call_count == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:20],
        lambda text: "[]",
        lambda text: "\xff",
        lambda text: text.replace('"version": 1', '"version": 0'),
        lambda text: text.replace(TWO_SHOT, "three-shot"),
        lambda text: text.replace("2,", "2000000,"),
        lambda text: text.replace("2,", "Infinity,"),
    ],
)
def test_a_damaged_cache_is_a_miss(cache, damage):
    save_table("key", TABLE)
    assert load_table(GPU, "key") == TABLE
    (file,) = cache.iterdir()
    file.write_text(damage(file.read_text()), "latin-1")
    assert load_table(GPU, "key") is None


def test_an_unwritable_cache_is_a_miss(cache):
    cache.touch()
    save_table("key", TABLE)
    assert load_table(GPU, "key") is None


def test_obstacles_in_the_topology(monkeypatch):
    gang = [{"host": "a", "boot": "1", "device": f"cuda:{index}"} for index in range(2)]
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda *_: True)
    assert find_obstacle(GPU, gang, True) is None
    assert "span hosts" in find_obstacle(GPU, [gang[0], gang[1] | {"host": "b"}], True)
    assert "at most 8" in find_obstacle(replace(GPU, ranks=9), gang, True)
    assert "Triton" in find_obstacle(GPU, gang, False)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda *_: False)
    assert "GPU 0 no peer access to GPU 1" in find_obstacle(GPU, gang, True)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "NVIDIA" in find_obstacle(GPU, gang, True)


def test_a_step_whose_wait_expired_is_never_reported():
    pending, link = SimpleQueue(), Mock(finished_step_id=0)
    pending.put((Mock(), Mock(side_effect=ExpiredWaitError(30))))
    with pytest.raises(ExpiredWaitError):
        report_results(pending, link, torch.device("cpu"), sends_tokens=True)
    assert not link.send.called and link.finished_step_id == 0
