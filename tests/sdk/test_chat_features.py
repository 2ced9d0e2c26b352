"""Tools, reasoning, formats and several replies: the SDK does as the HTTP API does."""

import json
from dataclasses import replace

import pytest

from shardline import AsyncClient, InvalidRequestError, Logprob, Usage
from tests.coordinator.front.scripted import CACHED_TOKENS, EOS, HELLO, TOOLS_TEMPLATE, VOCAB, ids, serving
from tests.sdk.calls import call

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("weather", "time")]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
EARLIER_CALL = {"id": "a", "type": "function", "function": {"name": "time", "arguments": {"city": "Oslo"}}}


@pytest.fixture
async def server():
    async with serving(chat_template=TOOLS_TEMPLATE) as server:
        yield server


async def test_a_tool_loop(server, client):
    server.engine.script = [*ids(f"<think>Ask.</think>Wait.{CALL}\n{CALL}"), EOS]
    reply = await call(client.chat, HELLO, tools=TOOLS)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Ask.", "Wait.", "tool_calls")
    assert [(c.index, c.name, json.loads(c.arguments)) for c in reply.tool_calls] == [
        (index, "weather", {"city": "Zürich"}) for index in (0, 1)
    ]
    assert len({c.id for c in reply.tool_calls} - {""}) == 2
    assert 0 < reply.usage.reasoning_tokens < reply.usage.completion_tokens

    turns = [*HELLO, reply.message, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Rain."}]
    await call(client.chat, turns, tools=TOOLS)
    assert await call(client.tokenize, turns, tools=TOOLS) == server.engine.streams[1].prompt
    prompt = await call(client.detokenize, server.engine.streams[1].prompt)
    assert (prompt.count("Zürich"), prompt.count("Rain."), prompt.count("<|im_end|>") > 2) == (2, 1, True)


async def test_a_call_that_is_cut_off_is_text(server, client):
    server.engine.script = ids(CALL[:-17])
    reply = await call(client.chat, HELLO, tools=TOOLS, max_tokens=len(server.engine.script))
    assert (reply.text, reply.tool_calls, reply.finish_reason) == (CALL[:-17], [], "length")


async def test_the_engine_gets_what_it_gets_over_http(server):
    said = {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [EARLIER_CALL]}
    requests = [
        {"tools": TOOLS, "tool_choice": "none"},
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "time"}}},
        {"structured_outputs": {"json": SCHEMA}},
        {"structured_outputs": {"regex": "a+"}},
        {"structured_outputs": {"choice": ["yes", "no"]}},
        {"priority": -3},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]},
        {"messages": [*HELLO, {"role": "assistant", "content": "Hi", "refusal": None, "annotations": []}, *HELLO]},
        {"cache_salt": "pepper"},
        {"prompt_logprobs": 1},
        {"messages": [*HELLO, said, {"role": "tool", "tool_call_id": "a", "name": "time", "content": "Noon."}]},
        {"messages": [*HELLO, {"role": "assistant", "content": "Well,"}], "continue_final_message": True},
    ]
    async with server.session() as http, AsyncClient(server.front.grpc_address) as client:
        for request in requests:
            body = {"messages": HELLO, "seed": 1, **request}
            await client.chat(**body)
            assert (await http.post("/v1/chat/completions", json=body)).status == 200
    # Each request has its own group of choices.
    seen = [(each.prompt, replace(each.sampling, grammar_use=None), each.cache_salt) for each in server.engine.streams]
    assert seen[::2] == seen[1::2]
    assert len(set(map(repr, seen))) == len(requests)


async def test_several_replies(server, client):
    server.engine.next_scripts = [[*ids(text), EOS] for text in ("One two three", "Four", "Five six")]
    reply = await call(client.generate, "Hello you", n=3, max_tokens=3)
    assert [(each.text, each.finish_reason, each.usage) for each in reply.choices] == [
        ("One two three", "length", Usage(2, 3, CACHED_TOKENS)),
        ("Four", "stop", Usage(2, 2, CACHED_TOKENS)),
        ("Five six", "stop", Usage(2, 3, CACHED_TOKENS)),
    ]
    assert reply.text == "One two three"


async def test_a_prompt_is_scored_without_a_reply(client):
    reply = await call(client.generate, [5, 6, 7], prompt_logprobs=1, max_tokens=0)
    assert reply.prompt_logprobs == [Logprob(6, -1, {EOS: -0.25}), Logprob(7, -2, {EOS: -0.25})]
    assert (reply.text, reply.token_ids, reply.usage.completion_tokens) == ("", [], 0)


async def test_bad_arguments_are_refused_by_name(client):
    for options, field in [
        ({"n": 0}, "n"),
        ({"tools": TOOLS[0]}, "tools"),
        ({"tools": [object()]}, "tools"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tools": TOOLS, "tool_choice": "time"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"name": "time"}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": ""}}}, "tool_choice.function.name"),
        ({"structured_outputs": "a+"}, "structured_outputs"),
        ({"structured_outputs": {"grammar": "a"}}, "structured_outputs"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs"),
        ({"structured_outputs": {"choice": "yes"}}, "structured_outputs"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        ({"messages": [{"role": "assistant", "tool_calls": ["time"]}]}, "messages"),
    ]:
        with pytest.raises(InvalidRequestError) as refusal:
            await call(client.chat, **{"messages": HELLO, **options})
        assert refusal.value.field == field
    for token_ids in ([VOCAB], [-1], "text"):
        with pytest.raises(InvalidRequestError) as refusal:
            await call(client.detokenize, token_ids)
        assert refusal.value.field == "token_ids"
    with pytest.raises(TypeError, match="Unknown option 'tools'"):
        await call(client.generate, "Hello", tools=TOOLS)
