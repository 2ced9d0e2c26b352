"""What the host KV cache serves, and to whom."""

from types import SimpleNamespace

import pytest

from shardline.config.cache_groups import CacheGroups
from shardline.contracts.sampling import Sampling
from shardline.coordinator.engine.routing import choose_replica
from shardline.coordinator.scheduling.cache.host import HostLimits
from shardline.coordinator.scheduling.fair_queue import SLICE_TOKENS
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from tests.coordinator.scheduling.test_cache_groups import BLOCK, HYBRID, WINDOWED, text
from tests.coordinator.scheduling.test_host_simulation import Rank
from tests.coordinator.scheduling.test_simulation import check_output


class Rig:
    """Its pool holds one request of `context` tokens."""

    def __init__(self, groups=None, context=256):
        groups = groups or CacheGroups()
        blocks = groups.blocks_for(context, BLOCK) + groups.state_blocks
        limits = Limits(blocks, BLOCK, 4, 1024, groups=groups, host=HostLimits(20 * blocks, 1))
        self.scheduler, self._rank, self.computed = Scheduler(limits), Rank(limits), 0
        self.scheduler.host.grow(limits.host.blocks)

    def run(self, *requests):
        scheduler, rank = self.scheduler, self._rank
        for request in requests:
            scheduler.add(request)
        while True:
            step, transfers = scheduler.plan(), [each for each in scheduler.host.plan_transfers() if each.id]
            if not step and not transfers:
                break
            if step:
                self.computed += sum(len(new.tokens) // 4 - new.computed for new in step.new_rows)
                scheduler.record(rank.run(step))
            for transfer in transfers:
                rank.submit(transfer)
                rank.copy(transfer.to_host, len(transfer.blocks))
                scheduler.host.record(transfer.id)
            scheduler.check()
        for request in requests:
            assert request.ended
            check_output(request)

    def store(self, prompt, **owner):
        """Asking twice shows reuse. Other prompts then take the whole pool."""
        for each in (prompt, prompt, text(250, 1), text(250, 2)):
            self.run(ask(each, **owner))


def ask(prompt, max_tokens=2, **owner):
    return Request(prompt, Sampling(max_tokens, 0), **owner)


@pytest.mark.parametrize("groups", [None, WINDOWED, HYBRID], ids=["paged", "windowed", "hybrid"])
def test_an_evicted_prefix_serves_its_own_key_and_salt_alone(groups):
    rig, prompt, owner = Rig(groups), text(130), {"client": 1, "cache_salt": b"a"}
    rig.store(prompt, **owner)
    others = [owner | {"client": 2}, owner | {"cache_salt": b"b"}, {}]
    assert [rig.scheduler.cached_length(ask(prompt, **each)) for each in others] == [0, 0, 0]
    rig.run(request := ask(prompt, **owner))
    assert request.cached_tokens == rig.scheduler.stats().host_hit_tokens == (112 if groups is HYBRID else 128)


def test_routing_counts_the_host_s_blocks():
    replicas = [SimpleNamespace(scheduler=rig.scheduler, rig=rig, load=0, context=256) for rig in (Rig(), Rig())]
    replicas[1].rig.store(text(130))
    assert not replicas[1].scheduler.host.pool.has_own(next(ask(text(130)).block_keys(0, 1, BLOCK, 0)))
    assert choose_replica(ask(text(130)), replicas) is replicas[1]


def test_a_request_that_gave_way_to_another_key_resumes_from_the_host():
    rig, length = Rig(context=640), SLICE_TOKENS + 30
    rig.run(ask(text(330), length, client=1), ask(text(600, 1), client=2))
    stats = rig.scheduler.stats()
    assert stats.preemptions == 1 and stats.host_loaded_bytes > 30 and rig.computed <= 330 + 600 + BLOCK
