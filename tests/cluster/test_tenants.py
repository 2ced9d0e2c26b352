"""Tenants and reloads over two fronts of a real coordinator, with a simulated worker."""

import asyncio
import json
import shutil
import socket
import ssl
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path
from random import Random

import openai
import pytest
import yaml

from shardline import AsyncClient, Client, RateLimitError
from shardline.config.settings import Settings
from shardline.coordinator.cluster.port import WorkerPort
from tests.certificates import issue
from tests.cluster.test_fronts import ENDLESS, ask, connect, fronts
from tests.serving import wait_until

A, B, NEW = (f"secret-{letter * 16}" for letter in "abc")


@pytest.fixture
def start(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    from simulated_cluster import API_KEY, simulated_cluster

    @contextmanager
    def start(*flags, step_seconds=0.005, **tenants):
        write_keys(tmp_path, **tenants)
        flags += ("--api-server-count", 2, "--log-format=json", "--api-key-file", tmp_path / "keys.yaml")
        with simulated_cluster(None, *flags, "--api-key", API_KEY, step_seconds=step_seconds) as cluster:
            yield cluster
            assert "secret-" not in cluster.log + str(cluster.metrics()) and "Traceback" not in cluster.log

    return start


def write_keys(folder, **tenants):
    (folder / "keys.yaml").write_text(yaml.safe_dump({"version": 1, "tenants": tenants}))


@contextmanager
def logged(cluster, text):
    before = cluster.log.count(text)
    yield
    wait_until(lambda: cluster.log.count(text) > before, text, 60)


def test_limits_count_over_all_fronts_and_a_reload_reaches_them_all(start, tmp_path):
    def cached(connection, key):
        _, reply = ask(connection, "/v1/completions", {"prompt": list(range(200)), "max_tokens": 1}, key)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    short = {"prompt": "a", "max_tokens": 1}
    with start(a={"keys": A, "max-requests-in-flight": 1}, b={"keys": B, "max-tokens-per-minute": 60}) as cluster:
        one, two = fronts(cluster)
        with closing(connect(cluster, one)) as first, closing(connect(cluster, two)) as second:
            assert [cached(first, A), cached(second, A), cached(first, B)] == [0, 192, 0]
            with Client(cluster.grpc_address, api_key=B) as client, pytest.raises(RateLimitError) as refusal:
                client.generate("a")
            assert 60 < refusal.value.retry_after <= 142  # It has used 201 tokens, of which 60 were saved up.
            assert ask(second, "/v1/completions", short, B)[1]["error"]["code"] == "rate_limit_exceeded"

            with closing(connect(cluster, one)) as third:
                stream = ask(third, "/v1/completions", ENDLESS, A)
                assert ask(second, "/v1/completions", short, A)[0] == 429
                metrics = cluster.metrics()
                assert metrics['tenant_requests_in_flight{tenant="a"}'] == 1
                assert metrics['tenant_rate_limited_total{tenant="a",limit="in_flight"}'] == 1
                assert metrics['tenant_rate_limited_total{tenant="b",limit="tokens"}'] == 2

                with logged(cluster, "Reloaded the API keys"):  # The newcomer is listed first, and has a's old key.
                    write_keys(tmp_path, **{"0": {"keys": A}, "a": {"keys": NEW}})
                assert [cached(first, NEW), cached(second, NEW), cached(second, A)] == [192, 192, 0]
                assert [ask(each, "/v1/models", key=B)[0] for each in (first, second)] == [401, 401]
                assert all(b"error" not in stream.readline() for _ in range(20))
        assert {json.loads(line).get("tenant") for line in cluster.log.splitlines() if line[0] == "{"} >= {"a", "b"}


@pytest.mark.full
def test_a_bad_key_file_leaves_the_old_keys_even_for_a_new_front(start, tmp_path):
    with start(a={"keys": A}) as cluster:
        with logged(cluster, "Reloaded the API keys"):
            write_keys(tmp_path, a={"keys": NEW})
        with logged(cluster, "Cannot reload the API keys"):
            (tmp_path / "keys.yaml").write_text(f"version: 1\ntenants: {{a: {{keys: [{B}")
        with logged(cluster, "starts again"):
            fronts(cluster)[0].kill()
        wait_until(lambda: len(fronts(cluster)) == 2, "another front")
        for front in fronts(cluster):
            with closing(connect(cluster, front)) as connection:
                assert [ask(connection, "/v1/models", key=key)[0] for key in (A, B, NEW)] == [401, 401, 200]


@pytest.mark.full
@pytest.mark.parametrize("rows", [8, 10])
async def test_weights_of_3_and_1_hold_and_usage_equals_the_clients_counts(start, rows):
    async def over_http(name, key):
        async with openai.AsyncOpenAI(base_url=f"{cluster.http_url}/v1", api_key=key, max_retries=0) as client:
            while counts["b"]["requests"] < 150:
                options = {"max_tokens": rng.randint(20, 60), "n": rng.choice([1, 2]), "stop": " a"}
                usage = (await client.completions.create(model=str(cluster.model), prompt="hi", **options)).usage
                count(name, usage)

    async def over_grpc(name, key):
        async with AsyncClient(cluster.grpc_address, api_key=key) as client:
            while counts["b"]["requests"] < 150:
                count(name, (await client.generate("hi", max_tokens=rng.randint(20, 60))).usage)

    def count(name, usage):
        counts[name].update(requests=1, prompt_tokens=usage.prompt_tokens, generation_tokens=usage.completion_tokens)
        busy[name] += usage.completion_tokens * (counts["b"]["requests"] < 150)

    counts, busy, rng = {"a": Counter(), "b": Counter()}, Counter(), Random(0)
    with start("--max-num-seqs", rows, a={"keys": A, "weight": 3}, b={"keys": B}) as cluster:
        callers = [("a", A), ("b", B)] * 10
        await asyncio.gather(*(call(*caller) for caller in callers for call in (over_http, over_grpc)))
        assert busy["a"] / busy["b"] == pytest.approx(3, rel=0.15)
        metrics = cluster.metrics()
        for name, counted in counts.items():
            assert {what: metrics[f'tenant_{what}_total{{tenant="{name}"}}'] for what in counted} == counted


def certificates(folder):
    """Two, of different authorities and kinds of key."""
    (folder / "old").mkdir(), (folder / "new").mkdir()
    return issue(folder / "old"), issue(folder / "new", new_key=("-newkey", "rsa:2048"))


def shakes_hands(address, authority, own=None) -> bool:
    context = ssl.create_default_context(cafile=authority)
    context.set_alpn_protocols(["h2", "http/1.1"])
    if own:
        context.load_cert_chain(own.certfile, own.keyfile)
    host, port = address.rpartition("/")[2].split(":")
    try:
        with context.wrap_socket(socket.create_connection((host, port), 20), server_hostname=host) as connection:
            return not own or bool(connection.recv(1))  # A client learns only now that it was refused.
    except (ssl.SSLError, ConnectionError):
        return False


@pytest.mark.full
def test_a_certificate_reloads_on_both_ports_of_every_front(start, tmp_path, monkeypatch):
    def trusted(authority):  # Of so many connections, each front gets some.
        addresses = [cluster.http_url, cluster.grpc_address] * 20
        return {shakes_hands(address, authority) for address in addresses}

    old, new = certificates(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", old.authority)
    with (
        start(
            "--ssl-certfile", old.certfile, "--ssl-keyfile", old.keyfile, step_seconds=0.05, a={"keys": A}
        ) as cluster,
        Client(cluster.grpc_address, api_key=A, ca_file=old.authority) as client,
    ):
        stream = iter(client.stream("a", max_tokens=8000))
        next(stream)
        with logged(cluster, "does not match"):
            shutil.copy(new.certfile, old.certfile)
        assert trusted(old.authority) == {True}
        with logged(cluster, "Reloaded the TLS certificate"):
            shutil.copy(new.keyfile, old.keyfile)
        assert (trusted(new.authority), trusted(old.authority)) == ({True}, {False})
        assert client.model_info() and all(next(stream) for _ in range(20))
        with logged(cluster, "starts again"):
            fronts(cluster)[0].kill()
        assert trusted(new.authority) == {True}
        monkeypatch.setenv("SSL_CERT_FILE", new.authority)


@pytest.mark.full
async def test_the_worker_ports_certificates_reload(tmp_path):
    async def joins(made):
        return await asyncio.to_thread(shakes_hands, address, made.authority, made)

    old, new = certificates(tmp_path)
    live = shutil.copytree(tmp_path / "old", tmp_path / "live")
    files = {"mtls_certfile": "server.pem", "mtls_keyfile": "server.key", "mtls_ca_certs": "ca.pem"}
    settings = Settings("model", worker_port=0, **{flag: str(live / name) for flag, name in files.items()})
    port = WorkerPort(settings, print, print, print)
    address = await port.open(own_workers=False)
    try:
        assert [await joins(old), await joins(new)] == [True, False]
        shutil.copytree(tmp_path / "new", live, dirs_exist_ok=True)
        async with asyncio.timeout(60):
            while not await joins(new):
                await asyncio.sleep(0.1)
        assert not await asyncio.to_thread(shakes_hands, address, new.authority, old)
    finally:
        await port.close()
