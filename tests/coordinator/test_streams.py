from shardline.contracts.sampling import Sampling
from tests.coordinator.fake_worker import expected_output
from tests.coordinator.replicas import ManualGang, new_engine, submit


async def test_a_long_backlog_comes_in_pieces():
    gang, sampling = ManualGang(engine := new_engine()), Sampling(600, seed=1, logprobs=1)
    stream = submit(engine, [1, 2, 3], sampling)
    await gang.finish()
    first, last = await stream.read(), await stream.read()
    assert (len(first.token_ids), first.finish_reason, last.finish_reason) == (512, None, "length")
    assert first.token_ids + last.token_ids == expected_output([1, 2, 3], sampling)
    assert all([-each.logprob for each in chunk.logprobs] == chunk.token_ids for chunk in (first, last))
