"""From a trial to a table, and the table's cache."""

import json
import os
from dataclasses import replace
from queue import SimpleQueue
from unittest.mock import Mock

import pytest
import torch

from shardline.errors import ConfigError
from shardline.worker.collectives import rendezvous, selection
from shardline.worker.collectives.group import blaming_peers
from shardline.worker.collectives.rendezvous import RankInfo
from shardline.worker.collectives.selection import (
    NO_NVLS,
    NO_P2P,
    NO_SHM,
    agree_on_table,
    find_obstacle,
    table_from_trials,
)
from shardline.worker.collectives.table import (
    BACKEND,
    ONE_SHOT,
    SHARED_MEMORY,
    TWO_SHOT,
    AllReduceTable,
    load_table,
    save_table,
)
from shardline.worker.collectives.trial import Outcome, TrialPlan
from shardline.worker.failures import ExpiredWaitError, PeerError, describe_failure, headline
from shardline.worker.process.reporter import report_results

GPU = RankInfo(0, 2, "", "cuda:0", 4096, "bfloat16")
CPU = replace(GPU, device_name="cpu")
TABLE = AllReduceTable("measured", [(1, ONE_SHOT), (2, TWO_SHOT)])
HUNG = Outcome("backend", "it hung for 60 s")
NVLS_REASON = "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : CUDA error 401"
NVLS_ERROR = torch.distributed.DistBackendError(
    "NCCL error in: NCCLUtils.cpp:93, unhandled cuda error (run with NCCL_DEBUG=INFO for details), NCCL version 2.29\n"
    f"ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n{NVLS_REASON}.\nMore advice."
)


def timed(*microseconds):
    names = (ONE_SHOT, TWO_SHOT, BACKEND)
    return Outcome("timing", seconds=[{n: us / 1e6 for n, us in zip(names, row, strict=True)} for row in microseconds])


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLINE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_each_size_gets_the_fastest_until_the_backend_wins():
    table, clean = table_from_trials(
        GPU, None, False, lambda _: timed((5, 8, 20), (6, 8, 20), (12, 9, 21), (40, 30, 25))
    )
    assert clean and [table.algorithm(tokens) for tokens in range(1, 6)] == [*[ONE_SHOT] * 2, *[TWO_SHOT] * 2, None]
    assert table.describe("NCCL") == (
        "All-reduce: one-shot up to 2 tokens, two-shot up to 4 tokens, NCCL beyond "
        "(for one token ours took 5 us and NCCL 20 us)."
    )


def test_a_slower_all_reduce_is_not_used():
    table, clean = table_from_trials(GPU, None, False, lambda _: timed((30, 40, 20)))
    assert clean and not table.ours and table.reason.startswith("ours is slower")


@pytest.mark.parametrize(("second", "rows"), [(timed((5, 8, 20)), 1), (Outcome("sums", "it hung for 60 s"), 0)])
def test_a_hanging_nccl_is_retried_without_its_peer_transport(second, rows):
    trial = Mock(side_effect=[HUNG, HUNG, second])
    table, clean = table_from_trials(GPU, None, False, trial)
    assert [call.args[0].workarounds for call in trial.mock_calls] == [(), (NO_NVLS,), (NO_NVLS, NO_P2P)]
    assert len({call.args[0].store_prefix for call in trial.mock_calls}) == 3
    assert not clean and table.rows == rows
    assert "NCCL runs with NCCL_NVLS_ENABLE=0 NCCL_P2P_DISABLE=1" in table.describe("NCCL")


@pytest.mark.parametrize(
    ("failure", "variable", "value"),
    [
        (NVLS_REASON, "NCCL_NVLS_ENABLE", "0"),
        ("Error while creating shared memory segment /dev/shm/nccl-Ab (size 9637888)", "NCCL_SHM_DISABLE", "1"),
    ],
)
def test_nccl_loses_only_the_transport_that_fails(monkeypatch, failure, variable, value):
    def trial(plan):
        return timed((5, 8, 20)) if f"{variable}={value}" in plan.workarounds else Outcome("backend", failure)

    table, clean = table_from_trials(GPU, None, False, trial)
    assert not clean and table.rows == 1 and failure in table.describe("NCCL")
    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"})
    monkeypatch.setattr(rendezvous.dist, "init_process_group", Mock())
    rendezvous.start_backend(GPU, Mock(), table.workarounds)
    assert {name: each for name, each in os.environ.items() if "SOCKET" not in name} == {variable: value}


def test_nccls_own_reason_is_kept():
    with pytest.raises(PeerError) as caught, blaming_peers():
        raise NVLS_ERROR
    assert str(caught.value) == f"A collective failed: {NVLS_REASON}"
    assert describe_failure(NVLS_ERROR).message == f"DistBackendError: {NVLS_REASON}"
    assert headline(RuntimeError("NCCL error in: a place\nLast error:\n\nException raised")) == "NCCL error in: a place"


def test_a_later_failure_adds_its_own_workaround_and_both_reasons_are_told():
    trial = Mock(side_effect=[Outcome("backend", NVLS_REASON), *[Outcome("backend", "/dev/shm is full")] * 3])
    with pytest.raises(ConfigError, match=f"{NO_NVLS} {NO_SHM} {NO_P2P}: /dev/shm is full.* At first: Failed to bind"):
        table_from_trials(GPU, None, False, trial)


def test_nccl_is_tried_even_where_ours_is_ruled_out():
    trial = Mock(side_effect=[HUNG, Outcome("backend")])
    assert table_from_trials(GPU, "a flag", False, trial)[0] == AllReduceTable("a flag", [], (NO_NVLS,), HUNG.failure)
    trial.assert_called_with(TrialPlan("backend", (NO_NVLS,)))


def test_nccl_that_hangs_every_way_stops_the_start():
    with pytest.raises(ConfigError, match=f"even with {NO_NVLS} {NO_P2P}: it hung"):
        table_from_trials(GPU, None, False, lambda _: HUNG)


def test_our_own_failure_leaves_nccl_its_peer_transport():
    trial = Mock(side_effect=[Outcome("sums", "a wrong sum")])
    assert table_from_trials(GPU, None, False, trial) == (AllReduceTable("peer access failed: a wrong sum"), False)


def test_a_trial_runs_once_for_each_shape(monkeypatch):
    trial = Mock(return_value=Outcome("timing", seconds=[{SHARED_MEMORY: 1, BACKEND: 2}]))
    monkeypatch.setattr(selection, "run_trial", trial)
    monkeypatch.setattr(selection, "start_backend", start := Mock())
    alone = Mock(exchange=lambda value: [json.loads(json.dumps(value))], first_error=lambda problem: problem)
    first, second = (agree_on_table(CPU, alone, False, False) for _ in range(2))
    assert trial.call_count == 1 and second.describe("gloo") == first.describe("gloo").replace(").", "; cached).")
    agree_on_table(replace(CPU, hidden=8), alone, False, False)
    assert trial.call_count == 2

    start.side_effect = [NVLS_ERROR, None]  # The host has changed since its trial.
    with pytest.raises(PeerError, match=r"no longer starts .* Failed to bind"):
        agree_on_table(CPU, alone, False, False)
    agree_on_table(CPU, alone, False, False)
    assert trial.call_count == 3


def test_a_table_saved_by_the_first_release_opens(cache):
    save_table("key", AllReduceTable("other"))
    fields = {"reason": "measured", "ours": [[1, "one-shot"], [2, "two-shot"]], "peer_transport": True}
    next(cache.iterdir()).write_text(json.dumps({"version": 1, "key": "key", "table": fields}))
    assert load_table(GPU, "key") == TABLE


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
