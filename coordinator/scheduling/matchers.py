"""The books of the workers' grammar matchers. A request joins the queue only once every rank has one for it.

Each request needs a matcher to itself: llguidance's copies share a lock, and share their failures. So the cache is a
pool of matchers that no request has, and one with the same text is taken without asking the workers.
"""

from bisect import insort
from collections import deque
from dataclasses import dataclass

from shardline.coordinator.scheduling.request import Request, queue_order
from shardline.v1.worker_pb2 import Compile

_IDLE_MATCHERS = 64  # Past this many, a new grammar takes the place of the stalest.
_LIFE_TOKENS = 32768  # A matcher's automaton grows as it is used, towards limits that would fail a later request.


@dataclass(slots=True)
class _Matcher:
    grammar: str
    tokens: int = 0


class MatcherPool:
    def __init__(self, size: int) -> None:
        self._matchers: dict[int, _Matcher] = {}  # By slot, as are the next three.
        self._empty = list(reversed(range(size)))
        self._idle: list[int] = []  # The stalest first.
        self._compiling: dict[int, Request | None] = {}  # None once its request has left.
        self._queue: deque[Request] = deque()  # Those that have no slot yet.
        self._held: set[Request] = set()  # The queue's, and those that wait for a compile.

    def __len__(self) -> int:
        """How many requests wait here."""
        return len(self._held)

    def __contains__(self, request: Request) -> bool:
        return request in self._held

    def add(self, request: Request) -> None:
        self._held.add(request)
        insort(self._queue, request, key=queue_order)

    def assign(self) -> tuple[list[Request], list[Compile]]:
        """Hand out slots. Returns the requests that can start at once, and what the others need compiled."""
        ready, orders = [], []
        while self._queue and (self._empty or self._idle):
            request = self._queue.popleft()
            grammar = request.sampling.grammar
            assert grammar is not None
            slot = next((slot for slot in reversed(self._idle) if self._matchers[slot].grammar == grammar), None)
            if slot is None:
                slot = self._empty.pop() if self._empty and len(self._idle) < _IDLE_MATCHERS else self._idle.pop(0)
                self._matchers[slot], self._compiling[slot] = _Matcher(grammar), request
                orders.append(Compile(slot=slot, grammar=grammar))
            else:
                self._idle.remove(slot)
                self._held.remove(request)
                ready.append(request)
            request.matcher = slot
        return ready, orders

    def note_compiled(self, slot: int, failed: bool) -> Request | None:
        """Every rank has answered. Returns the request that waited, which now waits here no longer."""
        request = self._compiling.pop(slot)
        if request is not None:
            self._held.remove(request)
            request.matcher = None if failed else slot
        if failed or request is None:
            self._put_back(slot, is_sound=not failed)
        return request

    def release(self, request: Request) -> None:
        """The request leaves the scheduler, from wherever it was."""
        slot, request.matcher = request.matcher, None
        if request in self._held:
            self._held.remove(request)
            if slot is None:
                self._queue.remove(request)
            else:
                self._compiling[slot] = None
        elif slot is not None:
            matcher = self._matchers[slot]
            matcher.tokens += len(request.tokens) - request.prompt_length
            # One that was cut short may have failed in a step whose result is still to come.
            is_sound = request.finish_reason is not None or request.cached_tokens is None
            self._put_back(slot, is_sound and matcher.tokens < _LIFE_TOKENS)

    def take_all(self) -> list[Request]:
        taken = sorted(self._held, key=queue_order)
        for request in taken:
            self.release(request)
        return taken

    def check(self, others: list[Request]) -> None:
        """Assert that every slot is accounted for, given the scheduler's other requests."""
        taken = [request.matcher for request in others if request.matcher is not None]
        assert len(taken) == sum(request.sampling.grammar is not None for request in others)
        slots = sorted([*taken, *self._empty, *self._idle, *self._compiling])
        assert slots == list(range(len(self._matchers) + len(self._empty)))
        assert self._held == {*self._queue, *self._compiling.values()} - {None}

    def _put_back(self, slot: int, is_sound: bool) -> None:
        if is_sound:
            self._idle.append(slot)
        else:
            del self._matchers[slot]
            self._empty.append(slot)
