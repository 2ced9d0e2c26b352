"""From a request's JSON to what the engine is given."""

import json
import pickle
from array import array
from dataclasses import replace

import pytest

from shardline.contracts.sampling import Sampling
from shardline.coordinator.front.openai.request import UnknownFieldLog, read_openai_request
from shardline.coordinator.front.served_model import ServedModel
from shardline.errors import ConfigError, ContextLengthError, InvalidRequestError
from tests.coordinator.front.scripted import CONTEXT, EOS, HELLO, VOCAB, ids, settings, smollm
from tests.coordinator.front.text.checkpoints import reference_tokenizer, smollm_folder, write_piece_tokenizer


def prepare(model=None, **fields):
    chat = "messages" in fields
    body = json.dumps(fields if chat else {"prompt": [5, 6], **fields}).encode()
    return (model or smollm()).prepare(read_openai_request(body, chat, ["smol"]).generation, CONTEXT)[0]


def load(folder, generation_config, **flags):
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return ServedModel.load(folder, replace(smollm().spec, eos_token_ids=(7, VOCAB)), settings(**flags))


def test_every_option_reaches_the_engine():
    options = {
        "max_tokens": 9,
        "seed": 3,
        "temperature": 0.5,
        "top_k": 4,
        "top_p": 0.9,
        "min_p": 0.1,
        "repetition_penalty": 1.1,
        "presence_penalty": -1,
        "frequency_penalty": 2,
        "min_tokens": 2,
        "logprobs": 0,
    }
    job = prepare(**options, logit_bias={"17": -100}, stop_token_ids=[8])
    assert job.sampling == Sampling(**options, logit_bias={17: -100.0}, stop_token_ids=frozenset({8, EOS}))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"max_tokens": 16, "temperature": 1, "logprobs": None}),
        ({"temperature": None, "stop": None, "n": None, "tools": None}, {"temperature": 1}),
        ({"n": 1, "echo": False, "tools": [], "response_format": {"type": "text"}}, {"max_tokens": 16}),
        ({"prompt": [5] * (CONTEXT - 1)}, {"max_tokens": 1}),
        ({"min_tokens": 40}, {"max_tokens": 40}),
        ({"max_tokens": 5, "max_completion_tokens": 7.0}, {"max_tokens": 7}),
        ({"temperature": 1e-30, "top_k": 5}, {"temperature": 0, "top_k": 0}),
        ({"top_p": 0}, {"temperature": 0, "top_p": 1}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"top_k": 2**70}, {"top_k": 0}),
        ({"min_p": 1e-300}, {"min_p": 0}),
        ({"seed": -2}, {"seed": 2**64 - 2}),
        ({"ignore_eos": True, "stop_token_ids": [8]}, {"stop_token_ids": {8}}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_values_are_resolved(fields, expected):
    sampling = prepare(**fields).sampling
    assert {name: getattr(sampling, name) for name in expected} == expected


def test_a_request_without_a_seed_gets_its_own():
    assert len({prepare(seed=seed).sampling.seed for seed in (None, None, -1, -1)}) == 4


def test_a_chat_has_the_ids_of_transformers_and_the_rest_of_the_context():
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    job = prepare(messages=[{"role": "user", "content": parts}])
    expected = reference_tokenizer(smollm_folder()).apply_chat_template(
        [{"role": "user", "content": "Hel\nlo"}], add_generation_prompt=True
    )
    assert job.prompt.tolist() == expected["input_ids"]
    assert job.sampling.max_tokens == CONTEXT - len(job.prompt)


def test_a_list_of_one_prompt_is_that_prompt():
    assert prepare(prompt=["Hello"]).prompt.tolist() == prepare(prompt=[ids("Hello")]).prompt.tolist() == ids("Hello")


def test_bos_comes_once(tmp_path):
    model = load(write_piece_tokenizer(tmp_path), {}, chat_template="{{ bos_token + messages[0].content }}")
    assert prepare(model, messages=HELLO).prompt.count(1) == prepare(model, prompt="a").prompt.count(1) == 1
    assert 1 not in prepare(model, prompt="a", add_special_tokens=False).prompt


def test_generation_config_gives_defaults_and_more_eos_ids(tmp_path):
    config = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": None, "eos_token_id": [9, 10]}
    model = load(write_piece_tokenizer(tmp_path), config)
    sampling = prepare(model, top_k=0).sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.6, 0, 0.95)
    assert sampling.stop_token_ids == {2, 7, 9, 10}
    with pytest.raises(InvalidRequestError, match="--chat-template"):
        prepare(model, messages=HELLO)


@pytest.mark.parametrize("config", [{"temperature": "0.6"}, {"top_p": 95}, {"eos_token_id": "</s>"}])
def test_a_bad_generation_config_is_refused_at_start(tmp_path, config):
    with pytest.raises(ConfigError, match=r"generation_config\.json") as refusal:
        load(tmp_path, config, skip_tokenizer_init=True)
    assert next(iter(config)) in str(refusal.value)


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        *(
            ({name: value}, name)
            for name, values in {
                "prompt": [None, "", [], 5, [1, "a"], [True], [1.5], [-1], [VOCAB], [2**32], ["a", 5], "\ud800"],
                "temperature": [-1, float("nan"), float("inf"), "0.5", True, 10**400],
                "top_p": [1.5],
                "top_k": [-2, 1.5, float("inf")],
                "min_p": [2],
                "repetition_penalty": [0, 1e-60, 1e60],
                "presence_penalty": [3],
                "max_tokens": [0, "9", CONTEXT, 10**400],
                "min_tokens": [-1, CONTEXT],
                "seed": [2**64],
                "logprobs": [21, True],
                "logit_bias": [[], {"a": 1}, {"5": 101}, {"5": float("nan")}, {str(VOCAB): 1}, {"9" * 5000: 1}],
                "stop": [5, [5], ["a"] * 257, "a" * 1025],
                "stop_token_ids": [5, [VOCAB], [[]], list(range(10, 74))],
                "stream": ["true"],
                "n": [0, 129],
                "best_of": [2],
                "echo": [1],
                "prompt_logprobs": [21],
                "priority": [2**63],
                "cache_salt": [5, "\ud800"],
                "tools": [[{"type": "function"}]],
                "response_format": ["json"],
                "messages": [None, [], "Hello"],
            }.items()
            for value in values
        ),
        ({"stop": "a", "detokenize": False}, "stop"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs"),
        ({"messages": HELLO, "chat_template_kwargs": {"tools": [1]}}, "chat_template_kwargs"),
        ({"messages": ["Hello"]}, "messages[0]"),
        ({"messages": [{"role": ["user"], "content": ""}]}, "messages[0].role"),
        ({"messages": [*HELLO, {"role": "user"}]}, "messages[1].content"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0].function"),
        ({"messages": [{"role": "user", "content": "\udc00"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "video_url"}]}]}, "messages[0].content[0].type"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_field_is_refused_by_name(fields, field):
    with pytest.raises(InvalidRequestError) as refusal:
        prepare(**fields)
    assert refusal.value.field == field
    assert field in str(refusal.value) and len(str(refusal.value).encode()) < 400


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": [5] * CONTEXT}, "is 512 tokens.*512 tokens > 511 maximum"),
        ({"prompt": [5] * 500, "max_tokens": 13}, "is 512 tokens.*has 500 tokens.*is 13.*at most 12"),
        ({"prompt": [5] * 100_000, "top_p": 0.5}, "100000 tokens"),
        ({"prompt": "word " * 1_000_000}, "is 512 tokens.*has 5000000 characters"),
    ],
)
def test_a_prompt_that_cannot_fit_is_given_the_numbers(fields, message):
    with pytest.raises(ContextLengthError, match=message):
        prepare(**fields)


@pytest.mark.parametrize("fields", [{"prompt": "Hello"}, {"messages": HELLO}, {"stop": "a"}])
def test_text_is_refused_without_a_tokenizer(fields):
    with pytest.raises(InvalidRequestError, match="--skip-tokenizer-init"):
        prepare(smollm(skip_tokenizer_init=True), **fields)


def test_unknown_fields_are_logged_once_escaped_and_bounded(caplog):
    log = UnknownFieldLog()
    body = json.dumps({"prompt": "a", "user": "ann", "odd\n\x1b[2J" + "x" * 999: "secret"}).encode()
    for _ in range(2):
        log.note(read_openai_request(body, False, ["smol"]).unknown_fields)
    (message,) = caplog.messages
    assert "odd\\n\\x1b" in message and len(message) < 200 and "secret" not in message
    log.note(map(str, range(1000)))
    assert len(caplog.messages) == 100


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_a_reply_that_cannot_fit_is_blamed_on_the_field_that_was_sent(name):
    with pytest.raises(InvalidRequestError, match=f"'{name}' is {CONTEXT}.*at most {CONTEXT - 2}") as caught:
        prepare(**{name: CONTEXT})
    assert caught.value.field == name


def test_null_means_absent_inside_objects_too():
    job = prepare(messages=HELLO, chat_template_kwargs={"add_generation_prompt": None}, logit_bias={"5": None, "6": 1})
    assert job.prompt == prepare(messages=HELLO).prompt
    assert job.sampling.logit_bias == {6: 1.0}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"top_p": 2}, "'top_p' is 2; it must be at most 1."),
        ({"repetition_penalty": 0}, "'repetition_penalty' is 0; it must be at least 0.001."),
        ({"n": 1.5}, "'n' is 1.5; it must be a whole number."),
        ({"cache_salt": "s" * 10**6}, "'cache_salt' has 1000000 characters; the limit is 1024. Send fewer."),
        ({"stop_token_ids": [1, "a"]}, "'stop_token_ids' holds 'a'; it must be a list of up to 64 token ids."),
        ({"suffix": "a"}, "'suffix' is 'a', which is not supported. Leave it out."),
        ({"prompt": ["a", "\ud800"]}, "'prompt' holds a lone surrogate"),
        ({"messages": [{"content": "a"}]}, "'messages[0].role' is missing"),
        ({"messages": [5] * 100_000}, "'messages[0]' is 5; it must be an object."),
        ({"messages": [{"role": "user", "content": ["a", {"type": "file"}]}]}, "'messages[0].content[1].type' is"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_an_error_gives_the_field_the_value_and_the_bound(fields, message):
    with pytest.raises(InvalidRequestError) as refusal:
        prepare(**fields)
    assert str(refusal.value).startswith(message)


def test_a_request_can_be_sent_to_another_process():
    body = {"messages": HELLO, "tools": [{"function": {"name": "f"}}], "guided_regex": "a", "stream": True}
    request = read_openai_request(json.dumps(body).encode(), True, ["smol"])
    assert pickle.loads(pickle.dumps(request)) == request


def test_bans_reach_the_engine_as_token_ids():
    sampling = prepare(bad_words=["cat", " New York"], allowed_token_ids=[9, 7, 9]).sampling
    assert sorted(array("i", sampling.allowed_token_ids)) == [7, 9]
    assert set(sampling.bad_words) == {tuple(ids(text)) for text in ("cat", " cat", "New York", " New York")}


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [VOCAB]}, "allowed_token_ids"),
        ({"bad_words": [" "]}, "bad_words"),
        ({"bad_words": ["a", "b " * 17]}, "bad_words[1]"),
        ({"bad_words": ["cat"], "allowed_token_ids": ids(" cat")}, "bad_words"),
    ],
)
def test_bans_that_cannot_hold_are_refused(fields, field):
    with pytest.raises(InvalidRequestError) as caught:
        prepare(**fields)
    assert caught.value.field == field
