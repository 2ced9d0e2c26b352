"""The ports, from binding to stopping, and the standard gRPC services."""

import asyncio
import subprocess
import sys

import aiohttp
import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from shardline import AsyncClient
from shardline.errors import ConfigError, UnavailableError
from shardline.v1 import inference_pb2, inference_pb2_grpc
from tests.coordinator.front.scripted import EOS, ScriptedEngine, Server, ids, listening, settings, smollm

Status = health_pb2.HealthCheckResponse


async def test_the_probes_follow_the_engine():
    async with (
        listening(settings()) as front,
        (server := Server(front, engine := ScriptedEngine())).session() as http,
        server.channel() as channel,
        AsyncClient(front.grpc_address) as client,
    ):
        health = health_pb2_grpc.HealthStub(channel)
        watch = health.Watch(health_pb2.HealthCheckRequest(service="shardline.v1.Inference"))

        async def assert_state(phase, alive, ready, completion):
            engine.phase = phase
            assert [(await http.get(probe)).status for probe in ("/health", "/ready")] == [alive, ready]
            assert (await http.post("/v1/completions", json={"prompt": "a"})).status == completion
            assert f"shardline_ready {float(ready == 200)}" in await (await http.get("/metrics")).text()
            assert (await (await http.get("/status")).json())["phase"] == phase
            serving = (await health.Check(health_pb2.HealthCheckRequest())).status
            assert serving == (Status.SERVING if ready == 200 else Status.NOT_SERVING)

        await assert_state("starting", 503, 503, 503)
        with pytest.raises(UnavailableError, match="loading"):
            await client.model_info()
        front.service.start(smollm(), engine)
        await assert_state("starting", 503, 503, 503)
        assert (await watch.read()).status == Status.NOT_SERVING
        await assert_state("serving", 200, 200, 200)
        assert (await watch.read()).status == Status.SERVING
        await assert_state("recovering", 200, 503, 200)
        assert (await watch.read()).status == Status.NOT_SERVING
        await assert_state("vacant", 200, 503, 503)
        await assert_state("draining", 200, 503, 503)
        await assert_state("stopped", 503, 503, 503)
        with pytest.raises(UnavailableError, match="The engine is stopped"):
            await client.generate("a")
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            await health.Check(health_pb2.HealthCheckRequest(service="other"))


@pytest.mark.parametrize("flag", ["port", "grpc_port"])
async def test_a_busy_port_is_named_and_nothing_is_logged(server, flag, capfd):
    address = server.front.http_url if flag == "port" else server.front.grpc_address
    port = int(address.rpartition(":")[2])
    with pytest.raises(ConfigError, match=f"{port} .*in use.* --{flag.replace('_', '-')};"):
        await listening(settings(**{flag: port})).__aenter__()
    assert capfd.readouterr().err == ""


async def test_a_host_that_is_not_a_name_is_refused():
    with pytest.raises(ConfigError, match="--host"):
        await listening(settings(host="no..name")).__aenter__()


async def test_stop_delivers_last_errors(server, http):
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


async def test_the_context_is_the_engines_of_the_moment(server, http):
    server.engine.max_model_len = 3
    response = await http.post("/v1/completions", json={"prompt": [5, 6, 7]})
    assert response.status == 400 and "context length is 3" in await response.text()


async def stays_busy(front):
    try:
        await asyncio.wait_for(front.idle(), 0.1)
    except TimeoutError:
        return True
    return False


async def test_idle_waits_for_uploads_and_streams(server, http):
    async def upload():
        yield b'{"stream": true, '
        await uploading.wait()
        yield b'"prompt": "a"}'

    assert not await stays_busy(server.front)
    uploading, server.engine.script = asyncio.Event(), ids("Hi")
    asking = asyncio.ensure_future(http.post("/v1/completions", data=upload()))
    while not await stays_busy(server.front):
        await asyncio.sleep(0.01)
    uploading.set()
    response = await asking
    async with AsyncClient(server.front.grpc_address) as client, client.stream("a") as stream:
        await anext(stream)
        response.close()
        await server.engine.streams[0].closed.wait()
        assert await stays_busy(server.front)
    await asyncio.wait_for(server.front.idle(), 20)


async def test_idle_waits_for_a_slow_reader_of_a_whole_reply(server, http):
    # The model's name is echoed in the reply, which makes it larger than the kernel's buffers.
    server.front.service.model_names[0] = "m" * 20_000_000
    server.engine.script = [EOS]
    response = await http.post("/v1/completions", json={"prompt": "a"})
    assert await stays_busy(server.front)
    await response.read()
    await asyncio.wait_for(server.front.idle(), 20)


async def test_grpc_on_the_http_port_is_one_line_of_log(server, caplog):
    async with AsyncClient(server.front.http_url.removeprefix("http://")) as client:
        with pytest.raises(UnavailableError):
            await client.model_info()
    assert "gRPC" in caplog.text and "Traceback" not in caplog.text


async def test_reflection_describes_the_service(server):
    ask = reflection_pb2.ServerReflectionRequest
    questions = [ask(list_services=""), ask(file_containing_symbol="shardline.v1.Inference")]
    async with server.channel() as channel:
        call = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter(questions))
        listing, files = [answer async for answer in call]
    names = {service.name for service in listing.list_services_response.service}
    assert names >= {"shardline.v1.Inference", "grpc.health.v1.Health"}
    assert b"GenerateRequest" in files.file_descriptor_response.file_descriptor_proto[0]


@pytest.mark.parametrize(
    ("prompt", "field"), [({}, "prompt"), ({"chat": {"template_kwargs_json": "{"}}, "template_kwargs_json")]
)
async def test_messages_that_the_sdk_would_not_send_are_refused(server, prompt, field):
    async with server.channel() as channel:
        call = inference_pb2_grpc.InferenceStub(channel).Generate(inference_pb2.GenerateRequest(prompt=prompt))
        assert await call.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert (await call.trailing_metadata())["shardline-field"] == field


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import shardline", ["grpc", "shardline.sdk"]),
        ("from shardline import *", ["shardline.coordinator", "aiohttp"]),
        ("import shardline.coordinator.front.listeners", ["shardline.sdk"]),
    ],
)
def test_imports_stay_light(statement, unwanted):
    program = f"{statement}; import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "transformers", *unwanted} & set(loaded.split())


@pytest.mark.parametrize(("hard", "warns"), [(2048, False), (1024, True)])
def test_the_limit_on_open_files_is_raised_to_hold_a_full_queue(hard, warns):
    program = f"""
import contextlib, resource
from shardline.coordinator.front.launch import prepare_launch
from shardline.config.settings import Settings

resource.setrlimit(resource.RLIMIT_NOFILE, (512, {hard}))
prepare_launch(Settings("smol", port=0, grpc_port=0), contextlib.ExitStack())
print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True, timeout=120)
    assert int(result.stdout) == hard
    assert ("Raise `ulimit -n` to 1536" in result.stderr) == warns
