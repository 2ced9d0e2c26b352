"""Stands in for a kubelet: runs one namespace's pods as local processes, probes them, and reports to the API server.

Commands, variables and probes are the pod's own, with three translations: a mount path becomes a folder, a container
port becomes a free one, and a Service's name becomes localhost. Images, users and limits are ignored.
"""

import base64
import contextlib
import os
import re
import signal
import ssl
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

from tests.deploy.chart import expand
from tests.deploy.control_plane import free_ports

_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
_TRUST_ANY = ssl._create_unverified_context()  # As the kubelet's probes do.


class Node:
    def __init__(self, kubernetes, namespace, folder, claims):
        self._kubernetes, self._base = kubernetes, f"/api/v1/namespaces/{namespace}"
        self.folder, self._claims = folder, claims
        self.ports = dict(zip((8000, 50051, 50052), free_ports(3), strict=True))
        self.pods = {}  # By uid, past ones included.
        self.events = []  # (pod name, "start" | "ready" | "unready" | "stop" | "exit STATUS" | "liveness failed")
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run)
        self._failure = None

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()
        for pod in self.pods.values():
            pod.kill()
            print(f"--- {pod.name}\n{pod.log}")  # pytest shows these if the test failed.
        print(*self.events, sep="\n")
        if self._failure:
            raise self._failure

    def call(self, path, *args):
        return self._kubernetes.call(f"{self._base}/{path}", *args)

    def secret(self, name):
        return {key: base64.b64decode(value).decode() for key, value in self.call(f"secrets/{name}")["data"].items()}

    def volume_folder(self, volume, pod_folder):
        claim = volume.get("persistentVolumeClaim", {}).get("claimName")
        folder = self._claims.get(claim, self.folder / claim) if claim else pod_folder / volume["name"]
        folder.mkdir(exist_ok=True)
        if "secret" in volume:
            for key, text in self.secret(volume["secret"]["secretName"]).items():
                (folder / key).write_text(text)
        return folder

    def _run(self):
        try:
            while not self._stopping.wait(0.25):
                for manifest in self.call("pods")["items"]:
                    uid = manifest["metadata"]["uid"]
                    if uid not in self.pods:
                        self.pods[uid] = Pod(self, manifest)
                    self.pods[uid].tend(deleted="deletionTimestamp" in manifest["metadata"])
        except Exception as error:
            self._failure = error


class Pod:
    def __init__(self, node, manifest):
        self._node, self._spec = node, manifest["spec"]
        self.name = manifest["metadata"]["name"]
        (self._container,) = self._spec["containers"]
        self._started = self.ready = self._ended = False
        self._kill_at = None
        node.call(f"pods/{self.name}/binding", "POST", {"metadata": {"name": self.name}, "target": {"name": "local"}})

        self._folder = node.folder / manifest["metadata"]["uid"]
        self._folder.mkdir()
        volumes = {volume["name"]: node.volume_folder(volume, self._folder) for volume in self._spec.get("volumes", ())}
        self.mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in self._container.get("volumeMounts", ())}
        self._services = node.call("services")["items"]
        self._env = {"PATH": _PATH} | self._injected_variables()
        for variable in self._container["env"]:
            self._env[variable["name"]] = self._value(variable, manifest["metadata"])
        words = self._container["command"] + self._container.get("args", [])
        self.command = [self._translate(word) for word in words]
        with (self._folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                self.command, env=self._env, cwd=self._folder, stdout=log, stderr=log, start_new_session=True
            )
        self._note("start")
        self._report("Running")

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def tend(self, deleted):
        if deleted and self._kill_at is None:
            self._note("stop")
            self._kill_at = time.monotonic() + self._spec["terminationGracePeriodSeconds"]
            self.process.terminate()
        if deleted and time.monotonic() > self._kill_at:
            self.kill()
        if self.process.poll() is None:
            if not deleted:
                self._run_probes()
            return
        if not self._ended:
            self.kill()
            self._ended, self.ready = True, False
            self._note(f"exit {self.process.returncode}")
            if self._spec["restartPolicy"] == "Never":
                self._report("Failed" if self.process.returncode else "Succeeded")
            else:
                self._report("Running")  # As in a crash loop. Nothing is restarted, so that no crash goes unseen.
        if deleted:
            self._node.call(f"pods/{self.name}?gracePeriodSeconds=0", "DELETE")

    def kill(self):
        """Ends the whole container."""
        if not self._ended:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def passes(self, kind):
        probe = self._container.get(kind)
        if probe is None:
            return True
        if "exec" in probe:
            command = [self._translate(word) for word in probe["exec"]["command"]]
            return subprocess.run(command, env=self._env, capture_output=True).returncode == 0
        get = probe["httpGet"]
        (port,) = [port["containerPort"] for port in self._container["ports"] if port["name"] == get["port"]]
        url = f"{get['scheme'].lower()}://127.0.0.1:{self._node.ports[port]}{get['path']}"
        try:
            urllib.request.urlopen(url, context=_TRUST_ANY, timeout=60).close()
        except OSError:
            return False
        return True

    def _run_probes(self):
        self._started = self._started or self.passes("startupProbe")
        if not self._started:
            return
        if not self.passes("livenessProbe"):
            self._note("liveness failed")
        if self.passes("readinessProbe") != self.ready:
            self.ready = not self.ready
            self._note("ready" if self.ready else "unready")
            self._report("Running")

    def _injected_variables(self):
        """Those of every Service, as if enableServiceLinks were on."""
        variables = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
        for service in self._services:
            prefix = service["metadata"]["name"].upper().replace("-", "_")
            first = service["spec"]["ports"][0]["port"]
            variables |= {f"{prefix}_SERVICE_HOST": "127.0.0.1", f"{prefix}_SERVICE_PORT": str(first)}
            variables[f"{prefix}_PORT"] = f"tcp://127.0.0.1:{first}"
            for port in service["spec"]["ports"]:
                variables[f"{prefix}_SERVICE_PORT_{port['name'].upper()}"] = str(port["port"])
                variables[f"{prefix}_PORT_{port['port']}_TCP"] = f"tcp://127.0.0.1:{port['port']}"
        return variables

    def _value(self, variable, metadata):
        if "value" in variable:
            return self._translate(variable["value"])
        if entry := variable["valueFrom"].get("secretKeyRef"):
            return self._node.secret(entry["name"])[entry["key"]]
        fields = {f"metadata.labels['{name}']": value for name, value in metadata["labels"].items()}
        fields |= {"metadata.name": self.name, "status.podIP": "127.0.0.1"}
        return fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]

    def _translate(self, text):
        for service in self._services:
            for port in service["spec"]["ports"]:
                text = text.replace(f"{service['metadata']['name']}:{port['port']}", f"localhost:{port['port']}")
        text = re.sub(r"(?<=[=:])\d+$", lambda match: str(self._node.ports.get(int(match[0]), match[0])), text)
        if self.mounts:
            mounted = rf"(?<![^= ])({'|'.join(self.mounts)})(?=/|$)"
            text = re.sub(mounted, lambda match: str(self.mounts[match[0]]), text)
        return expand(text, self._env)

    def _report(self, phase):
        condition = {"type": "Ready", "status": str(self.ready), "lastTransitionTime": "2020-01-01T00:00:00Z"}
        self._node.call(f"pods/{self.name}/status", "PATCH", {"status": {"phase": phase, "conditions": [condition]}})

    def _note(self, event):
        self._node.events.append((self.name, event))
