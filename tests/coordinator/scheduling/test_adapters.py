"""Slots and host memory for LoRA adapters, against a worker that checks what it is asked to hold."""

import random
from array import array
from collections import deque

import pytest

from shardline.contracts.sampling import Adapter, Sampling
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from shardline.v1.worker_pb2 import Compiled
from tests.coordinator.fake_worker import FakeWorker

ADAPTERS = [Adapter(name, name, "", name.encode()) for name in "abcde"]
BROKEN = Adapter("broken", "broken", "", b"broken")


class Cluster:
    def __init__(self, slots, host_places, blocks=200):
        self.scheduler = Scheduler(Limits(blocks, 4, 6, 16, adapter_slots=slots, host_adapters=host_places))
        self.worker, self.host_places = FakeWorker(4), host_places
        self.host, self.slots, self.rows = set(), {}, {}
        self.loads, self.results, self.failed = deque(), deque(), []

    def turn(self, finishes_load=True):
        scheduler = self.scheduler
        for order in scheduler.plan_loads():
            self.host &= {*order.kept_digests}
            self.loads.append(order.digest)
            assert len({*self.host, *self.loads}) <= self.host_places
        for order in scheduler.plan_compiles():
            self.worker.grammars[order.slot] = order.grammar
            scheduler.record_compiled(Compiled(slot=order.slot, error="bad" * (order.grammar == "invalid")))
        if self.loads and finishes_load:
            digest = self.loads.popleft()
            self.host |= {digest} - {BROKEN.digest}
            self.failed += scheduler.adapters.note_loaded(digest, failed=digest == BROKEN.digest)
        if step := scheduler.plan():
            self._run(step)
        elif self.results:
            scheduler.record(self.results.popleft())
        scheduler.check()

    def _run(self, step):
        for new in step.new_rows:
            self.rows[new.row] = new
            if new.adapter_digest:
                assert new.adapter_digest in self.host
                self.slots[new.adapter_slot] = new.adapter_digest
        for new in map(self.rows.get, array("i", step.rows)):
            assert new.adapter_digest in (b"", self.slots.get(new.adapter_slot))
        self.results.append(self.worker.run(step))


def ask(adapter, tokens=8, grammar=None):
    return Request([3, 4, 5, 6, 7], Sampling(tokens, seed=0, adapter=adapter, grammar=grammar))


@pytest.mark.parametrize("seed", range(20))
def test_every_request_ends_and_runs_only_with_its_own_adapter(seed):
    rng = random.Random(seed)
    cluster, live = Cluster(slots := rng.randint(1, 3), slots + rng.choice([0, 1, 5]), rng.choice([9, 200])), []
    scheduler = cluster.scheduler
    for turn in range(3000):
        if turn < 300 and rng.random() < 0.2:
            grammar = rng.choice([None] * 6 + ["a", "invalid"])
            live.append(ask(rng.choice([*ADAPTERS, BROKEN, None]), rng.randint(1, 20), grammar))
            scheduler.add(live[-1])
        if live and rng.random() < 0.02:
            scheduler.abort(live.pop(rng.randrange(len(live))))
        if turn < 300 and rng.random() < 0.02:
            scheduler.adapters.preload(rng.choice(ADAPTERS))
            for request in rng.choice([scheduler.take_waiting, scheduler.take_all])():
                scheduler.add(request)
        cluster.turn(finishes_load=rng.random() < 0.3)
        live = [request for request in live if not (request.ended or request in cluster.failed)]
        assert scheduler.waiting + scheduler.running == len(live)
        if turn > 300 and not live:
            break
    assert not live and {request.sampling.adapter for request in cluster.failed} == {BROKEN}


def test_a_busy_adapter_keeps_neither_another_nor_the_base_model_waiting():
    cluster, other, base = Cluster(1, 2), ask(ADAPTERS[1]), ask(None, 1)
    for turn in range(60):
        if turn % 5 == 0:
            cluster.scheduler.add(ask(ADAPTERS[0]))
        if turn == 12:
            cluster.scheduler.add(other)
            cluster.scheduler.add(base)
        cluster.turn()
    assert other.ended and base.ended and base.scheduled_at < other.scheduled_at
