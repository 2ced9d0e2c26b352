"""Both clients, through the same tests, against a real gRPC front."""

import asyncio
import math
import sys

import pytest

from shardline import (
    AsyncClient,
    AuthenticationError,
    Chunk,
    Client,
    DeadlineExceededError,
    Generation,
    GenerationError,
    InvalidRequestError,
    Logprob,
    ModelInfo,
    Options,
    QueueFullError,
    ShardlineError,
    Stream,
    UnavailableError,
    Usage,
)
from shardline.contracts.rpc import MAX_REQUEST_BYTES
from shardline.contracts.sampling import Sampling
from shardline.sdk.base import CHANNEL_OPTIONS
from shardline.v1.inference_pb2 import GenerateOptions, GenerateRequest
from tests.coordinator.front.scripted import CACHED_TOKENS, CONTEXT, EOS, HELLO, VOCAB, ids, serving
from tests.sdk.calls import call
from tests.serving import full


async def next_chunk(stream):
    return await (asyncio.to_thread(next, stream, None) if isinstance(stream, Stream) else anext(stream, None))


async def test_generate(server, client):
    expected = Generation("Hi there", server.engine.script, None, "stop", Usage(2, 3, CACHED_TOKENS))
    assert await call(client.generate, "Hello you") == expected
    assert await call(client.generate, tuple(ids("Hello you")), temperature=None) == expected
    assert [stream.prompt for stream in server.engine.streams] == [ids("Hello you")] * 2


async def test_chat_feeds_the_model_what_tokenize_gives(server, client):
    assert (await call(client.chat, HELLO, stop=" there")).text == "Hi"
    assert await call(client.tokenize, HELLO) == server.engine.streams[0].prompt
    assert await call(client.tokenize, "Hello you", add_special_tokens=False) == ids("Hello you")
    bare = await call(client.tokenize, HELLO, chat_template_kwargs={"add_generation_prompt": False})
    assert bare + ids("<|im_start|>assistant\n") == server.engine.streams[0].prompt


async def test_stream(client):
    stream = client.stream("Hello", max_tokens=2, logprobs=1)
    hi, there = ids("Hi there")
    assert [await next_chunk(stream) for _ in range(3)] == [
        Chunk("Hi", [hi], [Logprob(hi, -0.5, {hi: -0.5})]),
        Chunk(" there", [there], [Logprob(there, -0.5, {there: -0.5})], "length", Usage(1, 2, CACHED_TOKENS)),
        None,
    ]


async def test_every_option_reaches_the_engine(server, client):
    options = {
        "max_tokens": 3,
        "min_tokens": 1,
        "seed": 2**64 - 1,
        "temperature": 0.7,
        "top_k": 4,
        "top_p": 0.9,
        "min_p": 0.1,
        "repetition_penalty": 1.1,
        "presence_penalty": -1,
        "frequency_penalty": 2,
        "logit_bias": {17: -100},
        "stop_token_ids": frozenset({8}),
        "logprobs": 0,
    }
    result = await call(client.generate, [5], **options, ignore_eos=True, skip_special_tokens=False)
    assert server.engine.streams[0].sampling == Sampling(**options)
    assert (result.text, result.finish_reason, len(result.logprobs)) == ("Hi there<|im_end|>", "length", 3)


def test_the_sdk_offers_every_option_of_the_protocol():
    assert set(GenerateOptions.DESCRIPTOR.fields_by_name) <= set(Options.__annotations__)


async def test_detokenising_can_be_skipped(server, client):
    result = await call(client.generate, "Hello", detokenize=False)
    assert (result.text, result.token_ids) == ("", server.engine.script)


async def test_model_info(client):
    assert await call(client.model_info) == ModelInfo("smol", "LlamaForCausalLM", CONTEXT, VOCAB, [EOS], True, True)


async def test_a_server_without_a_tokenizer():
    async with serving(skip_tokenizer_init=True) as server, AsyncClient(server.front.grpc_address) as client:
        assert (await client.generate([5])).token_ids == server.engine.script
        assert not (await client.model_info()).has_tokenizer
        with pytest.raises(InvalidRequestError, match="--skip-tokenizer-init"):
            await client.tokenize("Hello")


async def test_bad_arguments_are_refused_by_name(client):
    for method, prompt, options, field in [
        (client.generate, "a", {"temperature": float("nan")}, "temperature"),
        (client.generate, "a", {"max_tokens": 0}, "max_tokens"),
        (client.generate, "a", {"max_tokens": -1}, "max_tokens"),
        (client.generate, "a", {"top_p": "high"}, "top_p"),
        (client.generate, [VOCAB], {}, "prompt"),
        (client.generate, [5, 2**32 - 1], {}, "prompt"),
        (client.generate, [-1], {}, "prompt"),
        (client.generate, b"bytes", {}, "prompt"),
        (client.generate, "\ud800", {}, "prompt"),
        (client.generate, "a" * MAX_REQUEST_BYTES, {}, "prompt"),
        (client.tokenize, "a", {"add_special_tokens": "no"}, "add_special_tokens"),
        (client.tokenize, HELLO, {"tools": [object()]}, "tools"),
        (client.chat, "Hello", {}, "messages"),
        (client.chat, [{"role": "🦩" * 9000, "content": "a"}], {}, "messages[0].role"),
        (client.chat, HELLO, {"chat_template_kwargs": {"a": object()}}, "chat_template_kwargs"),
    ]:
        with pytest.raises(InvalidRequestError) as refusal:
            await call(method, prompt, **options)
        assert refusal.value.field == field
    with pytest.raises(TypeError, match=r"'seed'.*add_special_tokens"):
        await call(client.tokenize, "a", seed=1)
    with pytest.raises(TypeError, match=r"'max_token'.*max_tokens"):
        await call(client.generate, "a", max_token=1)


async def test_a_full_queue(server, client):
    server.engine.no_room = QueueFullError("Full.")
    with pytest.raises(QueueFullError, match="Full"):
        await call(client.generate, "Hello")


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (GenerationError("NaN."), GenerationError),
        (UnavailableError("é" * 9000), UnavailableError),
        (KeyError(), GenerationError),
    ],
)
async def test_a_failure_comes_after_the_tokens_before_it(server, client, error, kind):
    server.engine.script = ids("Hi")
    server.engine.error.set_result(error)
    stream = client.stream("Hello")
    assert (await next_chunk(stream)).text == "Hi"
    with pytest.raises(kind):
        await next_chunk(stream)


async def test_a_stopped_server_is_named(server, client):
    await server.front.stop()
    with pytest.raises(UnavailableError, match=server.front.grpc_address):
        await call(client.model_info)


async def test_a_deadline_aborts_the_request(server, client):
    server.engine.script = []
    await call(client.model_info)
    with pytest.raises(DeadlineExceededError):
        await call(client.generate, "Hello", timeout=0.2)
    for stream in server.engine.streams:  # On a busy machine the deadline may pass before it is submitted.
        await asyncio.wait_for(stream.closed.wait(), 20)


async def test_the_clients_timeout_is_the_default(server):
    server.engine.script = []
    async with AsyncClient(server.front.grpc_address, timeout=0.05) as client:
        with pytest.raises(TimeoutError):
            await client.generate("Hello")


@pytest.mark.parametrize("script", ["Hi", "Hi" + " there" * 400], ids=["idle", "busy"])
async def test_cancel_ends_the_stream_and_aborts_the_request(server, client, script, caplog):
    server.engine.script = ids(script)
    stream = client.stream_chat(HELLO)
    await next_chunk(stream)
    stream.cancel()
    assert await next_chunk(stream) is None
    assert await server.engine.aborted()
    assert not caplog.records


async def test_cancel_wakes_a_waiting_reader(server, client):
    server.engine.script = []
    stream = client.stream("Hello")
    reading = asyncio.create_task(next_chunk(stream))
    await server.engine.submitted.wait()
    stream.cancel()
    assert await reading is None


async def test_a_dropped_stream_aborts_the_request(server, client):
    server.engine.script = ids("Hi")
    await next_chunk(client.stream("Hello"))
    assert await server.engine.aborted()


async def test_closing_the_client_fails_its_streams(server, client):
    server.engine.script = ids("Hi")
    stream = client.stream("Hello")
    await next_chunk(stream)
    await call(client.close)
    with pytest.raises(ShardlineError):
        await next_chunk(stream)
    assert await server.engine.aborted()


async def test_cancelling_a_task_aborts_its_request(server):
    server.engine.script = []
    async with AsyncClient(server.front.grpc_address) as client:
        task = asyncio.create_task(client.generate("Hello"))
        await server.engine.submitted.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert await server.engine.aborted()


async def test_many_calls_share_a_client(server):
    server.engine.script = ids(" word") * 8
    lengths = [1 + index % 8 for index in range(256)]
    async with AsyncClient(server.front.grpc_address) as client:
        results = await asyncio.gather(*(client.generate([5], max_tokens=length) for length in lengths))
    assert [result.text for result in results] == [" word" * length for length in lengths]


async def test_the_first_of_a_burst_leave_before_the_last_is_built(server, monkeypatch):
    events, encode = [], GenerateRequest.SerializeToString

    class Prompt(list):
        def __iter__(self):
            events.append(self[0])
            return super().__iter__()

    monkeypatch.setattr(GenerateRequest, "SerializeToString", lambda sent: events.append("sent") or encode(sent))
    async with AsyncClient(server.front.grpc_address) as client:
        for _ in range(2):
            events.clear()
            await asyncio.gather(*(client.generate(Prompt([n])) for n in range(100)))
            assert events[:5] == [0, 1, 2, 3, "sent"]
            assert [event for event in events if event != "sent"] == list(range(100))


def test_a_url_is_not_an_address():
    with pytest.raises(ValueError, match="gRPC address"):
        Client("http://127.0.0.1:8000")


@pytest.mark.parametrize("timeout", [math.inf, 1e10, sys.maxsize])
async def test_a_huge_timeout_never_passes(client, timeout):
    assert (await call(client.generate, "Hello", timeout=timeout)).text == "Hi there"
    assert (await call(client.model_info, timeout=timeout)).name == "smol"


@pytest.mark.parametrize("used", [False, True])
async def test_a_closed_client_says_so(client, used):
    if used:
        await call(client.model_info)
    await call(client.close)
    for method, arguments in ((client.generate, ["Hello"]), (client.model_info, [])):
        with pytest.raises(ShardlineError, match="this client is closed"):
            await call(method, *arguments)


async def test_an_async_client_outlives_its_event_loop(server):
    client = AsyncClient(server.front.grpc_address)
    for _ in range(2):
        assert (await asyncio.to_thread(asyncio.run, client.generate("Hello"))).text == "Hi there"
    await client.close()


@pytest.mark.parametrize("kind", [Client, full(AsyncClient)])
async def test_a_quiet_server_is_waited_for_and_a_vanished_one_is_not(server, kind, monkeypatch):
    quick = {"grpc.keepalive_time_ms": 100, "grpc.keepalive_timeout_ms": 2000, "grpc.http2.ping_timeout_ms": 2000}
    options = [(name, quick.get(name, value)) for name, value in CHANNEL_OPTIONS]
    monkeypatch.setattr("shardline.sdk.base.CHANNEL_OPTIONS", options)
    vanished = asyncio.Event()

    async def forward(reader, writer):
        while data := await reader.read(2**16):
            if not vanished.is_set():
                writer.write(data)
        writer.close()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*server.front.grpc_address.split(":"))
        await asyncio.gather(forward(reader, far_writer), forward(far_reader, writer), return_exceptions=True)

    server.engine.script = []
    async with await asyncio.start_server(relay, "127.0.0.1", 0) as network:
        client = kind(f"127.0.0.1:{network.sockets[0].getsockname()[1]}", timeout=20, resume_timeout=0)
        reply = asyncio.create_task(call(client.generate, "Hello"))
        await asyncio.wait([reply], timeout=5)
        assert not reply.done()
        vanished.set()
        with pytest.raises(UnavailableError):
            await reply
        await call(client.close)


@pytest.mark.parametrize("kind", [Client, AsyncClient])
async def test_the_key_is_the_one_given_or_else_the_environments(kind, monkeypatch):
    async def ask(**options):
        client = kind(server.front.grpc_address, **options)
        try:
            return await call(client.tokenize, "Hello"), (await call(client.generate, "Hello")).text
        finally:
            await call(client.close)

    monkeypatch.setenv("SHARDLINE_API_KEY", "key")
    async with serving(api_key=["key\n"]) as server:
        assert await ask() == await ask(api_key="key\r\n") == (ids("Hello"), "Hi there")
        for key in ("wrong", ""):
            with pytest.raises(AuthenticationError, match="SHARDLINE_API_KEY"):
                await ask(api_key=key)
        with pytest.raises(ShardlineError, match="no header can carry"):
            await ask(api_key="kéy")


async def test_a_request_id_reaches_the_engine_or_is_refused(server, client):
    await call(client.generate, "Hello", request_id="job-7")
    assert server.engine.streams[0].request_id == "job-7"
    with pytest.raises(InvalidRequestError, match="request_id"):
        await call(client.generate, "Hello", request_id="job\n7")
