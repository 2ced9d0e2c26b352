"""A client's grammar is checked in a capped process, so it can crash or hold up nothing."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import pytest

from shardline.coordinator.front.grammar import pool as grammar_pool
from shardline.coordinator.front.grammar.builder import GrammarSource
from shardline.coordinator.front.grammar.pool import GrammarPool
from shardline.coordinator.front.parsing.parser import ReplyForm
from shardline.coordinator.front.text.reply_options import JsonFormat, ToolUse
from shardline.coordinator.front.turns import FairSemaphore
from shardline.errors import InvalidRequestError, QueueFullError
from tests.coordinator.front.scripted import EOS, HELLO, TOOLS_TEMPLATE, ids, serving
from tests.coordinator.front.text.dialects import chain, dialect, tool

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It needs /proc, and a limit on address space.")


def optional(count, stem="p"):
    return {"type": "object", "properties": {f"{stem}{i}": {"type": "string"} for i in range(count)}}


def source(schema):
    return GrammarSource.of(ReplyForm(), JsonFormat(schema, "f"))


def children(pool):
    pid = pool._server._process.pid
    return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.fixture
async def pool():
    pool = GrammarPool(dialect().grammars)
    yield pool
    pool.close()


async def test_grammars_that_crash_or_swamp_llguidance_are_a_400(server, http):
    for field, value, reason in [
        ("guided_json", {"const": {f"k{i}": 1 for i in range(40_000)}}, "nests too deeply, or takes more than"),
        ("guided_json", chain(250, 55), "nests too deeply"),
        ("guided_regex", "a?" * 100_000, "100000 groups and quantifiers"),
        # These two compile quickly, and would take gigabytes in mid-reply.
        ("guided_regex", "x{40}" + ".?" * 20_000, "20001 groups and quantifiers"),
        ("guided_json", {"patternProperties": {"^x{40}" + "(.|)" * 20_000: {}}}, "20001 groups and quantifiers"),
    ]:
        response = await http.post("/v1/completions", json={"prompt": "a", field: value})
        error = (await response.json())["error"]
        assert (response.status, error["param"]) == (400, field) and reason in error["message"]
    assert not server.engine.streams
    assert (await http.post("/v1/completions", json={"prompt": "a", "guided_json": optional(2), "n": 3})).status == 200
    (use,) = {stream.sampling.grammar_use for stream in server.engine.streams}
    assert use.group and use.choices == 3 and use.size_bytes == 0


@on_linux
async def test_slow_grammars_hold_up_no_other_request_and_end_with_their_clients(server, http, monkeypatch):
    monkeypatch.setattr(grammar_pool, "MAX_CPU_SECONDS", 600)
    monkeypatch.setattr(grammar_pool, "_SLOW_WAIT_SECONDS", 600)
    pool = server.front.service._grammars
    bodies = [{"prompt": "a", "guided_json": optional(7000, stem)} for stem in "abcdef"]
    slow = [asyncio.ensure_future(http.post("/v1/completions", json=body)) for body in bodies]
    await until(lambda: len(pool._slow._own[0]._waiters or ()) == 4)
    assert (await http.post("/v1/chat/completions", json={"messages": HELLO})).status == 200
    assert (await http.post("/v1/completions", json={"prompt": "a", "guided_json": optional(2)})).status == 200
    assert children(pool) and not any(request.done() for request in slow)
    for request in slow:
        request.cancel()
    await until(lambda: not children(pool) and not pool._slow._shared.locked())
    assert len(pool._cache) == 1 and len(server.engine.streams) == 2


@on_linux
async def test_the_caps_on_memory_and_time_each_refuse_a_grammar(pool, monkeypatch):
    monkeypatch.setattr(grammar_pool, "MAX_CPU_SECONDS", 0.2)
    with pytest.raises(InvalidRequestError, match=r"more than 0\.2 s"):
        await pool.check(source(optional(5000)), 0)
    monkeypatch.setattr(grammar_pool, "MAX_CPU_SECONDS", 600)
    # In this syntax, each argument with a reference gets a copy of the schema: 500 MB in our own Python.
    arguments = {f"p{i}": {"type": "array", "maxItems": i, "items": {"$ref": "#"}} for i in range(100)}
    plan = dialect("glm47").plan("", ToolUse((tool("f", arguments, description="a" * 5_000_000),), "required"))
    with pytest.raises(InvalidRequestError, match="256 MiB"):
        await pool.check(plan.grammar, 0)


async def test_a_large_schema_is_accepted_with_its_cost_and_checked_once_for_each_client(pool):
    schema = optional(5000) | {"required": [f"p{i}" for i in range(5000)]}
    (_, first), (_, second) = await asyncio.gather(*(pool.check(source(schema), 1) for _ in range(2)))
    assert first.size_bytes > 2**23 and first.seconds == second.seconds and first.group != second.group
    for client in (1, 2):
        await pool.check(source(optional(1)), client)
    assert len(pool._cache) == 3


async def test_the_checking_process_is_started_again_if_it_dies(pool):
    await pool.check(source(optional(1)), 0)
    os.kill(pool._server._process.pid, signal.SIGKILL)
    pool._server._process.wait()
    assert "p1" in (await pool.check(source(optional(2)), 0))[0]


async def test_clients_take_turns_and_only_one_that_waits_for_itself_is_turned_away():
    lane, served, release = FairSemaphore(2), [], asyncio.Event()

    async def use(client, patience=None):
        with await lane.acquire(client, patience):
            served.append(client)
            await release.wait()

    tasks = [asyncio.create_task(use(*each)) for each in [*[(1,)] * 5, (2, 0.001)]]
    with pytest.raises(TimeoutError):
        await asyncio.create_task(use(1, 0.01))
    release.set()
    await asyncio.gather(*tasks)
    assert served == [1, 1, 2, 1, 1, 1]


async def test_a_client_with_too_many_slow_grammars_is_told_to_retry(pool, monkeypatch):
    monkeypatch.setattr(grammar_pool, "_SLOW_WAIT_SECONDS", 0.01)
    with await pool._slow.acquire(0), await pool._slow.acquire(0), pytest.raises(QueueFullError, match="Retry later"):
        await pool.check(source(optional(7000)), 0)


async def test_a_stop_string_cannot_cut_a_format_or_a_forced_call_short():
    text, stops = '{"p0": "one, END"}', {"stop": ["END"], "stop_token_ids": ids(",")}
    tools = [{"type": "function", "function": {"name": "f", "parameters": optional(1)}}]
    async with serving(chat_template=TOOLS_TEMPLATE) as server, server.session() as http:

        async def answer(**fields):
            return await (await http.post("/v1/chat/completions", json={"messages": HELLO, **stops, **fields})).json()

        server.engine.script = [*ids(text), EOS]
        for format in ({"guided_json": optional(1)}, {"guided_choice": [text]}):
            (choice,) = (await answer(**format))["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == (text, "stop")
        assert (await answer(guided_regex=".*"))["error"]["param"] == "stop"
        assert (await answer(guided_regex=".*", stop=None))["error"]["param"] == "stop_token_ids"
        server.engine.script = [*ids(f'<tool_call>\n{{"name": "f", "arguments": {text}}}\n</tool_call>'), EOS]
        (choice,) = (await answer(tools=tools, tool_choice="required"))["choices"]
        assert choice["message"]["tool_calls"][0]["function"]["arguments"] == text
