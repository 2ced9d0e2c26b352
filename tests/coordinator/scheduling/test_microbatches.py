"""How busy the scheduler keeps pipeline stages, in simulated time."""

import statistics

import pytest

from tests.coordinator.pipeline_clock import Pipeline, dense, moe
from tests.serving import full


def chats(rng):
    return rng.randint(512, 1536), rng.randint(128, 384)


def short_prompts(rng):
    return rng.randint(16, 64), rng.randint(128, 384)


def long_prompts(rng):
    return rng.randint(2000, 8000), rng.randint(64, 192)


@pytest.mark.parametrize(
    ("seconds", "shape", "clients"),
    [
        (dense, chats, 64),
        full(dense, chats, 5),
        *(full(seconds, shape, 256) for seconds in (dense, moe) for shape in (chats, short_prompts, long_prompts)),
    ],
)
def test_four_stages_are_90_percent_busy_under_load(seconds, shape, clients):
    assert Pipeline(4, seconds).serve(clients, shape, 2 * clients + 20).busy >= 0.9


def test_a_long_prompt_goes_through_all_stages_at_once():
    waits = Pipeline(4, dense, 8192).serve(1, lambda _: (8000, 1), 9).first_token_seconds
    assert statistics.median(waits) < 1.5 * dense(8000)  # Stage after stage, it would take 4 times that.


def test_a_lone_chat_never_waits_for_the_coordinator():
    assert Pipeline(4, dense).serve(1, lambda _: (1, 300), 3).tokens_per_second > 0.99 / (4 * dense(1))
