"""The order in which requests start and are preempted, so that clients share one replica fairly.

A client's share is the larger of its fractions of the rows and of the KV blocks, divided by its weight (weighted
dominant resource fairness). A preemption for another client leaves the loser at least the winner's share, so it is
never undone by the next one. Where that cannot be, as with more clients than rows, the clients take time slices.
"""

import heapq
from bisect import insort
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple

from shardline.coordinator.scheduling.block_pool import BlockPool
from shardline.coordinator.scheduling.cache_order import WINDOW
from shardline.coordinator.scheduling.request import Request, queue_order

# A time slice is this many tokens, and one more for every so many that resuming may have to compute again.
SLICE_TOKENS = 256
_RECOMPUTED_PER_SLICE_TOKEN = 16
_MAX_DEBT_STEPS = 16  # Prompts read while nobody else could start count against a client for no longer.
_ROUNDING = 1e-12


@dataclass(slots=True)
class _Account:
    waiting: deque[Request] = field(default_factory=deque)  # In queue_order.
    head: Request | None = None  # The next of those, kept until one of its requests comes, starts, loads or stops.
    running: list[Request] = field(default_factory=list)  # Oldest first.
    blocks: int = 0  # Distinct ones. No two clients share a block.
    weight: float = 1.0
    newest: int = -1  # The arrival of the request that set the weight, which a reload of the keys may change.
    served: float = 0.0  # A virtual clock: the tokens that its requests have drawn, divided by its weight.


class Victim(NamedTuple):
    request: Request
    freed_blocks: int
    share_left: float  # Its client's share once it is preempted.


class FairQueue:
    """Iterates over the waiting requests. With `global_priority`, priorities outrank shares."""

    def __init__(
        self, pool: BlockPool, rows: int, step_tokens: int, global_priority: bool,
        choose: Callable[[deque[Request]], Request],
    ) -> None:  # fmt: skip
        """`choose` picks the next of one client's waiting requests."""
        self._choose = choose
        self._pool, self._rows, self._step_tokens, self._global_priority = pool, rows, step_tokens, global_priority
        self._accounts: defaultdict[int, _Account] = defaultdict(_Account)  # Of the clients that have requests here.
        self._length = 0
        self._started_at: dict[Request, int] = {}  # Each running request's length when it started.
        # A virtual clock: the step by which a client's prompts would have been read, given its part of each step.
        self._due: defaultdict[int, float] = defaultdict(float)
        self.claimant: int | None = None  # The client for which room was made. It goes first.

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Request]:
        return (request for account in self._accounts.values() for request in account.waiting)

    def add(self, request: Request) -> None:
        if (account := self._accounts.get(request.client)) is None:
            served = min((other.served for other in self._accounts.values()), default=0.0)
            account = self._accounts[request.client] = _Account(served=served)
        if request.arrival > account.newest:
            account.weight, account.newest = request.weight, request.arrival
        insort(account.waiting, request, key=queue_order)
        account.head = None
        self._length += 1

    def remove(self, request: Request) -> None:
        account = self._accounts[request.client]
        account.waiting.remove(request)
        account.head = None
        request.load_id, request.loads, request.loaded_tokens = None, 0, 0
        self._length -= 1
        if self.claimant == request.client:
            self.claimant = None
        self._forget_if_idle(request.client)

    def start(self, request: Request, step: int) -> None:
        """Move a request from waiting to running."""
        length, client = len(request.tokens), request.client
        steps = (length - request.computed) / (self._step_tokens * self._accounts[client].weight * self._fair_share())
        self._started_at[request] = length
        self._due[client] = min(max(self._due[client], step), step + _MAX_DEBT_STEPS) + steps
        request.slice_end = length + SLICE_TOKENS + length // _RECOMPUTED_PER_SLICE_TOKEN
        for earlier in takewhile(lambda each: each is not request, self._accounts[client].waiting):
            earlier.passed += 1
        request.passed = 0
        self._accounts[client].running.append(request)
        self.remove(request)

    def note_load(self, request: Request) -> None:
        self._accounts[request.client].head = None

    def charge(self, request: Request, blocks: int) -> None:
        """Count newly taken blocks against the request's client."""
        self._accounts[request.client].blocks += blocks

    def stop(self, request: Request, freed_blocks: int) -> None:
        account = self._accounts[request.client]
        account.running.remove(request)
        account.head = None
        account.blocks -= freed_blocks
        account.served += (len(request.tokens) - self._started_at.pop(request)) / account.weight
        self._forget_if_idle(request.client)

    def heads(self) -> list[Request]:
        """Each client's next request, in the order in which to try them, unless its blocks are being loaded."""
        heads = [account.head or self._find_head(account) for account in self._accounts.values() if account.waiting]
        return [head for head in (self._order(heads) if len(heads) > 1 else heads) if head.load_id is None]

    def victims(self) -> Iterator[Victim]:
        """All running requests, in the order in which to preempt them. Preempt none while iterating."""
        return heapq.merge(*map(self._victims_of, self._accounts.values()), key=self._victim_rank)

    def victims_for(self, request: Request, blocks: int) -> Iterator[Victim]:
        """As `victims`, but those of other clients that must give way to a request that needs so many free blocks."""
        own = self._accounts[request.client]
        goal = self._share(own, 1, blocks)

        def gives_way(victim: Victim) -> bool:
            if self._global_priority and _priority(victim.request) < _priority(request):
                return False
            has_had_its_slice = len(victim.request.tokens) >= victim.request.slice_end
            return victim.share_left >= goal or (has_had_its_slice and not own.running)

        others = (
            takewhile(gives_way, self._victims_of(account))
            for account in self._accounts.values()
            if account is not own and (not own.running or self._share(account) > goal)
        )
        return heapq.merge(*others, key=self._victim_rank)

    def may_claim(self, request: Request) -> bool:
        """Whether the request might preempt others: a quick test before `victims_for`."""
        if len(self._accounts) == 1:
            return False
        own = self._accounts[request.client]
        goal = self._share(own, 1)
        return not own.running or any(self._share(account) > goal for account in self._accounts.values())

    def check(self, running: list[Request]) -> None:
        """Assert that the accounts match the scheduler's running requests."""
        assert self._length == sum(1 for _ in self)
        assert self._accounts.keys() == {request.client for request in (*running, *self)}
        for client, account in self._accounts.items():
            assert account.running == [request for request in running if request.client == client]
            assert account.blocks == len({block for request in account.running for block in request.blocks})
        assert self.claimant is None or self._accounts[self.claimant].waiting

    def _find_head(self, account: _Account) -> Request:
        head = self._choose(account.waiting)
        if not any(each.loads for each in islice(account.waiting, WINDOW)):  # The end of a load changes it.
            account.head = head
        return head

    def _order(self, heads: list[Request]) -> list[Request]:
        if self._global_priority:
            most_urgent = min(map(_priority, heads))
            heads = [head for head in heads if _priority(head) == most_urgent]
        heads.sort(key=partial(self._rank, self._fair_share()))
        # Nobody passes a client with nothing running, or small requests could keep its large one out for good.
        # They may during its load, for which room is kept, unless it has lost that room once already.
        for index, head in enumerate(heads):
            if not self._accounts[head.client].running and (head.load_id is None or head.loads > 1):
                return heads[: index + 1]
        return heads

    def _rank(self, fair_share: float, head: Request) -> tuple[bool, tuple[int, float], float, int]:
        """Sort key: clients within the fair share by their prompt tokens so far, then the rest by their share."""
        account = self._accounts[head.client]
        if (goal := self._share(account, 1)) <= fair_share + _ROUNDING or not account.running:
            standing = 0, 0.0
        elif self._share(account) < fair_share - _ROUNDING:  # Each is due a fraction of this row, so they take turns.
            standing = 1, account.served
        else:
            standing = 2, goal
        return head.client != self.claimant, standing, self._due[head.client], head.arrival

    def _victims_of(self, account: _Account) -> Iterator[Victim]:
        """A client's running requests: the least urgent first, and of those the youngest."""
        rows, blocks, released = len(account.running), account.blocks, Counter[int]()
        for request in sorted(account.running, key=_priority)[::-1]:
            rows -= 1
            freed = self._pool.count_freed(request.blocks, released) if rows else blocks
            blocks -= freed
            yield Victim(request, freed, self._share(account, rows - len(account.running), blocks - account.blocks))

    def _victim_rank(self, victim: Victim) -> tuple[int, float, int]:
        return -_priority(victim.request) * self._global_priority, -victim.share_left, -victim.request.added_in_step

    def _share(self, account: _Account, more_rows: int = 0, more_blocks: int = 0) -> float:
        rows, blocks = len(account.running) + more_rows, account.blocks + more_blocks
        return max(rows / self._rows, blocks / self._pool.size) / account.weight

    def _fair_share(self) -> float:
        """Every client's share, if all were busy."""
        return 1 / sum(account.weight for account in self._accounts.values())

    def _forget_if_idle(self, client: int) -> None:
        if not (self._accounts[client].waiting or self._accounts[client].running):
            del self._accounts[client]


def _priority(request: Request) -> int:
    return request.sampling.priority
