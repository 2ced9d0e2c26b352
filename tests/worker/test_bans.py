"""Bad words and allowed tokens, from the scheduler to the sampler."""

from array import array
from itertools import product

import pytest

from shardline.contracts.sampling import Sampling
from shardline.coordinator.scheduling.request import Request
from tests.checkpoints import save_random_checkpoint
from tests.serving import full
from tests.worker.driver import Driver
from tests.worker.test_speculation import ngram

ALLOWED = [5, 6, 7]
BAD_WORDS = [(5, 5), (6, 7, 5), (7, 7, 7)]


def replies(driver, bad_words):
    bans = {"allowed_token_ids": array("i", ALLOWED).tobytes(), "bad_words": bad_words}
    prompt = [token for run in product(ALLOWED, repeat=2) for token in run]
    requests = driver.run([Request(prompt, Sampling(40, seed, **bans)) for seed in range(4)])
    return [bytes(request.tokens[len(prompt) :].tolist()) for request in requests]


@pytest.mark.parametrize("drafts", [None, full(ngram(3))])
def test_no_reply_holds_a_banned_token_or_word(tmp_path, drafts):
    folder = save_random_checkpoint(tmp_path, "llama")
    driver = Driver(folder, drafts=drafts)
    banned, free = replies(driver, BAD_WORDS), replies(driver, [])  # In this order, so that rows are reused.
    assert set(b"".join(banned + free)) == set(ALLOWED)
    for word in map(bytes, BAD_WORDS):
        assert any(word in reply for reply in free) and not any(word in reply for reply in banned)
    if drafts:
        assert driver.scheduler.stats().accepted_draft_tokens and banned == replies(Driver(folder), BAD_WORDS)
