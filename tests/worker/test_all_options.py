"""Drafts, grammars, prompt logprobs and priorities at once, through preemption, prefix hits and a lost gang."""

import math
import random

import pytest

from shardline.contracts.sampling import Sampling
from shardline.coordinator.scheduling.request import Request
from shardline.v1.worker_pb2 import Vocabulary
from tests.checkpoints import TINY_SHAPE, save_random_checkpoint
from tests.draft_models import drafting, save_draft
from tests.grammars import END, EOS, tiny_tokenizer
from tests.worker.driver import Driver
from tests.worker.test_speculation import assert_same_replies, mtp, ngram, suffix

pytest.importorskip("llguidance")
pytestmark = pytest.mark.full

GRAMMARS = [None, None, "start: /(7|a|b){5,40}/", "start: /(ab){3,9}/", "start: /7{20}/"]


def make_requests():
    """The prompts hold EOS, so that it is drafted too."""
    rng = random.Random(0)
    likely = [END, EOS, *map(tiny_tokenizer().token_to_id, "7ab")]
    options = [
        {"temperature": 0, "logprobs": 2},
        {"temperature": 1e4, "logprobs": 1},  # The noise decides, so a head is right wherever no grammar objects.
        {"logit_bias": dict.fromkeys(likely, 10.0), "min_tokens": 12, "frequency_penalty": 0.1},
    ]
    shared = rng.choices(likely, k=48)
    return [
        Request(
            shared[: rng.choice([0, 16, 17, 33, 48])] + rng.choices(likely, k=rng.randint(1, 5)),
            Sampling(
                rng.randint(20, 45),
                seed,
                stop_token_ids=frozenset({END, EOS}),
                grammar=GRAMMARS[seed % 5],
                priority=rng.choice([-1, 0, 2]),
                prompt_logprobs=1 if seed % 4 == 0 else None,
                **options[seed % 3],
            ),
        )
        for seed in range(15)
    ]


def cramped_gang(folder, vocabulary, drafts):
    """Its pages start as NaN, so that reading an unwritten one fails."""
    gang = Driver(folder, vocabulary, blocks=8, step_tokens=13, drafts=drafts)
    for cache in gang.runner.pool.caches:
        for pages in cache[:2]:
            pages.fill_(math.nan)
    return gang


@pytest.mark.parametrize("method", ["mtp", "ngram", "suffix", "dflash", "eagle3"])
def test_no_reply_changes(tmp_path, method):
    folder = save_random_checkpoint(tmp_path, "glm_moe_dsa", draft=True, num_hidden_layers=2)
    drafts = {"mtp": mtp(3), "ngram": ngram(5), "suffix": suffix(5)}.get(method)
    drafts = drafts or drafting(save_draft(tmp_path / method, folder, method, vocab=700), 5, method)
    vocabulary = Vocabulary(
        tokenizer_json=tiny_tokenizer().to_str(), size=TINY_SHAPE["vocab_size"], eos_token_ids=[END, EOS]
    )
    expected = Driver(folder, vocabulary).run(make_requests())
    lost, second = (cramped_gang(folder, vocabulary, drafts) for _ in range(2))
    requests = lost.run(make_requests(), steps=20)
    assert lost.scheduler.running
    second.run(lost.scheduler.take_all())

    assert_same_replies(requests, expected)
    for one, other in zip(requests, expected, strict=True):
        scores = [[each.logprob for each in request.prompt_logprobs or []] for request in (one, other)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    stats = second.scheduler.stats()
    assert stats.preemptions and stats.prefix_hit_tokens and 0 < stats.accepted_draft_tokens < stats.draft_tokens
