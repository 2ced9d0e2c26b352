"""The cache of experts in torch."""

import torch
from torch import Tensor

from shardline.kernels.layouts import ExpertCache


def fetch_experts(cache: ExpertCache, places: Tensor | None) -> None:
    """Bring the experts at `places` to the GPU, replace each place by its slot, and write `cache.held`.

    A miss evicts the least recently used expert that is not wanted, or else takes the next staging slot.
    Without `places` all experts are wanted, and none counts as used.
    """
    slots, last_used = cache.slots, cache.last_used
    wanted = torch.full_like(slots, places is None, dtype=torch.bool)
    if places is not None:
        wanted[places[places >= 0]] = True
        last_used[wanted] = last_used.max() + 1
    misses = (wanted & (slots < 0)).nonzero()[:, 0]
    by_age = last_used.argsort(stable=True)
    victims = by_age[(~wanted & (slots >= 0))[by_age]][: len(misses)]
    slots[misses[: len(victims)]], slots[victims] = slots[victims], -1
    found, staged = slots.clone(), misses[len(victims) :]
    found[staged] = cache.staging + torch.arange(len(staged), dtype=slots.dtype, device=slots.device)
    for stack, pool in zip(cache.stacks, cache.pools, strict=True):
        pool[found[misses]] = stack[misses.to(stack.device)].to(pool.device)
    cache.held[cache.experts] = found
    cache.fetched.add_(len(misses))
    if places is not None:
        places.copy_(torch.where(places >= 0, found[places], -1))
