"""Expert offload: which layers' experts lie in host memory, and how many of them the GPU caches.

Host memory holds all experts of such a layer, so evicting one copies nothing. Each layer has a cache of its own: one
LRU order for all would evict every expert just before a prompt needs it.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from shardline.checkpoint.formats.w4 import W4Packing
from shardline.checkpoint.inventory import Inventory
from shardline.checkpoint.tensors import Linear
from shardline.models.costs import encode, first_alike, sizing_root
from shardline.models.moe import Moe
from shardline.models.sharding import Shard
from shardline.models.spec import ModelSpec
from shardline.models.sublayer import Scope, Sublayer

_MOST_SCALES = 2**31 - 1  # The 4-bit kernels index them in 32 bits.
_LAYERS_FOR_TWO_BUFFERS = 8  # With fewer, the second adds more misses than its overlap hides.


class Stack(NamedTuple):
    """A rank's experts of one layer. Layers with equal stacks can share GPU memory."""

    experts: int
    expert_bytes: int
    chance: float  # That a token chooses a given expert, if routing is uniform.
    most_slots: int  # That the kernels can address.
    layout: str  # All else that decides how they are held.

    @property
    def bytes(self) -> int:
        return self.experts * self.expert_bytes


class Pool(NamedTuple):
    """GPU memory for some layers: each one's cache, then staging buffers, which layers take in turn for the rest."""

    stack: Stack
    layers: tuple[int, ...]
    absent: int  # The experts of each layer that are not cached.

    @property
    def cached(self) -> int:
        return self.stack.experts - self.absent

    @property
    def buffers(self) -> int:
        return 1 + (len(self.layers) >= _LAYERS_FOR_TWO_BUFFERS)

    @property
    def slots(self) -> int:
        return len(self.layers) * self.cached + self.buffers * self.absent


class Offload(NamedTuple):
    """Of one rank."""

    pools: tuple[Pool, ...] = ()

    @property
    def host_bytes(self) -> int:
        return sum(len(pool.layers) * pool.stack.bytes for pool in self.pools)

    @property
    def saved_bytes(self) -> int:
        """Of GPU memory."""
        return self.host_bytes - sum(pool.slots * pool.stack.expert_bytes for pool in self.pools)

    def missed_bytes(self, tokens: float) -> float:
        """In one step, if routing is uniform. Real routing repeats itself, and misses less."""
        return sum(
            len(layers) * absent * stack.expert_bytes * (1 - (1 - stack.chance) ** tokens)
            for stack, layers, absent in self.pools
        )

    def describe(self, link_bytes_per_second: float) -> str:
        pool = max(self.pools, key=lambda pool: len(pool.layers))
        a_token, a_prompt = (1e3 * self.missed_bytes(tokens) / link_bytes_per_second for tokens in (1, math.inf))
        return (
            f"Expert offload: {self.saved_bytes / 2**30:.1f} GiB of a rank's experts are not on its GPU, which caches "
            f"{pool.cached} of {pool.stack.experts} in {sum(len(each.layers) for each in self.pools)} layers, from "
            f"{self.host_bytes / 2**30:.1f} GiB of pinned host memory. At {link_bytes_per_second / 1e9:.0f} GB/s, "
            f"fetching adds about {a_token:.1f} ms to a token of one chat, or less if routing repeats itself, and up "
            f"to {a_prompt:,.0f} ms to a step of a long prompt."
        )


Stacks = Sequence[tuple[int, Stack]]  # With the index of each one's layer.


def fit_offload(stacks: Stacks, wanted_bytes: int, host_bytes: float) -> Offload:
    """Save `wanted_bytes`, or else as much as can be, in as many layers as the host has room for."""
    if wanted_bytes <= 0 or not stacks:
        return Offload()
    spreads = ([stacks[at * len(stacks) // count] for at in range(count)] for count in range(len(stacks), 0, -1))
    chosen = next((each for each in spreads if sum(stack.bytes for _, stack in each) <= host_bytes), [])
    alike = groupby(sorted(chosen, key=lambda each: each[1]), lambda each: each[1])
    kinds = [(stack, [layer for layer, _ in run]) for stack, run in alike]

    def without(absent: int) -> Offload:
        return Offload(tuple(pool for kind in kinds for pool in _pools(*kind, absent)))

    most = max(stack.experts for _, stack in stacks)
    return without(bisect_left(range(most), wanted_bytes, 1, key=lambda absent: without(absent).saved_bytes))


def asked_bytes(stacks: Stacks, gib: float) -> int:
    """What --cpu-offload-gb asks for. As in vLLM, more than there is means all."""
    return min(math.ceil(gib * 2**30), fit_offload(stacks, 2**62, math.inf).saved_bytes)


def least_host_bytes(stacks: Stacks, wanted_bytes: int) -> int | None:
    """With which `fit_offload` saves `wanted_bytes`. None if no amount would do."""
    each = max((stack.bytes for _, stack in stacks), default=1)
    sizes = (count * each for count in range(wanted_bytes // each, len(stacks) + 1))
    return next((size for size in sizes if fit_offload(stacks, wanted_bytes, size).saved_bytes >= wanted_bytes), None)


def _pools(stack: Stack, layers: list[int], absent: int) -> Iterator[Pool]:
    absent = min(absent, stack.experts)
    count = math.ceil(len(layers) / max(1, (stack.most_slots - 2 * absent) // max(1, stack.experts - absent)))
    for index in range(count):
        run = layers[index * len(layers) // count : (index + 1) * len(layers) // count]
        if len(run) > 1:  # A single layer would need all its room for staging.
            yield Pool(stack, tuple(run), absent)


@lru_cache(1024)
def expert_stacks(
    spec: ModelSpec, shard: Shard, value_bytes: int, drafts: bool, inventory: Inventory | None = None
) -> Stacks:
    """By the config, unless the `inventory` has stored tensors."""
    layers, is_stored = spec.built_layers(drafts), bool(inventory and inventory.stored)
    root = spec.scope(shard, inventory) if is_stored else sizing_root(spec, shard)
    alike = range(len(layers)) if is_stored else first_alike(spec, drafts)
    firsts = {index: alike[index] for index in shard.stage.indices(len(layers))}
    found = {at: _stack(layers[at].ffn, spec.layer_scope(root, at), value_bytes) for at in {*firsts.values()}}
    return [(index, stack) for index, first in firsts.items() if (stack := found[first])]


def _stack(moe: Sublayer, scope: Scope, value_bytes: int) -> Stack | None:
    if not isinstance(moe, Moe):
        return None
    tensors = moe.tensors(scope).values()
    both = [encode(each, scope.inventory) for each in tensors if isinstance(each, Linear) and each.held]
    if not (size := sum(each.bytes(value_bytes) for each in both)):
        return None
    experts, packings = both[0].linear.shape[0], [each.packing() for each in both]
    scales = max(math.prod(each.scale_shape[1:]) if isinstance(each, W4Packing) else 1 for each in packings)
    layout = repr([packings, *((each.linear.shape, each.bytes(value_bytes)) for each in both)])
    return Stack(experts, size // experts, moe.top_k / moe.routed, _MOST_SCALES // scales, layout)
