"""Prompt logprobs through whole steps, against transformers."""

import random

import pytest
import torch

from shardline.contracts.sampling import Sampling
from shardline.coordinator.scheduling.request import Request
from tests.checkpoints import save_random_checkpoint
from tests.e2e.reference import LOGPROB_TOLERANCE
from tests.worker.driver import Driver
from tests.worker.threaded_gang import expected_logprobs

PROMPT = random.Random(0).choices(range(1000), k=300)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_checkpoint(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture(scope="module")
def check(folder):
    expected = expected_logprobs(folder, torch.tensor(PROMPT))

    def check(request):
        assert request.finish_reason and len(request.prompt_logprobs) == request.prompt_length - 1
        for found, token, row in zip(request.prompt_logprobs, PROMPT[1:], expected, strict=False):
            best = row.topk(request.sampling.prompt_logprobs).values.tolist()
            assert found.logprob == pytest.approx(row[token].item(), abs=LOGPROB_TOLERANCE)
            assert [value for _, value in found.top] == pytest.approx(best, abs=LOGPROB_TOLERANCE)
            assert [row[token].item() for token, _ in found.top] == pytest.approx(best, abs=LOGPROB_TOLERANCE)

    return check


def request_for(length, alternatives, max_tokens=1):
    return Request(PROMPT[:length], Sampling(max_tokens, 0, prompt_logprobs=alternatives))


@pytest.mark.parametrize(("step_tokens", "longest"), [(512, 300), (37, 300), (2, 20)])
def test_prompt_logprobs_match_in_any_chunks_and_with_a_cached_prefix(folder, check, step_tokens, longest):
    plain = request_for(longest // 2, None, max_tokens=40)
    requests = [request_for(*each) for each in ((longest, 20), (1, 1), (2, 0), (17, 3))]
    Driver(folder, step_tokens=step_tokens).run([plain, *requests])
    assert plain.prompt_logprobs is None
    for request in requests:
        check(request)
        assert request.cached_tokens == 0


def test_an_interrupted_prompt_goes_on_from_the_cache_with_no_loss_or_repeat(folder, check):
    first = Driver(folder, step_tokens=37)
    (request,) = first.run([request_for(300, 2)], steps=3)
    assert len(request.prompt_logprobs) == 3 * 37
    second = Driver(folder, step_tokens=37)
    second.run([request_for(300, None)])
    before = second.scheduler.stats().steps
    second.run(first.scheduler.take_all())
    check(request)
    assert second.scheduler.stats().steps - before == 6  # Its 300 tokens, less the 6 whole blocks that it had scored.
