"""Real SmolLM2 under schemas, regexes and choices, through the openai client."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from openai import BadRequestError, OpenAI
from transformers import AutoTokenizer

from tests.checkpoints import SMOLLM2, load_reference, smollm2_folder
from tests.e2e.reference import LOGPROB_TOLERANCE, reference_logprobs
from tests.grammars import TOO_COMPLEX
from tests.serving import full, serve


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def words(most):
    return {"type": "string", "minLength": 1, "maxLength": most}


def between(least, most):
    return {"type": "integer", "minimum": least, "maximum": most}


SCHEMAS = [
    record(name=words(16), age=between(0, 120)),
    record(city={"enum": ["Oslo", "São Paulo", "北京"]}, rain={"type": "boolean"}),
    {"type": "array", "items": between(-9, 9), "minItems": 5, "maxItems": 8},
    record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{2}$"}),
    record(day={"type": "string", "format": "date"}, note={"anyOf": [words(8), {"type": "null"}]}),
    record(a={"$ref": "#/$defs/point"}, b={"$ref": "#/$defs/point"}) | {"$defs": {"point": record(x=between(0, 9))}},
    {"anyOf": [record(kind={"const": "cat"}, lives=between(1, 9)), record(kind={"const": "dog"}, name=words(8))]},
    {"type": "array", "prefixItems": [words(6), {"type": "boolean"}], "items": False, "minItems": 2},
    record(id=between(10, 99) | {"multipleOf": 5}, tag=words(6)) | {"required": ["id"]},
    record(items={"type": "array", "items": record(n=between(1, 3)), "minItems": 2, "maxItems": 3}),
]
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
CRAMPED = ("--block-size", 16, "--num-gpu-blocks-override", 14, "--speculative-config", json.dumps(NGRAM))
PROMPT = "Give one example, in JSON."


def connect(server):
    return OpenAI(base_url=f"{server.http_url}/v1", api_key="none", max_retries=0)


def ask(client, seed, **options):
    messages = [{"role": "user", "content": PROMPT}]
    reply = client.chat.completions.create(model=SMOLLM2, messages=messages, seed=seed, temperature=1, **options)
    assert reply.choices[0].finish_reason == "stop"
    return reply.choices[0].message.content


def assert_replies_validate(client, count):
    def check(seed):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        text = ask(
            client, seed, response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        )
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        return text

    with ThreadPoolExecutor(count) as threads:
        assert len(set(threads.map(check, range(count)))) > count // 2


@pytest.fixture(scope="module", params=[1, full(2)], ids="{}-workers".format)
def server(request):
    with serve(SMOLLM2, "--dtype", "float32", "-tp", request.param, *CRAMPED) as server:
        yield server


@pytest.mark.full
def test_a_hundred_sampled_replies_validate():
    with serve(SMOLLM2, "--dtype", "float32", "--max-model-len", 512) as server:
        assert_replies_validate(connect(server), 100)


@pytest.mark.full
def test_replies_validate_despite_drafts_and_preemption(server):
    client = connect(server)
    assert ask(client, 0, extra_body={"structured_outputs": {"regex": "7{12}"}}) == "7" * 12  # Sure to be drafted.
    assert_replies_validate(client, 10)
    assert server.metric("preemptions_total") and server.metric("accepted_draft_tokens_total")


def test_a_regex_and_a_choice_hold_also_when_eos_is_ignored(server):
    client, pattern, choices = connect(server), r"\(\d{3}\) [a-z]{2}", ["red", "red and é"]
    assert re.fullmatch(pattern, ask(client, 0, extra_body={"structured_outputs": {"regex": pattern}}))
    assert ask(client, 0, extra_body={"structured_outputs": {"choice": choices}, "ignore_eos": True}) == choices[1]


@pytest.mark.full
def test_a_grammar_that_meets_a_limit_in_mid_output_fails_alone(server):
    client = connect(server)
    with pytest.raises(BadRequestError, match=r"failed after [1-9].*Simplify"):
        ask(client, 0, extra_body={"structured_outputs": {"regex": f"Say {TOO_COMPLEX}"}})
    assert ask(client, 0, extra_body={"structured_outputs": {"choice": ["yes"]}}) == "yes"


@pytest.mark.full
def test_echoed_logprobs_match_transformers(server):
    prompt = AutoTokenizer.from_pretrained(smollm2_folder()).encode(PROMPT * 3)
    expected = reference_logprobs(load_reference(smollm2_folder()), prompt[:1], prompt[1:])
    for _ in range(2):  # The second finds the prompt cached.
        reply = connect(server).completions.create(model=SMOLLM2, prompt=prompt, echo=True, logprobs=1, max_tokens=0)
        first, *found = reply.choices[0].logprobs.token_logprobs
        assert first is None
        assert found == pytest.approx(expected[range(len(found)), prompt[1:]].tolist(), abs=LOGPROB_TOLERANCE)
