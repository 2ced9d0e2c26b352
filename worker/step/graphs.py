"""CUDA graphs: which sizes get one, and capturing and replaying them."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import torch

_Key = TypeVar("_Key")
_Result = TypeVar("_Result")


def row_buckets(most: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 512, 32), *range(512, most, 128)]
    return [size for size in sizes if size < most] + [most]


def token_buckets(most: int) -> list[int]:
    sizes = [32, 64, 128, 192, 256, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 2560, *range(3072, most, 1024)]
    return [size for size in sizes if size < most] + [most]


def bucket_for(size: int, buckets: list[int]) -> int | None:
    index = bisect_left(buckets, size)
    return buckets[index] if index < len(buckets) else None


class Graphed(Generic[_Key, _Result]):
    """A function of a hashable shape, replayed as a graph for the shapes captured and run eagerly for the rest.

    Graphs share their scratch memory, so a result must be copied before the next replay of any of them.
    """

    def __init__(self, function: Callable[[_Key], _Result]) -> None:
        self._function = function
        self._graphs: dict[_Key, tuple[torch.cuda.CUDAGraph, _Result]] = {}

    def __call__(self, key: _Key) -> _Result:
        if key not in self._graphs:
            return self._function(key)
        graph, result = self._graphs[key]
        graph.replay()
        return result

    def capture(self, keys: Iterable[_Key], pool: "torch.cuda._POOL_HANDLE") -> None:
        """Give the largest key first, so that the other graphs fit in its memory. Not on the default stream."""
        for key in keys:
            # Not torch.cuda.graph(), which synchronises and empties the allocator's cache for every graph.
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            result = self._function(key)
            graph.capture_end()
            self._graphs[key] = graph, result
