"""Which earlier replies a request drafts from."""

import pytest

from shardline.contracts.sampling import Sampling
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Scheduler
from shardline.worker.speculation import suffix as suffix_module
from tests.checkpoints import save_random_checkpoint
from tests.worker.test_speculation import Loop, suffix

TOKENS = 16


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_checkpoint(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture(autouse=True)
def small_ring(monkeypatch):
    monkeypatch.setattr(suffix_module, "REPLY_TOKENS", 64)


def ask(seed=0, **scope):
    """The noise decides its reply, which therefore does not repeat itself."""
    return Request([1, 2, 3], Sampling(TOKENS, seed, temperature=1e6), **scope)


def drafted(loop, request) -> int:
    before = loop.scheduler.stats().draft_tokens
    loop.generate([request], pass_seconds=0.02)
    return loop.scheduler.stats().draft_tokens - before


def test_a_reply_drafts_only_for_its_own_key_and_salt(folder):
    loop = Loop(folder, suffix(7))
    scopes = [{}, {"client": 1}, {"cache_salt": b"a"}]
    first, second = ([ask(**scope) for scope in scopes] for _ in range(2))
    assert [drafted(loop, request) for request in first] == [0] * 3
    assert all(drafted(loop, request) >= TOKENS // 2 for request in second)  # The ring has wrapped by the last.
    assert len({request.tokens.tobytes() for request in first + second}) == 1
    stats = loop.scheduler.stats()
    assert stats.accepted_draft_tokens == stats.draft_tokens


def test_another_coordinator_of_the_same_worker_inherits_no_replies(folder):
    """Its keys may have other numbers."""
    loop = Loop(folder, suffix(7))
    assert not drafted(loop, ask()) and drafted(loop, ask())
    loop.scheduler = Scheduler(loop.scheduler._limits)
    assert not drafted(loop, ask())


@pytest.mark.parametrize(("most", "others", "kept"), [(0, 0, False), (2, 1, True), (2, 2, False), (99, 4, False)])
def test_the_oldest_replies_are_forgotten(folder, most, others, kept):
    loop = Loop(folder, suffix(7, suffix_decoding_max_cached_requests=most))
    loop.generate([ask()])
    loop.generate([ask(1, client=1) for _ in range(others)])
    assert bool(drafted(loop, ask())) == kept


def test_a_reply_that_is_aborted_drafts_too(folder):
    """That is how a stop string ends one."""
    loop, stopped = Loop(folder, suffix(7)), ask()
    loop.scheduler.add(stopped)
    while len(stopped.tokens) < 10:
        loop.scheduler.record(loop.runner.run(loop.scheduler.plan()).wait())
    loop.scheduler.abort(stopped)
    assert drafted(loop, ask())
