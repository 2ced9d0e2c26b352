"""Stored responses. The coordinator holds them, so that every front finds them and they outlive a front."""

from collections import Counter, OrderedDict, defaultdict
from typing import Literal, NamedTuple

MAX_STORED_BYTES = 256 * 2**20
_MAX_EXPIRED_IDS = 2**16
_OVERHEAD_BYTES = 512  # Of an entry's id and objects.


class StoredResponse(NamedTuple):
    body: bytes
    conversation: bytes  # All of it, so that a response does not depend on earlier ones, which expire first.

    @property
    def size_bytes(self) -> int:
        return len(self.body) + len(self.conversation) + _OVERHEAD_BYTES


Found = StoredResponse | Literal["expired", "unknown"]


class ResponseStore:
    """Private to each client. When it is full, the client that holds the most loses its least recently used."""

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._max_bytes = max_bytes
        self._responses = defaultdict[int, OrderedDict[str, StoredResponse]](OrderedDict)
        self._bytes = Counter[int]()
        self._expired = OrderedDict[tuple[int, str], None]()

    def put(self, client: int, response_id: str, response: StoredResponse) -> None:
        self._responses[client][response_id] = response
        self._bytes[client] += response.size_bytes
        while self._bytes.total() > self._max_bytes:
            [(largest, _)] = self._bytes.most_common(1)
            oldest = next(iter(self._responses[largest]))
            self.find(largest, oldest, delete=True)
            self._expired[largest, oldest] = None
            if len(self._expired) > _MAX_EXPIRED_IDS:
                self._expired.popitem(last=False)

    def find(self, client: int, response_id: str, delete: bool = False) -> Found:
        own = self._responses[client]
        if (response := own.pop(response_id, None)) is None:
            return "expired" if (client, response_id) in self._expired else "unknown"
        if delete:
            self._bytes[client] -= response.size_bytes
        else:
            own[response_id] = response
        return response
