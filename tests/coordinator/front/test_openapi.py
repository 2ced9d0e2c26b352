"""The OpenAPI document and docs/api.md say what the code does."""

import json
import re
from pathlib import Path

import jsonschema
import pytest

from shardline.coordinator.front.http.missing_routes import MISSING_ROUTES
from shardline.coordinator.front.http.openapi import document
from shardline.coordinator.front.openai.request import UNSUPPORTED, read_openai_request
from shardline.errors import InvalidRequestError
from tests.coordinator.front.scripted import EOS, HELLO, TOOLS_TEMPLATE, events, ids, serving

SCHEMAS = document(["smol"])["components"]["schemas"]
DOC = Path(__file__).parents[3] / "docs" / "api.md"
LEAST = {
    "ChatRequest": {"messages": HELLO, "logprobs": True, "prompt_logprobs": 0},
    "CompletionRequest": {"prompt": "a", "echo": True},
}


def closed(schema):
    """With no room for a field that it does not list."""
    if isinstance(schema, list):
        return [closed(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    return {key: closed(part) for key, part in schema.items()} | (
        {"additionalProperties": False} if "properties" in schema else {}
    )


def validator(schema):
    return jsonschema.Draft202012Validator(closed({**schema, "components": {"schemas": SCHEMAS}}))


def read(name, **fields):
    return read_openai_request(json.dumps(LEAST[name] | fields).encode(), name == "ChatRequest", ["smol"])


async def test_the_document_has_every_route_and_only_sound_schemas(server, http):
    served = await (await http.get("/openapi.json")).json()
    routes = {(route.method, route.resource.canonical) for route in server.front._http.app.router.routes()}
    documented = {(method.upper(), path) for path, methods in served["paths"].items() for method in methods}
    assert documented == {route for route in routes if route[0] != "HEAD"}
    assert set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(served))) | {"ChatChunk"} == set(SCHEMAS)
    for schema in SCHEMAS.values():
        jsonschema.Draft202012Validator.check_schema(schema)


@pytest.mark.parametrize("name", LEAST)
def test_the_code_and_the_document_agree_on_types_and_bounds(name):
    def is_read(value):
        try:
            return bool(read(name, **{field: value}))
        except InvalidRequestError:
            return False

    related = {"model", "best_of", "tool_choice", "prompt", "messages"}  # What these may be depends on more.
    for field, schema in SCHEMAS[name]["properties"].items():
        if field not in related:
            first = schema.get("anyOf", [{}])[0]
            bounds = [first.get(key, 0) for key in ("minimum", "maximum")]
            near = [bound + step for bound in bounds for step in (-1, 0, 1)]
            for value in (*near, 0.5, True, "{}", [], ["a"], [5], {}, None, *first.get("enum", ())):
                assert is_read(value) == validator(schema).is_valid(value), (field, value)


async def test_replies_fit_the_document():
    everything = {"n": 2, "prompt_logprobs": 1, "return_token_ids": True, "stream_options": {"include_usage": True}}
    chat = {"messages": HELLO, "tools": [{"function": {"name": "f"}}], "logprobs": True, "top_logprobs": 1}
    cases = [
        ("/v1/chat/completions", chat | everything, "Chat", "ChatChunk"),
        ("/v1/completions", {"prompt": "a b", "echo": True, "logprobs": 1, **everything}, "Completion", "Completion"),
        ("/tokenize", {"messages": HELLO, "return_token_strs": True}, "Tokens", None),
        ("/detokenize", {"tokens": [5]}, "Text", None),
        ("/detokenize", {}, "Error", None),
        ("/v1/messages", {"messages": HELLO, "tools": [{"name": "f"}], "max_tokens": 99}, "MessagesReply", None),
        ("/v1/messages", {}, "MessagesError", None),
        ("/v1/messages/count_tokens", {"messages": HELLO}, "TokenCount", None),
        ("/version", None, "Version", None),
        ("/v1/models", None, "Models", None),
        ("/ready", None, "Probe", None),
    ]
    async with serving(chat_template=TOOLS_TEMPLATE) as server, server.session() as http:
        whole, broken = (f'<tool_call>{{"name": "f", "arguments": {{"a": 1{end}' for end in ("}}</tool_call>", ""))
        server.engine.script = [*ids(f"<think>Hm.</think>So{whole}{broken}"), EOS]
        for path, body, name, chunk_name in cases:
            response = await (http.get(path) if body is None else http.post(path, json=body))
            validator(SCHEMAS[name]).validate(await response.json())
            for chunk in await events(http, path, body) if chunk_name else ():
                validator(SCHEMAS[chunk_name]).validate(chunk)


def test_the_page_names_every_field_and_route():
    named = set(re.findall(r"`(?:GET |POST )?([^`\s]+)`", DOC.read_text()))
    fields = {field for name in (*LEAST, "Message") for field in SCHEMAS[name]["properties"]}
    missing_routes = {path for *_, paths in MISSING_ROUTES for path in paths}
    assert not (fields | set(UNSUPPORTED) | set(document(["smol"])["paths"]) | missing_routes) - named


def test_every_default_fits_its_field():
    fields = [field for schema in SCHEMAS.values() for field in schema.get("properties", {}).values()]
    with_default = [part for field in fields for part in (field, *field.get("anyOf", ())) if "default" in part]
    assert with_default
    for field in with_default:
        validator(field).validate(field["default"])
