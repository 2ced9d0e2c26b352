"""Running Helm on the chart."""

import json
import re
import subprocess
from pathlib import Path

import yaml

from tests.programs import program

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm" / "shardline"
EXAMPLES = sorted((ROOT / "helm" / "examples").glob("*.yaml"))
# Turns on every part of the chart.
EVERYTHING = {
    "model": "/cache/model",
    "args": ["--log-format", "json"],
    "image": {"repository": "registry.example.com:5000/shardline", "tag": "1.10", "pullSecrets": ["123"]},
    "replicas": 2,
    "gang": {"hosts": 3, "ranksPerHost": 4},
    "secrets": {
        "apiKeys": [{"name": "keys", "key": "first"}, {"name": "keys", "key": "second"}],
        "apiKeyFile": {"name": "keys", "key": "tenants"},
        "hubToken": {"name": "hub", "key": "token"},
        "joinToken": {"name": "join", "key": "token"},
    },
    "tls": {"secret": "public", "serverName": "llm.example.com", "workerSecret": "private"},
    "cache": {"existingClaim": "true"},
    "coordinator": {
        "annotations": {"a": "1"},
        "labels": {"team": "a", "identity": "true"},
        "nodeSelector": {"pool": "cpu"},
        "priorityClassName": "",
        "schedulerName": "other",
        "securityContext": {"readOnlyRootFilesystem": False},
    },
    "serviceAccount": {"create": True, "annotations": {"role": "reader"}},
    "extraObjects": [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "x"}, "data": {"a": "{{ b }}"}}],
    "worker": {
        "resources": {"limits": {"memory": 64_000_000_000}},
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "runtimeClassName": "nvidia",
        "labels": {"team": "b"},
        "schedulerName": "volcano",
        "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}],
        "initContainers": [
            {
                "name": "fetch",
                "image": "fetch",
                "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            }
        ],
    },
    "env": [{"name": "HF_HOME", "value": "/data"}, {"name": "NCCL_DEBUG", "value": "INFO"}],
    "volumes": [{"name": "data", "emptyDir": {}}],
    "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    "service": {"type": "LoadBalancer", "annotations": {"internal": "true"}},
    "ingress": {"enabled": True, "host": "*.example.com", "className": "nginx", "tlsSecret": "edge"},
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "autoscaling": {"enabled": True, "prometheusUrl": "http://prometheus:9090"},
}
SHARED = EVERYTHING | {"coordinator": EVERYTHING["coordinator"] | {"perReplica": False}}  # With one coordinator.


def helm(*args, values=None):
    extra = [] if values is None else ["--values", "-"]
    command = [program("helm"), *map(str, args), *extra]
    return subprocess.run(command, input=json.dumps(values, ensure_ascii=False), capture_output=True, text=True)


def render(*args, release="llm", **values):
    """The objects, by kind and name."""
    done = helm("template", release, CHART, *args, values=values)
    assert done.returncode == 0, done.stderr
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(done.stdout) if item}


def pod_spec(workload):
    return workload["spec"]["template"]["spec"]


def expand(text, variables):
    """What Kubernetes does to a container's command, arguments and variables."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]), text)
