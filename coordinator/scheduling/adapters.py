"""Which LoRA adapters a replica's ranks hold in host memory and in slots. A request waits here until its has a slot.

An adapter that finds no slot closes the least used one to new requests, and takes it once that has emptied. All of its
waiting requests then start together, so adapters take turns in whole batches, and none waits for ever.
"""

from dataclasses import dataclass, field

from shardline.contracts.sampling import Adapter
from shardline.coordinator.scheduling.request import Request
from shardline.v1.worker_pb2 import LoadAdapter


@dataclass(slots=True)
class _Held:
    is_loading: bool = True
    slot: int | None = None
    users: set[Request] = field(default_factory=set)  # Those that have left the pool to run.


class AdapterPool:
    def __init__(self, slots: int, host_places: int) -> None:
        self._slots, self._host_places = slots, host_places
        self._held: dict[bytes, _Held] = {}  # By digest, the stalest first.
        self._waiting: dict[bytes, list[Request]] = {}  # Likewise, the longest wait first.
        self._orders: list[LoadAdapter] = []
        self._has_changed = False

    def __len__(self) -> int:
        """How many requests wait here."""
        return sum(map(len, self._waiting.values()))

    def __contains__(self, request: Request) -> bool:
        return request.sampling.adapter is not None and request.adapter_slot is None

    def add(self, request: Request) -> None:
        self._waiting.setdefault(_adapter(request).digest, []).append(request)
        self._has_changed = True

    def preload(self, adapter: Adapter) -> None:
        """If there is room for it."""
        if adapter.digest not in self._held and len(self._held) < self._host_places:
            self._order(adapter)

    def assign(self) -> tuple[list[Request], list[LoadAdapter]]:
        """Hand out slots. Returns the requests that can start, and what the ranks must load for the others."""
        ready: list[Request] = []
        if self._has_changed:
            self._has_changed, closed, earlier = False, set[int | None](), set[bytes]()
            for digest in list(self._waiting):
                ready += self._serve(digest, closed, earlier)
                earlier.add(digest)
        orders, self._orders = self._orders, []
        return ready, orders

    def note_loaded(self, digest: bytes, failed: bool) -> list[Request]:
        """Record that all ranks have answered. Returns the requests that cannot run, no longer held here."""
        self._held[digest].is_loading, self._has_changed = False, True
        if not failed:
            return []
        del self._held[digest]  # So that a later request tries again.
        return self._waiting.pop(digest, [])

    def release(self, request: Request) -> None:
        """Of a request that leaves the scheduler."""
        if request.sampling.adapter is None:
            return
        digest, self._has_changed = request.sampling.adapter.digest, True
        if request.adapter_slot is None:
            self._waiting[digest].remove(request)
            if not self._waiting[digest]:
                del self._waiting[digest]
        else:
            held = self._held[digest] = self._held.pop(digest)
            held.users.remove(request)
            request.adapter_slot = None

    def take_all(self) -> list[Request]:
        taken, self._waiting = [request for requests in self._waiting.values() for request in requests], {}
        return taken

    def check(self, others: list[Request]) -> None:
        """Assert that every slot is accounted for, given the scheduler's other requests."""
        users = {request: (digest, held.slot) for digest, held in self._held.items() for request in held.users}
        assert users == {each: (_adapter(each).digest, each.adapter_slot) for each in others if each.sampling.adapter}
        slots = [held.slot for held in self._held.values() if held.slot is not None]
        assert len(slots) == len({*slots} & {*range(self._slots)}) and len(self._held) <= self._host_places

    def _serve(self, digest: bytes, closed: set[int | None], earlier: set[bytes]) -> list[Request]:
        """Bring an adapter a stage nearer to a slot. `earlier` have waited longer, and have `closed` those slots."""
        if (held := self._held.get(digest)) is None:
            idle = (key for key, each in self._held.items() if not (each.users or each.is_loading or key in earlier))
            if len(self._held) == self._host_places and self._held.pop(next(idle, b""), None) is None:
                self._close_one(closed)
            else:
                self._order(_adapter(self._waiting[digest][0]))
            return []
        if held.is_loading:
            return []
        if held.slot is None and not self._find_slot(held):
            self._close_one(closed)
            return []
        if held.slot in closed:
            return []
        for request in (requests := self._waiting.pop(digest)):
            request.adapter_slot = held.slot
        held.users.update(requests)
        return requests

    def _find_slot(self, held: _Held) -> bool:
        """An empty one, or else the one that has been idle longest."""
        owners = {each.slot: each for each in self._held.values() if each.slot is not None}
        empty = (slot for slot in range(self._slots) if slot not in owners)
        held.slot = next(empty, next((slot for slot, each in owners.items() if not each.users), None))
        if held.slot in owners:
            owners[held.slot].slot = None
        return held.slot is not None

    def _close_one(self, closed: set[int | None]) -> None:
        busy = [(len(each.users), each.slot) for each in self._held.values() if each.users and each.slot not in closed]
        if busy:
            closed.add(min(busy)[1])

    def _order(self, adapter: Adapter) -> None:
        order = LoadAdapter(
            source=adapter.source, commit=adapter.commit, digest=adapter.digest, kept_digests=self._held
        )
        self._orders.append(order)
        self._held[adapter.digest] = _Held()


def _adapter(request: Request) -> Adapter:
    assert request.sampling.adapter is not None
    return request.sampling.adapter
