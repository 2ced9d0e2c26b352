"""The Messages API, from the `anthropic` client to a scripted engine and back."""

import json
import logging

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from shardline.coordinator.front.http import adapter
from shardline.errors import QueueFullError, UnavailableError
from tests.coordinator.front.scripted import CACHED_TOKENS, CONTEXT, EOS, HELLO, TOOLS_TEMPLATE, ids, serving, smollm

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": name, "description": f"The {name}.", "input_schema": CITY} for name in ("weather", "time")]
ASK = {"model": "smol", "max_tokens": 200, "messages": HELLO}
EVENT = TypeAdapter(RawMessageStreamEvent)
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def call(name, city):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': {'city': city}}, ensure_ascii=False)}</tool_call>"


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


@pytest.fixture
async def server():
    async with serving(chat_template=TOOLS_TEMPLATE) as server:
        yield server


@pytest.fixture
async def client(server):
    http = anthropic.DefaultAsyncHttpxClient(trust_env=False, verify=False)
    options = {"api_key": "none", "max_retries": 0, "http_client": http, "_strict_response_validation": True}
    async with anthropic.AsyncAnthropic(base_url=server.front.http_url, **options) as client:
        yield client


def last_prompt(server):
    return smollm().text_of(server.engine.streams[-1].prompt, "prompt")


async def streamed(client, **options):
    async with client.messages.stream(**options) as stream:
        return await stream.get_final_message()


async def raw_events(http, **options):
    body = await (await http.post("/v1/messages", json=ASK | options | {"stream": True})).text()
    frames = [frame.removeprefix("event: ").split("\ndata: ") for frame in body.split("\n\n")[:-1]]
    events = [json.loads(data) for _, data in frames]
    assert [name for name, _ in frames] == [event["type"] for event in events]
    return events


def without_ids(message):
    return message.model_dump(
        exclude_none=True, exclude={"id": True, "system_fingerprint": True, "content": {"__all__": {"id"}}}
    )


@pytest.mark.parametrize("chunk_size", [1, 7])
@pytest.mark.parametrize("is_streamed", [False, True])
async def test_a_tool_loop(server, client, is_streamed, chunk_size):
    thought = "<think>Two cities.</think>"
    turns = [thought + call("weather", "Oslo") + call("weather", "Łódź"), "And now " + call("time", "Oslo"), "Rain."]
    server.engine.next_scripts, server.engine.chunk_size = [[*ids(turn), EOS] for turn in turns], chunk_size
    messages, replies, made = list(HELLO), [], {}
    while not replies or replies[-1].stop_reason == "tool_use":
        options = ASK | {"messages": messages, "tools": TOOLS, "thinking": {"type": "adaptive"}}
        replies.append(
            reply := await (streamed(client, **options) if is_streamed else client.messages.create(**options))
        )
        results = []
        for use in (block for block in reply.content if block.type == "tool_use"):
            made[use.id] = use.name, use.input["city"]
            results.append(
                {"type": "tool_result", "tool_use_id": use.id, "content": "The {} in {}.".format(*made[use.id])}
            )
        messages += [{"role": "assistant", "content": reply.content}, *user(*results)]
    assert list(made.values()) == [("weather", "Oslo"), ("weather", "Łódź"), ("time", "Oslo")]
    kinds = [[block.type for block in reply.content] for reply in replies]
    assert kinds == [["thinking", "tool_use", "tool_use"], ["text", "tool_use"], ["text"]]
    assert (replies[0].content[0].thinking, reply.content[0].text, reply.stop_reason) == (
        "Two cities.",
        "Rain.",
        "end_turn",
    )
    assert replies[0].usage.output_tokens_details.thinking_tokens == pytest.approx(len(ids(thought)), abs=1)
    for part in (thought, call("weather", "Łódź"), "tool\nThe time in Oslo.", '{"name": "time", "description"'):
        assert part in last_prompt(server)


@pytest.mark.parametrize("chunk_size", [1, 5])
@pytest.mark.parametrize(
    ("script", "options", "ending"),
    [
        (f"<think>Hm 🙂</think>So{call('time', 'Łódź')}and{call('weather', 'Oslo')}", {}, ("tool_use", None)),
        ("", {}, ("end_turn", None)),
        ("One, two. Three", {"stop_sequences": ["Th", "wo."]}, ("stop_sequence", "wo.")),
        ("<think>One two three four five six", {"max_tokens": 6}, ("max_tokens", None)),
        ("Hi", {"max_tokens": 0}, ("max_tokens", None)),
        (" a" * CONTEXT, {"max_tokens": 8000}, ("model_context_window_exceeded", None)),
    ],
    ids=["calls", "empty", "stop", "length", "no tokens", "context"],
)
async def test_a_stream_rebuilds_the_whole_reply(server, client, http, script, options, ending, chunk_size):
    server.engine.script, server.engine.chunk_size = [*ids(script), EOS], chunk_size
    options = ASK | {"tools": TOOLS} | options
    whole = await client.messages.create(**options)
    assert (whole.stop_reason, whole.stop_sequence) == ending
    assert without_ids(await streamed(client, **options)) == without_ids(whole)
    usage = whole.usage
    counted = await client.messages.count_tokens(model="smol", messages=HELLO, tools=TOOLS)
    assert usage.input_tokens + CACHED_TOKENS == counted.input_tokens == len(server.engine.streams[-1].prompt)
    assert (usage.cache_read_input_tokens, usage.cache_creation_input_tokens) == (CACHED_TOKENS, 0)
    assert usage.output_tokens <= options["max_tokens"]

    raw = await (await http.post("/v1/messages", json=options)).json()
    del raw["system_fingerprint"]  # The only field of our own.
    Message.model_validate(raw, strict=True, extra="forbid")
    events = [EVENT.validate_python(event, strict=True, extra="forbid") for event in await raw_events(http, **options)]
    frame = [(event.type, getattr(event, "index", None)) for event in events if event.type != "content_block_delta"]
    blocks = [(f"content_block_{edge}", index) for index in range(len(whole.content)) for edge in ("start", "stop")]
    assert frame == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


async def test_a_stream_pings_while_it_holds_a_call(server, http, monkeypatch):
    monkeypatch.setattr(adapter, "KEEP_ALIVE_SECONDS", -1)
    server.engine.script = [*ids(call("time", "Oslo")), EOS]
    assert {"type": "ping"} in await raw_events(http, tools=TOOLS)


async def test_a_number_too_large_for_a_float_leaves_the_reply_json(server, http):
    server.engine.script = [*ids('<tool_call>{"name": "time", "arguments": {"a": 1e999, "b": 0.5}}</tool_call>'), EOS]
    reply = await (await http.post("/v1/messages", json=ASK | {"tools": TOOLS})).json()
    assert reply["content"][0]["input"] == {"a": "1e999", "b": 0.5}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"system": [text("x-anthropic-billing-header: cch=1;"), text("A"), text("B")]}, "<|im_start|>system\nA\nB<|"),
        ({"system": "x-anthropic-billing-header: cch=1;\nA"}, "<|im_start|>system\nA<|"),
        (
            {"messages": [*HELLO, {"role": "system", "content": [text("A")]}]},
            "Hello<|im_end|>\n<|im_start|>system\nA<|",
        ),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, "<think></think>$"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "It is"}]}, "assistant\nIt is$"),
        ({"messages": [*HELLO, {"role": "assistant", "content": []}]}, "Hello<|im_end|>\n<|im_start|>assistant\n$"),
        ({"messages": user({"type": "document", "title": "T", "source": {"type": "text", "data": "D"}})}, "T\nD<|"),
        (
            {"messages": user(text("B"), {"type": "tool_result", "tool_use_id": "a", "content": [text("A"), IMAGE]})},
            "tool\nA\n[A block of type image was left out: this model reads only text.]<|im_end|>\n<|im_start|>user\nB",
        ),
    ],
)
async def test_what_the_prompt_holds(server, client, options, expected):
    await client.messages.create(**ASK | options)
    assert expected in f"{last_prompt(server)}$" and "billing" not in last_prompt(server)


async def test_sampling_formats_and_forced_calls_reach_the_engine(server, client):
    await client.messages.create(**ASK, extra_body={"temperature": 0.5, "top_k": 7, "top_p": 0.25, "seed": 3})
    sampling = server.engine.streams[-1].sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.seed) == (0.5, 7, 0.25, 3)
    assert (sampling.max_tokens, sampling.grammar) == (200, None)
    await client.messages.create(**ASK, output_config={"format": {"type": "json_schema", "schema": CITY}})
    assert "city" in server.engine.streams[-1].sampling.grammar
    for choice, names in (({"type": "any"}, ["weather", "time"]), ({"type": "tool", "name": "time"}, ["time"])):
        await client.messages.create(**ASK, tools=TOOLS, tool_choice=choice)
        assert [name for name in ("weather", "time") if name in server.engine.streams[-1].sampling.grammar] == names


async def test_a_hosted_tool_is_left_out_with_one_log_line(server, client, caplog):
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            await client.messages.create(**ASK, tools=[{"type": "web_search_20250305", "name": "web_search"}, *TOOLS])
    assert "web_search" not in last_prompt(server) and "weather" in last_prompt(server)
    assert caplog.text.count("web_search_20250305") == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_tokens": None}, "'max_tokens' is missing"),
        ({"messages": user(IMAGE)}, "'messages' has an image, but this server reads only text"),
        ({"messages": user({"type": "text"})}, "'messages[0].content[0].text' is missing"),
        ({"messages": user({"type": "tool_use", "id": "a", "name": "f"})}, "'messages[0].role' is 'user'"),
        ({"messages": [{"role": "system", "content": ""}]}, "'messages'"),
        ({"messages": user(text("\ud800"))}, "lone surrogate"),
        ({"messages": user(text(" a" * CONTEXT))}, "prompt is too long"),
        ({"system": 5}, "'system' is 5"),
        ({"tools": TOOLS * 2}, "'tools[2].name' is 'weather'"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "'tool_choice.name' is missing"),
        ({"tools": [{"type": "bash_1", "name": "b"}], "tool_choice": {"type": "tool", "name": "b"}}, "run 'bash_1'"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "output_config.format"),
        ({"mcp_servers": [{}]}, "not supported"),
    ],
)
async def test_bad_input_is_named_in_this_apis_words(http, options, words):
    response = await http.post("/v1/messages", json=ASK | options)
    error = ErrorResponse.model_validate(await response.json(), extra="forbid").error
    assert (response.status, error.type) == (400, "invalid_request_error")
    assert words in error.message


async def test_the_client_understands_each_failure(server, client):
    async def failure(kind, request):
        with pytest.raises(kind) as caught:
            await request
        body = ErrorResponse.model_validate(caught.value.body)
        assert body.request_id == caught.value.response.headers["request-id"]
        return body.error.type

    assert await failure(anthropic.NotFoundError, client.messages.create(**ASK | {"model": "x"})) == "not_found_error"
    assert await failure(anthropic.NotFoundError, client.messages.batches.list()) == "not_found_error"
    server.engine.script = ids("Hi")
    server.engine.error.set_result(UnavailableError("No workers."))
    assert await failure(anthropic.APIStatusError, streamed(client, **ASK)) == "overloaded_error"
    server.engine.no_room = QueueFullError("Full.")
    assert await failure(anthropic.RateLimitError, client.messages.create(**ASK)) == "rate_limit_error"


async def test_a_client_that_leaves_aborts_its_request(server, client):
    server.engine.script = ids("Hi")
    async with client.messages.stream(**ASK) as stream:
        await anext(stream)
    assert await server.engine.aborted()


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
async def test_either_header_carries_the_key(path):
    async with serving(api_key=["first-key", "second-key"]) as server, server.session() as http:
        for headers in ({}, {"x-api-key": "wrong"}, {"x-api-key": ""}, {"Authorization": "Bearer wrong"}):
            response = await http.post(path, json=ASK, headers=headers)
            assert (response.status, (await response.json())["error"]["type"]) == (401, "authentication_error")
        assert not server.engine.streams
        for bearer, key in (
            (None, "second-key"),
            ("second-key", None),
            ("other", "second-key"),
            ("second-key", "other"),
        ):
            headers = ({"Authorization": f"Bearer {bearer}"} if bearer else {}) | ({"x-api-key": key} if key else {})
            assert (await http.post(path, json=ASK, headers=headers)).status == 200
        assert all(stream.client == 2 for stream in server.engine.streams)
