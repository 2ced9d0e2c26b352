"""Conversations with a hybrid and a windowed model, on a server whose pool is too small and whose worker is killed."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardline import Client
from tests.checkpoints import save_random_checkpoint
from tests.serving import serve, wait_until

FLAGS = ("--skip-tokenizer-init", "--dtype", "float32", "--block-size", 16, "--max-model-len", 192)
OPTIONS = {"temperature": 1, "logit_bias": {5: 4.0, 6: 3.5}, "ignore_eos": True}  # So that drafts are often right.


def converse(client: Client, seed: int) -> list[list[int]]:
    """Some turns leave out the last reply, and some are first asked and abandoned."""
    rng, replies = random.Random(seed), []
    prompt = list(range(34))
    for _ in range(3):
        prompt += rng.choices(range(40), k=rng.randint(1, 20))
        if rng.random() < 0.4:
            with client.stream(prompt, max_tokens=30, seed=0, **OPTIONS) as stream:
                next(stream)
        replies.append(list(client.generate(prompt, max_tokens=30, seed=seed, **OPTIONS).token_ids))
        prompt = rng.choice([prompt + replies[-1], prompt[:-2]])
    return replies


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "options", "drafts", "blocks"),
    [
        ("qwen3_5_text", {"draft": True}, '{"method": "mtp", "num_speculative_tokens": 2}', 24),
        ("gpt_oss", {}, '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}', 22),
    ],
    ids=["hybrid", "windowed"],
)
def test_every_reply_is_the_undisturbed_one(tmp_path, family, options, drafts, blocks):
    folder, seeds = save_random_checkpoint(tmp_path, family, vocab_size=40, **options), range(6)
    with serve(folder, *FLAGS, "--no-enable-prefix-caching") as server, Client(server.grpc_address) as client:
        expected = [converse(client, seed) for seed in seeds]
    flags = ("-tp", 2, "--speculative-config", drafts, "--max-num-batched-tokens", 29)
    with (
        serve(folder, *FLAGS, *flags, "--num-gpu-blocks-override", blocks) as server,
        Client(server.grpc_address) as client,
        ThreadPoolExecutor(len(seeds)) as users,
    ):
        conversations = [users.submit(converse, client, seed) for seed in seeds]
        wait_until(lambda: server.metric("generation_tokens_total") > 150, "some replies")
        server.workers()[1].kill()
        assert [each.result() for each in conversations] == expected
        wait_until(lambda: server.metric("kv_usage_ratio") == 0, "every block to return", 30)
        names = ("gang_restarts", "preemptions", "prefix_hit_tokens", "accepted_draft_tokens", "draft_tokens")
        totals = [server.metric(f"{name}_total") for name in names]
        assert all(totals) and totals[-2] < totals[-1], totals
