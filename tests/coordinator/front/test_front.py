"""The ports, from binding to stopping, and the standard gRPC services."""

import asyncio
import socket
import subprocess
import sys

import aiohttp
import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from shardline import AsyncClient
from shardline.coordinator.front import Front
from shardline.errors import ConfigError, UnavailableError
from shardline.sdk.base import CHANNEL_OPTIONS
from shardline.v1 import inference_pb2, inference_pb2_grpc
from tests.coordinator.front.scripted import ScriptedEngine, ids, settings, smollm
from tests.coordinator.text.checkpoints import smollm_folder

Status = health_pb2.HealthCheckResponse


def channel_to(front):
    return grpc.aio.insecure_channel(front.grpc_address, CHANNEL_OPTIONS)


async def test_health_follows_the_engine():
    front, engine = await Front.bind(settings()), ScriptedEngine()
    async with (
        aiohttp.ClientSession(front.http_url) as http,
        channel_to(front) as channel,
        AsyncClient(front.grpc_address) as client,
    ):
        health = health_pb2_grpc.HealthStub(channel)
        watch = health.Watch(health_pb2.HealthCheckRequest(service="shardline.v1.Inference"))

        async def assert_state(http_status, grpc_status):
            assert (await http.get("/health")).status == http_status
            assert (await http.post("/v1/completions", json={"prompt": "a"})).status == http_status
            assert (await http.get("/metrics")).status == 200
            assert (await health.Check(health_pb2.HealthCheckRequest())).status == grpc_status
            assert (await watch.read()).status == grpc_status

        await assert_state(503, Status.NOT_SERVING)
        with pytest.raises(UnavailableError, match="loading"):
            await client.model_info()
        await asyncio.to_thread(front.load, smollm_folder(), smollm().spec)
        await front.start(engine)
        await assert_state(200, Status.SERVING)
        engine.failure = "Worker 1 died."
        await assert_state(503, Status.NOT_SERVING)
        with pytest.raises(UnavailableError, match="Worker 1 died"):
            await client.generate("a")
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            await health.Check(health_pb2.HealthCheckRequest(service="other"))
    await front.stop()


@pytest.mark.parametrize("flag", ["port", "grpc_port"])
async def test_a_busy_port_is_named_and_nothing_is_logged(server, flag, capfd):
    address = server.front.http_url if flag == "port" else server.front.grpc_address
    port = int(address.rpartition(":")[2])
    with pytest.raises(ConfigError, match=f"{port} .*in use.* --{flag.replace('_', '-')};"):
        await Front.bind(settings(**{flag: port}))
    assert capfd.readouterr().err == ""


async def test_a_host_that_is_not_a_name_is_refused():
    with pytest.raises(ConfigError, match="--host"):
        await Front.bind(settings(host="no..name"))


async def test_stop_delivers_last_errors_and_frees_the_ports(server, http):
    server.engine.script = ids("Hi")
    response = await http.post("/v1/completions", json={"prompt": "a", "stream": True})
    async with AsyncClient(server.front.grpc_address) as client:
        stream = client.stream("a")
        await anext(stream)
        server.engine.error.set_result(UnavailableError("Shutting down."))
        await server.front.stop()
        with pytest.raises(UnavailableError, match="Shutting down"):
            await anext(stream)
    assert "Shutting down" in await response.text()
    for address in (server.front.http_url, server.front.grpc_address):
        socket.create_server(("127.0.0.1", int(address.rpartition(":")[2]))).close()


async def test_stop_does_not_wait_for_endless_streams(server, http):
    server.engine.script = ids("Hi")
    response = await http.post("/v1/completions", json={"prompt": "a", "stream": True})
    async with AsyncClient(server.front.grpc_address) as client:
        stream = client.stream("a")
        await anext(stream)
        await server.front.stop()
        with pytest.raises(UnavailableError):
            await anext(stream)
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()
    assert all(stream.closed.is_set() for stream in server.engine.streams)


async def test_grpc_on_the_http_port_is_one_line_of_log(server, caplog):
    async with AsyncClient(server.front.http_url.removeprefix("http://")) as client:
        with pytest.raises(UnavailableError):
            await client.model_info()
    assert "gRPC" in caplog.text and "Traceback" not in caplog.text


async def test_reflection_describes_the_service(server):
    ask = reflection_pb2.ServerReflectionRequest
    questions = [ask(list_services=""), ask(file_containing_symbol="shardline.v1.Inference")]
    async with channel_to(server.front) as channel:
        call = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter(questions))
        listing, files = [answer async for answer in call]
    names = {service.name for service in listing.list_services_response.service}
    assert names >= {"shardline.v1.Inference", "grpc.health.v1.Health"}
    assert b"GenerateRequest" in files.file_descriptor_response.file_descriptor_proto[0]


@pytest.mark.parametrize(
    ("prompt", "field"), [({}, "prompt"), ({"chat": {"template_kwargs_json": "{"}}, "template_kwargs_json")]
)
async def test_messages_that_the_sdk_would_not_send_are_refused(server, prompt, field):
    async with channel_to(server.front) as channel:
        call = inference_pb2_grpc.InferenceStub(channel).Generate(inference_pb2.GenerateRequest(prompt=prompt))
        assert await call.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert (await call.trailing_metadata())["shardline-field"] == field


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import shardline", ["grpc", "shardline.sdk"]),
        ("from shardline import *", ["shardline.coordinator", "aiohttp"]),
        ("import shardline.coordinator.front", ["shardline.sdk"]),
    ],
)
def test_imports_stay_light(statement, unwanted):
    program = f"{statement}; import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "transformers", *unwanted} & set(loaded.split())


@pytest.mark.parametrize(("hard", "warns"), [(2048, False), (1024, True)])
def test_the_limit_on_open_files_is_raised_to_hold_a_full_queue(hard, warns):
    program = f"""
import asyncio, resource
from shardline.coordinator.front import Front
from shardline.settings import Settings

async def main():
    await (await Front.bind(Settings("smol", port=0, grpc_port=0))).stop()

resource.setrlimit(resource.RLIMIT_NOFILE, (512, {hard}))
asyncio.run(main())
print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True, timeout=120)
    assert int(result.stdout) == hard
    assert ("Raise `ulimit -n` to 1536" in result.stderr) == warns
