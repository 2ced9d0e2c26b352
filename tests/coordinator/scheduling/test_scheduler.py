from array import array

import pytest

from shardline.contracts.sampling import Sampling
from shardline.coordinator.scheduling.block_pool import BlockPool
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from tests.coordinator.fake_worker import POISON, FakeWorker, expected_output

BLOCK = 4


class Rig:
    def __init__(self, num_blocks=64, max_rows=8, max_step_tokens=64, pass_seconds=0.02, prefix_caching=True):
        self.scheduler = Scheduler(Limits(num_blocks, BLOCK, max_rows, max_step_tokens, prefix_caching))
        self.worker = FakeWorker(BLOCK, pass_seconds)

    def add(self, prompt, max_tokens=8, salt=b"", **options) -> Request:
        request = Request(list(prompt), Sampling(max_tokens, seed=0, **options), salt)
        self.scheduler.add(request)
        return request

    def step(self):
        """Plan, run and record one step, with none ahead."""
        if step := self.scheduler.plan():
            self.scheduler.record(self.worker.run(step))
        self.scheduler.check()
        return step

    def finish(self) -> list:
        return list(iter(self.step, None))


def counts(step) -> list[int]:
    return list(array("i", step.token_counts))


def test_a_new_row_carries_every_sampling_option():
    rig = Rig()
    options = {"temperature": 0.5, "top_k": 7, "top_p": 0.75, "min_p": 0.125, "logit_bias": {3: -2.0}}
    options |= {"repetition_penalty": 1.5, "presence_penalty": 0.25, "frequency_penalty": -1.0, "logprobs": 0}
    rig.add([1, 2, 3], max_tokens=5, min_tokens=2, stop_token_ids=frozenset([9]), **options)
    rig.add([4])
    row, plain = rig.step().new_rows
    assert {name: getattr(row, name) for name in options} == options
    assert (row.prompt_length, row.min_length, row.max_length, row.stop_token_ids) == (3, 5, 8, [9])
    assert row.HasField("logprobs") and not plain.HasField("logprobs")


def test_decodes_go_first_and_prompts_are_chunked_into_what_is_left():
    rig = Rig(max_step_tokens=10)
    rig.add([40, 41])
    rig.step()
    rig.add(range(20))
    rig.add(range(30, 35))
    assert [counts(rig.step()) for _ in range(4)] == [[1, 9], [1, 9], [1, 2, 5], []]


def test_a_short_request_does_not_overtake_one_that_waits_for_blocks():
    rig = Rig(num_blocks=6)
    rig.add(range(12))
    rig.add(range(20, 36))
    rig.add([1])
    assert len(rig.step().new_rows) == 1


def test_the_watermark_holds_back_only_while_something_runs():
    rig = Rig(num_blocks=100, max_step_tokens=1000)
    rig.add([7], max_tokens=2)
    rig.add([1] * (99 * BLOCK), max_tokens=1)
    rig.add([2] * (100 * BLOCK - 1), max_tokens=1)
    assert [len(step.new_rows) for step in rig.finish()] == [1, 0, 1, 1]


def test_the_youngest_is_preempted_and_resumes_before_later_arrivals():
    rig = Rig(num_blocks=4, max_rows=2)
    rig.add([1, 2, 3], max_tokens=12)
    young = rig.add([4, 5, 6], max_tokens=12)
    rig.add([7], max_tokens=1)
    added = [array("i", row.tokens) for step in rig.finish() for row in step.new_rows]
    assert [tokens[0] for tokens in added] == [1, 4, 4, 7]
    assert len(added[2]) > 3
    assert list(young.tokens[3:]) == expected_output([4, 5, 6], young.sampling)
    assert rig.scheduler.stats().preemptions == 1


def test_late_results_do_not_reach_the_next_owner_of_a_row():
    rig = Rig(max_rows=1)
    aborted = rig.add([1, 2])
    late = rig.worker.run(rig.scheduler.plan())
    rig.scheduler.abort(aborted)
    heir = rig.add([3, 4])
    first = rig.worker.run(rig.scheduler.plan())
    assert rig.scheduler.record(late) == []
    assert rig.scheduler.record(first) == [heir]


@pytest.mark.parametrize(("length", "cached"), [(3, 0), (8, 4), (9, 8)])
def test_requests_that_arrive_together_share_all_but_their_last_token(length, cached):
    rig = Rig()
    first, second = rig.add(range(length)), rig.add(range(length))
    assert len(rig.finish()[0].new_rows) == 2
    assert (first.cached_tokens, second.cached_tokens) == (0, cached)
    assert first.tokens == second.tokens


@pytest.mark.parametrize(("output", "cached"), [(5, 4), (6, 8)])
def test_the_next_turn_hits_the_output_except_its_last_token(output, cached):
    rig = Rig()
    turn = rig.add([1, 2, 3], max_tokens=output)
    rig.finish()
    following = rig.add([*turn.tokens, 1, 2, 3])
    rig.finish()
    assert following.cached_tokens == cached


def test_no_hits_across_salts_or_with_caching_off():
    salted, uncached = Rig(), Rig(prefix_caching=False)
    for salt in (b"a", b"b"):
        salted.add(range(20), salt=salt)
        uncached.add(range(20))
    for rig in (salted, uncached):
        rig.finish()
        assert rig.scheduler.stats().prefix_hit_tokens == 0


def test_blocks_of_a_request_that_hit_nan_are_not_reused():
    rig = Rig()
    failed = rig.add([*range(10), POISON])
    rig.finish()
    healthy = rig.add(range(10))
    rig.finish()
    assert failed.not_finite and healthy.cached_tokens == 0


@pytest.mark.parametrize(
    ("pass_seconds", "repeat", "in_flight"), [(0.0001, 8, 4), (0.0008, 5, 4), (0.006, 1, 3), (0.05, 1, 2)]
)
def test_faster_passes_get_longer_runs_and_more_steps_ahead(pass_seconds, repeat, in_flight):
    rig = Rig(pass_seconds=pass_seconds)
    rig.add([1, 2], max_tokens=200)
    rig.step()
    rig.step()
    assert [step.repeat for step in iter(rig.scheduler.plan, None)] == [repeat] * in_flight


@pytest.mark.parametrize(("length", "seconds"), [(3, 0), (9, 0.005), (40, 0.01), (64, 0), (70, 0)])
def test_a_burst_is_awaited_only_while_an_idle_device_surely_has_work_and_no_prompt_is_left(length, seconds):
    rig = Rig(pass_seconds=0.01)
    for earlier in (10, 2):  # The faster rate counts: a millisecond a token.
        rig.add([earlier] * earlier, max_tokens=1)
        rig.finish()
    rig.add([1] * length)
    step = rig.scheduler.plan()
    assert rig.scheduler.gathering_seconds() == pytest.approx(seconds)
    rig.scheduler.record(rig.worker.run(step))
    rig.add([3] * 40)
    assert rig.scheduler.plan() and rig.scheduler.gathering_seconds() == 0


def test_a_run_yields_to_an_arrival_and_ends_with_the_last_token():
    rig = Rig(pass_seconds=0.0001)
    rig.add([1, 2], max_tokens=14)
    assert [rig.step().repeat for _ in range(3)] == [1, 1, 8]
    rig.add([3, 4], max_tokens=1)
    assert [(step.repeat, len(step.new_rows)) for step in rig.finish()] == [(1, 1), (3, 0)]


def test_the_pool_uses_blank_blocks_first_then_evicts_the_oldest_prefix_from_its_end():
    pool = BlockPool(4)
    head, tail, newer, blank = (pool.allocate() for _ in range(4))
    for block, key in ((head, b"head"), (tail, b"tail"), (newer, b"newer")):
        pool.cache(block, key)
    for table in ([head, tail], [newer], [blank]):
        pool.release(table)
    assert [pool.allocate(), pool.allocate()] == [blank, tail]
    assert pool.find_prefix([b"head", b"tail", b"newer"]) == [head]
    pool.check([[blank, tail]])


def test_lower_priorities_start_first_and_ties_go_by_arrival():
    rig = Rig(max_rows=1)
    for token, priority in enumerate([0, 3, -1, 0, -1]):
        rig.add([token], max_tokens=1, priority=priority)
    assert [array("i", new.tokens)[0] for step in rig.finish() for new in step.new_rows] == [2, 4, 0, 3, 1]


def test_the_least_urgent_request_is_preempted_even_if_it_is_the_oldest():
    rig = Rig(num_blocks=6, prefix_caching=False)
    patient = rig.add([1, 2], max_tokens=18, priority=1)
    rig.step()
    urgent = rig.add([3, 4], max_tokens=18)
    while not urgent.ended:
        rig.step()
        assert urgent.blocks or urgent.ended
    assert rig.scheduler.stats().preemptions and not patient.ended
    rig.finish()
    assert list(patient.tokens[2:]) == expected_output([1, 2], patient.sampling)


def test_prompt_logprobs_that_are_not_finite_fail_their_request():
    rig = Rig()
    bad, good = rig.add([1, 2], prompt_logprobs=0), rig.add([3, 4], prompt_logprobs=0)
    result = rig.worker.run(rig.scheduler.plan())
    result.prompt_logprobs = array("f", [float("nan")]).tobytes() + result.prompt_logprobs[4:]
    assert rig.scheduler.record(result) == [bad, good]
    rig.finish()
    assert bad.not_finite and len(bad.tokens) == 2 and good.finish_reason == "length"
