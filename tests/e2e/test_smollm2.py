"""A real checkpoint in fp32 gives the tokens and logprobs of transformers, at any number of workers."""

from pathlib import Path

import pytest
import torch
from openai import OpenAI
from transformers import AutoTokenizer

from shardline import Client
from tests.checkpoints import SMOLLM2, load_reference, smollm2_folder
from tests.e2e.reference import LOGPROB_TOLERANCE, assert_greedy, generate_together, reference_logprobs
from tests.serving import full, serve

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
MAX_TOKENS = 16


@pytest.fixture(scope="module")
def model():
    return load_reference(smollm2_folder())


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(smollm2_folder())


@pytest.fixture(scope="module")
def prose(tokenizer) -> list[int]:
    licence = Path(__file__).parents[2] / "LICENSE"
    return tokenizer.encode(" ".join(licence.read_text().split()))


@pytest.fixture(scope="module")
def chat(model, tokenizer) -> tuple[list[int], list[int]]:
    """The prompt of MESSAGES, and the answer that transformers generates."""
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    tokens = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=MAX_TOKENS)
    return prompt, tokens[0, len(prompt) :].tolist()


@pytest.fixture(scope="module", params=[full(1), 2, full(3)], ids="{}-workers".format)
def server(request):
    flags = ["--dtype", "float32", "--block-size", 16, "--num-gpu-blocks-override", 40, "--max-num-batched-tokens", 96]
    with serve(SMOLLM2, "-tp", request.param, *flags) as server:
        yield server


def test_the_sdk_streams_the_answer_of_transformers(server, model, tokenizer, chat):
    prompt, answer = chat
    with Client(server.grpc_address) as client:
        assert client.tokenize(MESSAGES) == prompt
        reply = client.chat(MESSAGES, temperature=0, max_tokens=MAX_TOKENS, logprobs=5)
    assert (reply.token_ids, reply.finish_reason) == (answer, "stop")
    assert reply.text == tokenizer.decode(answer, skip_special_tokens=True)
    assert_greedy(model, prompt, reply)


def test_the_openai_client_gets_the_answer_of_transformers(server, model, tokenizer, chat):
    prompt, answer = chat
    text = tokenizer.decode(answer, skip_special_tokens=True)
    logprobs = reference_logprobs(model, prompt, answer).max(-1).values.tolist()
    options = {"model": SMOLLM2, "temperature": 0, "max_tokens": MAX_TOKENS}
    with OpenAI(base_url=f"{server.http_url}/v1", api_key="unused", max_retries=0) as client:
        stream = client.chat.completions.create(messages=MESSAGES, logprobs=True, stream=True, **options)
        choices = [choice for chunk in stream for choice in chunk.choices]
        completion = client.completions.create(prompt=tokenizer.decode(prompt), logprobs=1, **options)
    assert "".join(choice.delta.content or "" for choice in choices) == completion.choices[0].text == text
    streamed = [entry.logprob for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert streamed == pytest.approx(logprobs, abs=LOGPROB_TOLERANCE)
    assert completion.choices[0].logprobs.token_logprobs == pytest.approx(logprobs, abs=LOGPROB_TOLERANCE)


@pytest.mark.full
def test_32_requests_at_once_match_despite_preemption(server, model, prose):
    prompts = [prose[50 * index :][: 3 + 13 * index % 45] for index in range(32)]
    # Every reply outgrows its prompt's blocks long before any ends, whatever the order of arrival.
    replies = generate_together(server.grpc_address, prompts, [24 + 7 * index % 13 for index in range(32)])
    assert server.metric("preemptions_total") > 0
    assert server.metric("kv_usage_ratio") == 0
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_greedy(model, prompt, reply)


def test_replies_from_a_cached_prefix_match(server, model, prose):
    shared, hits_before = prose[-200:-130], server.metric("prefix_hit_tokens_total")
    prompts = [shared + prose[10:13], shared + prose[20:25]]
    replies = generate_together(server.grpc_address, prompts, [9, 4])
    prompts.append(prompts[0] + replies[0].token_ids)  # Its last full block holds generated tokens.
    replies += generate_together(server.grpc_address, prompts[2:], [4])
    assert sorted(reply.usage.cached_tokens for reply in replies) == [0, 64, 80]
    assert server.metric("prefix_hit_tokens_total") - hits_before == 144
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_greedy(model, prompt, reply)


def test_the_coordinator_has_not_loaded_torch(server):
    def has_torch(pid: int) -> bool:
        return "libtorch" in Path(f"/proc/{pid}/maps").read_text()

    assert has_torch(server.workers()[0].pid)
    assert not has_torch(server.process.pid)


def test_the_log_says_that_the_context_was_fitted(server):
    assert "fitted to the KV cache: 640 tokens, of the model's 8,192" in server.log
    assert server.log.count("Serving ") == 1
    with Client(server.grpc_address) as client:
        assert client.model_info().max_model_len == 640
