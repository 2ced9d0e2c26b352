"""A rank's pool of blocks, and each layer's view of it."""

from collections import Counter
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from shardline.kernels.layouts import Cache, Entries, KVCache, RowTable, StateCache
from shardline.models.cache_layout import lay_out_cache
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.decoder import Decoder


@runtime_checkable
class RecurrentLayer(Protocol):
    """A mixer whose spec is `Recurrent`. It is called with a StateCache, and has no `new_cache`."""

    def replay(self, cache: StateCache, table: RowTable, entries: Entries, drawn: Tensor) -> None:
        """After `commit_tokens`, advance the state of every recurrent layer past the tokens that were verified.

        `cache` is that of all layers: layer i's first row is i times a layer's rows, and its records are `records[i]`.
        drawn: [entries, width]. An entry's state takes the record of each place whose draw is at least 0.
        """


class CachePool:
    def __init__(
        self, model: Decoder, build: BuildContext, context: int, block_size: int, verified_tokens: int = 0
    ) -> None:
        """It has no blocks until `allocate`. No pass verifies more than `verified_tokens`."""
        value_bytes, self._device = build.weights.dtype.itemsize, build.weights.device
        sizes = (context, block_size, 1 if build.fp8_cache else value_bytes, value_bytes)
        shard = build.shard
        self.layout = lay_out_cache(build.spec, shard.ranks, build.drafts, *sizes, shard.stage, shard.cache_ranks)
        self._own, self._block_size, self._ops = self.layout.ranks[build.shard.rank], block_size, build.ops
        self._mixers = [*model.attentions, *([model.draft.attention] if model.draft else [])]
        self._mixers += model.draft_model.attentions if model.draft_model else []
        self._recurrent = [mixer for mixer in self._mixers if isinstance(mixer, RecurrentLayer)]
        record_width = self._own.state.record_width if self._own.state else 0
        self.records = torch.zeros(len(self._recurrent), verified_tokens, record_width, device=self._device)
        self.block_bytes = self._own.block_bytes
        self.caches: list[Cache] = []  # Each layer's, then the MTP head's or the draft model's.
        self.planes: list[Tensor] = []  # All of the pool's bytes, each as [pages of a block, blocks, bytes of a page].

    def allocate(self, blocks: int) -> None:
        self.caches.clear()
        self.planes = []
        shape = (blocks, self.block_bytes * self.layout.shared)
        self.memory = torch.empty(shape, dtype=torch.uint8, device=self._device)
        for index, mixer in enumerate(self._mixers):
            if isinstance(mixer, RecurrentLayer):
                self.caches.append(self._state_cache(self._recurrent.index(mixer)))
            elif self.layout.shared:
                cache = mixer.new_cache(0, self._block_size)
                assert isinstance(cache, KVCache)
                keys, values = map(self._view, (cache.keys, cache.values), self._own.offsets[index])
                self.caches.append(cache._replace(keys=keys, values=values))
            else:
                self.caches.append(mixer.new_cache(0, self._block_size))
        if self.layout.shared:
            self.planes = [self.memory[None]]
        else:
            self._allocate_planes(blocks)

    def copy(self, pairs: Tensor) -> None:
        self._ops.copy_blocks(self.memory.view(torch.int32), pairs)

    def replay(self, table: RowTable, entries: Entries, drawn: Tensor) -> None:
        if self._recurrent:
            self._recurrent[0].replay(self._state_cache(0)._replace(records=self.records), table, entries, drawn)

    def _allocate_planes(self, blocks: int) -> None:
        """Pages of one size lie in one tensor, so that a strided copy takes a block's from all layers."""
        sizes = Counter(_page_bytes(pages) for cache in self.caches for pages in cache[:2])
        planes = {size: self.memory.new_empty(count, blocks, size) for size, count in sizes.items()}
        unused = {size: iter(plane) for size, plane in planes.items()}

        def place(like: Tensor) -> Tensor:
            shape, size = (blocks, *like.shape[1:]), _page_bytes(like)
            return next(unused[size]).view(like.dtype).view(shape) if size else like.new_empty(shape)

        self.caches[:] = [type(cache)(*map(place, cache[:2]), *cache[2:]) for cache in self.caches]  # type: ignore[arg-type]
        self.planes = [plane for size, plane in planes.items() if size]

    def _state_cache(self, layer: int) -> StateCache:
        state, memory = self._own.state, self.memory.view(torch.float32)
        assert state
        return StateCache(memory, memory.shape[1] // state.width, layer * state.rows, self.records[layer])

    def _view(self, like: Tensor, offset: int) -> Tensor:
        """Its strides are the same in the one block of the warm-up, for which kernels are compiled."""
        memory, (_, *page) = self.memory.view(like.dtype), like.shape
        strides = (memory.shape[1], page[1] * page[2], page[2], 1)
        return memory.as_strided((len(memory), *page), strides, offset // like.itemsize)


def _page_bytes(pages: Any) -> int:
    return int(pages.shape[1:].numel() * pages.itemsize)
