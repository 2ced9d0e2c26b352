"""The prefixes that a server has cached, as a router needs to know them: one entry for each run of a block's tokens."""

import logging
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final, Literal

from shardline.coordinator.scheduling.request import Request

log = logging.getLogger(__name__)

_KEY_BYTES = 32  # In a pool, a table's number may follow.

Medium = Literal["GPU", "CPU"]  # A tier, as KV events name it.
GPU: Final = "GPU"
HOST: Final = "CPU"


@dataclass(slots=True)
class Entry:
    parent: bytes | None
    tokens: "array[int] | None"  # None if they are private.
    replicas: dict[Medium, int]  # How many have it in each tier, if any do.


class CacheIndex:
    """The union over all replicas, since a router sees one address."""

    def __init__(self, keyed_tokens: bool, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self.entries: dict[bytes, Entry] = {}
        self.changed: deque[tuple[bytes, Medium]] = deque()  # Those that have come or gone, for the reader to take.
        self._keyed_tokens, self._has_warned = keyed_tokens, False

    def note_change(self, key: bytes, medium: Medium) -> None:
        self.changed.append((key, medium))
        self._on_change()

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
        self._keys: dict[Medium, set[bytes]] = {GPU: set(), HOST: set()}

    def store(self, request: Request, start: int, stop: int) -> None:
        """Every table of the group has these columns on the GPU."""
        index, size = self._index, self._block_size
        shown, keys = index.may_show(request), request.block_keys(max(0, start - 1), stop, size, self._lookahead)
        parent = next(keys) if start else None
        for column, key in enumerate(keys, start):
            if key not in index.entries:
                tokens = request.tokens[column * size : (column + 1) * size] if shown else None
                index.entries[key] = Entry(parent, tokens, {})
            self._add(key, GPU)
            parent = key

    def copy(self, pool_key: bytes, medium: Medium, has: Callable[[bytes], bool]) -> None:
        """A block has come from the other tier. Its column is listed once this tier `has` every table's block."""
        key = pool_key[:_KEY_BYTES]
        if key in self._index.entries and all(has(key + suffix) for suffix in self._suffixes):
            self._add(key, medium)

    def remove(self, pool_key: bytes, medium: Medium) -> None:
        """A column is of no use once it lacks one table's block."""
        if (key := pool_key[:_KEY_BYTES]) in self._keys[medium] and pool_key[_KEY_BYTES:] in self._suffixes:
            self._drop(key, medium)

    def clear(self) -> None:
        for medium, keys in self._keys.items():
            for key in list(keys):
                self._drop(key, medium)

    def _add(self, key: bytes, medium: Medium) -> None:
        if key not in self._keys[medium]:
            self._keys[medium].add(key)
            replicas = self._index.entries[key].replicas
            replicas[medium] = replicas.get(medium, 0) + 1
            if replicas[medium] == 1:
                self._index.note_change(key, medium)

    def _drop(self, key: bytes, medium: Medium) -> None:
        self._keys[medium].remove(key)
        replicas = self._index.entries[key].replicas
        replicas[medium] -= 1
        if not replicas[medium]:
            del replicas[medium]
            self._index.note_change(key, medium)
        if not replicas:
            del self._index.entries[key]
