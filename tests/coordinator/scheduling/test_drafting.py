"""Backing off, against a fake worker whose passes take a known time."""

from collections import deque

import pytest

from shardline.config.speculation import Speculation
from shardline.contracts.sampling import Sampling
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from tests.coordinator.fake_worker import FakeWorker

PASS_SECONDS = 0.01


class Traffic:
    def __init__(self):
        speculation = Speculation("ngram", 1)
        self.scheduler = Scheduler(Limits(1000, 16, 256, 512, speculation=speculation))
        self.worker = FakeWorker(16, PASS_SECONDS, speculation)

    def relative_time(self, right_drafts, cost, rows=2, rounds=20, tokens=100):
        """Over the time that the same requests take with no speculation."""
        self.worker.right_drafts, self.worker.drafting_cost = right_drafts, cost
        before, results = self.scheduler.stats().busy_seconds, deque()
        for turn in range(rounds):
            for row in range(rows):
                self.scheduler.add(Request([turn, 1], Sampling(tokens, seed=row)))
            while results.extend(map(self.worker.run, iter(self.scheduler.plan, None))) or results:
                self.scheduler.record(results.popleft())
        return (self.scheduler.stats().busy_seconds - before) / (rounds * tokens * PASS_SECONDS)


def test_drafting_that_pays_goes_on():
    assert Traffic().relative_time(0.7, cost=1.2, rows=1) == pytest.approx(1.2 / 1.7, abs=0.04)


@pytest.mark.parametrize(("right_drafts", "cost"), [(0, 1.3), (0.7, 2)])
def test_drafting_that_does_not_pay_costs_under_two_percent(right_drafts, cost):
    assert 1 < Traffic().relative_time(right_drafts, cost) < 1.02


def test_drafting_resumes_when_it_pays_again():
    traffic = Traffic()
    traffic.relative_time(0, 1.3, rounds=3)
    assert traffic.relative_time(1, 1.3) < 0.75


def test_a_step_too_large_to_gain_does_not_speculate():
    traffic = Traffic()
    traffic.relative_time(1, 1, rows=129, rounds=1, tokens=8)
    assert traffic.scheduler.stats().draft_tokens == 0
