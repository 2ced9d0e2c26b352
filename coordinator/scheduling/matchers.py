"""Which grammars the workers hold compiled. A request waits here until every rank has a matcher for it.

llguidance's copies of a matcher share a lock, and share their failures. So only the choices of one client's request,
which fail together anyway, use a matcher at the same time. Once they have left, it is idle, and a request with the
same grammar takes it without asking the workers.
"""

from bisect import insort
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from shardline.contracts.grammar_tokens import QUICK_COMPILE_SECONDS, SLOW_COMPILES
from shardline.contracts.sampling import GrammarUse
from shardline.coordinator.engine.quota import has_room
from shardline.coordinator.scheduling.request import Request, queue_order
from shardline.v1.worker_pb2 import Compile

MAX_MATCHER_BYTES = 768 * 2**20  # In each rank. Ordinary grammars count for nothing, and never wait for memory.

_IDLE_MATCHERS = 64  # Past this many, a new grammar takes the place of the stalest.
_LIFE_TOKENS = 32768  # A matcher's automaton grows as it is used, towards limits that would fail a later request.
# A compile cannot be stopped when its request leaves, so the workers are given only a little at a time.
_QUICK_BACKLOG_SECONDS = 0.5


@dataclass(slots=True)
class _Matcher:
    grammar: str
    use: GrammarUse
    client: int = 0
    users: set[Request] = field(default_factory=set)
    tokens: int = 0
    is_reusable: bool = True


class MatcherPool:
    def __init__(self, size: int) -> None:
        self._size = size  # Passed only for a client that is under its share.
        self._in_use = Counter[int]()  # Slots by client.
        self._matchers: dict[int, _Matcher] = {}  # By slot, as are the next four.
        self._empty = list(reversed(range(size)))
        self._dropped: list[int] = []  # Empty, but the workers have not been told.
        self._idle: list[int] = []  # The stalest first.
        self._compiling: dict[int, float] = {}  # With the seconds that each should take.
        self._groups: dict[int, int] = {}  # The slot of each group that has one.
        self._size_bytes = 0
        self._queue: list[Request] = []  # Those that have no slot yet.
        self._held: set[Request] = set()  # The queue's, and those that wait for a compile.
        self._has_changed = False

    def __len__(self) -> int:
        """How many requests wait here."""
        return len(self._held)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._held)

    def __contains__(self, request: Request) -> bool:
        return request in self._held

    def add(self, request: Request) -> None:
        self._held.add(request)
        insort(self._queue, request, key=queue_order)
        self._has_changed = True

    def assign(self) -> tuple[list[Request], list[Compile]]:
        """Hand out slots. Returns the requests that can start at once, and what the others need compiled."""
        ready: list[Request] = []
        orders: list[Compile] = []
        if not self._has_changed:
            return ready, orders
        queue, self._queue, self._has_changed = self._in_turn(), [], False
        for request in queue:
            grammar, use = request.sampling.grammar, request.sampling.grammar_use
            assert grammar is not None
            slot = self._groups.get(use.group)
            if slot in self._compiling:  # For another choice, which alone takes the answer.
                self._queue.append(request)
                continue
            if slot is None and has_room(self._size, self._in_use, request.client):
                slot = self._take_idle(grammar, use)
                if slot is None and self._has_room(use):
                    orders.append(self._order(grammar, use))
                    slot = orders[-1].slot
                if slot is not None:
                    self._matchers[slot].client = request.client
                    self._in_use[request.client] += 1
            if slot is None:
                self._queue.append(request)
                continue
            if use.group:
                self._groups[use.group] = slot
            request.matcher = slot
            self._matchers[slot].users.add(request)
            if slot not in self._compiling:
                self._held.remove(request)
                ready.append(request)
        self._queue.sort(key=queue_order)
        return ready, orders

    def note_compiled(self, slot: int, failed: bool) -> Request | None:
        """Record that all ranks have compiled a slot. Returns the request that waited for it, no longer held here."""
        del self._compiling[slot]
        matcher, self._has_changed = self._matchers[slot], True
        matcher.is_reusable, request = not failed, next(iter(matcher.users), None)
        if request is not None:
            self._held.remove(request)
            request.matcher = None if failed else slot
        if failed or request is None:
            self._put_back(slot)
        return request

    def release(self, request: Request) -> None:
        """Free the matcher or the queue place of a request that leaves the scheduler."""
        slot, request.matcher = request.matcher, None
        if request in self._held:
            self._held.remove(request)
            if slot is None:
                self._queue.remove(request)
        if slot is None:
            return
        matcher = self._matchers[slot]
        matcher.users.remove(request)
        if slot not in self._compiling:
            matcher.tokens += len(request.tokens) - request.prompt_length
            # One that was cut short may have failed in a step whose result is still to come.
            matcher.is_reusable &= request.finish_reason is not None or request.cached_tokens is None
            if not matcher.users:
                self._put_back(slot)

    def check(self, others: list[Request]) -> None:
        """Assert that every slot is accounted for, given the scheduler's other requests."""
        users = {request: slot for slot, matcher in self._matchers.items() for request in matcher.users}
        assert users.keys() == {each for each in (*others, *self._held) if each.sampling.grammar} - {*self._queue}
        assert all(request.matcher == slot for request, slot in users.items())
        slots = sorted([*{*users.values(), *self._compiling}, *self._empty, *self._idle])
        assert slots == list(range(len(self._matchers) + len(self._empty)))
        assert self._held == {*self._queue, *(request for request, slot in users.items() if slot in self._compiling)}
        assert self._in_use == Counter(each.client for slot, each in self._matchers.items() if slot not in self._idle)
        assert self._size_bytes == sum(each.use.size_bytes for each in self._matchers.values()) <= MAX_MATCHER_BYTES

    def _in_turn(self) -> list[Request]:
        """The queue with its clients interleaved, so that the one with the fewest slots is served first."""
        places, turns = self._in_use.copy(), {}
        for request in self._queue:
            turns[request] = places[request.client] = places[request.client] + 1
        return sorted(turns, key=turns.__getitem__)

    def _take_idle(self, grammar: str, use: GrammarUse) -> int | None:
        for slot in reversed(self._idle):
            matcher = self._matchers[slot]
            if matcher.grammar == grammar and matcher.use.step_max_items == use.step_max_items:
                self._idle.remove(slot)
                matcher.use = replace(matcher.use, group=use.group)
                return slot
        return None

    def _has_room(self, use: GrammarUse) -> bool:
        quick = [seconds for seconds in self._compiling.values() if seconds <= QUICK_COMPILE_SECONDS]
        if use.seconds <= QUICK_COMPILE_SECONDS:
            has_time = sum(quick) < _QUICK_BACKLOG_SECONDS
        else:
            has_time = len(self._compiling) - len(quick) < SLOW_COMPILES
        idle_bytes = sum(self._matchers[slot].use.size_bytes for slot in self._idle)
        return has_time and self._size_bytes - idle_bytes + use.size_bytes <= MAX_MATCHER_BYTES

    def _order(self, grammar: str, use: GrammarUse) -> Compile:
        self._size_bytes += use.size_bytes
        if not (self._empty or self._idle):
            self._empty.append(len(self._matchers))
        while not self._empty or len(self._idle) >= _IDLE_MATCHERS or self._size_bytes > MAX_MATCHER_BYTES:
            self._drop(self._idle.pop(0))
        slot, dropped, self._dropped = self._empty.pop(), self._dropped, []
        self._matchers[slot], self._compiling[slot] = _Matcher(grammar, use), use.seconds
        return Compile(slot=slot, grammar=grammar, step_max_items=use.step_max_items, dropped_slots=dropped)

    def _put_back(self, slot: int) -> None:
        matcher, self._has_changed = self._matchers[slot], True
        self._in_use[matcher.client] -= 1
        self._groups.pop(matcher.use.group, None)
        if matcher.is_reusable and matcher.tokens < _LIFE_TOKENS:
            self._idle.append(slot)
        else:
            self._drop(slot)

    def _drop(self, slot: int) -> None:
        self._size_bytes -= self._matchers.pop(slot).use.size_bytes
        self._empty.append(slot)
        self._dropped.append(slot)
