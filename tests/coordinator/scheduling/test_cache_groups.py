"""What the scheduler keeps and frees for models with sliding windows or a recurrent state."""

import random
from array import array

import pytest

from shardline.config.cache_groups import CacheGroups
from shardline.config.speculation import Speculation
from shardline.contracts.sampling import Sampling
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from tests.coordinator.fake_worker import POISON, VOCAB, expected_output
from tests.coordinator.grouped_worker import GroupedWorker

BLOCK = 16
HYBRID, WINDOWED = CacheGroups((0,), 5), CacheGroups((0, 32, 32))
each_model = pytest.mark.parametrize("groups", [HYBRID, WINDOWED], ids=["hybrid", "windowed"])


class Rig:
    def __init__(self, groups, blocks=400, step_tokens=1024, **limits):
        self.limits = Limits(blocks, BLOCK, 8, step_tokens, groups=groups, **limits)
        self.scheduler, self.worker = Scheduler(self.limits), GroupedWorker(self.limits, 0.02)
        self.steps, self.most_held = [], 0

    def run(self, *prompts, max_tokens=4) -> list[Request]:
        requests = [Request(prompt, Sampling(max_tokens, seed)) for seed, prompt in enumerate(prompts)]
        for request in requests:
            self.scheduler.add(request)
        while step := self.scheduler.plan():
            self.steps.append(step)
            self.most_held = max(self.most_held, *(len(request.blocks) for request in requests))
            self.scheduler.record(self.worker.run(step))
            self.scheduler.check()
        for prompt, request in zip(prompts, requests, strict=True):
            assert POISON in prompt or list(request.tokens[len(prompt) :]) == expected_output(prompt, request.sampling)
        assert self.scheduler.stats().kv_usage == 0
        return requests

    def cached(self, *prompts) -> list[int]:
        return [request.cached_tokens for request in self.run(*prompts)]

    def chunks(self) -> list[list[int]]:
        return [list(array("i", step.token_counts)) for step in self.steps if step.token_counts]


def text(tokens: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(VOCAB), k=tokens)


@each_model
@pytest.mark.parametrize("speculation", [None, Speculation("mtp", 3)], ids=["plain", "mtp"])
def test_a_next_turn_reuses_the_reply_or_else_the_prompt_if_the_template_drops_reasoning(groups, speculation):
    """The pool is too small to keep every block that leaves a window."""
    history, think = text(200), [7, 8]
    for keeps_reasoning in (True, False):
        rig = Rig(groups, blocks=48, step_tokens=32, speculation=speculation)
        (last,) = rig.run(history + think, max_tokens=90)
        for turn in range(2):
            kept = list(last.tokens if keeps_reasoning else last.tokens[: last.prompt_length - len(think)])
            (last,) = rig.run(kept + text(20, turn + 1) + think, max_tokens=70)
            if keeps_reasoning:
                assert len(kept) - last.cached_tokens <= (1 if groups.state_blocks else BLOCK)
            else:
                assert len(kept) - last.cached_tokens < 2 * BLOCK


def test_a_prompt_is_not_cut_for_its_snapshot():
    rig = Rig(HYBRID)
    rig.run(text(300), text(200, 1))
    assert rig.chunks() == [[300, 200]]
    assert [snapshot.tokens for snapshot in rig.steps[0].snapshots] == [272, 176]


def test_prompts_that_share_a_start_hit_it_once_two_have_parted():
    rig, system = Rig(HYBRID), text(100)
    assert rig.cached(*(system + text(80, seed) for seed in (1, 2, 3, 4))) == [0, 0, 96, 96]
    assert rig.cached([*system, 1]) == [96]


def test_the_same_prompt_twice_in_one_step_is_computed_once():
    rig = Rig(HYBRID)
    assert rig.cached(*[text(300)] * 3) == [0, 272, 272]
    assert rig.chunks() == [[300], [1, 28, 28]]


@each_model
def test_a_draft_head_costs_no_hits(groups):
    def hits(speculation):
        rig = Rig(groups, speculation=speculation)
        (first,) = rig.run(text(100), max_tokens=30)
        return rig.cached(text(100), [*first.tokens, 1, 2], text(98) + text(9, 1))

    assert min(hits(None)) >= 80 and hits(Speculation("mtp", 3)) == hits(None)


@each_model
def test_nothing_of_a_request_with_nans_is_found_again(groups):
    rig, prompt = Rig(groups, step_tokens=32), [POISON, *text(200)]
    assert [rig.run(prompt)[0].cached_tokens for _ in range(2)] == [0, 0]
    assert not rig.scheduler._pool._key_by_block


@pytest.mark.parametrize("caching", [True, False])
def test_a_window_takes_the_same_few_blocks_at_any_length(caching):
    groups = CacheGroups((32,))
    rig = Rig(groups, blocks=groups.blocks_for(10**6, BLOCK), prefix_caching=caching)
    rig.run(text(500), max_tokens=100)
    assert rig.most_held == 5 and not rig.scheduler.stats().preemptions


def test_a_long_prompt_s_passed_windows_do_not_evict_other_conversations():
    rig = Rig(WINDOWED, blocks=90, step_tokens=64)
    rig.run(text(100))
    rig.run(text(600, 1))  # Its blocks, 114 with those of every window, are more than the pool.
    assert rig.cached(text(100)) == [96]
