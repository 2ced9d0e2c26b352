import asyncio
import io
import threading

import aiohttp
import openai
import pytest

from shardline.contracts.rpc import MAX_REQUEST_BYTES
from shardline.coordinator.front.text.tokenizer import Tokenizer
from shardline.errors import GenerationError, QueueFullError, UnavailableError
from tests.coordinator.front.scripted import CACHED_TOKENS, CONTEXT, EOS, HELLO, events, ids, samples, serving

# The openai client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


async def test_chat(server, client):
    reply = await client.chat.completions.create(model="org/alias", messages=HELLO)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "Hi there", "stop")
    assert (reply.model, reply.object, choice.logprobs) == ("org/alias", "chat.completion", None)
    prompt_tokens = len(server.engine.streams[0].prompt)
    assert reply.usage.to_dict() == {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": 3,
        "total_tokens": prompt_tokens + 3,
        "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
        "completion_tokens_details": {"reasoning_tokens": 0},
    }


async def test_streamed_chat_ends_with_usage(client):
    stream = await client.chat.completions.create(
        model="smol", messages=HELLO, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [chunk async for chunk in stream]
    assert [(c.choices[0].delta.role, c.choices[0].delta.content, c.choices[0].finish_reason) for c in chunks] == [
        ("assistant", "Hi", None),
        (None, " there", None),
        (None, "", "stop"),
    ]
    assert (last.choices, last.usage.completion_tokens) == ([], 3)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}


@pytest.mark.parametrize("chunk_size", [1, 3, 100])
@pytest.mark.parametrize(
    ("options", "text", "drawn", "reason"),
    [
        ({}, "a 🦩 two three", "a 🦩<|im_start|> two three<|im_end|>", "stop"),
        ({"stop": "wo th"}, "a 🦩 t", "a 🦩<|im_start|> two three", "stop"),
        ({"stop": ["🦩", "two"]}, "a ", "a 🦩", "stop"),
        ({"stop": "three!"}, "a 🦩 two three", "a 🦩<|im_start|> two three<|im_end|>", "stop"),
        ({"stop": "ab", "max_tokens": 1}, "a", "a", "length"),
        ({"stop": "a", "max_tokens": 1}, "", "a", "stop"),
        ({"stop_token_ids": [827], "skip_special_tokens": False}, "a 🦩<|im_start|>", "a 🦩<|im_start|> two", "stop"),
    ],
)
async def test_a_reply_is_the_joined_stream(server, http, chunk_size, options, text, drawn, reason):
    server.engine.script, server.engine.chunk_size = [*ids("a 🦩<|im_start|> two three"), EOS], chunk_size
    body = {"prompt": [5], "logprobs": 1, "return_token_ids": True, **options}
    whole = await (await http.post("/v1/completions", json=body)).json()
    chunks = await events(http, "/v1/completions", body)
    for choices in (whole["choices"], [chunk["choices"][0] for chunk in chunks]):
        assert "".join(choice["text"] for choice in choices) == text
        assert [token_id for choice in choices for token_id in choice["token_ids"]] == ids(drawn)
        assert sum(len(choice["logprobs"]["tokens"]) for choice in choices) == len(ids(drawn))
        assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + [reason]
    assert whole["usage"]["completion_tokens"] == len(ids(drawn))
    assert all(stream.closed.is_set() for stream in server.engine.streams)


async def test_completion_logprobs(client):
    reply = await client.completions.create(model="smol", prompt="Hello", logprobs=2, max_tokens=2)
    assert reply.choices[0].logprobs.to_dict() == {
        "tokens": ["Hi", " there"],
        "token_logprobs": [-0.5, -0.5],
        "top_logprobs": [{"Hi": -0.5, "<repo_name>": -9999}, {" there": -0.5, "<repo_name>": -9999}],
        "text_offset": [0, 2],
    }


async def test_chat_logprobs_hold_the_bytes_of_split_characters(server, client):
    server.engine.script = ids("🦩") * 100
    reply = await client.chat.completions.create(
        model="smol", messages=HELLO, logprobs=True, top_logprobs=2, max_tokens=len(server.engine.script)
    )
    content = reply.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in content).decode() == "🦩" * 100
    assert content[0].token.startswith("bytes:\\xf0")
    assert [other.logprob for other in content[0].top_logprobs] == [-0.5, -9999]


async def test_token_ids_in_and_out_without_a_tokenizer():
    async with serving(skip_tokenizer_init=True) as server, aiohttp.ClientSession() as http:
        response = await http.post(f"{server.front.http_url}/v1/completions", json={"prompt": [5], "logprobs": 0})
        (choice,) = (await response.json())["choices"]
    assert (choice["text"], choice["token_ids"]) == ("", server.engine.script)
    assert choice["logprobs"]["tokens"][-1] == f"token_id:{EOS}"


async def test_models(client):
    assert [(m.id, m.max_model_len) async for m in client.models.list()] == [("smol", CONTEXT), ("org/alias", CONTEXT)]
    assert (await client.models.retrieve("org/alias")).id == "org/alias"
    with pytest.raises(openai.NotFoundError, match="smol") as refusal:
        await client.completions.create(model="other", prompt="Hello")
    assert refusal.value.code == "model_not_found"


async def test_a_bad_field_has_openais_error_shape(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        await client.chat.completions.create(model="smol", messages=HELLO, n=0, stream=True)
    assert (refusal.value.type, refusal.value.param) == ("invalid_request_error", "n")


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "message"),
    [
        ("POST", "/v1/completions", b"", 400, "not valid JSON"),
        ("POST", "/v1/completions", b'{"prompt": "\xff"}', 400, "not valid JSON"),
        ("POST", "/v1/completions", b"[1]", 400, "JSON object"),
        ("POST", "/v1/completions", b"[" * 100_000, 400, "too deeply"),
        ("POST", "/chat/completions", b"{}", 404, "ends in /v1"),
        ("GET", "/v1/completions", b"", 405, "takes POST"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_malformed_request_is_explained(http, method, path, body, status, message):
    response = await http.request(method, path, data=body)
    assert response.status == status
    assert message in (await response.json())["error"]["message"]


async def test_an_undecodable_body_does_not_fail_the_next_request(http):
    response = await http.post("/v1/completions", data=b"not gzip" * 9, headers={"Content-Encoding": "gzip"})
    assert response.status == 400
    assert (await http.post("/v1/completions", json={"prompt": "Hello"})).status == 200


@pytest.mark.parametrize("chunked", [None, True])
async def test_the_body_has_a_limit(http, chunked):
    async def parts():
        yield b" " * (MAX_REQUEST_BYTES + 1)

    response = await http.post("/v1/completions", data=parts() if chunked else io.BytesIO(await anext(parts())))
    assert response.status == 413
    assert str(MAX_REQUEST_BYTES) in (await response.json())["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("error", "status"), [(QueueFullError("Full."), 429), (UnavailableError("Gone."), 503)])
async def test_the_engines_refusal_is_the_status(server, client, stream, error, status):
    server.engine.no_room = error
    with pytest.raises(openai.APIStatusError, match=str(error)) as refusal:
        await client.completions.create(model="smol", prompt="Hello", stream=stream)
    assert (refusal.value.status_code, refusal.value.response.headers["Retry-After"]) == (status, "1")


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(GenerationError("NaN."), 500, "NaN"), (UnavailableError("Died."), 503, "Died"), (KeyError(), 500, "Its log")],
)
async def test_a_failure_in_mid_reply_reaches_the_client(server, client, error, status, message):
    server.engine.script = ids("Hi")
    server.engine.error.set_result(error)
    stream = await client.completions.create(model="smol", prompt="Hello", stream=True)
    assert (await anext(stream)).choices[0].text == "Hi"
    with pytest.raises(openai.APIError, match=message):
        await anext(stream)
    with pytest.raises(openai.APIStatusError, match=message) as failure:
        await client.completions.create(model="smol", prompt="Hello")
    assert failure.value.status_code == status


@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_aborts_the_request(server, http, stream, caplog):
    server.engine.script = []

    async def ask():
        async with http.post("/v1/completions", json={"prompt": "Hello", "stream": stream}) as response:
            await response.read()

    asking = asyncio.create_task(ask())
    await server.engine.submitted.wait()
    asking.cancel()
    assert await server.engine.aborted()
    assert (await samples(http))["shardline_requests_total:abort"] == 1
    assert not caplog.records


async def test_a_long_prompt_does_not_hold_up_others(http, monkeypatch):
    started, released = threading.Event(), threading.Event()

    def slow_encode(*arguments):
        started.set()
        return [5] if released.wait(20) else []

    monkeypatch.setattr(Tokenizer, "encode_packed", slow_encode)
    long = asyncio.ensure_future(http.post("/v1/completions", json={"prompt": "word " * 1000}))
    await asyncio.to_thread(started.wait, 20)
    assert (await http.post("/v1/completions", json={"prompt": [5]})).status == 200
    released.set()
    assert (await long).status == 200


async def test_a_reader_that_has_stopped_is_sent_no_more_and_holds_up_nobody(server, http):
    server.front.service.model_names[0] = "m" * 200_000  # In every chunk, so a few fill the kernel's buffers.
    server.engine.next_scripts = [[5] * 500]
    stalled = await http.post("/v1/completions", json={"prompt": "a", "max_tokens": 500, "stream": True})
    for _ in range(20):
        assert (await http.post("/v1/completions", json={"prompt": "a"})).status == 200
    assert server.engine.streams[0]._drawn < 250
    stalled.close()


@pytest.mark.parametrize(
    ("stops", "expected"),
    [({"stop": "wo, th"}, "One two, th"), ({"stop_token_ids": ids(",")}, "One two,"), ({}, "One two, three")],
)
async def test_the_stop_may_stay_in_the_text(server, http, stops, expected):
    server.engine.script = [*ids("One two, three"), EOS]
    body = {"prompt": "Count", "include_stop_str_in_output": True, **stops}
    (choice,) = (await (await http.post("/v1/completions", json=body)).json())["choices"]
    assert (choice["text"], choice["finish_reason"]) == (expected, "stop")
    assert "".join(chunk["choices"][0]["text"] for chunk in await events(http, "/v1/completions", body)) == expected
