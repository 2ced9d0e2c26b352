"""Tools, reasoning and formats, from the `openai` client to a scripted engine and back."""

import json

import openai
import pytest

from shardline.errors import InvalidRequestError
from tests.coordinator.front.scripted import EOS, HELLO, TOOLS_TEMPLATE, events, ids, serving, smollm

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]
CHAT = "/v1/chat/completions"


def call(name, city):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': {'city': city}}, ensure_ascii=False)}</tool_call>"


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.fixture
async def server():
    async with serving(chat_template=TOOLS_TEMPLATE) as server:
        yield server


def last_prompt(server):
    return smollm().text_of(server.engine.streams[-1].prompt, "prompt")


@pytest.mark.parametrize("chunk_size", [1, 7])
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_tool_loop(server, streamed, chunk_size):
    async def ask():
        options = {"model": "smol", "messages": messages, "tools": TOOLS}
        if not streamed:
            return await client.chat.completions.create(**options)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        stream = await client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
        async for chunk in stream:
            state.handle_chunk(chunk)
        return state.get_final_completion()

    thought = "<think>Two cities.</think>"
    turns = [thought + call("weather", "Oslo") + call("weather", "Łódź"), "And now " + call("time", "Oslo"), "Rain."]
    server.engine.next_scripts, server.engine.chunk_size = [[*ids(turn), EOS] for turn in turns], chunk_size
    messages, replies, made = list(HELLO), [], {}
    async with server.openai_client(strict=True) as client:
        while not replies or replies[-1].choices[0].finish_reason == "tool_calls":
            replies.append(await ask())
            messages.append(message := replies[-1].choices[0].message)
            for each in message.tool_calls or ():
                made[each.id] = name, city = each.function.name, json.loads(each.function.arguments)["city"]
                messages.append({"role": "tool", "tool_call_id": each.id, "content": f"The {name} in {city}."})
    assert list(made.values()) == [("weather", "Oslo"), ("weather", "Łódź"), ("time", "Oslo")]
    first, second, third = (reply.choices[0].message for reply in replies)
    assert (first.content or None, first.reasoning, first.reasoning_content) == (None, "Two cities.", "Two cities.")
    assert (second.content.strip(), third.content, third.tool_calls) == ("And now", "Rain.", None)
    counts = [reply.usage.completion_tokens_details.reasoning_tokens for reply in replies]
    assert counts == [pytest.approx(len(ids(thought)), abs=1), 0, 0]  # One token may span the marker's end.
    for text in (thought, call("weather", "Łódź"), "tool\nThe time in Oslo.", '{"name": "time", "parameters"'):
        assert text in last_prompt(server)


@pytest.mark.parametrize("reason", ["length", "stop"])
async def test_a_cut_off_call_comes_back_only_as_text(server, http, reason):
    text = call("weather", "Oslo")[:-16]
    server.engine.script = ids(text) + ids('lo"}}</tool_call>')
    limit = {"max_tokens": len(ids(text))} if reason == "length" else {"stop": "lo"}
    body = {"messages": HELLO, "tools": TOOLS, **limit}
    (whole,) = (await (await http.post(CHAT, json=body)).json())["choices"]
    assert (whole["message"]["content"], whole["finish_reason"]) == (text, reason)
    assert "tool_calls" not in whole["message"]
    deltas = [chunk["choices"][0]["delta"] for chunk in await events(http, CHAT, body)]
    assert "".join(delta.get("content", "") for delta in deltas) == text
    assert not any("tool_calls" in delta for delta in deltas)
    said = {"role": "assistant", "content": text, "tool_calls": [{**named("weather"), "withdrawn": True}]}
    await http.post(CHAT, json={**body, "messages": [*HELLO, said]})
    assert f"{text}<|im_end|>" in last_prompt(server)


async def test_a_stream_is_kept_alive_while_a_call_is_held(server, http, monkeypatch):
    server.engine.script, server.engine.chunk_size = [*ids(call("weather", "Oslo")), EOS], 1
    body = {"messages": HELLO, "tools": TOOLS}
    quiet = await events(http, CHAT, body)
    monkeypatch.setattr("shardline.coordinator.front.openai.response.KEEP_ALIVE_SECONDS", 0)
    chunks = await events(http, CHAT, body)
    assert len(chunks) > len(quiet) and chunks[1]["choices"][0]["delta"] == {"content": ""}


async def test_vllms_other_kinds_of_content_are_text(server, http):
    parts = ["a", {"type": "input_text", "text": "b"}, {"type": "thinking", "thinking": "c"}]
    await http.post(CHAT, json={"messages": [{"role": "user", "content": parts}, {"role": "tool", "content": None}]})
    assert "user\na\nb\nc<|im_end|>\n<|im_start|>tool\n<|im_end|>" in last_prompt(server)


@pytest.mark.parametrize(
    ("choice", "offered", "forced"),
    [
        ("none", ["weather", "time"], []),
        ("auto", ["weather", "time"], []),
        ("required", ["weather", "time"], ["weather", "time"]),
        (named("time"), ["weather", "time"], ["time"]),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named("time")]}},
            ["time"],
            ["time"],
        ),
    ],
)
async def test_tool_choice_decides_the_prompt_and_the_grammar(server, client, choice, offered, forced):
    await client.chat.completions.create(model="smol", messages=HELLO, tools=TOOLS, tool_choice=choice)
    grammar = server.engine.streams[0].sampling.grammar or ""
    assert [name for name in ("weather", "time") if name in last_prompt(server)] == offered
    assert [name for name in ("weather", "time") if name in grammar] == forced


async def test_every_spelling_of_a_format_gives_one_grammar(server, http):
    async def grammars(*spellings):
        for spelling in spellings:
            assert (await http.post("/v1/completions", json={"prompt": "a", **spelling})).status == 200
        return {stream.sampling.grammar for stream in server.engine.streams[-len(spellings) :]}

    any_object = {"response_format": {"type": "json_object"}}
    (of_schema,) = await grammars(
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": CITY}}},
        {"structured_outputs": {"json": CITY}},
        {"guided_json": json.dumps(CITY)},
        {"guided_json": CITY, **any_object},
    )
    (of_object,) = await grammars(any_object, {"structured_outputs": {"json_object": True}})
    (of_regex,) = await grammars({"guided_regex": "x+y"}, {"structured_outputs": {"regex": "x+y"}})
    (of_choice,) = await grammars({"guided_choice": ["yea", "nay"]}, {"structured_outputs": {"choice": ["yea", "nay"]}})
    assert "city" in of_schema and "object" in of_object and "x+y" in of_regex and "nay" in of_choice


async def test_a_grammar_that_only_the_workers_refuse_is_a_400_even_for_a_stream(server, client):
    server.engine.script = []
    server.engine.error.set_result(InvalidRequestError("Too complex."))
    with pytest.raises(openai.BadRequestError, match="Too complex"):
        await client.completions.create(model="smol", prompt="a", stream=True, extra_body={"guided_regex": "a"})


async def test_reasoning_can_be_left_out_or_turned_off(server, client):
    server.engine.script = [*ids("<think>Hm.</think> Yes"), EOS]
    reply = await client.chat.completions.create(model="smol", messages=HELLO, extra_body={"include_reasoning": False})
    assert reply.choices[0].message.to_dict() == {"role": "assistant", "content": " Yes", "refusal": None}
    for effort, ending in (("none", "</think>"), ("low", "assistant\n")):
        await client.chat.completions.create(model="smol", messages=HELLO, reasoning_effort=effort)
        assert last_prompt(server).endswith(ending)


async def test_a_final_message_can_be_continued_inside_its_reasoning(server, client):
    server.engine.script = [*ids(" so.</think>Yes"), EOS]
    messages = [*HELLO, {"role": "assistant", "content": "<think>I think"}]
    extra = {"continue_final_message": True}
    (choice,) = (await client.chat.completions.create(model="smol", messages=messages, extra_body=extra)).choices
    assert last_prompt(server).endswith("assistant\n<think>I think")
    assert (choice.message.reasoning, choice.message.content) == (" so.", "Yes")


async def test_tokenize_gives_what_the_engine_would_get_and_detokenize_undoes_it(server, http):
    for path, body in ((CHAT, {"messages": HELLO, "tools": TOOLS}), ("/v1/completions", {"prompt": "a 🦩<|im_end|>"})):
        await http.post(path, json=body)
        tokens = await (await http.post("/tokenize", json={**body, "return_token_strs": True})).json()
        prompt = server.engine.streams[-1].prompt
        assert (tokens["tokens"], tokens["count"], len(tokens["token_strs"])) == (prompt, len(prompt), len(prompt))
    assert await (await http.post("/detokenize", json={"tokens": prompt})).json() == {"prompt": "a 🦩<|im_end|>"}


async def test_under_a_grammar_ignoring_eos_only_puts_it_off(server, http):
    body = {"prompt": "a", "max_tokens": 5, "ignore_eos": True, "structured_outputs": {"regex": "a+"}}
    assert (await http.post("/v1/completions", json=body)).status == 200
    sampling = server.engine.streams[0].sampling
    assert (sampling.stop_token_ids, sampling.min_tokens) == ({EOS}, 5)


async def test_a_large_request_is_read_by_the_helper_process_as_a_small_one_is_here():
    async def answer(body, size):
        response = await http.post("/v1/chat/completions", data=json.dumps(body).ljust(size).encode())
        reply = await response.json()
        message = reply.get("error") or reply["choices"][1]["message"]
        return response.status, [call["function"] for call in message.pop("tool_calls", [])], message

    chat = {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f"}}], "n": 2, "stop": "zz"}
    async with serving(chat_template=TOOLS_TEMPLATE) as server, server.session() as http:
        server.engine.script = [*ids('Hi\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'), EOS]
        for body, status in ((chat, 200), (chat | {"max_tokens": 10**6}, 400)):
            small = await answer(body, 0)
            assert small == await answer(body, 2**19) and (small[0], len(small[1])) == (status, status == 200)
        server.front.service._helper.close()  # As if it had died.
        assert (await answer(chat, 2**19))[0] == 200
