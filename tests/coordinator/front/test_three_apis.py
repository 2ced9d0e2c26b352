"""What holds alike for chat, Responses and Messages."""

from itertools import pairwise

import pytest

from shardline.batch.answers import CUT_SHORT, text_and_finish_reason, token_counts
from shardline.batch.rows import Row, read_request, result_line
from shardline.batch.sender import Models, Sender, Server
from tests.coordinator.front.agent_turns import BODIES, REMINDER, TURNS
from tests.coordinator.front.scripted import CONTEXT, EOS, TOOLS_TEMPLATE, ids, serving, smollm


async def test_an_agents_turns_give_the_same_prompts_and_each_extends_the_last():
    async with serving(chat_template=TOOLS_TEMPLATE) as server, server.session() as http:
        server.engine.max_model_len = server.engine.max_model_len * 8
        prompts = {}
        for path, body in BODIES.items():
            for turn in range(TURNS):
                assert (await http.post(path, json=body(turn))).status == 200
            prompts[path] = [stream.prompt for stream in server.engine.streams[-TURNS:]]
    chat, responses, messages = prompts.values()
    assert chat == responses == messages
    assert all(later[: len(earlier)] == earlier != later for earlier, later in pairwise(chat))


async def test_the_engine_is_told_which_replies_stream():
    async with serving(chat_template=TOOLS_TEMPLATE) as server, server.session() as http:
        for path, body in BODIES.items():
            for stream in (False, True):
                await (await http.post(path, json=body(0) | {"stream": stream})).read()
    assert [stream.is_streamed for stream in server.engine.streams] == [False, True] * len(BODIES)


@pytest.mark.parametrize("url", BODIES)
@pytest.mark.parametrize(
    ("script", "defaults", "expected"),
    [
        ("Hi there", {}, ("Hi there", "stop")),
        ("Hi there", {"max_tokens": 1}, ("Hi", "length")),
        ('So<tool_call>{"name": "Read", "arguments": {}}</tool_call>', {}, ("So", "tool_calls")),
    ],
)
async def test_a_batch_row_may_name_any(url, script, defaults, expected):
    body = {name: value for name, value in BODIES[url](0).items() if not name.startswith("max_")} | {"stream": True}
    request = read_request({"url": url, "body": body}, {"model": "smol", **defaults})
    async with serving(chat_template=TOOLS_TEMPLATE) as server:
        server.engine.script = [*ids(script), EOS]
        async with Sender(Server(server.front.http_url, "smol", 1, 30.0, None)) as sender:
            outcome = await sender.send(request, Models({"smol": CONTEXT}))
    (stream,) = server.engine.streams
    assert text_and_finish_reason(outcome.body) == expected and "system_fingerprint" in outcome.body
    assert stream.sampling.max_tokens == defaults.get("max_tokens", CONTEXT - len(stream.prompt))
    generated = defaults.get("max_tokens", len(server.engine.script))
    assert token_counts(outcome.body) == {"prompt_tokens": len(stream.prompt), "completion_tokens": generated}
    line = result_line(Row(1, "in.jsonl", 1, "a", request), outcome)
    assert any(mark in line for mark in CUT_SHORT) == (expected[1] == "length")


async def test_a_system_message_after_a_result_keeps_the_prefix_of_a_template_that_refuses_it():
    """As Qwen3.5's does, which also prints only the reasoning since the user's last turn."""
    template = """{% for m in messages %}
{% if m.role == 'system' and not loop.first %}{{ raise_exception('Not here.') }}{% endif %}
{% if not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}{{ m.reasoning_content }}{% endif %}
<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>
{% endfor %}"""
    async with serving(chat_template=template) as server, server.session() as http:
        for turn in (2, 3):
            await http.post("/v1/messages", json=BODIES["/v1/messages"](turn) | {"tools": []})
    earlier, later = (smollm().text_of(stream.prompt, "prompt") for stream in server.engine.streams)
    assert "Step 0" in earlier and later.startswith(earlier) and REMINDER in later
