"""A real API server judges the manifests."""

import pytest
import yaml

from tests.deploy.chart import CHART, EVERYTHING, EXAMPLES, ROOT, SHARED, render

# Their definitions belong to other projects, and are not installed.
CUSTOM_KINDS = ("PodGroup", "ScaledObject", "ServiceMonitor")


@pytest.fixture(scope="module")
def namespace(kubernetes):
    return kubernetes.new_namespace()


def dry_run(kubernetes, objects):
    built_in = [item for item in objects if item["kind"] not in CUSTOM_KINDS]
    accounts = [item for item in built_in if item["kind"] == "ServiceAccount"]
    if accounts:  # A pod is refused unless its account exists.
        assert kubernetes.kubectl("apply", "-f-", objects=accounts).returncode == 0
    built_in = [item for item in built_in if item not in accounts]
    return kubernetes.kubectl("create", "--dry-run=server", "--warnings-as-errors", "-f-", objects=built_in)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_accepted(kubernetes, namespace, example):
    if example.stem == "rdma":  # As it says, it needs more than the `restricted` standard allows.
        assert (
            "hostNetwork" in dry_run(kubernetes, render("--values", example, "--namespace", namespace).values()).stderr
        )
        namespace = kubernetes.new_namespace("privileged")
    done = dry_run(kubernetes, render("--values", example, "--namespace", namespace).values())
    assert done.returncode == 0, done.stderr
    assert "statefulset.apps/llm-worker-0 created" in done.stdout


@pytest.mark.parametrize(
    ("release", "values"),
    [("no", SHARED), ("a" * 53, SHARED), *((name, EVERYTHING) for name in ("no", "8", "qwen2.5", "a" * 40, "a" * 53))],
)
def test_every_option_is_accepted_under_any_release_name(kubernetes, namespace, release, values):
    objects = render("--namespace", namespace, release=release, **values)
    done = dry_run(kubernetes, objects.values())
    assert done.returncode == 0, done.stderr
    # A longer one is accepted, but then its pods are not.
    assert all(len(name) <= 52 for kind, name in objects if kind == "StatefulSet")


def test_a_misspelt_field_would_be_noticed(kubernetes, namespace):
    objects = render("--namespace", namespace, model="a/b")
    objects["StatefulSet", "llm-worker-0"]["spec"]["template"]["spec"]["containers"][0]["livenesProbe"] = {}
    assert "livenesProbe" in dry_run(kubernetes, objects.values()).stderr


def test_the_ray_jobs_pods_are_accepted(kubernetes):
    cluster = yaml.safe_load((ROOT / "deploy" / "rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    templates = [
        {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"generateName": "ray-"}, "template": group["template"]}
        for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])
    ]
    done = dry_run(kubernetes, templates)
    assert done.returncode == 0, done.stderr


def test_a_release_can_change_between_one_coordinator_and_several(kubernetes, namespace):
    """Kubernetes refuses a change to a StatefulSet's selector, Service or claims, and to a Service's address."""
    for replicas in (1, 2, 1):
        values = {"model": "a/b", "replicas": replicas}
        kubernetes.helm(namespace, "upgrade", "--install", "both", CHART, values=values)
        assert bool(kubernetes.has(f"/api/v1/namespaces/{namespace}/services/both-join")) == (replicas == 1)


def test_the_join_token_is_made_once_for_each_release(kubernetes, namespace):
    def install(release, **values):
        kubernetes.helm(namespace, "upgrade", "--install", release, CHART, values={"model": "a/b"} | values)
        return kubernetes.call(f"/api/v1/namespaces/{namespace}/secrets/{release}-join")["data"]["token"]

    assert install("one") == install("one", gang={"hosts": 2}, image={"tag": "next"}) != install("two")
