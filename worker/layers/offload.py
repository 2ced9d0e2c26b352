"""Offloaded experts as an MoE layer sees them: a pool of slots on the GPU, filled on demand or ahead of a prompt."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shardline.kernels.layouts import ExpertCache, Experts, Router
from shardline.kernels.ops import Ops
from shardline.models.activations import Activation
from shardline.models.offload import Offload, Pool
from shardline.models.spec import ModelSpec
from shardline.worker.loading.host_stack import HostStack, stacked_tensors, with_tensors
from shardline.worker.loading.weights import Weights

# With this many choices for each expert, even skewed routing leaves few unchosen, so a prefetch wastes little.
_CHOICES_TO_PREFETCH = 64


class ExpertPools:
    """A rank's. They take their GPU memory once the weights are loaded, which pass through that memory."""

    def __init__(self, offload: Offload, spec: ModelSpec, ops: Ops, weights: Weights) -> None:
        self.offload, self._device, root = offload, weights.device, spec.scope(None, weights.inventory)
        self.stream = torch.cuda.Stream(self._device, priority=-1) if self._device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self.layers: dict[str, OffloadedExperts] = {}  # By the prefix of each one's scope.
        self._members = [[OffloadedExperts(ops, self.stream) for _ in pool.layers] for pool in offload.pools]
        for pool, members in zip(offload.pools, self._members, strict=True):
            self.layers.update(zip((spec.layer_scope(root, i).prefix for i in pool.layers), members, strict=True))
            # The last layer drops most of a prompt's tokens, and an MTP head's experts see none of them.
            chain = members[: sum(index < len(spec.layers) - 1 for index in pool.layers)]
            for at, layer in enumerate(chain):
                layer.starts, layer.frees = chain[: pool.buffers] * (at == 0), chain[at + pool.buffers :][:1]
        self.link_bytes_per_second = 0.0  # Measured while the caches are first filled.
        weights.after_loading(self._allocate)

    @property
    def fetched_bytes(self) -> int:
        """It waits for the device."""
        pools = zip(self.offload.pools, self._members, strict=True)
        return sum(pool.stack.expert_bytes * int(each.cache.fetched) for pool, members in pools for each in members)

    def _allocate(self) -> None:
        if self.stream:
            torch.cuda.empty_cache()
        for pool, members in zip(self.offload.pools, self._members, strict=True):
            memory = [
                {name: each.new_zeros(pool.slots, *each.shape[1:], device=self._device) for name, each in found.items()}
                for found in (stacked_tensors(stack.matrix) for stack in members[0].stacks)
            ]
            for index, layer in enumerate(members):
                layer.attach(pool, index, memory)
        self._wait()
        start, copied = time.perf_counter(), 0
        for pool, members in zip(self.offload.pools, self._members, strict=True):
            count = max(1, pool.cached)  # With no cache, one goes to a staging slot, to time the link.
            for index, layer in enumerate(members):
                for stack, slots in zip(layer.cache.stacks, layer.cache.pools, strict=True):
                    slots[index * pool.cached :][:count].copy_(stack[:count], non_blocking=True)
                copied += count * pool.stack.expert_bytes
        self._wait()
        self.link_bytes_per_second = copied / (time.perf_counter() - start)

    def _wait(self) -> None:
        if self.stream:
            torch.cuda.synchronize(self._device)


class OffloadedExperts:
    """One layer's."""

    def __init__(self, ops: Ops, stream: torch.cuda.Stream | None) -> None:
        self._ops, self._stream, self._is_prefetched = ops, stream, False
        self._arrival: Any = None  # A CUDA event.
        # The layers that a long step prefetches: before this one runs, and into its staging buffer after it.
        self.starts: list[OffloadedExperts] = []
        self.frees: list[OffloadedExperts] = []

    def declare(self, router: Router, gate_up: HostStack, down: HostStack, activation: Activation) -> None:
        self._router, self.stacks, self._activation = router, (gate_up, down), activation

    def attach(self, pool: Pool, index: int, memory: list[dict[str, Tensor]]) -> None:
        """Take the `index`th cache of a pool, whose tensors are in `memory` for each matrix."""
        router, matrices = self._router, [stack.matrix for stack in self.stacks]
        experts = (router.held >= 0).nonzero()[:, 0].int()  # Places follow the order of the experts.
        place = torch.arange(len(experts), dtype=torch.int32, device=experts.device)
        self.cache = ExpertCache(
            stacks=tuple(_as_words(each) for matrix in matrices for each in stacked_tensors(matrix).values()),
            pools=tuple(_as_words(each) for tensors in memory for each in tensors.values()),
            experts=experts,
            slots=torch.where(place < pool.cached, index * pool.cached + place, -1),
            last_used=torch.zeros_like(place, dtype=torch.int64),
            staging=len(pool.layers) * pool.cached + index % pool.buffers * pool.absent,
            held=torch.full_like(router.held, -1),
            misses=place.new_zeros(1 + 2 * len(place)),
            fetched=place.new_zeros(1, dtype=torch.int64),
        )
        gate_up, down = map(with_tensors, matrices, memory)
        self._on_demand = Experts(router._replace(fetch=self._fetch), gate_up, down, self._activation)
        self._prefetched = self._on_demand._replace(router=router._replace(fetch=self._await_prefetch))

    @contextmanager
    def running(self, tokens: int) -> Iterator[Experts]:
        """The experts for one call of `fused_moe`, which must be made inside."""
        router = self._router
        is_long = tokens * router.top_k >= _CHOICES_TO_PREFETCH * len(router.weight)
        for layer in self.starts * is_long:
            layer._prefetch()
        is_prefetched, self._is_prefetched = self._is_prefetched, False
        yield self._prefetched if is_prefetched else self._on_demand
        for layer in self.frees * is_prefetched:
            layer._prefetch()

    def _fetch(self, places: Tensor) -> Tensor:
        self._ops.fetch_experts(self.cache, places)
        return self.cache.held

    def _await_prefetch(self, places: Tensor) -> Tensor:
        if self._stream:
            torch.cuda.current_stream().wait_event(self._arrival)
        slots = self.cache.held[self.cache.experts]
        # While kernels compile, places hold anything.
        places.copy_(torch.where(places < 0, places, slots[places % len(slots)]))
        return self.cache.held

    def _prefetch(self) -> None:
        """Fetch all that is not cached, beside the layers before this one. A graph holds it as a branch."""
        self._is_prefetched = True
        if not self._stream:
            self._ops.fetch_experts(self.cache, None)
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._ops.fetch_experts(self.cache, None)
        self._arrival = self._stream.record_event()


def _as_words(stack: Tensor) -> Tensor:
    rows = stack.view(-1).view(torch.uint8).view(len(stack), -1)
    return rows if rows.shape[1] % 4 else rows.view(torch.int32)
