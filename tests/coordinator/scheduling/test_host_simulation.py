"""Seeded random traffic through both tiers, on two fake ranks whose steps and copies interleave at random."""

import random
from array import array
from collections import Counter, deque
from copy import deepcopy

import pytest

from shardline.config.cache_groups import CacheGroups
from shardline.config.speculation import Speculation
from shardline.contracts.sampling import Sampling
from shardline.coordinator.kv_events import EventSource
from shardline.coordinator.scheduling.cache.host import HostLimits
from shardline.coordinator.scheduling.cache.index import CacheIndex
from shardline.coordinator.scheduling.cache_order import MOST_PASSED
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from tests.coordinator.fake_worker import POISON, VOCAB
from tests.coordinator.grouped_worker import GroupedWorker
from tests.coordinator.scheduling.test_simulation import check_output, next_turn, random_groups
from tests.kv_subscriber import Index
from tests.serving import full

REQUESTS = 30


class Rank(GroupedWorker):
    def __init__(self, limits, pass_seconds=0.02):
        super().__init__(limits, pass_seconds)
        self.steps, self.slots, self.queues, self.ended = deque(), {}, {True: deque(), False: deque()}, set()

    def submit(self, transfer):
        pairs = zip(array("i", transfer.blocks), array("i", transfer.slots), strict=True)
        self.queues[transfer.to_host].append((transfer, deque(pairs)))

    def copy(self, to_host: bool, count: int) -> None:
        """Go on with the first transfer of a direction, if it may run."""
        if not (queue := self.queues[to_host]) or queue[0][0].after_step > self._last_step_id:
            return
        transfer, pairs = queue[0]
        for block, slot in (pairs.popleft() for _ in range(min(count, len(pairs)))):
            if to_host:
                self.slots[slot] = deepcopy(self._memory.get(block))
            else:
                self._memory[block] = deepcopy(self.slots[slot])
        if not pairs:
            self.ended.add(transfer.id)
            queue.popleft()


def random_request(rng: random.Random, context: int, earlier: list[Request], client: int) -> Request:
    answered = [each for each in earlier if each.finish_reason and len(each.tokens) < context - 3]
    if answered and rng.random() < 0.5:
        return next_turn(rng, context, rng.choice(answered))
    length, shared = rng.randint(1, rng.choice([20, context - 1])), []
    if earlier and rng.random() < 0.5:
        shared, client = list((other := rng.choice(earlier)).tokens), rng.choice([other.client, client])
    prompt = (shared + rng.choices(range(VOCAB), k=length))[:length]
    if rng.random() < 0.03:
        prompt[-1] = POISON
    stops = frozenset(rng.sample(range(VOCAB), rng.choice([0, 2])))
    options = {"stop_token_ids": stops, "priority": rng.choice([0, 0, 0, 0, -1, 5])}
    return Request(prompt, Sampling(rng.randint(1, min(45, context - length)), 0, **options), client=client)


def simulate(seed: int, method: str | None) -> Counter:
    rng = random.Random(seed)
    groups, block_size = (CacheGroups(), CacheGroups((0,), 2), random_groups(rng))[seed % 3], rng.choice([4, 4, 16])
    blocks = groups.blocks_for(64, block_size) * rng.choice([1, 1, 2, 5])
    host = HostLimits(max(1, int(blocks * rng.choice([0.1, 1, 4, 20, 20]))), 1, grows_at_once=rng.random() < 0.5)
    shape = (blocks, block_size, rng.choice([1, 4, 4, 32]), rng.choice([7, 17, 200]))
    speculation = method and Speculation(method, rng.randint(1, 4))
    limits = Limits(*shape, speculation=speculation, global_priority=seed % 5 == 0, groups=groups, host=host)
    context, at_once = groups.longest_context(blocks, block_size, 64), rng.choice([2, 4, 8, REQUESTS])
    scheduler, ranks = Scheduler(limits), [Rank(limits, rng.choice([0.0003, 0.02])) for _ in range(2)]
    index, follower = CacheIndex(True, lambda: None), Index()
    source = EventSource(index, block_size)
    scheduler.report_cache_to(index)
    requests, unfinished, results, transfers, seen = [], [], deque(), deque(), Counter()
    growing, copying = False, rng.choice([0.05, 0.5])  # The share of a rank's events that are copies.

    for _ in range(200_000):
        is_busy = results or transfers or any(rank.steps for rank in ranks)
        if len(requests) == REQUESTS and not unfinished and not is_busy:
            break
        event, rank = rng.random(), rng.choice(ranks)
        if event < 0.05 and len(requests) < REQUESTS and len(unfinished) < at_once:
            requests.append(random_request(rng, context, requests, len(requests) % (1, 2, 1, 5)[seed % 4]))
            unfinished.append(requests[-1])
            scheduler.add(requests[-1])
        elif 0.05 <= event < 0.055 and unfinished:
            loading = [each for each in unfinished if each.load_id is not None]
            if loading or event < 0.051:
                scheduler.abort(request := rng.choice(loading or unfinished))
                if rng.random() < 0.5:  # It comes back, as from another replica.
                    scheduler.add(request)
                else:
                    unfinished.remove(request)
                seen["aborts of loads" if loading else "aborts"] += 1
        elif event < 0.07:
            if growing:
                scheduler.host.grow(min(host.blocks, scheduler.host.pool.host.size + -(-host.blocks // 3)))
        elif event < 0.3:
            step = scheduler.plan()
            for each in ranks if step else ():
                each.steps.append(step)
            for transfer in scheduler.host.plan_transfers():
                growing |= bool(transfer.host_blocks)
                for each in ranks if transfer.id else ():
                    each.submit(transfer)
                transfers += [transfer.id] if transfer.id else []
            scheduler.check()
            assert is_busy or step or transfers or not unfinished, "requests are waiting, yet nothing runs"
            assert all(each.passed <= MOST_PASSED for each in unfinished)
        elif event < 0.75:
            if rng.random() < copying:
                rank.copy(rng.random() < 0.5, rng.choice([1, 100]))
            elif rank.steps:
                result = rank.run(rank.steps.popleft())
                results += [result] if rank is ranks[0] else []
        elif ended := [each for each in transfers if all(each in rank.ended for rank in ranks)]:
            transfers.remove(ended[0])
            scheduler.host.record(ended[0])
        elif results:
            for request in scheduler.record(results.popleft()):
                if request.ended:
                    unfinished.remove(request)
    else:
        pytest.fail("the requests never ended")

    scheduler.check()
    stats, pool = scheduler.stats(), scheduler.host.pool
    assert (stats.running, stats.waiting, stats.kv_usage, pool.host.free) == (0, 0, 0, pool.host.size)
    for request in requests:
        check_output(request)
    while index.changed:
        follower.apply(source.take())
    if len(groups.windows) == 1:
        for medium, tier in ("GPU", pool), ("CPU", pool.host):
            assert follower.media[medium] == {source.hash_of(key) for key in tier._block_by_key if len(key) == 32}
    kind = "hybrid" if groups.state_blocks else "windowed" if any(groups.windows) else "paged"
    return seen + Counter(
        {kind: stats.host_hit_tokens}, preemptions=stats.preemptions, events=len(follower.media["CPU"])
    )


@pytest.mark.parametrize(
    ("method", "seeds"),
    [(None, range(7)), full(None, range(7, 80)), full("mtp", range(150, 175)), full("ngram", range(210, 255))],
    ids=str,
)
def test_every_request_ends_with_the_right_tokens_and_both_tiers_blocks_return(method, seeds):
    seen = Counter()
    for seed in seeds:
        try:
            seen += simulate(seed, method)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert set(seen) == {"paged", "windowed", "hybrid", "preemptions", "aborts", "aborts of loads", "events"}
