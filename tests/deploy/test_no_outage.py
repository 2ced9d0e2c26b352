"""Streams pass through a real proxy while Helm and Kubernetes' controllers replace the replicas behind it."""

import asyncio
import contextlib
import http.client
import itertools
import json
import ssl
from collections import Counter
from dataclasses import dataclass

import aiohttp
import pytest

from shardline import AsyncClient
from tests.checkpoints import save_random_checkpoint
from tests.deploy.control_plane import make_certificate
from tests.deploy.proxy import proxy
from tests.deploy.release import VALUES
from tests.serving import wait_until

pytestmark = [pytest.mark.full, pytest.mark.timeout(1500)]

ARGS = ["--num-gpu-blocks-override=128", "--max-num-seqs=32", "--dtype=float32", "--served-model-name=llm"]
SHORT, LONG = 8, 300  # Tokens.
OLD_KEY, NEW_KEY = "old-0123456789abcdef", "new-0123456789abcdef"
WAYS = ("ingress", "http", "grpc")


@pytest.fixture(scope="module", autouse=True)
def slim_models(models):
    for seed in range(2):
        shape = {"hidden_size": 24, "num_hidden_layers": 1}
        save_random_checkpoint(models / f"slim-{seed}", "llama", tokenizer=True, seed=seed, **shape)


@dataclass
class Stream:
    way: str
    tokens: int
    number: int  # Tells streams apart.
    text: str | None = None
    error: Exception | None = None


class Traffic:
    """Clients that keep their connections, and never retry. The SDK resumes only if it is given `resume_timeout`."""

    def __init__(self, ports, ca_file, resume_timeout):
        self.streams, self.key, self._numbers = [], OLD_KEY, itertools.count()
        self._urls = {"ingress": f"http://localhost:{ports.ingress}", "http": f"https://localhost:{ports.http}"}
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=ca_file))
        )
        options = {"ca_file": ca_file, "resume_timeout": resume_timeout}
        self._sdks = {key: AsyncClient(f"localhost:{ports.grpc}", api_key=key, **options) for key in (OLD_KEY, NEW_KEY)}

    async def close(self):
        await asyncio.gather(self._http.close(), *(sdk.close() for sdk in self._sdks.values()))

    async def text(self, way, tokens):
        options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        if way == "grpc":
            return (await self._sdks[self.key].generate("Once upon", **options)).text
        body, headers = {"prompt": "Once upon", "stream": True, **options}, {"Authorization": f"Bearer {self.key}"}
        async with self._http.post(f"{self._urls[way]}/v1/completions", json=body, headers=headers) as reply:
            text = await reply.text()
        assert reply.status == 200 and text.endswith("data: [DONE]\n\n"), text[-300:]
        events = [json.loads(event.removeprefix("data: ")) for event in text.split("\n\n")[:-2]]
        return "".join(event["choices"][0]["text"] for event in events)

    async def expected(self):
        for _ in range(100):  # Until the proxy listens.
            with contextlib.suppress(Exception):
                await self.text("ingress", 1)
                break
            await asyncio.sleep(0.5)
        return {await self.text("grpc", tokens) for tokens in (SHORT, LONG)}

    async def wait_for(self, streams):
        while sum(stream.text is not None or stream.error is not None for stream in self.streams) < streams:
            await asyncio.sleep(0.1)

    @contextlib.asynccontextmanager
    async def flowing(self, ways, lengths):
        async def keep_asking(way, tokens):
            while not done:
                self.streams.append(stream := Stream(way, tokens, next(self._numbers)))
                try:
                    stream.text = await self.text(way, tokens)
                except Exception as error:
                    stream.error = error
                    await asyncio.sleep(0.5)

        done, tasks = False, [asyncio.create_task(keep_asking(*each)) for each in itertools.product(ways, lengths)]
        try:
            yield
        finally:
            done = True
            await asyncio.gather(*tasks)
            print(Counter((stream.way, stream.tokens, repr(stream.error)) for stream in self.streams))


def key_file(*keys):
    return {"tenants": json.dumps({"version": 1, "tenants": {"team": {"keys": keys}}})}


def rotate(release, traffic):
    """Replace the clients' key and the certificate, in the order that an operator would. No pod may notice."""
    node, pods, before = release.node, release.node.endpoints("shardline"), len(release.node.events)

    def accepts(pod, key):
        connection = http.client.HTTPSConnection("localhost", pod.ports[8000], context=trust)
        with contextlib.closing(connection):
            connection.request("GET", "/v1/models", headers={"Authorization": f"Bearer {key}"})
            return connection.getresponse().status == 200

    trusted = (node.folder / "trusted.crt").read_text()
    trust = ssl.create_default_context(cadata=trusted)
    node.change_secret("keys", key_file(OLD_KEY, NEW_KEY))
    wait_until(lambda: all(accepts(pod, NEW_KEY) for pod in pods), "the new key")
    traffic.key = NEW_KEY
    node.change_secret("keys", key_file(NEW_KEY))
    wait_until(lambda: not any(accepts(pod, OLD_KEY) for pod in pods), "the old key to be withdrawn")

    files = {name: (node.folder / "next" / name).read_text() for name in ("tls.crt", "tls.key")}
    node.change_secret("certificate", files | {"ca.crt": trusted})
    addresses = [("localhost", pod.ports[port]) for pod in pods for port in (8000, 50051)]
    wait_until(
        lambda: {ssl.get_server_certificate(each) for each in addresses} == {files["tls.crt"]}, "the certificate"
    )
    assert len(pods) == 2 and node.events[before:] == []


@contextlib.asynccontextmanager
async def traffic_to(release, resume_timeout=0, **values):
    """Its clients also trust the certificate in the folder `next`."""
    release.node.change_secret("keys", key_file(OLD_KEY))
    secrets = VALUES["secrets"] | {"apiKeyFile": {"name": "keys", "key": "tenants"}}
    await asyncio.to_thread(release.deploy, model="/models/slim-0", replicas=2, args=ARGS, secrets=secrets, **values)
    renewed, _ = make_certificate(release.node.folder / "next", "DNS:localhost", "DNS:shardline-join")
    (release.node.folder / "trusted.crt").write_text(release.certificate.read_text() + renewed.read_text())
    with proxy(release.node, "shardline") as ports:
        traffic = Traffic(ports, release.node.folder / "trusted.crt", resume_timeout)
        try:
            yield traffic
        finally:
            await traffic.close()


def most_at_once(events, pods):
    """How many of these pods were ever down together."""
    down, most = set(), 0
    for name, event in events:
        if name in pods and event in ("stop", "unready", "ready"):
            down = down - {name} if event == "ready" else down | {name}
            most = max(most, len(down))
    return most


@pytest.mark.parametrize("hosts", [1, 2])
async def test_a_new_key_certificate_image_flag_or_model_fails_no_stream(release, hosts):
    upgrades = [{"image": {"tag": "next"}}, {"model": "/models/slim-1", "args": [*ARGS, "--max-model-len=400"]}]
    async with traffic_to(release, gang={"hosts": hosts}) as traffic:
        before = await traffic.expected()
        async with traffic.flowing(WAYS, [SHORT] * 4 + [LONG]):
            await asyncio.to_thread(rotate, release, traffic)
            for changes in upgrades:
                events = await asyncio.to_thread(release.deploy, **changes)
                coordinators = {"shardline-worker-0-0", "shardline-worker-0-1"}
                assert (
                    all((name, "stop") in events for name in coordinators) and most_at_once(events, coordinators) == 1
                )
            await traffic.wait_for(1000)
        after = await traffic.expected()
    assert [stream for stream in traffic.streams if stream.error] == []
    assert {stream.text for stream in traffic.streams} == before | after and len(before | after) == 4


async def test_a_killed_coordinator_takes_only_its_own_http_streams(release):
    async with traffic_to(release, resume_timeout=30) as traffic:
        expected, failures = await traffic.expected(), []
        async with traffic.flowing(["ingress", "grpc"], [SHORT, SHORT, LONG, LONG]):
            for pod in release.live_pods().values():  # The SDK's connection leads to one of them.
                await traffic.wait_for(len(traffic.streams) + 20)
                pod.containers["coordinator"].process.kill()
                await asyncio.to_thread(pod.containers["coordinator"].process.wait)
                await asyncio.sleep(0.1)  # For its front to die with it.
                failures += [each for each in traffic.streams if each.way == "ingress" and each.text is None]
                await traffic.wait_for(len(traffic.streams) + 50)
                while pod.ready:
                    await asyncio.sleep(0.1)
                pod.restart("coordinator")
                while not pod.ready:
                    await asyncio.sleep(0.1)
                await asyncio.sleep(3)  # For the proxy.
                assert "with the weights that it had kept" in pod.log
    assert [stream for stream in traffic.streams if stream.error and stream not in failures] == []
    assert {stream.text for stream in traffic.streams if not stream.error} == expected
    assert any(stream.error for stream in failures), "no kill met a stream"
