"""Helm installs and upgrades the chart, Kubernetes' own controllers replace the pods, and node.py runs them."""

import os
import urllib.error
import urllib.request

import pytest

from tests.checkpoints import save_random_checkpoint
from tests.deploy.chart import CHART
from tests.deploy.release import KEYS, VALUES
from tests.serving import wait_until


@pytest.mark.full
def test_a_gang_on_two_hosts_serves_before_and_after_an_upgrade(release):
    release.deploy(gang={"hosts": 2})
    first, old = release.complete(), release.live_pods()
    assert release.complete(key=KEYS["first"]) == first
    with pytest.raises(urllib.error.HTTPError, match="401"):
        release.complete(key="wrong")
    secrets = [release.node.secret("shardline-join")["token"], KEYS["second"]]
    containers = [container for pod in old.values() for container in pod.containers.values()]
    assert not any(secret in " ".join(each.command) + each.log for secret in secrets for each in containers)

    events = release.deploy(image={"tag": "next"})
    assert len(old) == 3 and all(each.process.returncode == 0 for each in containers)
    coordinators = [event for name, event in events if "coordinator" in name]
    assert coordinators == ["stop", "exit 0", "start", "ready"], "two coordinators must never overlap"
    assert release.complete() == first
    assert "Succeeded" in release.helm("test", "shardline")

    # Liveness fails once the supervisor has stopped touching its file.
    worker = release.live_pods()["shardline-worker-0-0"].containers["worker"]
    worker.kill()
    os.utime(worker.mounts["/tmp"] / "alive", (0, 0))
    assert not worker.passes("livenessProbe")


@pytest.mark.full
def test_workers_are_replaced_a_gang_at_a_time_and_no_request_fails(release):
    release.deploy(gang={"hosts": 2}, replicas=2, coordinator={"perReplica": False})
    with release.under_load():
        events = release.deploy(worker={"annotations": {"revision": "2"}})
    gang_0_stops = min(events.index((f"shardline-worker-{host}-0", "stop")) for host in range(2))
    started = [name for name, event in events[:gang_0_stops] if event == "start"]
    assert sorted(started) == ["shardline-worker-0-1", "shardline-worker-1-1"]
    assert any((name, "ready") in events[:gang_0_stops] for name in started)
    assert not any("coordinator" in name and event == "stop" for name, event in events)

    with release.under_load():
        release.deploy(replicas=1)
        wait_until(lambda: len(release.live_pods()) == 3, "gang 1 to leave")
    (gang,) = release.ask("/status")["gangs"]
    assert sorted(rank["worker"] for rank in gang["ranks"]) == ["shardline-worker-0-0", "shardline-worker-1-0"]


@pytest.mark.full
def test_requests_wait_while_the_only_gang_is_replaced(release):
    release.deploy(cache={"size": ""})
    with release.under_load():
        assert ("shardline-worker-0-0", "stop") in release.deploy(worker={"annotations": {"revision": "2"}})


@pytest.mark.full
def test_running_workers_follow_new_flags_models_and_gang_sizes(release, models):
    save_random_checkpoint(models / "other", "llama", tokenizer=True, seed=1)
    release.deploy()
    first, worker = release.complete(), release.live_pods()["shardline-worker-0-0"]

    events = release.deploy(args=[*VALUES["args"], "--served-model-name=renamed"])
    assert not any("worker" in name for name, _ in events), "the worker should have kept its weights"
    assert release.ask("/v1/models")["data"][0]["id"] == "renamed"

    release.deploy(model="/models/other")
    assert release.complete() != first
    release.helm("rollback", "shardline", "--wait", "--timeout=4m")
    assert release.complete() == first
    release.deploy(model="/models/tiny", gang={"hosts": 2})
    assert release.complete() == first
    assert not worker.has_ended


@pytest.mark.full
def test_a_rollback_replaces_pods_that_never_became_ready(release):
    release.deploy()
    first = release.complete()
    release.helm("upgrade", "shardline", CHART, values=VALUES | {"env": [{"name": "PYTHONHOME", "value": "/none"}]})
    wait_until(lambda: [event for _, event in release.node.events].count("exit 1") == 2, "both pods to crash")
    release.helm("rollback", "shardline", "--wait", "--timeout=4m")
    assert release.complete() == first
