"""Fetching experts with no host sync: one program assigns slots to the misses, and others copy them over the link."""

import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.layouts import ExpertCache
from shardline.kernels.runtime.launcher import Launcher, await_inputs, power_of_two

# 512 KiB in flight is several times what PCIe 5 holds, and leaves most SMs to the layer that a prefetch runs beside.
COPY_PROGRAMS, _COPY_WORDS = 32, 4096
_NEVER = tl.constexpr(2**62)


def fetch_experts(gpu: Launcher, cache: ExpertCache, places: Tensor | None) -> None:
    gpu.launch(
        _assign_slots, (1,), places, cache.experts, cache.slots, cache.last_used, cache.held, cache.misses,
        cache.fetched, 0 if places is None else places.numel(), len(cache.slots), cache.staging,
        SPAN=power_of_two(len(cache.slots)), PAIRS=512, num_warps=4,
    )  # fmt: skip
    widths = tuple(stack.shape[1] for stack in cache.stacks)
    gpu.launch(
        _copy_misses, (COPY_PROGRAMS,), cache.misses, cache.stacks, cache.pools, widths, SPAN=_COPY_WORDS, num_warps=4,
        num_stages=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["pairs", "count", "staging"])
def _assign_slots(
    places: tl.tensor, experts: tl.tensor, slots: tl.tensor, last_used: tl.tensor, held: tl.tensor, misses: tl.tensor,
    fetched: tl.tensor, pairs: tl.tensor, count: tl.tensor, staging: tl.tensor, SPAN: tl.constexpr,
    PAIRS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    place = tl.arange(0, SPAN)
    real = place < count
    await_inputs(PDL)
    slot, expert = tl.load(slots + place, real, other=-1), tl.load(experts + place, real, other=0)
    used, wanted = tl.load(last_used + place, real, other=0), real
    if places is not None:
        now = tl.max(used) + 1
        tl.debug_barrier()
        for first in range(0, pairs, PAIRS):
            pair = first + tl.arange(0, PAIRS)
            chosen = tl.load(places + pair, pair < pairs, other=-1)
            tl.store(last_used + chosen, now, chosen >= 0)
        tl.debug_barrier()
        wanted = tl.load(last_used + place, real, other=0, volatile=True) == now
    missing, found = wanted & (slot < 0), slot
    age = tl.where(~wanted & (slot >= 0), used * SPAN + place, _NEVER)
    total, next_staged = tl.sum(missing.to(tl.int32)), staging
    for index in range(total):  # A turn takes far less time than its copy.
        miss, oldest = tl.min(tl.where(missing, place, SPAN)), tl.min(age)
        evicted = (age == oldest) & (oldest != _NEVER)
        freed = tl.max(tl.where(evicted, slot, -1))
        target = tl.where(freed < 0, next_staged, freed)
        next_staged += (freed < 0).to(tl.int32)
        slot = tl.where(place == miss, freed, tl.where(evicted, -1, slot))
        found = tl.where(place == miss, target, tl.where(evicted, -1, found))
        missing, age = missing & (place != miss), tl.where(evicted, _NEVER, age)
        tl.store(misses + 1 + 2 * index, miss)
        tl.store(misses + 2 + 2 * index, target)
    tl.debug_barrier()
    tl.store(misses, total)
    tl.atomic_add(fetched, total.to(tl.int64), sem="relaxed")
    tl.store(slots + place, slot, real)
    tl.store(held + expert, found, real)
    if places is not None:
        tl.debug_barrier()
        for first in range(0, pairs, PAIRS):
            pair = first + tl.arange(0, PAIRS)
            chosen = tl.load(places + pair, pair < pairs, other=-1)
            chosen_expert = tl.load(experts + chosen, chosen >= 0, other=0)
            tl.store(places + pair, tl.load(held + chosen_expert, chosen >= 0, other=-1, volatile=True), pair < pairs)


@triton.jit
def _copy_misses(misses: tl.tensor, stacks: tl.tuple, pools: tl.tuple, widths: tl.tuple, SPAN: tl.constexpr) -> None:
    """It writes weights, which a kernel under PDL may read early. So it does not let the next kernel start."""
    total = tl.load(misses)
    for each in tl.static_range(len(stacks)):
        pieces = (widths[each] + SPAN - 1) // SPAN
        for task in range(tl.program_id(0), total * pieces, tl.num_programs(0)):
            place, slot = tl.load(misses + 1 + task // pieces * 2), tl.load(misses + 2 + task // pieces * 2)
            word = task % pieces * SPAN + tl.arange(0, SPAN)
            words = tl.load(stacks[each] + place.to(tl.int64) * widths[each] + word, word < widths[each])
            tl.store(pools[each] + slot.to(tl.int64) * widths[each] + word, words, word < widths[each])
