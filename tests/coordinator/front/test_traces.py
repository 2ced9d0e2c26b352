"""Spans, as a receiver built on OpenTelemetry's own protobuf service gets them."""

import asyncio
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import grpc
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from shardline.config.traces import check_traces_endpoint
from shardline.errors import ConfigError, GenerationError
from shardline.v1 import inference_pb2 as pb
from shardline.v1.inference_pb2_grpc import InferenceStub
from tests.coordinator.front.scripted import serving

PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
KEY, PROMPT, CALLER = "private-key", "private words", "c0" * 8


class Receiver(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.exports = []

    async def Export(self, request, context=None):
        self.exports.append(request)
        return otlp.ExportTraceServiceResponse()

    async def post(self, http):
        await self.Export(otlp.ExportTraceServiceRequest.FromString(await http.read()))
        return web.Response(content_type="application/x-protobuf")

    def spans(self, trace: int) -> list:
        scopes = (scope for export in self.exports for each in export.resource_spans for scope in each.scope_spans)
        spans = (span for scope in scopes for span in scope.spans if int.from_bytes(span.trace_id) == trace)
        return sorted(spans, key=lambda span: span.start_time_unix_nano)


@asynccontextmanager
async def receiving(protocol):
    receiver = Receiver()
    if protocol == "grpc":
        otlp_grpc.add_TraceServiceServicer_to_server(receiver, server := grpc.aio.server())
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        yield receiver, f"grpc://127.0.0.1:{port}"
        await server.stop(None)
    else:
        (app := web.Application()).router.add_post("/v1/traces", receiver.post)
        async with TestServer(app) as server:
            yield receiver, str(server.make_url("/v1/traces"))


def under(trace: int, sampled: bool = True) -> dict[str, str]:
    return {"traceparent": f"00-{trace:032x}-{CALLER}-{sampled:02x}"}


def attributes(span) -> dict:
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
async def test_a_request_is_one_connected_trace_under_its_caller(protocol, monkeypatch):
    monkeypatch.setattr("shardline.coordinator.front.tracing._FLUSH_SECONDS", 20)
    chat = {"messages": [{"role": "user", "content": PROMPT}]}
    async with (
        receiving(protocol) as (receiver, endpoint),
        serving(otlp_traces_endpoint=endpoint, api_key=[KEY]) as server,
        server.session(KEY) as http,
        server.channel() as channel,
    ):
        usage = (await (await http.post("/v1/chat/completions", json=chat, headers=under(1))).json())["usage"]
        metadata = [*under(2).items(), ("authorization", f"Bearer {KEY}")]
        request = pb.GenerateRequest(prompt=pb.Prompt(text=PROMPT))
        assert [each async for each in InferenceStub(channel).Generate(request, metadata=metadata)]
        for headers in (under(3, sampled=False), {"traceparent": "nonsense"}):
            assert (await http.post("/v1/chat/completions", json=chat, headers=headers)).status == 200
        await http.get("/health", headers=under(3))
        await http.post("/v1/chat/completions", json=chat | {"temperature": PROMPT}, headers=under(4))
        server.engine.script = []
        server.engine.error.set_result(GenerationError(PROMPT))
        await http.post("/v1/chat/completions", json=chat, headers=under(5))

    for trace, name in ((1, "chat smol"), (2, "generate_content smol")):
        root, *phases = receiver.spans(trace)
        assert (root.name, root.kind, root.parent_span_id.hex()) == (name, root.SPAN_KIND_SERVER, CALLER)
        assert [(each.name, each.parent_span_id) for each in phases] == [
            (phase, root.span_id) for phase in ("queue", "prefill", "decode")
        ]
        times = [time for each in phases for time in (each.start_time_unix_nano, each.end_time_unix_nano)]
        assert [*times, root.end_time_unix_nano] == sorted([*times, root.end_time_unix_nano])
    found = attributes(receiver.spans(1)[0])
    assert (found["gen_ai.usage.input_tokens"], found["gen_ai.usage.output_tokens"], found["shardline.tenant"]) == (
        usage["prompt_tokens"],
        usage["completion_tokens"],
        "key-1",
    )
    assert not receiver.spans(3)
    (invalid,), (failed, queue) = receiver.spans(4), receiver.spans(5)
    assert (attributes(invalid)["http.response.status_code"], invalid.status.code) == (400, 0)
    assert (failed.status.code, queue.name) == (failed.status.STATUS_CODE_ERROR, "queue")
    assert "private" not in str(receiver.exports)


@pytest.mark.full
async def test_requests_pass_a_collector_that_never_answers(monkeypatch):
    for name in ("MAX_QUEUE_SIZE", "MAX_EXPORT_BATCH_SIZE"):
        monkeypatch.setenv(f"OTEL_BSP_{name}", "4")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", "3600")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"127.0.0.1:{silent.getsockname()[1]}"
        async with asyncio.timeout(120), serving(otlp_traces_endpoint=endpoint) as server, server.session() as http:
            for _ in range(50):
                assert (await http.post("/v1/completions", json={"prompt": "a"})).status == 200


@pytest.mark.parametrize(
    ("protocol", "endpoint"),
    [
        ("grpc", "http://collector:4318/v1/traces"),
        ("grpc", "collector:port"),
        ("grpc", "udp://collector"),
        ("http/protobuf", "http://collector:4318"),
        ("http/protobuf", "grpc://collector:4317"),
        ("http/json", "http://collector:4318/v1/traces"),
    ],
)
def test_an_endpoint_that_does_not_fit_its_protocol_is_refused(protocol, endpoint, monkeypatch):
    monkeypatch.setenv(PROTOCOL, protocol)
    with pytest.raises(ConfigError, match=PROTOCOL):
        check_traces_endpoint(endpoint)


@pytest.mark.full
def test_a_front_imports_opentelemetry_only_when_asked():
    program = "import shardline.coordinator.front.__main__, sys; print(*sys.modules)"
    assert "opentelemetry" not in subprocess.check_output([sys.executable, "-c", program], text=True).split()
