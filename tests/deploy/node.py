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

_INHERITED = {name: os.environ[name] for name in ("PYTHONPATH", "OMP_NUM_THREADS") if name in os.environ}
_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
_INDEX = "apps.kubernetes.io/pod-index"
_TRUST_ANY = ssl._create_unverified_context()  # As the kubelet's probes do.


class Node:
    def __init__(self, kubernetes, namespace, folder, claims):
        self._kubernetes, self._base = kubernetes, f"/api/v1/namespaces/{namespace}"
        self.folder, self._claims = folder, claims
        free = iter(free_ports(6))
        self.ports = [{port: next(free) for port in (8000, 50051, 50052)} for _ in range(2)]  # For each replica.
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

    def change_secret(self, name, data):
        self.call(f"secrets/{name}", "PATCH", {"stringData": data})
        for pod in list(self.pods.values()):
            pod.update_volumes()

    def endpoints(self, service):
        """The pods that a Service leads to."""
        spec = self.call(f"services/{service}")["spec"]
        return [
            pod
            for pod in list(self.pods.values())
            if spec["selector"].items() <= pod.metadata["labels"].items() and not pod.has_ended
            if spec.get("publishNotReadyAddresses") or (pod.ready and not pod.is_deleted)
        ]

    def volume_folder(self, volume, pod_folder):
        claim = volume.get("persistentVolumeClaim", {}).get("claimName")
        folder = self._claims.get(claim, self.folder / claim) if claim else pod_folder / volume["name"]
        folder.mkdir(exist_ok=True)
        if "secret" in volume:
            data = self.secret(volume["secret"]["secretName"])
            for item in volume["secret"].get("items") or [{"key": key, "path": key} for key in data]:
                (draft := folder / "draft").write_text(data[item["key"]])
                draft.replace(folder / item["path"])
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
        self.node, self.spec, self.metadata = node, manifest["spec"], manifest["metadata"]
        self.name, self.services = self.metadata["name"], node.call("services")["items"]
        self.ready = self.is_deleted = self.has_ended = False
        node.call(f"pods/{self.name}/binding", "POST", {"metadata": {"name": self.name}, "target": {"name": "local"}})

        is_per_replica = any(service["spec"]["clusterIP"] == "None" for service in self.services)
        self.ports = node.ports[int(self.metadata["labels"].get(_INDEX, 0)) if is_per_replica else 0]
        self.folder = node.folder / self.metadata["uid"]
        self.folder.mkdir()
        self.volumes = {}
        self.update_volumes()
        self.containers = {each["name"]: Container(self, each) for each in self.spec["containers"]}
        self.note("start")
        self._report("Running")

    @property
    def log(self):
        return "".join(container.log for container in self.containers.values())

    def update_volumes(self):
        self.volumes = {
            each["name"]: self.node.volume_folder(each, self.folder) for each in self.spec.get("volumes", ())
        }

    def tend(self, deleted):
        containers = self.containers.values()
        if deleted and not self.is_deleted:
            self.note("stop")
            self.is_deleted, self._kill_at = True, time.monotonic() + self.spec["terminationGracePeriodSeconds"]
            for container in containers:
                container.process.terminate()
        if deleted and time.monotonic() > self._kill_at:
            self.kill()
        for container in containers:
            container.tend(probed=not deleted)
        if all(container.has_ended for container in containers):
            if not self.has_ended:
                self.has_ended, self.ready = True, False
                ending = "Failed" if any(container.process.returncode for container in containers) else "Succeeded"
                self._report(ending if self.spec["restartPolicy"] == "Never" else "Running")
            if deleted:
                self.node.call(f"pods/{self.name}?gracePeriodSeconds=0", "DELETE")
        elif not deleted and all(container.ready for container in containers) != self.ready:
            self.ready = not self.ready
            self.note("ready" if self.ready else "unready")
            self._report("Running")

    def restart(self, name):
        """A test has to ask for this, so that no crash goes unseen."""
        self.containers[name] = Container(self, self.containers[name].spec)

    def kill(self):
        for container in self.containers.values():
            container.kill()

    def note(self, event):
        self.node.events.append((self.name, event))

    def _report(self, phase):
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        condition = {"type": "Ready", "status": str(self.ready), "lastTransitionTime": now}
        self.node.call(f"pods/{self.name}/status", "PATCH", {"status": {"phase": phase, "conditions": [condition]}})


class Container:
    def __init__(self, pod, spec):
        self._pod, self._node, self._services, self.spec = pod, pod.node, pod.services, spec
        self._started = self.ready = self.has_ended = False
        self._probed_at, self._failures = {}, 0
        self.mounts = {mount["mountPath"]: pod.volumes[mount["name"]] for mount in spec.get("volumeMounts", ())}
        self._env = {"PATH": _PATH} | _INHERITED | self._injected_variables()
        for variable in spec["env"]:
            self._env[variable["name"]] = self._value(variable, pod.metadata)
        self.command = [self._translate(word) for word in spec["command"] + spec.get("args", [])]
        self._log_file = pod.folder / f"{spec['name']}.log"
        with self._log_file.open("a") as log:
            self.process = subprocess.Popen(
                self.command, env=self._env, cwd=pod.folder, stdout=log, stderr=log, start_new_session=True
            )

    @property
    def log(self):
        return self._log_file.read_text()

    def tend(self, probed):
        if self.process.poll() is None:
            if probed:
                self._run_probes()
        elif not self.has_ended:
            self.kill()
            self.has_ended, self.ready = True, False
            self._pod.note(f"exit {self.process.returncode}")

    def kill(self):
        if not self.has_ended:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def passes(self, kind):
        probe = self.spec.get(kind)
        if probe is None:
            return True
        if "exec" in probe:
            command = [self._translate(word) for word in probe["exec"]["command"]]
            return subprocess.run(command, env=self._env, capture_output=True).returncode == 0
        get = probe["httpGet"]
        (port,) = [port["containerPort"] for port in self.spec["ports"] if port["name"] == get["port"]]
        url = f"{get['scheme'].lower()}://127.0.0.1:{self._pod.ports[port]}{get['path']}"
        try:
            urllib.request.urlopen(url, context=_TRUST_ANY, timeout=60).close()
        except OSError:
            return False
        return True

    def _run_probes(self):
        self._started = self._started or (self._is_due("startupProbe") and self.passes("startupProbe"))
        if not self._started:
            return
        if self._is_due("livenessProbe") and not self.passes("livenessProbe") and self.process.poll() is None:
            self._pod.note("liveness failed")
        if self._is_due("readinessProbe"):
            self._failures = 0 if self.passes("readinessProbe") else self._failures + 1
            self.ready = not self._failures or (
                self.ready and self._failures < self.spec["readinessProbe"]["failureThreshold"]
            )

    def _is_due(self, kind):
        now, period = time.monotonic(), self.spec.get(kind, {}).get("periodSeconds", 0)
        if is_due := kind not in self._probed_at or now >= self._probed_at[kind] + period:
            self._probed_at[kind] = now
        return is_due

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
        if "resourceFieldRef" in variable["valueFrom"]:
            return "0"
        fields = {f"metadata.labels['{name}']": value for name, value in metadata["labels"].items()}
        fields |= {"metadata.name": metadata["name"], "status.podIP": "127.0.0.1"}
        return fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]

    def _translate(self, text):
        if text.startswith("--peers="):  # A headless Service, which stands for every replica.
            return "--peers=" + ",".join(f"127.0.0.1:{ports[50052]}" for ports in self._node.ports)
        for service in self._services:
            for port in service["spec"]["ports"]:
                name = service["metadata"]["name"]
                if service["spec"]["clusterIP"] == "None":  # Only a pod of its own replica is within reach.
                    name = f"{name}-0-$(POD_INDEX).{name}"
                text = text.replace(f"{name}:{port['port']}", f"localhost:{port['port']}")
        text = re.sub(r"(?<=[=:])\d+$", lambda match: str(self._pod.ports.get(int(match[0]), match[0])), text)
        if self.mounts:
            mounted = rf"(?<![^= ])({'|'.join(self.mounts)})(?=/|$)"
            text = re.sub(mounted, lambda match: str(self.mounts[match[0]]), text)
        return expand(text, self._env)
