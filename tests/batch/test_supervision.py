"""The driver's deadlines, and what it learns from its child processes. No Ray cluster is started."""

import logging
import os
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import ray

from shardline.batch import cluster, pipeline, ray_session
from shardline.batch.board import Board
from shardline.batch.options import Options
from shardline.batch.progress import Tally
from shardline.config.settings import Settings
from shardline.errors import ConfigError, UnavailableError
from shardline.system.child import Child
from tests.fake_nvml import install_fake_nvml
from tests.serving import wait_until

OPTIONS = Options(Settings("m"), placement_timeout=100)


@pytest.mark.parametrize(("answerer_runs", "reader_runs"), [(False, True), (True, False), (True, True)])
def test_a_stage_that_never_starts_has_a_deadline(monkeypatch, answerer_runs, reader_runs):
    board, turns = Board(), iter(range(1000, -1, -1))
    board.await_reader(not reader_runs)
    monkeypatch.setattr(ray, "get", lambda *_, timeout: board.read())

    def finishes():
        if answerer_runs:
            board.report(Tally(), None)
        return not next(turns)

    if answerer_runs and reader_runs:
        pipeline._watch(OPTIONS, Mock(), Mock(), finishes, Mock())
        assert next(turns, None) is None
    else:
        with pytest.raises(UnavailableError, match=r"Ray did not run the stages .* in 100 s"):
            pipeline._watch(OPTIONS, Mock(), Mock(), finishes, Mock())


def test_a_board_that_never_starts_has_a_deadline(monkeypatch):
    monkeypatch.setattr(ray, "get", Mock(side_effect=ray.exceptions.GetTimeoutError))
    with pytest.raises(UnavailableError, match="Ray did not run the job's actors in 100 s"):
        pipeline._watch(OPTIONS, Mock(), Mock(), lambda: False, Mock())


def test_a_workers_actor_has_a_deadline_from_when_its_gang_is_placed(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(cluster, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(cluster, "_plan", lambda options: ("GPU", [[1]]))
    monkeypatch.setattr(cluster, "placement_group", Mock())
    monkeypatch.setattr(cluster, "_is_placed", lambda group: clock.now > 1000)
    monkeypatch.setattr(cluster.Cluster, "_start_coordinator", lambda self: Mock(ended=lambda seconds: None))
    monkeypatch.setattr(ray, "wait", lambda calls, **_: ([], calls))
    monkeypatch.setattr(ray, "kill", kill := Mock())
    ours = cluster.Cluster(OPTIONS)
    ours._runs["run"] = cluster._Bundle(0, 0, actor="actor", starting="ready")
    for clock.now in (1000, 1099):
        ours.check()
    clock.now = 1101
    with pytest.raises(UnavailableError, match="Ray did not start the actor of replica 0 in 100 s"):
        ours.check()
    kill.assert_called_once_with("actor")


@pytest.mark.parametrize(("driver", "cause"), [("mismatched", "driver does not answer"), ("old", "--num-gpus")])
def test_gpus_that_ray_misses_are_not_swapped_for_the_cpu_in_silence(monkeypatch, driver, cause):
    install_fake_nvml(monkeypatch, driver)
    monkeypatch.setattr(cluster, "_live_nodes", lambda: [{"Resources": {"CPU": 2}}])
    with pytest.raises(ConfigError, match=f"Ray reports no GPU.*{cause}.*--device cpu"):
        cluster._plan(OPTIONS)
    assert cluster._plan(Options(Settings("m", device="cpu"))) == ("CPU", [[1]])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert cluster._plan(OPTIONS) == ("CPU", [[1]])


def test_the_coordinators_address_does_not_come_from_its_log(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import logging; logging.disable({logging.CRITICAL})")
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))}
    args = ["coordinator", "--port=0", "--grpc-port=0", "--worker-port=0", str(tmp_path)]
    child = Child(args, environment, on_log := Mock())
    try:
        assert wait_until(lambda: child.addresses.workers, "the worker port").startswith("127.0.0.1:")
    finally:
        child.stop()
    assert child.addresses.http is None and not on_log.called


def test_a_full_disk_under_rays_logs_is_named_before_ray_starts(monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=4096))
    with pytest.raises(ConfigError, match=r"is full. Free space, or set RAY_TMPDIR"), ray_session.ray_session(OPTIONS):
        pass
