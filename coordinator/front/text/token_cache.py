"""The token ids of recent prompts, in parts, so that a conversation's next turn tokenises only what is new."""

import sys
import threading
from array import array
from collections import OrderedDict

import tokenizers

from shardline.coordinator.front.text.cuts import Cuts

MAX_BYTES = 32 * 2**20  # In each process: about three million tokens of English.
PART_CHARACTERS = 2048
_ENTRY_BYTES = 300  # Of its key's tuple and its place in the table.

# The owner, the backend, whether the part starts its text, and the part. A digest would be smaller, but hashlib gives
# up the GIL for each, and a busy event loop is slow to give it back.
_Key = tuple[bytes, int, bool, str]


class TokenCache:
    """LRU. Safe to share between threads."""

    def __init__(self, cuts: Cuts) -> None:
        self.size_bytes = 0
        self._cuts = cuts
        self._parts: OrderedDict[_Key, array[int]] = OrderedDict()
        self._lock = threading.Lock()

    def encode(self, backend: tokenizers.Tokenizer, text: str, owner: bytes | None) -> "array[int]":
        """Only texts of one `owner` share parts, or timing would reveal another's prompts. None keeps nothing."""
        if owner is None or len(text) <= PART_CHARACTERS:
            return array("I", _encode(backend, [text])[0])
        parts = self._cuts.split(text, PART_CHARACTERS)
        keys = [(owner, id(backend), index == 0, part) for index, part in enumerate(parts)]
        with self._lock:
            found = {key: self._parts[key] for key in keys if key in self._parts}
        if missing := [key for key in keys if key not in found]:
            lead = self._cuts.lead
            of_lead, *encoded = _encode(
                backend, [lead, *(part if first else lead + part for *_, first, part in missing)]
            )
            for key, own in zip(missing, encoded, strict=True):
                found[key] = array("I", own if key[2] else own[len(of_lead) :])
        self._keep(found)
        token_ids = array("I")
        for key in keys:
            token_ids += found[key]
        return token_ids

    def _keep(self, parts: "dict[_Key, array[int]]") -> None:
        with self._lock:
            for key, token_ids in parts.items():
                if key in self._parts:
                    self._parts.move_to_end(key)
                else:
                    self._parts[key] = token_ids
                    self.size_bytes += _size(key, token_ids)
            while self.size_bytes > MAX_BYTES:
                self.size_bytes -= _size(*self._parts.popitem(last=False))


def _size(key: _Key, token_ids: "array[int]") -> int:
    return _ENTRY_BYTES + len(key[0]) + sys.getsizeof(key[3]) + sys.getsizeof(token_ids)


def _encode(backend: tokenizers.Tokenizer, texts: list[str]) -> list[list[int]]:
    # Unlike encode(), the batch form releases the GIL.
    return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
