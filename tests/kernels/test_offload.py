import functools
import random

import pytest
import torch

from tests.kernels.cases import DEVICE, REFERENCE, on_gpu
from tests.kernels.offload_cases import FIRST_SLOT, random_expert_cache


def as_places(chosen):
    return torch.tensor(chosen, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize(("count", "cached"), [(7, 3), (5, 0), on_gpu(513, 200)])
def test_wanted_experts_arrive_and_the_kernels_keep_the_references_books(fused, count, cached):
    ours, expected, draw = random_expert_cache(count, cached), random_expert_cache(count, cached), random.Random(0)
    for pairs in (2, 2, None, 4, 1, 600, 0, 3):
        chosen = range(count) if pairs is None else [-1, *draw.choices(range(-1, count), k=pairs)]
        places = [None if pairs is None else as_places(chosen) for _ in range(2)]
        fused.fetch_experts(ours, places[0])
        REFERENCE.fetch_experts(expected, places[1])
        wanted = [place for place in chosen if place >= 0]
        slots = ours.held[ours.experts[wanted]]
        for stack, pool in zip(ours.stacks, ours.pools, strict=True):
            assert torch.equal(pool[slots].cpu(), stack[wanted]) and not pool[:FIRST_SLOT].any()
        if pairs is not None:
            assert torch.equal(*places) and torch.equal(places[0][as_places(chosen) >= 0], slots)
        for name in ("slots", "last_used", "held", "fetched"):
            assert torch.equal(getattr(ours, name), getattr(expected, name)), name


def test_misses_are_those_of_an_lru_cache():
    cache, lru, draw = random_expert_cache(12, 4), functools.lru_cache(4)(int), random.Random(0)
    for place in range(4):
        lru(place)
    for place in draw.choices(range(12), weights=range(1, 13), k=300):
        lru(place)
        REFERENCE.fetch_experts(cache, as_places([place]))
    assert cache.fetched.item() == lru.cache_info().misses - 4


def test_steps_that_want_every_expert_evict_none():
    cache = random_expert_cache(12, 4)
    for places in (None, as_places(range(12)), as_places(range(12))):
        REFERENCE.fetch_experts(cache, places)
    assert cache.fetched.item() == 3 * 8
