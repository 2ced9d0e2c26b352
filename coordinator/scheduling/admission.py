"""Which waiting request starts next, and whether there is room for it.

The fair queue orders the clients, and `cache_order` each one's requests. While all have room, `prompt_order` decides.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from shardline.coordinator.scheduling import prompt_order
from shardline.coordinator.scheduling.block_pool import BlockPool
from shardline.coordinator.scheduling.cache.host import HostCache
from shardline.coordinator.scheduling.cache.manager import CacheManager, Hit
from shardline.coordinator.scheduling.cache_order import MOST_PASSED
from shardline.coordinator.scheduling.fair_queue import FairQueue
from shardline.coordinator.scheduling.request import Request


class Admission(NamedTuple):
    request: Request
    hit: Hit
    victims: list[Request]  # Other clients' requests, to be preempted first.


@dataclass
class AdmissionControl:
    """It reads the scheduler's own lists, and starts or preempts nothing. It may begin stores to the host."""

    pool: BlockPool
    cache: CacheManager
    host: HostCache | None
    waiting: FairQueue
    running: Sequence[Request]
    prefilling: Sequence[Request]
    rows: int
    block_size: int
    reorders_prompts: bool

    def next_in_queue(self) -> Admission | None:
        for request in self.waiting.heads():
            if admission := self.find_room(request, self.waiting.may_claim(request)):
                return admission if admission.victims or not self._must_wait(admission.hit) else None
        return None

    def next_prompt(self) -> Admission | None:
        """The request to start in the step that is being planned, ahead of any that is inside its prompt."""
        # Each layer writes all of a step's KV before it attends, so even this step's blocks can be hit.
        self.cache.publish_chunks()
        if hits := self._hits_if_uncontended():
            first = prompt_order.most_urgent(hits, self.prefilling, self.block_size)
            admission = Admission(first, hits[first], []) if first and not self._must_wait(hits[first]) else None
        else:
            admission = None if self.prefilling else self.next_in_queue()
        # Victims are in this step, so a later plan preempts them.
        return None if admission is None or admission.victims or self.cache.is_unwritten(admission.hit) else admission

    def find_room(self, request: Request, may_preempt: bool = False) -> Admission | None:
        """How the request could start, or None if it has to wait."""
        running, free = self._room()
        if running >= self.rows and not may_preempt:
            return None
        hit = self.cache.find(request)
        victims: list[Request] = []
        candidates = self.waiting.victims_for(request, hit.needed) if may_preempt else iter(())
        while running >= self.rows or hit.needed + (self._watermark if running else 0) > free:
            if (victim := next(candidates, None)) is None:
                return None
            victims.append(victim.request)
            running, free = running - 1, free + victim.freed_blocks
        return Admission(request, hit, victims)

    def backlog(self) -> int:
        """About how many prompt tokens could run now."""
        startable = sum(len(each.tokens) for each in islice(self.waiting, self.rows - len(self.running)))
        started = sum(len(each.tokens) - each.computed for each in self.prefilling)
        return started + min(startable, self.pool.free * self.block_size)

    @property
    def _watermark(self) -> int:
        """The blocks that are left for running requests to grow into."""
        return self.pool.size // 100

    def _hits_if_uncontended(self) -> dict[Request, Hit]:
        """Those of all waiting requests, if none has a priority over another and none could take another's room."""
        running, free = self._room()
        if not self.reorders_prompts or len(self.waiting) > min(prompt_order.MOST_REORDERED, self.rows - running):
            return {}
        requests = [*self.prefilling, *self.waiting]
        if len(requests) < 2 or len({request.sampling.priority for request in requests}) > 1:
            return {}
        if any(request.passed >= MOST_PASSED for request in requests):
            return {}
        hits = {request: self.cache.find(request) for request in self.waiting if request.load_id is None}
        return hits if sum(hit.needed for hit in hits.values()) + self._watermark <= free else {}

    def _room(self) -> tuple[int, int]:
        """The rows that are taken and the blocks that are free, once the requests that await loads have started."""
        rows, blocks = self.host.reserved() if self.host else (0, 0)
        return len(self.running) + rows, self.pool.free - blocks

    def _must_wait(self, hit: Hit) -> bool:
        """Whether the blocks that starting would evict are still on their way to the host."""
        return bool(self.host and self.host.must_wait(hit))
