"""What one request can cost, as its client sees it."""

import asyncio
import gzip
import json
import socket
import zlib
from contextlib import asynccontextmanager
from dataclasses import replace

import grpc
import pytest

from shardline.coordinator.engine.interface import RankStatus
from shardline.coordinator.front import limits
from shardline.sdk.base import CHANNEL_OPTIONS
from shardline.v1 import inference_pb2 as pb
from tests.coordinator.front.scripted import CONTEXT, HELLO, events, ids, serving
from tests.serving import full

HELLO_TEXT = {"text": "Hello"}
LONG_TOKEN = ids("-" * 64)[0]


async def refusal(http, path, body):
    response = await http.post(path, json=body)
    assert response.status == 400
    return (await response.json())["error"]


async def grpc_status(server, method, data):
    async with server.channel() as channel:
        call = channel.unary_stream(f"/shardline.v1.Inference/{method}")(data)
        return await call.code(), await call.details()


async def test_a_cache_salt_has_a_limit_and_is_not_copied(server, http):
    body = {"prompt": ["a", "b"], "n": 2, "cache_salt": "s" * 1025}
    assert "limit is 1024" in (await refusal(http, "/v1/completions", body))["message"]
    request = pb.GenerateRequest(prompt=HELLO_TEXT, options={"cache_salt": body["cache_salt"]})
    code, details = await grpc_status(server, "Generate", request.SerializeToString())
    assert code == grpc.StatusCode.INVALID_ARGUMENT and "limit is 1024" in details
    assert (await http.post("/v1/completions", json=body | {"cache_salt": "s" * 1024})).status == 200
    assert len({id(stream.cache_salt) for stream in server.engine.streams}) == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pb.GenerateRequest(options={"stop": [""]}).SerializeToString() * 2**18, "over 262144 values"),
        full(pb.GenerateRequest(prompt={"chat": {"messages": [{}] * 2**18}}).SerializeToString(), "over 262144 values"),
        (b"\x0a\x05a", "not a valid GenerateRequest"),
        (b"\xff" * 2**19, "not a valid GenerateRequest"),
    ],
    ids=["stops", "messages", "cut short", "endless number"],
)
async def test_a_grpc_message_is_checked_before_it_is_parsed(server, data, message):
    code, details = await grpc_status(server, "Generate", data)
    assert code == grpc.StatusCode.INVALID_ARGUMENT and message in details


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
async def test_a_compressed_body_has_the_same_limit(http, encoding, compress):
    async def status(data):
        return (await http.post("/v1/completions", data=data, headers={"Content-Encoding": encoding})).status

    body = b'{"prompt": "a"}'
    assert await status(compress(body)) == 200
    assert await status(compress(body.ljust(2**24 + 1))) == 413
    assert await status(compress(body)[:-2]) == await status(compress(body) + b"more") == 400


async def test_a_long_reply_is_the_same_json(server, http):
    body = {"prompt": [[5] * 500] * 9, "echo": True, "logprobs": 2, "prompt_logprobs": 2, "return_token_ids": True}
    long = await (await http.post("/v1/completions", json=body)).json()
    short = await (await http.post("/v1/completions", json=body | {"prompt": [5] * 500})).json()
    assert long["choices"] == [short["choices"][0] | {"index": index} for index in range(9)]
    assert len(long["choices"][8]["prompt_logprobs"]) == 500


@asynccontextmanager
async def unread_http(server, body):
    data = json.dumps(body).encode()
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", int(server.front.http_url.rpartition(":")[2])))
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(data))
        client.sendall(data)
        await server.engine.submitted.wait()
        yield


@asynccontextmanager
async def unread_grpc(server, body):
    options = [*CHANNEL_OPTIONS, ("grpc.http2.bdp_probe", 0)]
    async with grpc.aio.insecure_channel(server.front.grpc_address, options) as channel:
        request = pb.GenerateRequest(prompt=HELLO_TEXT, options={"n": body["n"], "logprobs": 2, "max_tokens": 20_000})
        call = channel.unary_stream("/shardline.v1.Inference/Generate")(request.SerializeToString())
        await server.engine.submitted.wait()
        yield
        call.cancel()


UNREAD = pytest.mark.parametrize(("unread", "stream"), [(unread_http, True), (unread_http, False), (unread_grpc, True)])


def flooding(server, stream):
    """A request whose reply is more than any buffer holds."""
    server.engine.max_model_len, server.engine.chunk_size = 2**20, 500
    server.engine.next_scripts = [[LONG_TOKEN] * 20_000] * 2
    return {"prompt": "a", "n": 2, "max_tokens": 20_000, "logprobs": 2, "stream": stream}


@UNREAD
async def test_a_reply_that_is_never_read_is_cut_off(server, monkeypatch, unread, stream):
    monkeypatch.setattr(limits, "WRITE_SECONDS", 0.1)
    async with unread(server, flooding(server, stream)):
        assert await server.engine.aborted()
        if unread is unread_http:  # gRPC keeps the call until the client reads its status.
            await asyncio.wait_for(server.front.idle(), 20)


@UNREAD
async def test_unread_replies_count_until_they_are_closed(unread, stream):
    async with serving(max_num_seqs=1, max_queued_requests=2) as server, server.session() as http:
        server.engine.cluster.gangs.pop()
        async with unread(server, flooding(server, stream)):
            response = await http.post("/v1/completions", json={"prompt": "a", "n": 2})
            assert response.status == 429 and "replies are open" in await response.text()
        await asyncio.wait_for(server.front.idle(), 20)
        assert (await http.post("/v1/completions", json={"prompt": "a", "n": 2})).status == 200


async def test_escape_codes_in_names_are_text_in_metrics(server, http):
    ranks = [RankStatus("a\x1b[2J\r\x9b\u202e\udcff", "b\x07", 0, 0.0)]
    server.engine.cluster.gangs[0] = replace(server.engine.cluster.gangs[0], ranks=ranks)
    for path in ("/metrics", "/status"):
        assert (await (await http.get(path)).text()).replace("\n", "").isprintable()
    assert r'worker="a\\x1b[2J\\r\\x9b\\u202e\\udcff"' in await (await http.get("/metrics")).text()


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/chat/completions", {"messages": HELLO * 16_385}, "limit is 16384"),
        (
            "/v1/chat/completions",
            {
                "messages": [
                    {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "[]," * 2**17}}] * 3}
                ]
            },
            "over 524288 commas",
        ),
        ("/v1/completions", {"prompt": [[5] * 400] * 4, "n": 128, "prompt_logprobs": 20}, "limit of 4194304"),
        ("/v1/completions", {"prompt": [[LONG_TOKEN] * 500] * 8, "n": 128, "echo": True}, "limit of 16777216"),
        ("/detokenize", {"tokens": [LONG_TOKEN] * (2**18 + 1)}, "over 16777216 characters"),
    ],
    ids=["messages", "arguments", "prompt logprobs", "echo", "detokenize"],
)
async def test_what_a_small_request_expands_to_has_a_limit(http, path, body, message):
    assert message in (await refusal(http, path, body))["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": [5] * CONTEXT}),
        ("/v1/completions", {"prompt": "a " * 100_000, "stream": True}),
        ("/v1/chat/completions", {"messages": HELLO * 200}),
        ("/v1/chat/completions", {"messages": HELLO, "max_completion_tokens": CONTEXT}),
    ],
    ids=["ids", "text", "chat", "reply"],
)
async def test_too_long_for_the_context_is_said_as_clients_expect(http, path, body):
    error = await refusal(http, path, body)
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith(f"This model's maximum context length is {CONTEXT} tokens.")  # For LiteLLM.
    assert "prompt is too long" in error["message"]  # For LangChain.


async def test_logprobs_that_wait_for_their_reader_have_a_limit(server, http, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LOGPROBS", 900)
    body, server.engine.script = {"prompt": "a", "max_tokens": 400, "logprobs": 1}, [5] * 400
    whole = await (await http.post("/v1/completions", json=body)).json()
    assert len(whole["choices"][0]["logprobs"]["tokens"]) == 400
    assert "Over 900 logprobs" in (await refusal(http, "/v1/completions", body | {"n": 2}))["message"]
    assert "error" not in (await events(http, "/v1/completions", body | {"n": 2}))[-1]
    server.engine.chunk_size = 100
    assert "Over 900 logprobs" in (await events(http, "/v1/completions", body | {"n": 20}))[-1]["error"]["message"]
