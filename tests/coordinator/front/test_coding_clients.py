"""Requests in the shapes that Codex and Claude Code give them, and what they may cost."""

import json
import re
from itertools import pairwise

import pytest

from shardline.coordinator.front import service
from shardline.coordinator.front.http import adapter
from shardline.coordinator.front.openai.request import read_openai_request
from shardline.coordinator.front.responses.request import read_turn
from shardline.errors import InvalidRequestError
from tests.coordinator.front.agent_turns import PATH
from tests.coordinator.front.scripted import CONTEXT, EOS, TOOLS_TEMPLATE, ids, serving, settings, smollm
from tests.coordinator.front.test_messages import IMAGE, text
from tests.coordinator.front.test_responses import WEATHER, call, custom, last_prompt, typed_events

CODEX = {"originator": "codex_cli_rs", "Accept": "text/event-stream", "session_id": "1", "OpenAI-Beta": "responses=1"}
CLAUDE = {"anthropic-version": "2023-06-01", "anthropic-beta": "claude-code-20250219,effort-2025-11-24", "x-app": "cli"}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
REMINDER = "<system-reminder>\nThe todo list is empty.\n</system-reminder>"


def codex(output):
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Ask first."}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Look."}]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So."}], "phase": None},
        {"type": "function_call", "name": "view_image", "arguments": '{"path":"a.png"}', "call_id": "call_1"},
        {"type": "function_call_output", "call_id": "call_1", "output": output},
    ]
    view = {"type": "function", "name": "view_image", "strict": False, "parameters": PATH}
    return {
        "model": "smol",
        "instructions": "You are a coding agent.",
        "input": items,
        "tools": [view, {"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": None,
        "store": False,
        "stream": True,
        "include": [],
        "prompt_cache_key": "1",
        "client_metadata": {"x-codex-installation-id": "1"},
    }


def claude_code(result, *beside):
    use = {"type": "tool_use", "id": "toolu_1", "name": "Read", "input": {"path": "a"}}
    answer = {"type": "tool_result", "tool_use_id": "toolu_1", "cache_control": {"type": "ephemeral"}, **result}
    return {
        "model": "smol",
        "system": [text("x-anthropic-billing-header: cc_version=2; cch=1;"), text("You are a coding agent.")],
        "messages": [
            {"role": "user", "content": [text(REMINDER), text("Look.")]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "a"}, use]},
            {"role": "user", "content": [answer, *beside]},
        ],
        "tools": [{"name": "Read", "input_schema": {"$schema": "http://json-schema.org/draft-07/schema#", **PATH}}],
        "metadata": {"user_id": '{"session_id":"1"}'},
        "max_tokens": 32000,
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "stream": True,
    }


@pytest.fixture
async def server():
    async with serving(chat_template=TOOLS_TEMPLATE) as server:
        yield server


async def test_what_the_model_sees_of_claude_codes_results(server, http):
    note = "[A block of type {} was left out: this model reads only text.]"
    plain = {"type": "document", "source": {"type": "text", "data": "D"}}
    found = {"type": "search_result", "title": "T", "source": "S", "content": [text("C")]}
    for result, beside, expected in (
        ({"content": "a", "is_error": False}, [], "a"),
        ({"content": "a", "is_error": True}, [], "Error: a"),
        ({"content": "Error: a", "is_error": True}, [], "Error: a"),
        ({"content": [plain, found, PDF]}, [], f"D\nT\nS\nC\n{note.format('document')}"),
        ({"content": "a"}, [PDF], f"a<|im_end|>\n<|im_start|>user\n{note.format('document')}"),
        ({"content": "a"}, [IMAGE], f"a<|im_end|>\n<|im_start|>user\n{note.format('image')}"),
        ({"content": "a"}, [text(REMINDER)], f"a\n\n{REMINDER}"),
        ({"content": "a"}, [text(REMINDER), text("No.")], f"a<|im_end|>\n<|im_start|>user\n{REMINDER}\nNo."),
    ):
        response = await http.post("/v1/messages?beta=true", json=claude_code(result, *beside), headers=CLAUDE)
        assert "message_stop" in await response.text()
        assert last_prompt(server).endswith(f"tool\n{expected}<|im_end|>\n<|im_start|>assistant\n")


async def test_an_image_that_codex_has_viewed_does_not_end_its_session(server, http):
    output = [{"type": "input_text", "text": "a"}, {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]
    response = await http.post("/v1/responses", json=codex(output), headers=CODEX)
    assert "response.completed" in await response.text()
    assert "tool\na\n[A block of type input_image was left out" in last_prompt(server)


async def test_each_is_told_of_a_full_context_in_the_form_that_makes_it_compact(http):
    long = " a" * CONTEXT
    body = claude_code({"content": long})
    counted = await (await http.post("/v1/messages/count_tokens?beta=true", json=body, headers=CLAUDE)).json()
    error = (await (await http.post("/v1/messages?beta=true", json=body, headers=CLAUDE)).json())["error"]
    numbers = re.search(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"]).groups()
    assert list(map(int, numbers)) == [counted["input_tokens"], CONTEXT - 1]

    response = await http.post("/v1/responses", json=codex(long), headers=CODEX)
    assert (response.status, response.content_type) == (200, "text/event-stream")
    assert re.fullmatch(
        r'event: response.failed\ndata: .*"code":"context_length_exceeded".*\n\n', await response.text()
    )
    assert (await http.post("/v1/responses", json=codex(long))).status == 400


async def test_a_response_that_holds_a_call_is_kept_alive_by_events(server, http, client, monkeypatch):
    monkeypatch.setattr(adapter, "KEEP_ALIVE_SECONDS", -1)
    server.engine.script = [*ids(call("weather", city="Oslo")), EOS]
    body = {"model": "smol", "input": "a", "tools": [WEATHER]}
    assert sum(event["type"] == "response.in_progress" for event in await typed_events(http, body)) > 5
    async with client.responses.stream(**body) as stream:
        assert [item.name for item in (await stream.get_final_response()).output] == ["weather"]


def test_what_tools_expand_to_has_a_limit():
    def refusal(tools):
        with pytest.raises(InvalidRequestError) as caught:
            read_turn(json.dumps({"input": "a", "tools": tools}).encode(), ["smol"], None)
        return caught.value.field

    assert refusal([{"type": "namespace", "name": "n" * 10_000, "tools": [WEATHER]}]) == "tools[0].name"
    names = ["start", *"abcde"]
    rules = "".join(f"{name}:{f' {inner}' * 8}\n" for name, inner in pairwise(names))
    assert refusal([custom(f'{rules}e: "abcdefghij"') | {"name": f"f{n}"} for n in range(10)]) == "tools"


async def test_what_open_responses_keep_beyond_their_prompts_has_a_limit(monkeypatch):
    monkeypatch.setattr(service, "_HEAVY_BYTES", 50_000)
    monkeypatch.setattr(service, "MAX_KEPT_BYTES", 150_000)
    # The template prints no ids, so the prompt is short.
    items = [{"type": "function_call_output", "call_id": "x" * 40_000, "output": "a"}]
    async with serving(api_key=["one", "two"]) as server, server.session("one") as own, server.session("two") as other:

        async def continued(http):
            first = await (await http.post("/v1/responses", json={"input": items})).json()
            return {"previous_response_id": first["id"], "input": items, "stream": True}

        onwards, others = await continued(own), await continued(other)
        server.engine.script = ids("Hi")
        held = await own.post("/v1/responses", json=onwards)
        assert (held.status, (await own.post("/v1/responses", json=onwards)).status) == (200, 429)
        held.close()
        assert await server.engine.aborted()
        tries = ((own, onwards), (other, others), (own, {"input": "a", "stream": True}))
        streams = [await http.post("/v1/responses", json=body) for http, body in tries]
        assert [stream.status for stream in streams] == [200] * 3


def test_a_request_does_not_keep_its_list_of_allowed_ids():
    body = json.dumps({"prompt": "a", "allowed_token_ids": [300] * 1000}).encode()
    generation = read_openai_request(body, False, ["smol"]).generation
    kept, _, [job] = service._read_jobs(lambda: (generation, None), settings(), 0, service.Backend(smollm(), CONTEXT))
    assert kept.allowed_token_ids is None and len(job.sampling.allowed_token_ids) == 4
