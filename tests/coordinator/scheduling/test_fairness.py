"""Clients share a scheduler's rows, blocks and steps."""

import random
from collections import Counter, deque

import pytest

from shardline.contracts.sampling import Sampling
from shardline.coordinator.scheduling import fair_queue
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from shardline.v1.worker_pb2 import Compiled
from tests.coordinator.fake_worker import VOCAB, FakeWorker, expected_output
from tests.serving import full

BLOCK = 16
A, B, C = 1, 2, 3


class Rig:
    """Results come a step late, as on a device."""

    def __init__(self, blocks=1000, rows=4, step_tokens=256, seed=0, **limits):
        self.scheduler = Scheduler(Limits(blocks, BLOCK, rows, step_tokens, **limits))
        self.worker, self.rng = FakeWorker(BLOCK, 0.02), random.Random(seed)
        self.requests, self.results = [], deque()

    def add(self, client, count=1, prompt=4, reply=500, weight=1, **options) -> list[Request]:
        prompts = (self.rng.choices(range(VOCAB), k=prompt) for _ in range(count))
        added = [Request(each, Sampling(reply, seed=0, **options), client=client) for each in prompts]
        for request in added:
            request.weight = weight
            self.scheduler.add(request)
        self.requests += added
        return added

    def run(self, steps=1):
        for _ in range(steps):
            for order in self.scheduler.plan_compiles():
                self.worker.grammars[order.slot] = order.grammar
                self.scheduler.record_compiled(Compiled(slot=order.slot))
            while step := self.scheduler.plan():
                self.results.append(self.worker.run(step))
            if self.results:
                self.scheduler.record(self.results.popleft())
        self.scheduler.check()

    def rows(self) -> Counter:
        return Counter(request.client for request in self.requests if request.blocks)

    def drawn(self) -> Counter:
        return Counter(request.client for request in self.requests for _ in output(request))

    def unfinished(self, client) -> int:
        return sum(request.client == client and not request.ended for request in self.requests)

    @property
    def preemptions(self) -> int:
        return self.scheduler.stats().preemptions


def output(request: Request) -> list[int]:
    return list(request.tokens[request.prompt_length :])


@pytest.mark.parametrize("options", [{}, {"priority": -1}, {"grammar": "a"}], ids=str)
def test_a_client_alone_has_every_row_and_gives_up_only_what_others_are_due(options):
    rig = Rig(rows=12)
    rig.add(A, 1024, **options)
    rig.run(10)
    assert rig.rows() == {A: 12}
    (short,) = rig.add(B, reply=3)
    rig.run(8)
    assert short.ended and (rig.rows(), rig.preemptions) == ({A: 12}, 1)
    rig.add(B, 50, **options)
    rig.run(50)
    assert (rig.rows(), rig.preemptions) == ({A: 6, B: 6}, 7)
    rig.add(C, 50, **options)
    rig.run(50)
    assert (rig.rows(), rig.preemptions) == ({A: 4, B: 4, C: 4}, 11)


@pytest.mark.parametrize(
    ("limits", "prompt", "reply"),
    [
        full({"rows": 8}, 4, 40),
        ({"rows": 6}, 4, 40),  # No split of the rows is 3 to 1.
        full({"rows": 5}, 4, 40),
        full({"rows": 10}, 4, 40),
        full({"rows": 64, "blocks": 60}, 4 * BLOCK, 40),  # The KV pool is the bottleneck.
        full({"rows": 64, "step_tokens": 64}, 128, 2),  # Prefill is.
    ],
    ids=str,
)
def test_busy_clients_draw_tokens_in_the_ratio_of_their_weights(limits, prompt, reply):
    rig = Rig(**limits)
    for _ in range(100):
        for client, weight in ((B, 1), (A, 3)):
            for _ in range(20 - rig.unfinished(client)):
                rig.add(client, prompt=prompt, reply=rig.rng.randint(reply // 2, reply * 2), weight=weight)
        rig.run(12)
    drawn = rig.drawn()
    assert drawn[A] / drawn[B] == pytest.approx(3, rel=0.15)


def test_a_clients_newest_request_sets_its_weight():
    rig = Rig(rows=8)
    rig.add(A, 20)
    rig.add(B, 20)
    rig.run(20)
    assert rig.rows() == {A: 4, B: 4}
    rig.add(A, weight=3)
    rig.run(20)
    assert rig.rows() == {A: 6, B: 2}
    rig.add(A, weight=1 / 3)  # Its older requests are preempted, and do not bring their weight back.
    rig.run(20)
    assert rig.rows() == {A: 2, B: 6}


def test_a_client_that_holds_the_kv_pool_gives_up_half():
    rig = Rig(blocks=82, rows=64)
    rig.add(A, 20, prompt=9 * BLOCK + 1, reply=15)
    rig.run(6)
    assert rig.rows() == {A: 8}
    rig.add(B, 20, prompt=9 * BLOCK + 1, reply=15)
    rig.run(6)
    assert (rig.rows(), rig.preemptions) == ({A: 4, B: 4}, 4)


def test_a_pool_that_runs_out_takes_from_the_largest_share_and_not_from_the_youngest():
    rig = Rig(blocks=24, rows=64)
    rig.add(A, 10, reply=100, priority=-1)
    rig.run(3)
    (youngest,) = rig.add(B, reply=100)
    rig.run(2)
    while not youngest.ended:
        assert youngest.blocks
        rig.run()
    assert rig.preemptions


def test_a_shared_prefix_counts_once_towards_a_share():
    rig = Rig(blocks=100, rows=8)
    rig.add(A, 8)
    for _ in range(8):
        rig.requests.append(Request([1] * (30 * BLOCK + 1), Sampling(99, seed=0), client=B))
    rig.run(2)
    for request in rig.requests[8:]:
        rig.scheduler.add(request)
    rig.run(12)
    assert rig.rows() == {A: 4, B: 4}


def test_clients_share_no_cached_prefix():
    rig = Rig()
    requests = [Request([1] * (BLOCK + 1), Sampling(1, seed=0), client=client) for client in (A, B, A)]
    for request in requests:
        rig.scheduler.add(request)
    rig.run(2)
    assert [request.cached_tokens for request in requests] == [0, 0, BLOCK]


@pytest.mark.parametrize("limits", [{"rows": 1}, {"blocks": 40}], ids=str)
def test_requests_that_cannot_run_together_take_time_slices(limits, monkeypatch):
    monkeypatch.setattr(fair_queue, "SLICE_TOKENS", 20)
    rig = Rig(**limits)
    requests = [rig.add(client, prompt=400, reply=200)[0] for client in (A, B, C)]
    rig.run(120)
    assert all(output(request) for request in requests)
    rig.run(600)
    assert rig.preemptions <= 3 * 200 // (20 + 400 // 16)
    assert all(output(each) == expected_output(list(each.tokens[:400]), each.sampling) for each in requests)


def test_small_requests_cannot_keep_a_large_one_out():
    rig = Rig(blocks=40, rows=16)
    for reply in range(100):
        rig.add(A + reply % 2, reply=10 + reply % 7)
    rig.run(5)
    (large,) = rig.add(C, prompt=39 * BLOCK, reply=1)
    rig.run(25)
    assert large.ended and rig.unfinished(A)


def test_long_prompts_with_no_reply_share_the_steps_though_they_hold_little():
    rig = Rig(rows=64, step_tokens=64)
    rig.add(B, 8)
    flood = rig.add(A, 100, prompt=200, reply=1)
    rig.run(5)
    later = rig.add(B, 100, prompt=20, reply=1)
    rig.run(50)
    read = [sum(each.prompt_length for each in requests if each.ended) for requests in (flood, later)]
    assert min(read) > 0.4 * sum(read)


def test_a_priority_orders_only_its_own_clients_requests():
    rig = Rig(rows=1)
    patient, urgent = rig.add(A, 2, reply=1, priority=5), rig.add(A, 2, reply=1, priority=-1)
    other = rig.add(B, 2, reply=1, priority=9)
    rig.run(10)
    started = sorted(rig.requests, key=lambda request: request.scheduled_at)
    assert started == [urgent[0], other[0], urgent[1], other[1], *patient]


def test_a_global_priority_outranks_shares_which_still_count_among_equals():
    rig = Rig(global_priority=True)
    rig.add(A, 16, priority=-1)
    rig.run(3)
    rig.add(B, 16)
    rig.run(10)
    assert rig.rows() == {A: 4}
    rig.add(C, 16, priority=-1)
    rig.run(10)
    assert rig.rows() == {A: 2, C: 2}


@pytest.mark.parametrize("seeds", [range(3), full(range(3, 60))], ids=str)
def test_whatever_others_send_a_client_starts_soon_and_little_work_is_repeated(seeds):
    """Each heavy client keeps a backlog of one random shape. The light one sends a short request at a time."""
    for seed in seeds:
        rng = random.Random(seed)
        blocks, rows, caching = rng.choice([100, 200, 1000]), rng.choice([8, 13, 32]), rng.random() < 0.5
        rig = Rig(blocks, rows, seed=seed, prefix_caching=caching)
        shapes = {
            client: (rng.choice([4, 200]), rng.choice([2, 30, 150]), rng.choice([-9, 0, 9]))
            for client in range(1, rng.randint(2, 4))
        }
        light, waited, served = None, 0, Counter()
        for _ in range(300):
            for client, (prompt, reply, priority) in shapes.items():
                count = 2 * rows - rig.unfinished(client)
                rig.add(
                    client, count, rng.randint(prompt // 2, prompt), rng.randint(reply // 2, reply), priority=priority
                )
            if (light is None or light.ended) and rng.random() < 0.1:
                (light,), waited = rig.add(0, prompt=10, reply=5), 0
            rig.run()
            waited += light is not None and not light.ended
            assert waited <= 15, f"seed {seed}"
            served.update(request.client for request in rig.requests if request.ended)
            rig.requests = [request for request in rig.requests if not request.ended]
        assert served.keys() == {0, *shapes}, f"seed {seed}"
        assert rig.preemptions <= served.total() + 2 * rows, f"seed {seed}"


@pytest.mark.parametrize("seeds", [range(4), full(range(4, 50))], ids=str)
def test_clients_with_backlogs_of_any_size_draw_as_many_tokens(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        rig = Rig(blocks=rng.choice([40, 1000]), rows=rng.choice([12, 18]), seed=seed)
        clients = range(rng.randint(2, 3))
        for client in clients:
            for _ in range(rng.choice([80, 400])):
                rig.add(client, prompt=rng.randint(1, 30), reply=rng.randint(20, 80), priority=client)
            rig.run(5)
        before = rig.drawn()  # The first had the server to itself.
        rig.run(300)
        drawn = [(rig.drawn() - before)[client] for client in clients]
        assert min(drawn) > 0.8 * max(drawn), f"seed {seed}"
