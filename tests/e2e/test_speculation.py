"""Speculation through real servers."""

import json

import pytest
from openai import OpenAI

from shardline import Client
from tests.checkpoints import SMOLLM2, load_reference, save_random_checkpoint
from tests.draft_models import drafting, save_draft
from tests.e2e.reference import assert_greedy
from tests.fp8_checkpoints import BLOCKS, save_fp8_checkpoint
from tests.serving import launch, serve

MTP = ("--speculative-config.method", "mtp", "--speculative-config.num_speculative_tokens", 2)
NGRAM = ("--speculative-config", '{"method":"ngram","num_speculative_tokens":5,"prompt_lookup_max":3}')
PASSAGE = (
    "The harbour town woke slowly that winter, and by noon only seven boats had left the quay. Marta counted them from "
    "the window of the bakery, where the ovens had been hot since four, and wrote the number on a paper bag."
)


def assert_some_drafts_were_kept_and_some_not(server):
    assert 0 < server.metric("accepted_draft_tokens_total") < server.metric("draft_tokens_total")


@pytest.mark.full
def test_smollm2_copies_a_passage_in_far_fewer_steps():
    prompt = f"Original: {PASSAGE}\nCopy: {PASSAGE[:16]}"
    with serve(SMOLLM2, "--dtype", "float32", *NGRAM) as server:
        client = OpenAI(base_url=f"{server.http_url}/v1", api_key="none")
        reply = client.completions.create(model=SMOLLM2, prompt=prompt, max_tokens=80, temperature=0, stop=" paper b")
        assert (reply.choices[0].text, reply.choices[0].finish_reason) == (PASSAGE[16:-11], "stop")
        assert server.metric("steps_total") < reply.usage.completion_tokens / 2


@pytest.mark.full
@pytest.mark.parametrize("flags", [MTP, (*NGRAM, "--speculative-config.prompt_lookup_min", 1)], ids=["mtp", "ngram"])
def test_two_ranks_give_the_text_of_one_without_drafts(tmp_path, flags):
    folder = save_random_checkpoint(tmp_path, "glm4_moe_lite", tokenizer=True, draft=True)
    bias = {28: 12, 30: 12, 30000: 11}  # On both ranks' halves of the vocabulary.
    options = [
        {"logit_bias": bias, "frequency_penalty": 0.1},
        {"logit_bias": bias, "logprobs": 2, "extra_body": {"min_p": 0.1}},
        {"logit_bias": bias, "stop": ",.,", "extra_body": {"min_tokens": 9}},
    ]

    def replies(server):
        client = OpenAI(base_url=f"{server.http_url}/v1", api_key="none")
        asked = {"model": server.model_name, "prompt": "Hello", "max_tokens": 30, "seed": 1}
        choices = [client.completions.create(**asked, **each).choices[0] for each in options]
        return [(choice.text, choice.finish_reason) for choice in choices]

    with serve(folder, "--dtype", "float32") as server:
        expected = replies(server)
    assert expected[2][1] == "stop"
    with serve(folder, "--dtype", "float32", "-tp", 2, *flags) as server:
        assert replies(server) == expected
        assert_some_drafts_were_kept_and_some_not(server)


@pytest.mark.full
def test_fp8_glm_5_serves_on_eight_workers_with_its_head(tmp_path):
    saved = save_fp8_checkpoint(tmp_path, BLOCKS, "glm_moe_dsa", draft=True)
    prompt, flags = list(range(100, 150)), ("--skip-tokenizer-init", "--dtype", "float32", "--worker-timeout", 60)
    with serve(saved.folder, "-tp", 8, *flags, *MTP) as server, Client(server.grpc_address) as client:
        client.generate(prompt, max_tokens=24, temperature=3, seed=0, ignore_eos=True)
        reply = client.generate(prompt, max_tokens=12, temperature=0, logprobs=3, ignore_eos=True)
        assert_some_drafts_were_kept_and_some_not(server)
    assert_greedy(load_reference(saved.dequantised), prompt, reply)


def test_mtp_on_a_model_without_a_head_is_refused_before_loading():
    with launch(SMOLLM2, *MTP) as server:
        assert server.wait_exit() != 0
        assert "no multi-token-prediction head" in server.log and '"method":"ngram"' in server.log
        assert "Loading" not in server.log and "Traceback" not in server.log


@pytest.mark.full
@pytest.mark.parametrize(("method", "options"), [("dflash", {}), ("eagle3", {"vocab": 300})])
def test_two_ranks_with_a_draft_model_lose_one_and_still_reply_as_without(tmp_path, method, options):
    target = save_random_checkpoint(tmp_path / "target", "qwen3", max_position_embeddings=4096)
    draft = save_draft(tmp_path / method, target, method, taps=[1, 2], **options)
    flags = ("--skip-tokenizer-init", "--dtype", "float32")
    asked = {"max_tokens": 400, "temperature": 2, "seed": 0, "ignore_eos": True}
    with serve(target, *flags) as server, Client(server.grpc_address) as client:
        expected = client.generate([1, 2, 3], **asked).token_ids
    config = json.dumps(drafting(draft.relative_to(tmp_path), 3))
    with serve(target, *flags, "-tp", 2, "-sc", config, cwd=tmp_path) as server, Client(server.grpc_address) as client:
        tokens = []
        for chunk in client.stream([1, 2, 3], **asked):
            if not tokens:
                server.workers()[1].kill()
            tokens += chunk.token_ids
        assert tokens == list(expected)
        assert_some_drafts_were_kept_and_some_not(server)


@pytest.mark.full
def test_forced_acceptance_is_labelled_by_serve(tmp_path):
    target = save_random_checkpoint(tmp_path / "target", "qwen3")
    config = drafting(save_draft(tmp_path / "draft", target, "dflash"), 15, "dflash") | {"forced_acceptance": 1}
    flags = ("--skip-tokenizer-init", "--load-format", "dummy", "-sc", json.dumps(config))
    with serve(target, *flags) as server, Client(server.grpc_address) as client:
        client.generate([1, 2, 3], max_tokens=100, ignore_eos=True)
        assert server.metric("accepted_draft_tokens_total") == server.metric("draft_tokens_total") > 0
        assert "Acceptance of drafts is forced to 100%" in server.log
