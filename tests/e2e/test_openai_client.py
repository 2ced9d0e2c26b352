"""The official `openai` client gets tool calls, typed replies, choices and scores from a real checkpoint."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.checkpoints import SMOLLM2, load_reference, smollm2_folder
from tests.coordinator.front.scripted import TOOLS_TEMPLATE, ids
from tests.e2e.reference import LOGPROB_TOLERANCE, reference_logprobs
from tests.serving import full, serve

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

GREEDY = {"model": SMOLLM2, "temperature": 0, "max_tokens": 80}


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    continent: Literal["Africa", "Europe"]


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": Place.model_json_schema()}}
    for name in ("rain", "time")
]


@pytest.fixture(scope="module")
def client():
    flags = ("--dtype", "float32", "--max-model-len", 512, "--block-size", 16, "--chat-template", TOOLS_TEMPLATE)
    with (
        serve(SMOLLM2, *flags) as server,
        openai.OpenAI(base_url=f"{server.http_url}/v1", api_key="unused", max_retries=0) as client,
    ):
        yield client


@pytest.mark.parametrize("streamed", [full(False), True])
def test_a_tool_loop(client, streamed):
    def ask(choice, **options):
        options = GREEDY | {"messages": messages, "tools": TOOLS, "tool_choice": choice, **options}
        if not streamed:
            return client.chat.completions.create(**options).choices[0]
        state = ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**options, stream=True):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices[0]

    messages, names = [{"role": "user", "content": "Is there rain in Oslo, and what time is it there?"}], []
    for choice in ("required", {"type": "function", "function": {"name": "time"}}):
        reply = ask(choice, parallel_tool_calls=False)
        (call,) = reply.message.tool_calls
        assert reply.finish_reason == "tool_calls" and not reply.message.content
        assert Place(**json.loads(call.function.arguments)).city == "Oslo"
        names.append(call.function.name)
        messages += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": "It is noon, and dry."}]
    assert names[0] in ("rain", "time") and names[1] == "time"
    last = ask("none", max_tokens=4).message
    assert last.content and not last.tool_calls


def test_a_pydantic_model_is_parsed(client):
    messages = [{"role": "user", "content": "Give the capital of France, and its continent, as JSON."}]
    reply = client.chat.completions.parse(messages=messages, response_format=Capital, **GREEDY)
    assert reply.choices[0].message.parsed == Capital(city="Paris", continent="Europe")


@pytest.mark.full
def test_choices_differ_and_the_first_is_the_reply_of_its_seed(client):
    options = {
        "model": SMOLLM2,
        "prompt": "Once upon a time, " * 8 + "a",
        "seed": 3,
        "max_tokens": 8,
        "temperature": 1.5,
    }
    several, one = (client.completions.create(**options, n=n) for n in (3, 1))
    assert len({choice.text for choice in several.choices}) == 3
    assert several.choices[0].text == one.choices[0].text


@pytest.mark.full
def test_echoed_logprobs_are_those_of_transformers(client):
    prompts = ["The capital of France is Paris, which lies on the Seine and has done so for many years.", "Hi"]
    model = load_reference(smollm2_folder())
    for _ in range(2):  # The second time, the prefix cache must not hide any.
        reply = client.completions.create(model=SMOLLM2, prompt=prompts, echo=True, logprobs=1, max_tokens=0)
        assert [choice.text for choice in reply.choices] == prompts
        first, *rest = ids(prompts[0])
        expected = reference_logprobs(model, [first], rest)[range(len(rest)), rest].tolist()
        assert reply.choices[0].logprobs.token_logprobs[1:] == pytest.approx(expected, abs=LOGPROB_TOLERANCE)
        assert reply.choices[1].logprobs.token_logprobs == [None]
