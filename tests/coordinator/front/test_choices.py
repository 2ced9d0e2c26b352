"""Several choices and prompts in one request, and what a reply says of its prompt."""

import asyncio

import pytest

from shardline.contracts.sampling import Sampling
from shardline.coordinator.front import limits
from shardline.errors import GenerationError
from tests.coordinator.front.scripted import CACHED_TOKENS, EOS, HELLO, ScriptedStream, events, ids, samples, serving
from tests.coordinator.replicas import LocalEngine, ManualGang, new_engine, submit

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

TEXTS = ["one", "two and a half", "three 🦩", "four, more or less"]


async def post(http, path="/v1/completions", **body):
    return await (await http.post(path, json=body)).json()


async def test_each_prompt_has_its_choices_in_turn_and_counts_once(server, http, client):
    body = {"prompt": ["Hello there", [5, 6, 7]], "n": 2, "seed": 7}
    server.engine.next_scripts = [[*ids(text), EOS] for text in TEXTS * 2]
    reply = await client.completions.create(model="smol", **body)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(TEXTS))
    assert [stream.prompt for stream in server.engine.streams] == [ids("Hello there")] * 2 + [[5, 6, 7]] * 2
    assert (reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (5, 2 * CACHED_TOKENS)
    assert reply.usage.completion_tokens == sum(len(ids(text)) + 1 for text in TEXTS)

    *chunks, last = await events(http, "/v1/completions", {**body, "stream_options": {"include_usage": True}})
    parts = [chunk["choices"][0] for chunk in chunks]
    for index, text in enumerate(TEXTS):
        own = [part for part in parts if part["index"] == index]
        assert "".join(part["text"] for part in own) == text
        assert [part["finish_reason"] for part in own] == [None] * (len(own) - 1) + ["stop"]
    assert [part["index"] for part in parts] != sorted(part["index"] for part in parts)
    assert last["usage"] == reply.usage.to_dict()


async def test_a_choices_seed_depends_only_on_the_seed_and_its_number(server, http):
    for body in ({"prompt": "a", "seed": 7}, {"prompt": ["b", "a"], "seed": 7, "n": 2}, {"prompt": "a", "seed": 8}):
        await post(http, **body)
    alone, first, second, third, fourth, other = (stream.sampling.seed for stream in server.engine.streams)
    assert (alone, first, third, fourth) == (7, 7, 7, second) and second not in (7, other)


async def test_the_choices_of_a_streamed_chat_begin_in_order_though_the_first_is_late(server, client, monkeypatch):
    async def read(stream):
        if stream is server.engine.streams[0]:
            await server.engine.streams[-1].closed.wait()
        return await plain_read(stream)

    plain_read = ScriptedStream.read
    monkeypatch.setattr(ScriptedStream, "read", read)
    server.engine.next_scripts = [[*ids(text), EOS] for text in TEXTS]
    async with client.chat.completions.stream(model="smol", messages=HELLO, n=4) as stream:
        reply = await stream.get_final_completion()
    assert [(c.message.role, c.message.content) for c in reply.choices] == [("assistant", text) for text in TEXTS]


async def test_choices_are_admitted_all_or_none(server, http):
    server.front.service.engine = LocalEngine(engine := new_engine(3))
    ManualGang(engine)
    submit(engine, [1], Sampling(9, seed=0, grammar="a"))  # It waits for a compile.
    assert (await http.post("/v1/completions", json={"prompt": "a", "n": 3})).status == 429
    assert engine.stats().waiting == 1
    found = await samples(http)
    assert (found["shardline_requests_total:queue_full"], found["shardline_requests_total:abort"]) == (1, 0)


async def test_choices_that_the_queue_could_never_hold_are_not_told_to_retry():
    async with serving(max_queued_requests=2) as server, server.session() as http:
        assert len((await post(http, prompt="a", n=2))["choices"]) == 2
        for field, body in (("n", {"prompt": "a", "n": 3}), ("prompt", {"prompt": ["a"] * 3})):
            error = (await post(http, **body))["error"]
            assert error["param"] == field and "--max-queued-requests" in error["message"]


async def test_prompt_tokens_are_bounded_over_all_choices(http, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROMPT_TOKENS", 12)
    monkeypatch.setattr(limits, "MAX_LOGPROBS", 12)
    assert "choices" in await post(http, prompt=[[5, 6, 7]] * 2, n=2)
    for more in ({"n": 3}, {"prompt_logprobs": 2}):
        assert "limit of 12" in (await post(http, prompt=[[5, 6, 7]] * 2, **more))["error"]["message"]


async def test_one_choices_failure_or_a_disconnect_aborts_the_rest(server, http):
    server.engine.script = ids("Hi")
    response = await http.post("/v1/completions", json={"prompt": "a", "n": 3, "stream": True})
    response.close()
    await asyncio.wait_for(asyncio.gather(*(stream.closed.wait() for stream in server.engine.streams)), 20)
    server.engine.next_scripts = [[5] * 400, []]
    server.engine.error.set_result(GenerationError("NaN."))
    assert (await post(http, prompt="a", n=2, max_tokens=400))["error"]["message"] == "NaN."
    found = await samples(http)
    assert (found["shardline_requests_total:error"], found["shardline_requests_total:abort"]) == (1, 4)


@pytest.mark.parametrize("prompt", ["Né <|im_start|>a", ids("Né <|im_start|>a")])
async def test_echo_puts_the_prompt_and_its_logprobs_first(http, prompt):
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 2, "skip_special_tokens": False}
    (choice,) = (await post(http, **body))["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"] == "".join(logprobs["tokens"]) == "Né <|im_start|>aHi there"
    assert logprobs["token_logprobs"] == [None, -1, -2, -3, -4, -0.5, -0.5]
    assert logprobs["top_logprobs"][:2] == [None, {"<|im_end|>": -0.25, "é": -1}]
    assert logprobs["text_offset"] == [0, 1, 2, 3, 15, 16, 18]
    parts = [chunk["choices"][0] for chunk in await events(http, "/v1/completions", body)]
    assert "".join(part["text"] for part in parts) == choice["text"]
    assert {name: [value for part in parts for value in part["logprobs"][name]] for name in logprobs} == logprobs


async def test_no_tokens_may_be_asked_for_to_score_a_prompt(server, client):
    reply = await client.completions.create(model="smol", prompt="a b", echo=True, logprobs=0, max_tokens=0)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason, choice.logprobs.token_logprobs) == ("a b", "length", [None, -1])
    assert (reply.usage.completion_tokens, server.engine.streams[0].sampling.max_tokens) == (0, 1)


async def test_echo_alone_asks_the_engine_for_no_logprobs(server, http):
    assert (await post(http, prompt="a b", echo=True))["choices"][0]["text"] == "a bHi there"
    assert server.engine.streams[0].sampling.prompt_logprobs is None


async def test_prompt_logprobs_and_ids_are_where_vllm_puts_them(server, http):
    options = {"prompt_logprobs": 1, "return_token_ids": True, "return_tokens_as_token_ids": True}
    (choice,) = (await post(http, prompt=[5, 6], echo=True, logprobs=2, **options))["choices"]
    own, likeliest = (
        {"logprob": p, "rank": r, "decoded_token": f"token_id:{t}"} for p, r, t in ((-1, None, 6), (-0.25, 1, EOS))
    )
    assert (choice["prompt_token_ids"], choice["prompt_logprobs"]) == ([5, 6], [None, {"6": own, str(EOS): likeliest}])
    assert len(choice["logprobs"]["top_logprobs"][1]) == 3
    chat = await post(http, "/v1/chat/completions", messages=HELLO, **options)
    assert chat["prompt_token_ids"] == server.engine.streams[-1].prompt
    assert [int(next(iter(entry))) for entry in chat["prompt_logprobs"][1:]] == chat["prompt_token_ids"][1:]


async def test_priority_and_cache_salt_reach_the_engine_and_the_key_still_counts():
    async with serving(api_key=["one", "two"]) as server:
        for key, salt in (("one", None), ("one", "x"), ("one", "y"), ("two", "x"), ("one", "x")):
            async with server.session(key) as http:
                await post(http, prompt="a", cache_salt=salt, priority=-3)
    *different, again = ((stream.client, stream.cache_salt) for stream in server.engine.streams)
    assert len(set(different)) == 4 and again == different[1]
    assert server.engine.streams[0].sampling.priority == -3


@pytest.mark.parametrize(
    ("path", "body"), [("completions", {"prompt": "a"}), ("chat/completions", {"messages": HELLO})]
)
async def test_the_quick_way_to_write_a_chunk_agrees_with_the_general_one(server, http, path, body):
    server.front.service.model_names[0] = '"\0"'
    server.engine.script = [*ids('a "b"\n\\\0é'), EOS]
    body = {**body, "stream_options": {"include_usage": True}}
    quick, general = [await events(http, f"/v1/{path}", {**body, "return_token_ids": flag}) for flag in (False, True)]
    for chunk in quick + general:
        for part in (chunk, *chunk["choices"]):
            for name in ("id", "created", "token_ids", "prompt_token_ids"):
                part.pop(name, None)
    assert quick == general
