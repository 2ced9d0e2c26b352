"""The dashboard, the alerts and the autoscaler's query, against Compose's own server and Prometheus configuration."""

import contextlib
import json
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml

from tests.deploy.chart import EVERYTHING, ROOT, render
from tests.deploy.control_plane import free_ports, running
from tests.programs import program
from tests.serving import serve, wait_until

DEPLOY = ROOT / "deploy"
ALERTS = DEPLOY / "prometheus" / "alerts.yaml"
ALERT_TESTS = Path(__file__).with_name("alerts_test.yaml")
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
KEY = "compose-key"


@pytest.fixture(scope="module")
def prometheus(models, tmp_path_factory):
    """A function that calls the API of a Prometheus that has seen a request."""
    program("prometheus")
    folder = tmp_path_factory.mktemp("prometheus")
    compose = yaml.safe_load((DEPLOY / "compose.yaml").read_text())
    words = compose["services"]["shardline"]["command"]
    command, _, *flags = [re.sub(r"\$\{\w+:-(.*)\}", r"\1", word) for word in words]
    assert command == "serve"
    (secret,) = compose["services"]["prometheus"]["secrets"]
    (folder / secret).write_text(KEY)
    env = {compose["secrets"][secret]["environment"]: KEY}

    with serve(models / "tiny", *flags, "--num-gpu-blocks-override=32", env=env) as server:
        address = f"127.0.0.1:{server.http_url.rsplit(':', 1)[1]}"
        config = (DEPLOY / "prometheus" / "prometheus.yml").read_text()
        config = config.replace("shardline:8000", address).replace("/run/secrets", str(folder))
        (folder / "prometheus.yml").write_text(re.sub(r"interval: \d+s", "interval: 500ms", config))
        shutil.copy(ALERTS, folder)
        body = json.dumps({"prompt": "Once upon", "max_tokens": 64}).encode()
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(f"http://{address}/v1/completions", body, headers)).close()
        (port,) = free_ports(1)

        def call(path, **query):
            url = f"http://127.0.0.1:{port}/api/v1/{path}?{urllib.parse.urlencode(query)}"
            with urllib.request.urlopen(url, timeout=30) as reply:
                return json.load(reply)["data"]

        def has_rates():
            with contextlib.suppress(OSError):
                return call("query", query="rate(shardline_ready[1m])")["result"]

        with running(folder, "prometheus", f"--web.listen-address=127.0.0.1:{port}"):
            wait_until(has_rates, "two scrapes", 90)
            yield call


def test_every_panel_and_variable_gets_data(prometheus):
    text = (DEPLOY / "grafana" / "dashboard.json").read_text()
    for variable, value in {"$namespace": "compose", "$service": "shardline", "$__rate_interval": "1m"}.items():
        text = text.replace(variable, value)
    dashboard = json.loads(text)
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(queries) >= len(dashboard["panels"]) > 0
    assert [query for query in queries if not prometheus("query", query=query)["result"]] == []
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        assert prometheus(f"label/{label}/values", **{"match[]": series})


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_an_alert_reads_series_that_exist(prometheus, rule):
    selectors = re.findall(r"\b(?:shardline_\w+|up)\b(?:\{[^}]*\})?", rule["expr"])
    assert selectors
    assert [selector for selector in selectors if not prometheus("query", query=selector)["result"]] == []


def test_prometheus_loads_the_alerts_and_none_holds_for_a_healthy_server(prometheus):
    (group,) = prometheus("rules")["groups"]
    assert [rule["name"] for rule in group["rules"]] == [rule["alert"] for rule in RULES]
    assert [rule["alert"] for rule in RULES if prometheus("query", query=rule["expr"])["result"]] == []


def test_the_autoscalers_query_gives_one_number(prometheus):
    scaler = render("--namespace", "compose", release="shardline", **EVERYTHING)["ScaledObject", "shardline-worker-0"]
    (sample,) = prometheus("query", query=scaler["spec"]["triggers"][0]["metadata"]["query"])["result"]
    assert sample["value"][1] == "0"


def test_every_alert_fires_when_it_should():
    assert [rule["alert"] for rule in RULES if f'alertname="{rule["alert"]}"' not in ALERT_TESTS.read_text()] == []
    for args in (["check", "rules", ALERTS], ["test", "rules", ALERT_TESTS]):
        done = subprocess.run([program("promtool"), *args], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
