"""The prefixes that a server has cached, as a router needs to know them: one entry for each run of a block's tokens."""

import logging
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardline.coordinator.scheduling.request import Request

log = logging.getLogger(__name__)

_KEY_BYTES = 32  # In a pool, a table's number may follow.


@dataclass(slots=True)
class Entry:
    parent: bytes | None
    tokens: "array[int] | None"  # None if they are private.
    replicas: int = 1


class CacheIndex:
    """The union over all replicas, since a router sees one address. Each tier of memory takes an index of its own."""

    def __init__(self, medium: str, keyed_tokens: bool, on_change: Callable[[], None]) -> None:
        self.medium, self.on_change = medium, on_change
        self.entries: dict[bytes, Entry] = {}
        self.changed: deque[bytes] = deque()  # Keys that have come or gone, for the reader to take.
        self._keyed_tokens, self._has_warned = keyed_tokens, False

    def may_show(self, request: Request) -> bool:
        """A salt asks for privacy, and a router that knew no salt would match other requests with its blocks."""
        if request.client and not self._keyed_tokens and not self._has_warned:
            self._has_warned = True
            log.warning(
                "KV events leave out the tokens of requests with an API key, so a gateway cannot route them by prefix. "
                'If only the gateway can subscribe, add "publish_keyed_tokens": true to --kv-events-config.'
            )
        return not request.is_salted and (self._keyed_tokens or not request.client)


class ReplicaIndex:
    """One replica's share of the index, from one of its paged groups."""

    def __init__(self, index: CacheIndex, block_size: int, lookahead: int, suffixes: Sequence[bytes]) -> None:
        """`suffixes` are what the group's tables add to a key."""
        self._index, self._block_size, self._lookahead, self._suffixes = index, block_size, lookahead, suffixes
        self._keys: set[bytes] = set()

    def store(self, request: Request, start: int, stop: int) -> None:
        """Every table of the group has these columns in the cache."""
        index, size = self._index, self._block_size
        shown, keys = index.may_show(request), request.block_keys(max(0, start - 1), stop, size, self._lookahead)
        parent = next(keys) if start else None
        for column, key in enumerate(keys, start):
            if key not in self._keys:
                self._keys.add(key)
                if entry := index.entries.get(key):
                    entry.replicas += 1
                else:
                    tokens = request.tokens[column * size : (column + 1) * size] if shown else None
                    index.entries[key] = Entry(parent, tokens)
                    index.changed.append(key)
            parent = key
        index.on_change()

    def remove(self, pool_key: bytes) -> None:
        """A column is of no use once it lacks one table's block."""
        if (key := pool_key[:_KEY_BYTES]) in self._keys and pool_key[_KEY_BYTES:] in self._suffixes:
            self._keys.remove(key)
            self._drop(key)

    def clear(self) -> None:
        while self._keys:
            self._drop(self._keys.pop())

    def _drop(self, key: bytes) -> None:
        index = self._index
        entry = index.entries[key]
        entry.replicas -= 1
        if not entry.replicas:
            del index.entries[key]
            index.changed.append(key)
            index.on_change()
