import random
from array import array
from dataclasses import replace
from itertools import accumulate, count

import pytest

from shardline.coordinator.scheduling.chunking import causal_pairs, step_sizes
from shardline.coordinator.scheduling.step_cost import StepCost, StepWork
from shardline.worker.step.graphs import token_buckets
from tests.coordinator.scheduling.timed import H100, quantile, serve, step_seconds
from tests.serving import full

_firsts = count()


def prompt(length):
    """Unlike any other."""
    return array("I", [next(_firsts)]) * round(length)


def serve_warm(clients, *limits, **options):
    """After three prompts, from which the scheduler learns the device's rates."""
    streams, sizes = serve(
        [[(-60, prompt(50), 1), (1, prompt(700), 1), (1, prompt(2000), 1)], *clients], *limits, **options
    )
    return streams[3:], sizes[3:]


def arrivals(seed):
    rng = random.Random(seed)
    times = accumulate(rng.expovariate(8) for _ in range(160))
    lengths = ((min(24_000, 1500 * rng.lognormvariate(0, 1)), 200 * rng.lognormvariate(0, 0.6)) for _ in count())
    return [[(at, prompt(size), round(min(600, out)))] for at, (size, out) in zip(times, lengths, strict=False)]


def test_the_cost_model_finds_the_rates_and_disregards_a_stall():
    rng, cost = random.Random(0), StepCost()

    def seconds(work):
        return 0.003 + 2e-5 * work.tokens + 1e-9 * work.chunk_pairs + 5e-8 * work.decode_keys

    for step in range(60):
        tokens = rng.randint(100, 2000)
        work = StepWork(tokens, causal_pairs(rng.randrange(20_000), tokens), rng.randrange(200_000))
        cost.observe(work, 5.0 if step == 58 else seconds(work))
    for work in (StepWork(512, 10**7, 0), StepWork(8192, 3 * 10**7, 0), StepWork(1024, 10**5, 300_000)):
        assert cost.seconds(work) == pytest.approx(seconds(work), rel=0.03)


@pytest.mark.parametrize("graph_tokens", [1536, 2560])
def test_no_size_of_step_is_padded(graph_tokens):
    for most in (512, 2048, 8192):
        assert {size for size in step_sizes(most) if size <= graph_tokens} <= set(token_buckets(graph_tokens))


@pytest.mark.parametrize("seed", [0, 1, *map(full, range(2, 12))])
def test_under_poisson_arrivals_gaps_stay_short_and_first_tokens_come_little_later(seed):
    smooth, plain = (serve(arrivals(seed), streamed=streamed)[0] for streamed in (True, False))
    gaps = [quantile([gap for each in streams for gap in each.gaps], 0.99) for streams in (smooth, plain)]
    firsts = [quantile([each.first for each in streams], 0.99) for streams in (smooth, plain)]
    assert gaps[0] <= 0.045 and gaps[1] > 0.08
    assert firsts[0] < max(0.9, 1.35 * firsts[1])


def test_chunks_shrink_as_their_context_grows():
    (stream, _), sizes = serve_warm([[(0, prompt(4000), 200)], [(0.2, prompt(14_000), 1)]])
    chunks = [size for size in sizes[1:] if size > 1]
    assert max(stream.gaps) < 0.047
    assert chunks[0] == 1536 and chunks[-2] == 1024 and set(chunks[:-1]) <= set(step_sizes(8192))


@pytest.mark.parametrize(("others", "streamed"), [(0, True), (3, False)])
def test_a_prompt_takes_full_steps_if_no_stream_would_notice(others, streamed):
    clients = [[(0, prompt(100), 200)] for _ in range(others)] + [[(0.2, prompt(17_000), 1)]]
    assert serve(clients, streamed=streamed)[1].count(8192) == 2


def test_a_backlog_of_prompts_takes_full_steps():
    clients = [[(index / 1000, prompt(1024), 64)] for index in range(64)]
    assert serve(clients)[1].count(8192) == serve(clients, streamed=False)[1].count(8192) == 7


def test_a_very_long_prompt_takes_only_a_few_full_steps_from_streams():
    (stream, _), sizes = serve([[(0, prompt(4000), 400)], [(0.2, prompt(120_000), 1)]])
    assert sizes.count(8192) == 6 and len(stream.times) == 400


def test_where_a_decode_outlasts_the_goal_a_step_takes_two_and_a_half_of_them():
    def seconds(keys, chunks, tokens):
        return 0.06 + 2e-4 * tokens

    clients = [[(0, prompt(1000), 100)], [(1, prompt(1500), 1)]]
    (stream, *_), sizes = serve_warm(clients, replace(H100, max_step_tokens=2048), seconds=seconds)
    assert max(stream.gaps) <= 2.5 * 0.061 and sizes.count(384) >= 2


def test_chunks_stay_efficient_where_even_the_smallest_is_slow():
    def seconds(*work):
        return 0.005 + 1e-4 * work[2]

    assert serve_warm([[(0, prompt(1000), 100)], [(0.2, prompt(2000), 1)]], seconds=seconds)[1].count(512) == 3


def test_a_short_prompt_passes_a_long_one():
    (_, long, short), _ = serve_warm([[(0, prompt(4000), 200)], [(0.2, prompt(14_000), 1)], [(0.4, prompt(300), 1)]])
    assert short.first < 0.13 and short.times[0] < long.times[0] - 0.1


def test_short_prompts_cannot_starve_a_long_one():
    shorts = [[(0, prompt(500), 1) for _ in range(100)] for _ in range(6)]
    streams, _ = serve([*shorts, [(0.1, prompt(14_000), 1)]], replace(H100, max_step_tokens=512))
    long = next(each for each in streams if each.request.prompt_length == 14_000)
    assert long.first < 100 * 2 * step_seconds(0, [(0, 512)], 512) < streams[-1].sent


def test_a_prompt_waits_for_the_prefix_that_another_is_computing():
    shared = prompt(20_000)
    (_, second), sizes = serve([[(0, shared + prompt(9000), 1)], [(0, shared + prompt(10), 1)]])
    assert second.request.cached_tokens == 20_000 // 64 * 64 and sum(sizes) < 29_100


def test_chunks_stay_large_where_any_chunk_fetches_all_offloaded_experts():
    def seconds(decode_keys, chunks, tokens):
        return 0.34 + 1.2e-5 * tokens if chunks else 0.024

    (_, long), _ = serve_warm([[(0, prompt(100), 600)], [(1, prompt(200_000), 1)]], seconds=seconds)
    assert long.first < 1.5 * 200_000 / 8192 * seconds(0, [0], 8192)
