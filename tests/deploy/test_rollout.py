"""Helm installs and upgrades the chart, Kubernetes' own controllers replace the pods, and node.py runs them."""

import contextlib
import json
import os
import ssl
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoints import save_random_checkpoint
from tests.deploy.chart import CHART
from tests.deploy.control_plane import make_certificate
from tests.deploy.node import Node
from tests.serving import wait_until

KEYS = {"first": "key-$(HOME)-1\n", "second": "key-2"}  # A Secret made from a file ends in a newline.
VALUES = {
    "model": "/models/tiny",
    "args": ["--num-gpu-blocks-override=32", "--max-num-seqs=4"],
    "gpuResource": "",
    "secrets": {"apiKeys": [{"name": "keys", "key": key} for key in KEYS]},
    "tls": {"secret": "certificate", "workerSecret": "certificate"},
    "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
    "volumeMounts": [{"name": "models", "mountPath": "/models", "readOnly": True}],
}


class Release:
    """It is named `shardline`, so that Kubernetes' variables are SHARDLINE_PORT and the like."""

    def __init__(self, kubernetes, namespace, node, certificate):
        self._kubernetes, self._namespace, self.node = kubernetes, namespace, node
        self._trust = ssl.create_default_context(cafile=certificate)
        self._values = VALUES

    def helm(self, *args, values=None):
        return self._kubernetes.helm(self._namespace, *args, values=values)

    def deploy(self, **changes):
        """Returns the events of the rollout, having checked that no pod failed in it."""
        before = len(self.node.events)
        self._values = self._values | changes
        self.helm("upgrade", "--install", "shardline", CHART, "--wait", "--timeout=4m", values=self._values)
        events = self.node.events[before:]
        assert {event for _, event in events} <= {"start", "ready", "unready", "stop", "exit 0"}
        assert all(events.index((name, "stop")) < at for at, (name, event) in enumerate(events) if event == "exit 0")
        return events

    def live_pods(self):
        return {pod.name: pod for pod in list(self.node.pods.values()) if pod.process.returncode is None}

    def ask(self, path, body=None, key=KEYS["second"]):
        url = f"https://localhost:{self.node.ports[8000]}{path}"
        headers = {"Authorization": f"Bearer {key.strip()}", "Content-Type": "application/json"}
        request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, context=self._trust, timeout=240) as reply:
            return json.load(reply)

    def complete(self, **options):
        reply = self.ask("/v1/completions", {"prompt": "Once upon", "max_tokens": 8, "temperature": 0}, **options)
        assert reply["usage"]["completion_tokens"] == 8
        return reply["choices"][0]["text"]

    @contextlib.contextmanager
    def under_load(self):
        """Every request made meanwhile must get the same reply."""
        expected, done = self.complete(), threading.Event()

        def keep_asking():
            while not done.wait(0.2):
                assert self.complete() == expected

        with ThreadPoolExecutor() as pool:
            asking = pool.submit(keep_asking)
            try:
                yield
            finally:
                done.set()
            asking.result()


@pytest.fixture
def release(kubernetes, models, tmp_path):
    namespace = kubernetes.new_namespace()
    certificate, key = make_certificate(tmp_path, "DNS:localhost", f"DNS:shardline.{namespace}.svc")
    files = {"tls.crt": certificate.read_text(), "ca.crt": certificate.read_text(), "tls.key": key.read_text()}
    with Node(kubernetes, namespace, tmp_path, claims={"models": models}) as node:
        for name, data in {"keys": KEYS, "certificate": files}.items():
            node.call("secrets", "POST", {"metadata": {"name": name}, "stringData": data})
        yield Release(kubernetes, namespace, node, certificate)


def test_a_gang_on_two_hosts_serves_before_and_after_an_upgrade(release):
    release.deploy(gang={"hosts": 2})
    first, old = release.complete(), release.live_pods()
    assert release.complete(key=KEYS["first"]) == first
    with pytest.raises(urllib.error.HTTPError, match="401"):
        release.complete(key="wrong")
    secrets = [release.node.secret("shardline-join")["token"], KEYS["second"]]
    assert not any(secret in " ".join(pod.command) + pod.log for secret in secrets for pod in old.values())

    events = release.deploy(image={"tag": "next"})
    assert len(old) == 3 and all(pod.process.returncode == 0 for pod in old.values())
    coordinators = [event for name, event in events if "coordinator" in name]
    assert coordinators == ["stop", "exit 0", "start", "ready"], "two coordinators must never overlap"
    assert release.complete() == first
    assert "Succeeded" in release.helm("test", "shardline")

    # Liveness fails once the supervisor has stopped touching its file.
    worker = release.live_pods()["shardline-worker-0-0"]
    worker.kill()
    os.utime(worker.mounts["/tmp"] / "alive", (0, 0))
    assert not worker.passes("livenessProbe")


@pytest.mark.full
def test_workers_are_replaced_a_gang_at_a_time_and_no_request_fails(release):
    release.deploy(gang={"hosts": 2}, replicas=2)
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
    assert worker.process.poll() is None


@pytest.mark.full
def test_a_rollback_replaces_pods_that_never_became_ready(release):
    release.deploy()
    first = release.complete()
    release.helm("upgrade", "shardline", CHART, values=VALUES | {"env": [{"name": "PYTHONHOME", "value": "/none"}]})
    wait_until(lambda: [event for _, event in release.node.events].count("exit 1") == 2, "both pods to crash")
    release.helm("rollback", "shardline", "--wait", "--timeout=4m")
    assert release.complete() == first
