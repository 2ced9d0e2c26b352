"""What Helm alone can show: lint, refusals, and the text that reaches the containers."""

import shutil

import pytest
import yaml

from shardline.cli.command_line import parse_command
from shardline.cli.serve import coordinator
from shardline.contracts.rpc import MAX_REQUEST_BYTES
from shardline.models.host_cache import REQUEST_VARIABLE
from tests.deploy.chart import CHART, EVERYTHING, EXAMPLES, ROOT, SHARED, expand, helm, pod_spec, render

SCALED = {"serviceMonitor": {"enabled": True}, "autoscaling": {"enabled": True, "prometheusUrl": "http://p"}}


def refusal(**values):
    done = helm("template", "llm", CHART, values={"model": "a/b"} | values)
    assert done.returncode == 1, f"{values} was accepted"
    return done.stderr


def coordinator_workload(objects):
    return objects.get(("Deployment", "llm-coordinator")) or objects["StatefulSet", "llm-worker-0"]


def coordinator_settings(objects):
    args = pod_spec(coordinator_workload(objects))["containers"][-1]["args"]
    return parse_command(coordinator, [expand(arg, {"HOME": "/tmp", "POD_IP": "10.0.0.7"}) for arg in args])["settings"]


def selects(selector, workload):
    return selector.items() <= workload["spec"]["template"]["metadata"]["labels"].items()


@pytest.mark.parametrize("example", [CHART / "values.yaml", *EXAMPLES], ids=lambda path: path.stem)
def test_lint_passes(example):
    done = helm("lint", "--strict", CHART, "--values", example)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_has_valid_flags_and_a_gpu_for_each_rank(example):
    objects = render("--values", example)
    settings = coordinator_settings(objects)
    workers = [pod_spec(item)["containers"][0] for (kind, _), item in objects.items() if kind == "StatefulSet"]
    gpus = sum(worker["resources"].get("limits", {}).get("nvidia.com/gpu", 0) for worker in workers)
    assert (settings.device, gpus) == (("cpu", 0) if example.stem == "cpu" else ("cuda", settings.gang_size))


@pytest.mark.parametrize(("stages", "sizes"), [(1, (8, 1)), (2, (4, 2)), (4, (2, 4))])
def test_the_stages_share_the_gangs_ranks(stages, sizes):
    settings = coordinator_settings(render(model="m", gang={"hosts": 2, "ranksPerHost": 4, "stages": stages}))
    assert (settings.tensor_parallel_size, settings.pipeline_parallel_size) == sizes


def test_adapters_reach_the_coordinator():
    modules = {"sql": "org/sql-lora", "$(HOME)": "/cache/my adapter"}
    settings = coordinator_settings(render(model="a/b", lora={"modules": modules, "allowRuntimeUpdating": True}))
    assert settings.adapter_sources == modules and settings.enable_lora and settings.allow_runtime_lora_updating
    assert "a=b" in refusal(lora={"modules": {"a=b": "c"}})


def test_a_typo_is_refused_at_every_level():
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    sections = [name for name, value in defaults.items() if isinstance(value, dict)]
    message = refusal(replicsa=1, **{name: {f"{name}Typo": 1} for name in sections})
    assert [name for name in ["replicsa", *(f"{name}Typo" for name in sections)] if name not in message] == []


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"model": ""}, "Set model"),
        ({"model": "--help"}, "/model"),
        ({"model": "/cache/model"}, "cache.existingClaim"),
        ({"args": ["--revision", 1234567]}, "want string"),
        ({"args": ["--max-model-len 32K"]}, "is one argument"),
        ({"args": ["-tp", "2"]}, "gang.ranksPerHost"),
        ({"args": ["-pp", "2"]}, "gang.stages"),
        ({"args": ["--pipeline_parallel_size=1"], "gang": {"hosts": 2, "stages": 2}}, "gang.stages"),
        ({"gang": {"ranksPerHost": 8, "stages": 3}}, "must divide the gang's 8 ranks"),
        ({"args": ["--api-key=hunter2"]}, "secrets.apiKeys"),
        ({"args": ["--api-key hunter2"]}, "secrets.apiKeys"),
        ({"args": ["--api_key=hunter2"]}, "secrets.apiKeys"),
        ({"args": ["--hf-token", "hunter2"]}, "secrets.hubToken"),
        ({"args": ["--tensor-parallel", "2"]}, "gang.ranksPerHost"),
        ({"args": ["--shutdown_timeout=5"]}, "drainSeconds"),
        ({"args": ["--config=/cache/serve.yaml"]}, "an item of args"),
        ({"args": ["--speculative_config.method mtp"]}, "is one argument"),
        ({"env": [{"name": "HF_TOKEN", "value": "hunter2"}]}, "secrets.hubToken"),
        ({"image": {"tag": 1.1}}, "want string"),
        ({"cache": {"size": "100GB"}}, "/cache/size"),
        ({"cache": {"existingClaim": "a", "storageClass": "b"}}, "no effect"),
        ({"secrets": {"hubToken": {"name": "hub"}}}, "key"),
        ({"secrets": {"apiKeys": ["sk-abc"]}}, "want object"),
        ({"worker": {"resources": {"limit": {}}}}, "'limit'"),
        ({"worker": {"resources": {"limits": {"memroy": "1Gi"}}}}, "memroy"),
        ({"worker": {"resources": {"limits": {"nvidia.com/gpu": 8}}}}, "gang.ranksPerHost"),
        ({"worker": {"labels": {"shardline/host": "1"}}}, "Remove shardline/host from worker.labels"),
        ({"worker": {"perReplica": True}}, "perReplica"),
        ({"worker": {"securityContext": {"capabilites": {}}}}, "capabilites"),
        ({"serviceAccount": {"annotations": {"a": "b"}}}, "serviceAccount.create"),
        ({"secrets": {"apiKeyFile": {"name": "a", "key": "b"}}}, "secrets.apiKeys"),
        ({"args": ["--drain-delay=5"]}, "drainDelaySeconds"),
        ({"tls": {"serverName": "a"}}, "tls.secret"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
        ({"autoscaling": {"enabled": True}}, "serviceMonitor.enabled"),
        (SCALED | {"replicas": 0}, "from 1 to"),
        (SCALED | {"replicas": 5}, "from 1 to"),
        (SCALED | {"gang": {"hosts": 2}, "autoscaling": SCALED["autoscaling"] | {"maxReplicas": 10}}, "at most 9"),
    ],
)
def test_wrong_values_are_refused_with_the_fix(values, expected):
    message = refusal(**values)
    assert expected in message
    assert "hunter2" not in message


def test_arguments_arrive_as_they_were_written():
    template = "{{ m['a'] }} \"$(HOME)\" $$ $5 \\n <b>&amp; é 😀\n\t# not: a comment"
    args = ["--chat-template", template, "--revision=1e6", "--served-model-name", "no", "--max-model-len=1000000"]
    settings = coordinator_settings(render(model="/my models/$(HOME): #1", args=args, drainSeconds=1_000_000))
    assert (settings.model, settings.chat_template) == ("/my models/$(HOME): #1", template)
    assert (settings.revision, settings.served_model_name) == ("1e6", ["no"])
    assert (settings.max_model_len, settings.drain_timeout) == (1_000_000, 1_000_000)


def test_the_number_of_fronts_is_a_value():
    assert coordinator_settings(render(model="a/b", apiServerCount=3)).api_server_count == 3
    assert "apiServerCount" in refusal(apiServerCount=0)


def test_traces_and_public_metrics_are_values_and_off_by_default():
    on = coordinator_settings(render(model="a/b", publicMetrics=True, otlpTracesEndpoint="grpc://collector:4317"))
    off = coordinator_settings(render(model="a/b"))
    assert (on.public_metrics, on.otlp_traces_endpoint) == (True, "grpc://collector:4317")
    assert (off.public_metrics, off.otlp_traces_endpoint) == (False, None)


@pytest.mark.parametrize("replicas", [1, 2])
def test_kv_events_name_the_pod_and_reach_only_their_subscribers(replicas):
    pickers = [{"podSelector": {"matchLabels": {"app": "picker"}}}]
    objects = render(model="a/$(HOME)", replicas=replicas, kvEvents={"enabled": True, "subscribers": pickers})
    events = coordinator_settings(objects).kv_events
    assert (events.topic, events.publish_keyed_tokens) == ("kv@10.0.0.7:8000@a/$(HOME)", False)
    assert "POD_IP" in [each["name"] for each in pod_spec(coordinator_workload(objects))["containers"][-1]["env"]]
    ports = [{"port": int(each.rpartition(":")[2])} for each in (events.endpoint, events.replay_endpoint)]
    assert {"ports": ports, "from": pickers} in objects["NetworkPolicy", "llm-coordinator"]["spec"]["ingress"]
    assert "kvEvents.subscribers" in refusal(kvEvents={"enabled": True})
    assert coordinator_settings(render(model="a/b")).kv_events is None


def test_workers_are_told_their_memory_request():
    (worker,) = pod_spec(render(model="m")["StatefulSet", "llm-worker-0"])["containers"]
    (source,) = (each["valueFrom"] for each in worker["env"] if each["name"] == REQUEST_VARIABLE)
    assert source["resourceFieldRef"] == {
        "containerName": worker["name"],
        "resource": "requests.memory",
        "divisor": "1",
    }


def test_an_empty_key_secret_differs_from_no_keys():
    objects = render(model="a/b", secrets={"apiKeys": [{"name": "keys", "key": "first"}]})
    variable = pod_spec(objects["Deployment", "llm-coordinator"])["containers"][0]["env"][-1]
    assert variable["name"] == "SHARDLINE_API_KEY" and expand(variable["value"], {"API_KEY_0": ""}).isspace()


def test_similar_long_release_names_do_not_collide():
    first, second = (render(release="a" * 52 + end, **EVERYTHING) for end in "12")
    assert first.keys() & second == {("ConfigMap", "x")}


@pytest.mark.parametrize(("fewer", "per_replica"), [(2, None), (1, True), (1, False)])
def test_scaling_restarts_no_pod(fewer, per_replica):
    before, after = (render(model="a/b", replicas=n, coordinator={"perReplica": per_replica}) for n in (fewer, 3))
    assert before.keys() == after.keys()
    for key in [key for key in before if key[0] in ("Deployment", "StatefulSet")]:
        assert before[key]["spec"]["template"] == after[key]["spec"]["template"]
    assert after["StatefulSet", "llm-worker-0"]["spec"]["replicas"] == 3


def test_pods_outlast_their_drain_and_load():
    objects = render(model="a/b", drainSeconds=500, startupSeconds=9999)
    coordinator, worker = objects["Deployment", "llm-coordinator"], objects["StatefulSet", "llm-worker-0"]
    assert all(pod_spec(workload)["terminationGracePeriodSeconds"] > 500 for workload in (coordinator, worker))
    probe = pod_spec(coordinator)["containers"][0]["startupProbe"]
    assert 9999 <= probe["periodSeconds"] * probe["failureThreshold"] < coordinator["spec"]["progressDeadlineSeconds"]


@pytest.mark.parametrize("values", [SHARED, EVERYTHING])
def test_only_workers_reach_the_private_ports(values):
    objects = render(**values)
    coordinator, worker = coordinator_workload(objects), objects["StatefulSet", "llm-worker-2"]
    stranger = render(release="other", **EVERYTHING)["StatefulSet", "other-worker-0"]
    policies = [item["spec"] for (kind, _), item in objects.items() if kind == "NetworkPolicy"]

    def reaches(source, target, port):
        applying = [policy for policy in policies if selects(policy["podSelector"]["matchLabels"], target)]
        assert applying
        return any(
            ("ports" not in rule or {"port": port} in rule["ports"])
            and (
                "from" not in rule or any(selects(peer["podSelector"]["matchLabels"], source) for peer in rule["from"])
            )
            for policy in applying
            for rule in policy["ingress"]
        )

    ports = [(coordinator, 8000), (coordinator, 50051), (coordinator, 50052), (worker, 41234)]
    assert [reaches(worker, *port) for port in ports] == [True, True, True, True]
    assert [reaches(stranger, *port) for port in ports] == [True, True, False, False]
    assert [port["port"] for port in objects["Service", "llm"]["spec"]["ports"]] == [8000, 50051]


def test_services_lead_to_a_shared_coordinator_even_before_it_is_ready():
    objects = render(**SHARED)
    coordinator = objects["Deployment", "llm-coordinator"]
    ports = {port["name"]: port["containerPort"] for port in pod_spec(coordinator)["containers"][0]["ports"]}
    for name in ("llm", "llm-join"):
        service = objects["Service", name]["spec"]
        assert service["publishNotReadyAddresses"]
        assert selects(service["selector"], coordinator)
        assert not selects(service["selector"], objects["StatefulSet", "llm-worker-0"])
        assert all(ports[port["targetPort"]] == port["port"] for port in service["ports"])
    wanted = objects["ServiceMonitor", "llm"]["spec"]["selector"]["matchLabels"].items()
    scraped = [
        key for key, item in objects.items() if key[0] == "Service" and wanted <= item["metadata"]["labels"].items()
    ]
    assert scraped == [("Service", "llm")]


def test_each_replica_has_a_coordinator_that_its_other_hosts_find():
    objects = render(**EVERYTHING)
    first, second = (objects["StatefulSet", f"llm-worker-{host}"] for host in range(2))
    assert [len(pod_spec(each)["containers"]) for each in (first, second)] == [2, 1]
    public, headless = (objects["Service", name]["spec"] for name in ("llm", first["spec"]["serviceName"]))
    assert all(
        selects(each["selector"], first) and not selects(each["selector"], second) for each in (public, headless)
    )
    assert "publishNotReadyAddresses" not in public
    assert headless["publishNotReadyAddresses"] and headless["clusterIP"] == "None"
    address = expand(pod_spec(second)["containers"][0]["args"][0], {"POD_INDEX": "7"})
    assert address == f"--coordinator={first['metadata']['name']}-7.{first['spec']['serviceName']}:50052"
    settings = coordinator_settings(objects)
    assert pod_spec(second)["terminationGracePeriodSeconds"] > settings.drain_delay + settings.drain_timeout > 600
    assert (settings.peers, settings.mtls_server_name) == ([f"{first['spec']['serviceName']}:50052"], "llm-join")


def test_pod_settings_reach_their_pods():
    objects = render(**EVERYTHING)
    first, second = (objects["StatefulSet", f"llm-worker-{host}"] for host in range(2))
    for metadata in (first["metadata"], first["spec"]["template"]["metadata"]):
        assert {"team": "b", "identity": "true"}.items() <= metadata["labels"].items()
    assert "identity" not in second["spec"]["template"]["metadata"]["labels"]
    pod = pod_spec(first)
    assert (pod["schedulerName"], [each["name"] for each in pod["initContainers"]]) == ("volcano", ["fetch"])
    assert objects["ServiceAccount", pod["serviceAccountName"]]["metadata"]["annotations"] == {"role": "reader"}
    assert pod["topologySpreadConstraints"][0]["labelSelector"] == first["spec"]["selector"]
    assert [each["securityContext"]["readOnlyRootFilesystem"] for each in pod["containers"]] == [True, False]
    assert objects["ConfigMap", "x"]["data"] == {"a": "{{ b }}"}
    assert pod_spec(render(**SHARED)["Deployment", "llm-coordinator"])["schedulerName"] == "other"

    pod = pod_spec(render("--values", ROOT / "helm" / "examples" / "rdma.yaml")["StatefulSet", "llm-worker-1"])
    assert (pod["hostNetwork"], pod["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
    assert pod["containers"][0]["securityContext"]["capabilities"] == {"add": ["IPC_LOCK"], "drop": ["ALL"]}


def test_the_ingress_takes_the_largest_body_unless_told_otherwise():
    prefix = "nginx.ingress.kubernetes.io/proxy-"
    ingress = {"enabled": True, "host": "a", "annotations": {f"{prefix}read-timeout": "5"}}
    annotations = render(model="a/b", ingress=ingress)["Ingress", "llm"]["metadata"]["annotations"]
    assert annotations[f"{prefix}body-size"] == f"{MAX_REQUEST_BYTES // 2**20}m"
    assert annotations[f"{prefix}read-timeout"] == "5"


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_first_releases_values_render_also_in_place_of_the_defaults(tmp_path, replicas):
    """`helm upgrade --reuse-values` keeps the old chart's defaults, and so lacks every newer value."""
    stored = ROOT / "tests" / "stored" / "helm" / "values-0.1.0.yaml"
    shutil.copy(stored, shutil.copytree(CHART, tmp_path / "chart") / "values.yaml")
    values = {"model": "a/b", "replicas": replicas, "secrets": {"joinToken": {"name": "a", "key": "b"}}}
    given, reused = (helm("template", "llm", each, "-f", stored, values=values) for each in (CHART, tmp_path / "chart"))
    assert given.returncode == 0 and "--drain-timeout=30" in given.stdout, given.stderr
    assert reused.stdout == given.stdout, reused.stderr


def test_autoscaling_makes_every_host_follow_the_first():
    objects = render(**EVERYTHING)
    sets = [objects["StatefulSet", f"llm-worker-{host}"] for host in range(3)]
    scalers = [objects["ScaledObject", f"llm-worker-{host}"]["spec"] for host in range(3)]
    assert [scaler["scaleTargetRef"]["name"] for scaler in scalers] == [item["metadata"]["name"] for item in sets]
    assert not any("replicas" in item["spec"] for item in sets), "an upgrade would undo the autoscaler's count"
    for scaler in scalers[1:]:
        counted = dict(pair.split("=") for pair in scaler["triggers"][0]["metadata"]["podSelector"].split(","))
        assert [selects(counted, item) for item in sets] == [True, False, False]


def test_the_chart_has_the_packages_version():
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert f'\nversion = "{version}"\n' in (ROOT / "pyproject.toml").read_text()
