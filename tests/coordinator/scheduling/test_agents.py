"""The host KV cache and the order of admission on a simulated H100, with more conversations than its pool holds."""

import random
from dataclasses import replace

import pytest

from shardline.coordinator.scheduling import cache_order
from shardline.coordinator.scheduling.cache.host import HostLimits
from tests.coordinator.scheduling.timed import H100, serve
from tests.serving import full

BLOCK_BYTES = 64 * 147_456
WITH_HOST = replace(H100, host=HostLimits(56 * 2**30 // BLOCK_BYTES, BLOCK_BYTES, grows_at_once=False))


def ids(rng, count):
    start = rng.randrange(2**30)
    return list(range(start, start + count))


def agents(count=28, seed=0, shared_tokens=4000):
    rng = random.Random(seed)
    shared, clients = ids(rng, shared_tokens), []
    for _ in range(count):
        context, jobs = shared + ids(rng, 20_000 - shared_tokens), []
        for turn in range(4):
            context = context + ids(rng, rng.randint(400, 2000))
            jobs.append((rng.uniform(0, 2) * bool(turn), context, rng.randint(50, 150)))
        clients.append(jobs)
    return clients


def run(clients, limits, **options):
    """Returns the seconds for all, and the share of the prompts that was cached."""
    streams, _ = serve(clients, limits, **options)
    cached = sum(each.request.cached_tokens for each in streams) / sum(each.request.prompt_length for each in streams)
    return max(each.times[-1] for each in streams), cached


@pytest.mark.parametrize(
    ("shape", "least_cached"),
    [({}, 0.77), full({"seed": 1}, 0.77), full({"shared_tokens": 0, "count": 24}, 0.72)],
    ids=str,
)
def test_agents_compute_no_token_twice(shape, least_cached):
    seconds, cached = run(agents(**shape), WITH_HOST, pinning=3e9)
    assert cached > least_cached and seconds < 40


@pytest.mark.full
def test_without_a_host_cache_the_order_of_admission_saves_much(monkeypatch):
    seconds, cached = run(agents(), H100)
    monkeypatch.setattr(cache_order, "MOST_PASSED", 0)
    in_order = run(agents(), H100)
    assert seconds < 0.7 * in_order[0] and cached > 0.5 > 0.2 > in_order[1]


def test_a_workload_with_no_reuse_takes_the_same_steps():
    rng = random.Random(0)
    clients = [[(0, ids(rng, rng.randint(2000, 9000)), 12) for _ in range(3)] for _ in range(12)]
    small = replace(H100, num_blocks=600)
    plain, tiered = (serve(clients, replace(small, host=host)) for host in (None, HostLimits(2000, BLOCK_BYTES)))
    assert plain[1] == tiered[1] and [each.times for each in plain[0]] == [each.times for each in tiered[0]]


def test_a_cold_request_is_passed_by_a_bounded_number_of_cached_ones():
    """The pool has no room for it while the others, which never pause, hold their prefix."""
    rng = random.Random(0)
    shared = ids(rng, 6000)
    busy = [[(0, shared + ids(rng, 50), 3) for _ in range(40)] for _ in range(4)]
    streams, _ = serve([*busy, [(0.2, ids(rng, 6400), 3)]], replace(H100, num_blocks=150, max_rows=2))
    (cold,) = (each for each in streams if each.request.prompt_length == 6400)
    passers = [each for each in streams if each.sent > cold.sent and each.times[0] < cold.times[0]]
    assert len(passers) == cache_order.MOST_PASSED


def test_a_queue_is_not_ranked_again_at_every_step(monkeypatch):
    """With many keys and full queues, that took as long as a step on the GPU."""
    rng, ranked, standing = random.Random(0), [], cache_order._standing
    monkeypatch.setattr(cache_order, "_standing", lambda *args: ranked.append(args) or standing(*args))
    _, sizes = serve([[(0, ids(rng, 600), 200)] for _ in range(4)], replace(H100, num_blocks=15))
    assert 0 < len(ranked) < 30 < 600 < len(sizes)
