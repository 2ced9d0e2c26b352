"""The chart, installed by Helm and run by node.py."""

import contextlib
import json
import ssl
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from tests.deploy.chart import CHART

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
        self.certificate = certificate
        self._trust = ssl.create_default_context(cafile=certificate)
        self._values = VALUES

    def helm(self, *args, values=None):
        return self._kubernetes.helm(self._namespace, *args, values=values)

    def deploy(self, **changes):
        """Returns the events of the rollout, having checked that no pod failed in it."""
        before = len(self.node.events)
        self._values = self._values | changes
        self.helm("upgrade", "--install", "shardline", CHART, "--wait", "--timeout=10m", values=self._values)
        events = self.node.events[before:]
        assert {event for _, event in events} <= {"start", "ready", "unready", "stop", "exit 0"}
        assert all(events.index((name, "stop")) < at for at, (name, event) in enumerate(events) if event == "exit 0")
        return events

    def live_pods(self):
        return {pod.name: pod for pod in list(self.node.pods.values()) if not pod.has_ended}

    def ask(self, path, body=None, key=KEYS["second"]):
        url = f"https://localhost:{self.node.ports[0][8000]}{path}"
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
