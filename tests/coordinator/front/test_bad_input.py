"""Bad and oversized requests get a quick refusal that names the field."""

import json

import pytest

from shardline.coordinator.front import json_text
from shardline.coordinator.front.http.missing_routes import MISSING_ROUTES
from shardline.coordinator.front.limits import MAX_DEPTH, MAX_TOOLS
from shardline.coordinator.front.openai.request import read_openai_request
from shardline.errors import InvalidRequestError
from tests.coordinator.front.scripted import CONTEXT, HELLO, TOOLS_TEMPLATE, VOCAB, smollm

NAN = float("nan")


def nested(levels):
    return json.loads('{"a":' * levels + "1" + "}" * levels)


def tool(name="f", **function):
    return {"type": "function", "function": {"name": name, **function}}


def after_call(**function):
    return [*HELLO, {"role": "assistant", "tool_calls": [tool(**function)]}]


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def prepare_chat(**fields):
    request = read_openai_request(json.dumps({"messages": HELLO, **fields}).encode(), True, ["smol"])
    model = smollm(False, TOOLS_TEMPLATE)
    jobs = model.prepare(request.generation, CONTEXT)
    if jobs[0].grammar:
        model.dialect.grammars.build(jobs[0].grammar)
    return jobs


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"tools": {}}, "tools"),
        ({"tools": [tool(f"f{n}") for n in range(MAX_TOOLS + 1)]}, "tools"),
        ({"tools": [5]}, "tools[0]"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type"),
        ({"tools": [tool(None)]}, "tools[0].function.name"),
        ({"tools": [tool("a<b")]}, "tools[0].function.name"),
        ({"tools": [tool(), tool()]}, "tools[1].function.name"),
        ({"tools": [tool(description="\ud800")]}, "tools[0].function.description"),
        ({"tools": [tool(parameters=[])]}, "tools[0].function.parameters"),
        ({"tools": [tool(parameters={"maximum": NAN})]}, "tools[0]"),
        ({"tools": [tool(parameters={"\ud800": 1})]}, "tools[0]"),
        ({"tools": [tool(parameters=nested(MAX_DEPTH))]}, "tools[0]"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "any", "tools": [tool()]}, "tool_choice"),
        ({"tool_choice": tool("g"), "tools": [tool()]}, "tool_choice.function.name"),
        ({"tool_choice": {"type": "allowed_tools"}, "tools": [tool()]}, "tool_choice.allowed_tools.mode"),
        ({"messages": after_call(arguments=5)}, "messages[1].tool_calls[0].function.arguments"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content[0].type"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (schema_format(None), "response_format.json_schema.schema"),
        (schema_format(nested(MAX_DEPTH + 1)), "response_format.json_schema.schema"),
        (schema_format({"type": "whale"}), "response_format.json_schema.schema"),
        ({"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_choice": [1]}, "guided_choice"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"chat_template_kwargs": {"a": [NAN]}}, "chat_template_kwargs"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"stop": ["\udfff"]}, "stop"),
        ({"echo": True}, "echo"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_field_of_a_chat_is_refused_by_name(fields, field):
    with pytest.raises(InvalidRequestError) as refusal:
        prepare_chat(**fields)
    assert refusal.value.field == field
    assert field in str(refusal.value) and len(str(refusal.value).encode()) < 400


def test_the_limit_on_depth_is_as_stated():
    assert prepare_chat(chat_template_kwargs=nested(MAX_DEPTH))
    with pytest.raises(InvalidRequestError, match=f"over {MAX_DEPTH} levels"):
        prepare_chat(chat_template_kwargs=nested(MAX_DEPTH + 1))


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "\ud800"}, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, "model"),
        ("/detokenize", {"tokens": "a"}, "tokens"),
        ("/detokenize", {"tokens": [5, VOCAB]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/v1/completions", {"prompt": ["a"] * 1025}, "prompt"),
        ("/v1/completions", {"prompt": ["a"] * 9, "n": 128}, "n"),
        ("/v1/completions", {"prompt": ["a", ""]}, "prompt"),
    ],
    ids=lambda value: ascii(value)[:30],
)
async def test_a_bad_field_of_another_route_is_refused_by_name(http, path, body, field):
    response = await http.post(path, json=body)
    assert (response.status, (await response.json())["error"]["param"]) == (404 if field == "model" else 400, field)


async def test_vllms_other_routes_are_refused_by_name(http):
    paths = [path for *_, paths in MISSING_ROUTES for path in paths]
    for path, named in (*zip(paths, paths, strict=True), ("/v1/audio/transcriptions", "/v1/audio")):
        response = await http.post(path, json={})
        error = (await response.json())["error"]
        assert (response.status, error["message"].split()[0]) == (404, named)
        kind = {"type": "not_found_error"} if path.startswith("/v1/messages") else {"code": "route_not_supported"}
        assert kind.items() <= error.items()
    assert (await (await http.get("/scores")).json())["error"]["code"] is None


def test_json_in_pieces_is_the_same_text():
    value = {"a": [1, 20, 0, -3, 4.5, 6e30, 12345678901, [], [7], {"b": [8, 9]}, "1,]", None], "c": {}}
    assert "".join(json_text.json_pieces(value)) == json_text.to_json(value)


@pytest.mark.parametrize(
    ("entry", "limit_name"),
    [("7", "MAX_LISTED_INTEGERS"), *((entry, "MAX_OTHER_VALUES") for entry in ("[ ]", "-1", r'"1,\",[{"'))],
)
def test_the_values_in_a_long_body_are_bounded(entry, limit_name, monkeypatch):
    def parse(count):
        return json_text.parse_json(f'{{"a": [{",".join([entry] * count)}]}}'.ljust(2**20), "It")

    monkeypatch.setattr(json_text, limit_name, 5000)
    assert len(parse(4998)["a"]) == 4998
    with pytest.raises(InvalidRequestError, match="over 5000"):
        parse(5002)
