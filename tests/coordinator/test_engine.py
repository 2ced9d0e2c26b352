import asyncio

import pytest

from shardline.contracts.sampling import Sampling
from shardline.coordinator.engine.interface import Submission
from shardline.coordinator.engine.streams import Outbox
from shardline.errors import GenerationError, InvalidRequestError, QueueFullError, UnavailableError
from tests.coordinator.fake_worker import POISON, expected_output
from tests.coordinator.replicas import ManualGang, new_engine, read_all, submit


@pytest.fixture
async def engine():
    return new_engine()


async def test_tokens_that_wait_for_a_reader_come_in_one_chunk(engine):
    gang, sampling = ManualGang(engine), Sampling(5, seed=1, logprobs=1)
    stream = submit(engine, [1, 2, 3], sampling)
    await gang.answer(2)
    first = await stream.read()
    await gang.answer(3)
    last = await stream.read()
    expected = expected_output([1, 2, 3], sampling)
    assert (first.token_ids, first.finish_reason) == (expected[:2], None)
    assert (last.token_ids, last.finish_reason) == (expected[2:], "length")
    assert [each.logprob for each in first.logprobs + last.logprobs] == [-token for token in expected]


async def test_the_next_step_leaves_first_and_then_a_steps_tokens_in_one_message(engine):
    gang, batches = ManualGang(engine), []
    engine.submit(Submission([([n], Sampling(9, seed=0)) for n in range(40)]), Outbox(batches.append), range(40))
    while len(gang.steps) < 2:
        await asyncio.sleep(0)
    await gang.answer()
    assert len(gang.steps) == 2 and not batches
    await asyncio.sleep(0)
    assert [batch[::2] for batch in batches] == [list(range(40))]


@pytest.mark.parametrize("ended_by", ["its time", "a result"])
async def test_the_second_step_of_an_idle_gang_waits_for_the_rest_of_a_burst(engine, ended_by, monkeypatch):
    monkeypatch.setattr("shardline.coordinator.scheduling.pacing._GATHERING_SECONDS", 0.3)
    gang = ManualGang(engine, pass_seconds=1)
    submit(engine, [1, 2], Sampling(1, seed=0))
    await gang.finish()
    for n in range(3):
        submit(engine, [n, n], Sampling(9, seed=0))
        await asyncio.sleep(0)
    assert [len(step.new_rows) for step in gang.steps] == [1]
    await (gang.answer() if ended_by == "a result" else asyncio.sleep(0.35))
    assert len(gang.steps[-1].new_rows) == 2


async def test_a_cancelled_read_loses_no_token(engine):
    gang, sampling = ManualGang(engine), Sampling(1, seed=0)
    stream = submit(engine, [1], sampling)
    read = asyncio.create_task(stream.read())
    await gang.answer()
    read.cancel()
    assert (await stream.read()).token_ids == expected_output([1], sampling)


async def test_closing_frees_the_row_for_a_waiting_request_and_ends_a_pending_read(engine):
    gang = ManualGang(engine, rows=1)
    running, dropped, kept = (submit(engine, [n], Sampling(3, seed=0)) for n in range(3))
    read = asyncio.create_task(dropped.read())
    await gang.answer()
    for stream in (running, dropped, running):
        stream.close()
    with pytest.raises(UnavailableError, match="closed"):
        await read
    while engine.stats().waiting or engine.stats().running:
        await gang.answer()
    assert (await kept.read()).finish_reason == "length"
    assert engine.stats().kv_usage == 0


async def test_a_full_queue_refuses_until_it_drains():
    engine = new_engine(max_queued_requests=2)
    gang = ManualGang(engine)
    for _ in range(2):
        submit(engine, [1], Sampling(3, seed=0))
    with pytest.raises(QueueFullError, match="--max-queued-requests"):
        submit(engine, [1], Sampling(3, seed=0))
    await gang.answer()
    submit(engine, [1], Sampling(3, seed=0))
    assert engine.stats().waiting == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
async def test_nan_logits_fail_only_their_request(engine, dtype):
    gang = ManualGang(engine, dtype=dtype)
    bad, good = (submit(engine, prompt, Sampling(2, seed=0)) for prompt in ([POISON], [1]))
    await gang.answer(2)
    with pytest.raises(GenerationError, match="NaN") as failure:
        await bad.read()
    assert ("--dtype bfloat16" in str(failure.value)) == (dtype == "float16")
    assert (await good.read()).finish_reason == "length"
    assert engine.phase == "serving"


async def test_shutting_down_delivers_earlier_tokens_then_the_reason(engine):
    gang = ManualGang(engine)
    stream = submit(engine, [1], Sampling(9, seed=0))
    await gang.answer()
    engine.close("stopped", "Worker 1 died.")
    await gang.answer()
    assert len((await stream.read()).token_ids) == 1
    with pytest.raises(UnavailableError, match="Worker 1 died"):
        await stream.read()
    with pytest.raises(UnavailableError, match="Worker 1 died"):
        submit(engine, [1], Sampling(9, seed=0))


async def test_a_bug_in_planning_ends_the_service_rather_than_hanging_it(engine):
    gang = ManualGang(engine)
    gang.replica.scheduler.plan = lambda: 1 / 0
    submit(engine, [1], Sampling(9, seed=0))
    await asyncio.sleep(0)
    assert isinstance(gang.bugs[0], ZeroDivisionError)


async def test_requests_are_refused_before_the_first_gang_and_wait_between_gangs(engine):
    sampling = Sampling(9, seed=0, logprobs=0)
    with pytest.raises(UnavailableError, match="still loading"):
        submit(engine, [1], sampling)
    lost = ManualGang(engine)
    cut = submit(engine, [1], sampling)
    await lost.answer(3)
    engine.remove_replica(lost.replica, "It died.")
    late = submit(engine, [2], sampling)
    assert (engine.phase, engine.stats().waiting, engine.stats().resumed_requests) == ("recovering", 2, 1)
    await ManualGang(engine).finish()
    chunk, expected = await cut.read(), expected_output([1], sampling)
    assert (chunk.token_ids, [-each.logprob for each in chunk.logprobs]) == (expected, expected)
    assert await read_all(late) == expected_output([2], sampling)


async def test_a_vacant_engine_serves_again_once_a_gang_joins_but_a_draining_one_does_not(engine):
    for phase, after in (("vacant", "serving"), ("draining", "draining")):
        engine.close(phase, "Closed.")
        ManualGang(engine)
        assert engine.phase == after


async def test_arrivals_spread_over_equal_replicas(engine):
    gangs = [ManualGang(engine) for _ in range(3)]
    for token in range(9):
        submit(engine, [token], Sampling(9, seed=0))
    assert [gang.replica.load for gang in gangs] == [3, 3, 3]


@pytest.mark.parametrize(("shared", "followers"), [(40, 1), (1000, 4), (2000, 8)])
async def test_a_cached_prefix_draws_requests_until_their_load_outweighs_it(engine, shared, followers):
    cold, warm = ManualGang(engine), ManualGang(engine)
    prefix = [7] * shared
    submit(engine, [1], Sampling(1, seed=0))
    submit(engine, prefix, Sampling(1, seed=0))
    await cold.finish()
    await warm.finish()
    for token in range(followers + 1):
        assert cold.replica.load == 0
        submit(engine, [*prefix, token], Sampling(9, seed=0))
    assert (warm.replica.load, cold.replica.load) == (followers, 1)


async def test_a_request_that_has_to_wait_moves_to_a_replica_with_room(engine):
    full, freed = ManualGang(engine, rows=1), ManualGang(engine, rows=1)
    *_, third = (submit(engine, [1], Sampling(length, seed=0)) for length in (99, 1, 5))
    assert full.replica.load == 2
    await asyncio.sleep(0)
    await freed.finish()
    assert full.replica.load == 1 and await read_all(third) == expected_output([1], Sampling(5, seed=0))


async def test_but_it_first_waits_a_while_for_the_replica_that_has_its_prefix(engine):
    warm, idle = ManualGang(engine, rows=1), ManualGang(engine, rows=1)
    prefix, sampling = [7] * 1600, Sampling(5, seed=0)
    submit(engine, prefix, Sampling(400, seed=0))
    await warm.answer(2)
    turn = submit(engine, [*prefix, 1], sampling)
    await warm.answer(50)
    assert (warm.replica.load, idle.replica.load) == (2, 0)
    await warm.answer(50)
    assert (warm.replica.load, idle.replica.load) == (1, 1)
    await idle.finish()
    assert await read_all(turn) == expected_output([*prefix, 1], sampling)


async def test_a_joining_replica_shares_the_queue_and_a_draining_one_keeps_only_what_runs(engine):
    first = ManualGang(engine, rows=1)
    for token in range(6):
        submit(engine, [token], Sampling(9, seed=0))
    await first.answer()
    second = ManualGang(engine, rows=1)
    assert (first.replica.load, second.replica.load) == (3, 3)
    engine.drain_replica(first.replica)
    submit(engine, [9], Sampling(9, seed=0))
    assert (first.replica.load, second.replica.load) == (1, 6)


async def test_a_replica_with_a_shorter_context_gets_only_what_it_can_finish(engine):
    large, sampling = ManualGang(engine, rows=1, context=64), Sampling(20, seed=0)
    prompts = [[1], [2] * 40, [3] * 20]
    streams = [submit(engine, prompt, sampling) for prompt in prompts]
    await large.answer()
    small = ManualGang(engine, context=32)
    assert engine.max_model_len == 32
    await large.finish()
    assert not small.steps
    assert [await read_all(stream) for stream in streams] == [expected_output(each, sampling) for each in prompts]


async def test_a_request_that_no_remaining_replica_can_hold_says_so(engine):
    large = ManualGang(engine, context=64)
    stream = submit(engine, [1] * 40, Sampling(9, seed=0))
    ManualGang(engine, context=32)
    engine.remove_replica(large.replica, "It died.")
    with pytest.raises(UnavailableError, match=r"40 tokens, and the context is now 32\. Set --max-model-len"):
        await stream.read()


async def test_gangs_that_die_whatever_they_run_get_no_request_blamed(engine):
    gang, sampling = ManualGang(engine), Sampling(9, seed=0)
    stream = submit(engine, [1], sampling)
    for _ in range(10):
        await asyncio.sleep(0)
        assert gang.steps
        engine.remove_replica(gang.replica, "It died.")
        gang = ManualGang(engine)
    await gang.finish()
    assert await read_all(stream) == expected_output([1], sampling)


async def test_a_suspect_waits_for_earlier_steps_so_that_it_runs_truly_alone(engine):
    first, second, spare = (ManualGang(engine) for _ in range(3))
    suspect = submit(engine, [1], Sampling(9, seed=0))
    await asyncio.sleep(0)
    engine.remove_replica(first.replica, "It died.")
    bystander = submit(engine, [2], Sampling(9, seed=1))
    while len(spare.steps) < 2:
        await asyncio.sleep(0)
    engine.remove_replica(second.replica, "It died.")
    await spare.answer()
    await asyncio.sleep(0)
    assert len(spare.steps) == 1
    await spare.finish()
    assert await read_all(suspect) == expected_output([1], Sampling(9, seed=0))
    assert await read_all(bystander) == expected_output([2], Sampling(9, seed=1))


async def test_prompt_logprobs_come_once_with_the_first_token_also_after_a_lost_gang(engine):
    lost, prompt = ManualGang(engine, step_tokens=4), list(range(1, 12))
    stream = submit(engine, prompt, Sampling(2, seed=0, prompt_logprobs=0))
    await lost.answer()
    engine.remove_replica(lost.replica, "It died.")
    gang = ManualGang(engine)
    await gang.answer()
    assert [each.logprob for each in (await stream.read()).prompt_logprobs] == [-token for token in prompt[1:]]
    await gang.answer()
    assert (await stream.read()).prompt_logprobs is None


async def test_a_compiling_grammar_holds_up_no_other_request_and_is_compiled_once(engine):
    gang, constrained = ManualGang(engine), Sampling(3, seed=0, grammar="slow")
    first, plain = submit(engine, [1], constrained), submit(engine, [2], Sampling(3, seed=0))
    await gang.answer(3)
    assert len(await read_all(plain)) == 3 and engine.stats().waiting == 1 and not gang.steps
    await gang.compile()
    await gang.finish()
    second = submit(engine, [1], constrained)
    await gang.finish()
    assert await read_all(first) == await read_all(second) and not gang.compiles


async def test_a_grammar_that_fails_on_the_workers_says_why(engine):
    gang = ManualGang(engine)
    streams = [submit(engine, [POISON], Sampling(3, seed=0, grammar=grammar)) for grammar in "ab"]
    await gang.compile("too large")
    await gang.compile()
    await asyncio.sleep(0)
    step = gang.steps.popleft()
    result = gang.worker.run(step)
    result.grammar_failures[step.new_rows[0].row] = "too ambiguous"
    gang.report(result)
    for stream, reason in zip(streams, ("too large", "too ambiguous"), strict=True):
        with pytest.raises(InvalidRequestError, match=f"{reason}.*Simplify"):
            await stream.read()
    assert gang.replica.load == 0


async def test_an_outbox_counts_each_clients_requests_however_they_end(engine):
    gang, outbox = ManualGang(engine), Outbox(lambda news: None)
    choices = [([1], Sampling(1, seed=0)), ([POISON], Sampling(9, seed=0)), ([2], Sampling(9, seed=0))]
    engine.submit(Submission(choices, client=1), outbox, range(3))
    engine.submit(Submission(choices[2:], client=2), outbox, [3])
    assert outbox.by_client == {1: 3, 2: 1}
    await gang.answer()
    assert outbox.by_client == {1: 1, 2: 1}
    for number in (0, 2, 2):
        engine.abort(outbox, number)
    assert outbox.by_client == {1: 0, 2: 1}
    engine.close("stopped", "Stopped.")
    assert outbox.by_client == {1: 0, 2: 0}
