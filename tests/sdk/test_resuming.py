"""A reply that is cut off at any token goes on as if it had not been."""

import asyncio

import grpc
import pytest

from shardline import AsyncClient, Client
from shardline.errors import UnavailableError
from shardline.v1 import inference_pb2 as pb
from shardline.v1.inference_pb2_grpc import InferenceStub
from tests.coordinator.front.scripted import EOS, HELLO, TOOLS_TEMPLATE, VOCAB, ScriptedEngine, ids, serving
from tests.sdk.calls import call

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
REPLY = '<think>Hm 🦀</think>Café 🦀 ENd.<tool_call>\n{"name": "look", "arguments": {"at": 1}}\n</tool_call>'


class Cutter:
    """Makes an engine go on from the resumed tokens, and fail each call after `tokens_a_call` more."""

    def __init__(self, engine, monkeypatch):
        self.fingerprints, self.tokens_a_call = ["fp_a"], None
        state, submit = ScriptedEngine.state.fget, engine.submit
        monkeypatch.setattr(
            ScriptedEngine, "state", property(lambda engine: state(engine)._replace(fingerprint=self.fingerprints[0]))
        )
        engine.error.set_result(UnavailableError("The server is shutting down."))

        async def submit_the_rest(submission):
            rests = [engine.script[len(sampling.resumed_tokens) :] for _, sampling in submission.choices]
            engine.next_scripts = [rest[: self.tokens_a_call] for rest in rests]
            return await submit(submission)

        engine.submit = submit_the_rest


@pytest.fixture
async def server(monkeypatch):
    async with serving(chat_template=TOOLS_TEMPLATE) as server:
        server.engine.script = [*ids(REPLY), EOS]
        server.cutter = Cutter(server.engine, monkeypatch)
        yield server


async def test_text_reasoning_and_calls_are_neither_lost_nor_repeated(server, client, monkeypatch):
    monkeypatch.setattr("shardline.sdk.resuming._FIRST_PAUSE_SECONDS", 0)

    async def ask():
        reply = await call(client.chat, HELLO, tools=TOOLS, stop="END", logprobs=1)
        calls = [(each.name, each.arguments, each.index) for each in reply.tool_calls]
        return reply.text, reply.reasoning, calls, reply.token_ids, reply.logprobs, reply.usage, reply.finish_reason

    whole = await ask()
    assert whole[:3] == ("Café 🦀 ENd.", "Hm 🦀", [("look", '{"at": 1}', 0)])
    server.cutter.tokens_a_call = 1
    assert await ask() == whole
    assert len(server.engine.streams) == 1 + len(server.engine.script)


@pytest.mark.parametrize("kind", [Client, AsyncClient])
@pytest.mark.parametrize(("seconds", "successor"), [(0, "fp_a"), (0.3, "fp_b")])
async def test_it_fails_if_turned_off_or_if_only_another_model_is_left(server, kind, seconds, successor):
    server.cutter.tokens_a_call, submit = 2, server.engine.submit

    async def submit_and_be_replaced(submission):
        streams = await submit(submission)
        streams[0].close = lambda: server.cutter.fingerprints.insert(0, successor)
        return streams

    server.engine.submit = submit_and_be_replaced
    client = kind(server.front.grpc_address, resume_timeout=seconds)
    with pytest.raises(UnavailableError, match="shutting down"):
        await call(client.generate, "Hello")
    assert len(server.engine.streams) == 1
    await call(client.close)


async def test_cancelling_ends_the_wait_for_another_server(server, client):
    server.cutter.tokens_a_call = 1
    server.engine.error = asyncio.get_running_loop().create_future()
    stream = client.stream("Hello")
    is_async = isinstance(client, AsyncClient)

    async def next_chunk():
        return await (anext(stream, None) if is_async else asyncio.to_thread(next, stream, None))

    assert await next_chunk()
    await server.front.stop()
    waiting = asyncio.create_task(next_chunk())
    await asyncio.wait([waiting], timeout=0.3)
    assert not waiting.done()
    stream.cancel()
    assert await waiting is None


@pytest.mark.parametrize(
    ("replies", "message"),
    [
        ([{"index": 1}], "from 0 to 0"),
        ([{}, {}], "each index once"),
        ([{"finished": True}], "no unfinished reply"),
        ([{"token_ids": [5] * 8}], "the most is 8"),
        ([{"token_ids": [VOCAB]}], f"token id {VOCAB}"),
        ([{"token_ids": [5, EOS]}], "stop token"),
        ([{"token_ids": ids("The END is")}], "stop string"),
    ],
)
async def test_what_no_server_can_have_sent_is_refused(server, replies, message):
    resume = {"system_fingerprint": "fp_a", "replies": replies}
    request = pb.GenerateRequest(prompt={"text": "Hi"}, options={"max_tokens": 8, "stop": ["END"]}, resume=resume)
    async with server.channel() as channel:
        with pytest.raises(grpc.RpcError, match=message) as raised:
            await InferenceStub(channel).Generate(request).read()
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT and not server.engine.streams


async def test_only_unfinished_replies_go_on_and_their_tokens_count_as_input(server):
    replies = [{"index": 0, "finished": True}, {"index": 1, "seed": 9, "token_ids": server.engine.script[:3]}]
    resume = {"system_fingerprint": "fp_a", "replies": replies}
    request = pb.GenerateRequest(prompt={"token_ids": {"ids": [5, 6]}}, options={"n": 3}, resume=resume)
    submit, submitted = server.front.service.submit, []

    async def note_reply(*args):
        submitted.append(await submit(*args))
        return submitted[-1]

    server.front.service.submit = note_reply
    async with server.channel() as channel:
        ends = [each async for each in InferenceStub(channel).Generate(request) if each.finish_reason]
    assert {each.index: each.usage.completion_tokens for each in ends} == dict.fromkeys((1, 2), len(ids(REPLY)) + 1)
    assert server.engine.streams[0].sampling.seed == 9 and submitted[0].prompt_tokens == 2 + 3
