"""API keys, TLS, and refusing an overload."""

import asyncio
import ssl

import grpc
import openai
import pytest
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from shardline import AsyncClient, Client, QueueFullError, UnavailableError
from shardline.cli.command_line import parse_settings
from shardline.coordinator.front import limits, service
from shardline.coordinator.front.text.tokenizer import Tokenizer
from shardline.errors import ConfigError
from tests.certificates import issue
from tests.coordinator.front.scripted import HELLO, listening, samples, serving, settings

KEYS = ["first-key", "second-key"]
WRONG = [None, "", "Bearer", "Bearer wrong", "Bearer first-ke", "Bearer first-keyy", "Basic first-key", "first-key"]
RIGHT = ["Bearer first-key", "bearer  second-key"]


@pytest.fixture
async def locked():
    async with serving(api_key=KEYS) as server:
        yield server


async def test_every_http_route_but_the_probes_needs_a_key(locked):
    routes = {(route.method, route.resource.canonical) for route in locked.front._http.app.router.routes()}
    assert routes > {("POST", "/v1/completions"), ("GET", "/metrics"), ("GET", "/status"), ("POST", "/profile")}
    others = {("GET", "/no/such/route"), ("POST", "/health"), ("OPTIONS", "/v1/models"), ("GET", "/health/x")}
    probes = {(method, path) for method in ("GET", "HEAD") for path in ("/health", "/ready")}
    refused = 0
    async with locked.session() as http:
        for method, path in routes | others:
            for header in WRONG + RIGHT:
                headers = {} if header is None else {"Authorization": header}
                async with http.request(method, path.format(name="smol", id="resp_1"), headers=headers) as response:
                    is_open = header in RIGHT or (method, path) in probes
                    assert (response.status != 401) == is_open, (method, path, header)
                    refused += not is_open
    async with locked.session(KEYS[0]) as http:
        assert (await samples(http))["shardline_auth_failures_total"] == refused


async def test_every_grpc_method_but_the_probes_needs_a_key(locked):
    async with locked.channel() as channel:
        ask = iter([reflection_pb2.ServerReflectionRequest(list_services="")])
        stub = reflection_pb2_grpc.ServerReflectionStub(channel)
        (listing,) = [answer async for answer in stub.ServerReflectionInfo(ask, metadata=[("authorization", RIGHT[0])])]
        names = [entry.name for entry in listing.list_services_response.service]
        services = map(descriptor_pool.Default().FindServiceByName, names)
        methods = {f"/{service.full_name}/{method.name}" for service in services for method in service.methods}
        assert {method.rpartition("/")[2] for method in methods} > {"Generate", "Check", "ServerReflectionInfo"}
        for method in methods | {"/no.Such/Method"}:
            for header in WRONG + RIGHT:
                metadata = [] if header is None else [("authorization", header)]
                call = channel.unary_stream(method)(b"", metadata=metadata)  # On the wire, all kinds are alike.
                try:
                    await call.read()
                    status = grpc.StatusCode.OK
                except grpc.RpcError as failure:
                    status = failure.code()
                call.cancel()
                is_open = header in RIGHT or method in ("/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch")
                assert (status != grpc.StatusCode.UNAUTHENTICATED) == is_open, (method, header)


async def answer_to_headers_alone(server, *headers: bytes):
    """The status line for a request whose body never comes."""
    host, port = server.front.http_url.removeprefix("http://").split(":")
    reader, writer = await asyncio.open_connection(host, port)
    writer.write(
        b"\r\n".join([b"POST /v1/completions HTTP/1.1", b"Host: localhost", b"Content-Length: 99", *headers, b"", b""])
    )
    try:
        return await asyncio.wait_for(reader.readline(), 20)
    finally:
        writer.close()


async def test_a_bad_key_or_a_full_queue_is_refused_before_the_body(locked):
    assert b" 401 " in await answer_to_headers_alone(locked, b"Authorization: Bearer \xff\xfe")
    locked.engine.no_room = QueueFullError("Full.")
    assert b" 429 " in await answer_to_headers_alone(locked, b"Authorization: Bearer first-key")


async def test_a_full_queue_is_refused_before_tokenising_over_grpc(server, monkeypatch):
    server.engine.no_room = QueueFullError("Full.")
    async with AsyncClient(server.front.grpc_address) as client:
        assert await client.tokenize("Hello")  # It needs no place in the queue.
        monkeypatch.delattr(Tokenizer, "encode")
        with pytest.raises(QueueFullError):
            await client.generate("Hello")


async def test_a_stalled_upload_times_out(server, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.05)
    assert b" 408 " in await answer_to_headers_alone(server)


async def test_requests_being_prepared_are_bounded_in_number():
    async def upload():
        yield b'{"prompt": '
        await released.wait()
        yield b'"a"}'

    released = asyncio.Event()
    async with serving(max_num_seqs=1, max_queued_requests=2) as server, server.session() as http:
        asking = [asyncio.ensure_future(http.post("/v1/completions", data=upload())) for _ in range(20)]
        for count, finished in enumerate(asyncio.as_completed(asking), 1):
            assert (await finished).status == (429 if count <= 17 else 200)
            if count == 17:
                released.set()
        assert (await http.post("/v1/completions", json={"prompt": "a"})).status == 200
        assert (await samples(http))["shardline_requests_total:queue_full"] == 17


async def test_requests_being_prepared_are_bounded_in_bytes_but_small_ones_pass(server, http, monkeypatch):
    async def upload():
        yield large
        await released.wait()

    async def status(body):
        return (await http.post("/v1/completions", data=body)).status

    monkeypatch.setattr(service, "MAX_PREPARING_BYTES", 400_000)
    released, large = asyncio.Event(), b'{"prompt": "a"}'.ljust(390_000)
    first = asyncio.ensure_future(status(upload()))
    while server.front.service._preparing_bytes.total() < len(large):
        await asyncio.sleep(0.01)
    assert [await status(large), await status(large[:20_000])] == [429, 200]
    released.set()
    assert [await first, await status(large)] == [200, 200]


async def test_each_key_is_one_client_of_the_engine_over_both_apis(locked):
    for key in KEYS:
        async with locked.session(key) as http, AsyncClient(locked.front.grpc_address, api_key=key) as client:
            await http.post("/v1/completions", json={"prompt": "a"})
            await client.generate("a")
    first, first_again, second, second_again = (stream.client for stream in locked.engine.streams)
    assert first == first_again != second == second_again


@pytest.mark.parametrize("key", ["", " \n", "top secret", "sécret", "sec\x00ret"])
async def test_a_key_that_no_client_could_send_is_refused_and_not_shown(key):
    with pytest.raises(ConfigError, match="Key 2 of --api-key") as refusal:
        await listening(settings(api_key=["fine", key])).__aenter__()
    assert "cret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "keys", "names"),
    [
        ("model --api-key a b c --port 1 --served-model-name x y", ["a", "b", "c"], ["x", "y"]),
        ("model --api-key a --api-key=b", ["a", "b"], []),
        ("--api-key a --served-model-name x model", ["a"], ["x"]),
    ],
)
def test_several_values_may_follow_one_flag_as_in_vllm(line, keys, names):
    parsed = parse_settings(line.split())
    assert (parsed.model, parsed.api_key, parsed.served_model_name) == ("model", keys, names)


@pytest.mark.parametrize(("loopback", "keys", "warns"), [(True, [], False), (False, KEYS, False), (False, [], True)])
async def test_an_open_server_off_loopback_warns(loopback, keys, warns, caplog, monkeypatch):
    if not loopback:  # So that the test opens no port to the network.
        monkeypatch.setattr("shardline.coordinator.front.launch.is_loopback", lambda host: False)
    async with serving(api_key=keys):
        assert ("--api-key" in caplog.text) == warns


@pytest.mark.parametrize("new_key", [("-newkey", "rsa:2048"), ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256")])
async def test_tls_on_both_ports(tmp_path, new_key):
    made = issue(tmp_path, new_key=new_key)
    async with serving(api_key=KEYS, ssl_certfile=made.certfile, ssl_keyfile=made.keyfile) as server:
        assert server.front.http_url.startswith("https://127.0.0.1:")
        verify = ssl.create_default_context(cafile=made.authority)
        async with openai.AsyncOpenAI(
            base_url=f"{server.front.http_url}/v1",
            api_key=KEYS[1],
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False, verify=verify),
        ) as client:
            stream = await client.chat.completions.create(model="smol", messages=HELLO, stream=True)
            assert "".join([chunk.choices[0].delta.content async for chunk in stream]) == "Hi there"
            with pytest.raises(openai.AuthenticationError) as refusal:
                await client.with_options(api_key="wrong").models.list()
            assert (refusal.value.code, refusal.value.response.headers["WWW-Authenticate"]) == (
                "invalid_api_key",
                "Bearer",
            )
        address, options = server.front.grpc_address, {"api_key": KEYS[0], "ca_file": made.authority}
        async with AsyncClient(address, **options) as client:
            assert (await client.chat(HELLO)).text == "Hi there"
        with Client(address, **options) as client:
            assert (await asyncio.to_thread(client.model_info)).name == "smol"
        for untrusting in ({}, {"tls": True}):
            async with AsyncClient(address, api_key=KEYS[0], **untrusting) as client:
                with pytest.raises(UnavailableError):
                    await client.model_info()


async def test_a_key_file_alone_does_not_serve_in_the_clear():
    with pytest.raises(ConfigError, match="needs --ssl-certfile"):
        await listening(settings(ssl_keyfile="server.key")).__aenter__()
