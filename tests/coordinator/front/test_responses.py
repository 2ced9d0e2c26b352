"""The Responses API, from the `openai` client to a scripted engine and back."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from shardline.coordinator.engine.response_store import ResponseStore
from shardline.errors import GenerationError
from tests.coordinator.front.scripted import CACHED_TOKENS, CONTEXT, EOS, TOOLS_TEMPLATE, ids, serving, smollm
from tests.coordinator.front.test_openapi import SCHEMAS, validator

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

PATH = "/v1/responses"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "description": "Today's.", "parameters": CITY}
EVENT_TYPES = {
    kind.model_fields["type"].annotation.__args__[0]: kind for kind in ResponseStreamEvent.__origin__.__args__
}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


def custom(definition, syntax="lark"):
    return {"type": "custom", "name": "edit", "format": {"type": "grammar", "syntax": syntax, "definition": definition}}


def script(server, *turns):
    server.engine.next_scripts = [[*ids(turn), EOS] for turn in turns]


def last_prompt(server):
    return smollm().text_of(server.engine.streams[-1].prompt, "prompt")


def without_ids(value):
    if isinstance(value, list):
        return list(map(without_ids, value))
    if not isinstance(value, dict):
        return value
    varying = ("id", "call_id", "created_at", "completed_at", "previous_response_id", "parsed", "parsed_arguments")
    return {name: without_ids(part) for name, part in value.items() if name not in varying}


async def typed_events(http, body):
    """Each is held to the SDK's type."""
    events = []
    for block in (await (await http.post(PATH, json={**body, "stream": True})).text()).split("\n\n")[:-1]:
        name, data = block.split("\n")
        events.append(event := json.loads(data.removeprefix("data: ")))
        assert name == f"event: {event['type']}"
        EVENT_TYPES[event["type"]].model_validate(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


@pytest.fixture
async def server():
    async with serving(chat_template=TOOLS_TEMPLATE) as server:
        yield server


@pytest.fixture
async def client(server):
    async with server.openai_client(strict=True) as client:
        yield client


async def test_a_tool_loop_is_the_same_streamed_or_not_stored_or_not_and_as_a_chat(server, client):
    thought, first_calls = "<think>Two cities.</think>", call("weather", city="Oslo") + call("weather", city="Łódź")
    turns = [thought + first_calls, f"<think>More.</think>Next {call('weather', city='Rome')} too", "Rain."]

    async def loop(streamed, stored):
        script(server, *turns)
        options = {"model": "smol", "instructions": "Be brief.", "tools": [WEATHER], "reasoning": {"effort": "high"}}
        items, replies = [{"role": "user", "content": "Hello"}], []
        for _ in turns:
            earlier = {"previous_response_id": replies[-1].id} if stored and replies else {}
            if streamed:
                async with client.responses.stream(input=items, **options, **earlier) as stream:
                    replies.append(await stream.get_final_response())
            else:
                replies.append(await client.responses.create(input=items, **options, **earlier))
            items = [] if stored else [*items, *replies[-1].output]
            for each in replies[-1].output:
                if each.type == "function_call":
                    items.append({"type": "function_call_output", "call_id": each.call_id, "output": "Wet."})
        return replies, [stream.prompt for stream in server.engine.streams[-len(turns) :]]

    replies, prompts = await loop(streamed=False, stored=False)
    kinds = [[item.type for item in reply.output] for reply in replies]
    assert kinds == [["reasoning", *["function_call"] * 2], ["reasoning", "message", "function_call"], ["message"]]
    assert (replies[0].output[0].content[0].text, replies[2].output_text) == ("Two cities.", "Rain.")
    assert json.loads(replies[0].output[2].arguments) == {"city": "Łódź"}
    usage = replies[0].usage
    assert (usage.input_tokens, usage.output_tokens) == (len(prompts[0]), len(ids(turns[0])) + 1)
    assert usage.input_tokens_details.cached_tokens == CACHED_TOKENS
    assert usage.output_tokens_details.reasoning_tokens == pytest.approx(len(ids(thought)), abs=1)
    assert thought in last_prompt(server)
    expected = [without_ids(reply.to_dict()) for reply in replies]
    for streamed, stored, server.engine.chunk_size in ((True, False, 1), (True, True, 7), (False, True, 7)):
        again, same_prompts = await loop(streamed, stored)
        assert [without_ids(reply.to_dict(warnings=False)) for reply in again] == expected
        assert same_prompts == prompts

    script(server, *turns)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    tools = [{"type": "function", "function": {name: part for name, part in WEATHER.items() if name != "type"}}]
    for prompt in prompts:
        reply = await client.chat.completions.create(model="smol", messages=messages, tools=tools)
        assert server.engine.streams[-1].prompt == prompt
        messages.append(message := reply.choices[0].message)
        messages += [{"role": "tool", "tool_call_id": each.id, "content": "Wet."} for each in message.tool_calls or ()]


async def test_a_coding_agent_s_tools_and_the_events_of_their_calls(server, http, caplog):
    files = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [WEATHER]}
    tools = [{"type": "web_search"}, custom('start: "+" /.+/ "\\n"'), files]
    items = [{"role": "developer", "content": [{"type": "input_text", "text": "Take care."}]}]
    body = {"input": items, "tools": tools, "store": False, "include": ["reasoning.encrypted_content"]}
    calls = call("edit", input='+"é"\n') + call("files__weather", city="Oslo") + call("made_up")
    script(server, f"<think>Hm.</think>So{calls}")
    events = await typed_events(http, body | {"prompt_cache_key": "a", "text": {"verbosity": "low"}})
    response = events[-1]["response"]
    validator(SCHEMAS["Response"]).validate(response)
    assert [event["type"] for event in (*events[:2], events[-1])] == [
        f"response.{status}" for status in ("created", "in_progress", "completed")
    ]
    assert response["output"] == [event["item"] for event in events if event["type"] == "response.output_item.done"]
    texts = ["".join(e.get("delta", "") for e in events if e.get("item_id") == it["id"]) for it in response["output"]]
    assert texts == ["Hm.", "So", '+"é"\n', '{"city": "Oslo"}', "{}"]
    assert [(item["type"], item.get("namespace"), item["name"]) for item in response["output"][2:]] == [
        ("custom_tool_call", None, "edit"),
        ("function_call", "files", "weather"),
        ("function_call", None, "made_up"),
    ]
    assert "pattern" in server.engine.streams[-1].sampling.grammar and "pattern" not in last_prompt(server)
    assert all(text in last_prompt(server) for text in ("start: ", "On disk.", "Take care."))

    result = {"type": "custom_tool_call_output", "call_id": response["output"][2]["call_id"], "output": "Done."}
    assert (await http.post(PATH, json=body | {"input": [*items, *response["output"], result]})).status == 200
    assert calls in last_prompt(server) and "tool\nDone." in last_prompt(server)
    assert caplog.text.count("Leaving out tools of type 'web_search'") == 1 and "unknown" not in caplog.text
    assert (await http.get(f"{PATH}/{response['id']}")).status == 404


async def test_formats_and_the_choice_of_tools(server, client):
    class Place(pydantic.BaseModel):
        city: str

    script(server, '{"city": "Oslo"}')
    reply = await client.responses.parse(model="smol", input="Where?", text_format=Place, reasoning={"effort": "none"})
    assert reply.output_parsed == Place(city="Oslo") and '"city"' in server.engine.streams[-1].sampling.grammar
    assert last_prompt(server).rstrip().endswith("<think></think>")
    await client.responses.create(model="smol", input="a", extra_body={"guided_grammar": 'root ::= "yes"', "top_k": 3})
    assert '"yes"' in server.engine.streams[-1].sampling.grammar and server.engine.streams[-1].sampling.top_k == 3
    edit, tools = {"type": "custom", "name": "edit"}, [WEATHER, custom("ab+", "regex")]
    for choice in (edit, {"type": "allowed_tools", "mode": "required", "tools": [edit, {"type": "web_search"}]}):
        await client.responses.create(model="smol", input="a", tools=tools, tool_choice=choice)
        grammar = server.engine.streams[-1].sampling.grammar
        assert "ab+" in grammar and "weather" not in grammar


async def test_replies_that_are_cut_off_empty_or_failed(server, http, client):
    script(server, "<think>One two three four five six", "")
    *_, last = await typed_events(http, {"input": "a", "max_output_tokens": 6})
    assert (last["type"], last["response"]["status"]) == ("response.incomplete", "incomplete")
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [(item["type"], item["status"]) for item in last["response"]["output"]] == [("reasoning", "incomplete")]
    assert [item.content[0].text for item in (await client.responses.create(model="smol", input="a")).output] == [""]

    server.engine.script = ids("Hi")
    server.engine.error.set_result(GenerationError("It broke."))
    *_, failed = await typed_events(http, {"input": "a"})
    assert failed["response"]["error"] == {"code": "server_error", "message": "It broke."}
    with pytest.raises(openai.APIError, match="It broke"):
        async with client.responses.stream(model="smol", input="a") as stream:
            await stream.until_done()


async def test_a_large_request_continues_and_instructions_do_not_carry_over(server, client):
    padded = {"model": "smol", "extra_body": {"padding": "x" * 300_000}}
    first = await client.responses.create(input="One", instructions="Be brief.", **padded)
    await client.responses.create(input="Two", previous_response_id=first.id, **padded)
    assert all(text in last_prompt(server) for text in ("One", "Hi there", "Two"))
    assert "Be brief." not in last_prompt(server)


async def test_stored_responses_are_private_to_a_key_and_expire():
    async def outcome(request):
        body = await (response := await request).json()
        return response.status, body["error"]["message"] if body.get("error") else body

    async with (
        serving(api_key=["one", "two"]) as server,
        server.session("one") as own,
        server.session("two") as other,
        server.session() as keyless,
    ):
        _, made = await outcome(own.post(PATH, json={"input": "a"}))
        path, onwards = f"{PATH}/{made['id']}", {"input": "b", "previous_response_id": made["id"]}

        async def tries(http):
            return [await outcome(each) for each in (http.get(path), http.post(PATH, json=onwards), http.delete(path))]

        assert [status for status, _ in await tries(keyless)] == [401] * 3
        refusals = await tries(other)
        assert [status for status, _ in refusals] == [404, 400, 404]
        got, continued, deleted = await tries(own)
        assert (got, continued[0], deleted[1]["deleted"]) == ((200, made), 200, True)
        assert await tries(own) == refusals, "another key's id looks like one that is not there"

        server.engine.responses = ResponseStore(max_bytes=1)
        _, made = await outcome(own.post(PATH, json={"input": "a"}))
        error = (await (await own.post(PATH, json={"previous_response_id": made["id"]})).json())["error"]
        assert error["code"] == "previous_response_not_found" and "has expired" in error["message"]


async def test_an_error_names_the_field_as_the_client_spelled_it(http):
    hosted, impossible = {"type": "web_search"}, {"type": "object", "not": {}}
    image = {"role": "user", "content": [{"type": "input_image", "image_url": "a"}]}
    inside = {"type": "namespace", "name": "n", "tools": [WEATHER | {"parameters": impossible, "strict": True}]}
    for fields, param in (
        ({"input": None}, "input"),
        ({"input": 5}, "input"),
        ({"input": [5]}, "input[0]"),
        ({"input": [{"type": "reasoning"}]}, "input"),
        ({"input": "a " * CONTEXT}, "input"),
        ({"input": [image]}, "input"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id"),
        ({"max_output_tokens": CONTEXT}, "max_output_tokens"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema", "schema": impossible}}}, "text.format.schema"),
        ({"tools": [hosted], "tool_choice": hosted}, "tool_choice.type"),
        ({"tools": [hosted], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "f"}}, "tool_choice.name"),
        ({"tools": [WEATHER, WEATHER]}, "tools[1].name"),
        ({"tools": [hosted, WEATHER | {"name": "<"}]}, "tools[1].name"),
        ({"tools": [hosted, inside]}, "tools[1].tools[0].parameters"),
        ({"tools": [custom("start: nothing")]}, "tools[0].format"),
        ({"tools": [hosted, custom("[", "regex")]}, "tools[1].format"),
        ({"guided_grammar": 'start: "a"+', "stop": "b"}, "stop"),
        ({"text": {"format": {"type": "json_object"}}, "response_format": {"type": "text"}}, "response_format"),
        ({"structured_outputs": {"regex": "(", "x": json.loads("[" * 600 + "]" * 600)}}, "structured_outputs.regex"),
        ({"background": True}, "background"),
        ({"n": 2}, "n"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
    ):
        response = await http.post(PATH, json={"input": "a"} | fields)
        error = (await response.json())["error"]
        assert (response.status, error["param"]) == (400, param), error
        assert f"'{param}'" in error["message"] or error["code"] == "context_length_exceeded", error
