"""Seeded random traffic against the fake worker, with results that arrive late."""

import random
from array import array
from collections import Counter, deque
from dataclasses import replace
from itertools import pairwise

import pytest

from shardline.config.cache_groups import CacheGroups
from shardline.config.speculation import Speculation
from shardline.contracts.sampling import NO_TOKEN, GrammarUse, Sampling
from shardline.coordinator.scheduling import prompt_order
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from shardline.v1.worker_pb2 import Compiled
from tests.coordinator.fake_worker import POISON, VOCAB, FakeWorker, expected_output
from tests.coordinator.grouped_worker import GroupedWorker
from tests.serving import full

REQUESTS = 40


def random_request(rng: random.Random, context: int, earlier: list[Request], client: int) -> Request:
    length = rng.randint(1, context - 1)
    # A shared prefix may reach into an earlier request's output, as a chat's next turn does.
    shared = list(rng.choice(earlier).tokens) if earlier and rng.random() < 0.6 else []
    if rng.random() < 0.5:
        shared = shared[: rng.randint(0, len(shared))]
    prompt = (shared + [rng.randrange(VOCAB) for _ in range(length)])[:length]
    if rng.random() < 0.03:
        prompt[-1] = POISON
    sampling = Sampling(
        max_tokens=rng.randint(1, context - length),
        seed=rng.randrange(3),
        stop_token_ids=frozenset(rng.sample(range(VOCAB), rng.choice([0, 0, 2, 10]))),
        logprobs=rng.choice([None, None, 0, 3]),
        prompt_logprobs=rng.choice([None, None, None, 1]),
        grammar=rng.choice([None] * 12 + ["a", "a", "a", "b", "c", "invalid"]),
        priority=rng.choice([0, 0, 0, -1, 5]),
    )
    if sampling.grammar:
        group = rng.choice([0, ord(sampling.grammar[0])])
        use = GrammarUse(group, rng.choice([1, 128]), rng.choice([0, 0.1, 1]), rng.choice([0, 300 * 2**20]))
        sampling = replace(sampling, grammar_use=use)
    return Request(prompt, sampling, client=client)


def next_turn(rng: random.Random, context: int, last: Request) -> Request:
    """It may leave out or change the reply's last token."""
    prompt = [*last.tokens[: rng.choice([None, None, -1])], *rng.choices(range(VOCAB), k=rng.randint(0, 2))]
    sampling = Sampling(max_tokens=rng.randint(1, min(20, context - len(prompt))), seed=0)
    return Request(prompt, sampling, client=last.client)


def random_groups(rng: random.Random) -> CacheGroups:
    window = rng.choice([1, 2, 5, 16, 17])
    windows = rng.choice([(0,), (0,), (window,), (0, window), (0, 0, window, window, window), (0, 3, window + 3)])
    return CacheGroups(windows, rng.choice([1, 3]) if windows == (0,) or rng.random() < 0.25 else 0)


def simulate(seed: int, method: str | None, grouped: bool = False, calm: bool = False, stages: int = 1) -> Counter:
    """`calm` traffic has short queues and no priorities, so that prompts may pass each other."""
    rng = random.Random(seed)
    limits = Limits(
        num_blocks=rng.choice([1, 3, 8, 20, 120]),
        block_size=rng.choice([2, 4, 16]),
        max_rows=rng.choice([1, 4, 32]),
        max_step_tokens=rng.choice([1, 3, 17, 200]),
        prefix_caching=rng.random() < 0.8,
        speculation=method and Speculation(method, rng.randint(1, 5)),
        global_priority=seed % 5 == 0,
        stages=stages,
    )
    pass_seconds = rng.choice([0.0003, 0.0015, 0.02])
    worker = FakeWorker(limits.block_size, pass_seconds, limits.speculation)
    if grouped:  # The smallest pool that holds the context, or a few times that.
        groups = random_groups(rng)
        blocks = groups.blocks_for(rng.choice([20, 64, 96]), limits.block_size) * rng.choice([1, 1, 2, 3, 20])
        worker = GroupedWorker(limits := replace(limits, num_blocks=blocks, groups=groups), pass_seconds)
    context = limits.groups.longest_context(limits.num_blocks, limits.block_size, 96 if grouped else 64)
    at_once = rng.choice([2, 3, 6, REQUESTS]) if grouped else REQUESTS  # Behind a queue, few snapshots would last.
    if calm:
        at_once, limits = 4, replace(limits, max_rows=32, max_step_tokens=rng.choice([5, 8]))
    scheduler = Scheduler(limits)
    worker.right_drafts = (0.1, 0.7, 1)[seed % 3]
    requests, unfinished, results, compiles, seen = [], [], deque(), [], Counter()
    last_draws = {}

    for _ in range(100_000):
        if len(requests) == REQUESTS and not unfinished and not results:
            break
        event = rng.random()
        if event < 0.1 and len(requests) < REQUESTS and len(unfinished) < at_once:
            requests.append(random_request(rng, context, requests, client=len(requests) % (1, 2, 1, 5)[seed % 4]))
            answered = [each for each in requests if each.finish_reason and len(each.tokens) < context - 3]
            if grouped and answered and rng.random() < 0.4:
                requests[-1] = next_turn(rng, context, rng.choice(answered[-3:]))
            if calm:
                requests[-1].sampling = replace(requests[-1].sampling, priority=0)
            requests[-1].is_streamed = seed % 3 > 0
            unfinished.append(requests[-1])
            scheduler.add(requests[-1])
        elif 0.1 <= event < 0.103 and unfinished:
            scheduler.abort(unfinished.pop(rng.randrange(len(unfinished))))
            seen["aborts"] += 1
        elif event < 0.15 and compiles:
            order = compiles.pop(rng.randrange(len(compiles)))
            worker.grammars[order.slot] = order.grammar
            if failed := scheduler.record_compiled(
                Compiled(slot=order.slot, error="no" * (order.grammar == "invalid"))
            ):
                unfinished.remove(failed)
                seen["invalid"] += 1
        elif event < 0.65:
            for order in scheduler.plan_compiles():
                for slot in (order.slot, *order.dropped_slots):
                    worker.grammars.pop(slot, None)
                compiles.append(order)
            if step := scheduler.plan():
                for new in step.new_rows:
                    owner = next(each for each in unfinished if each.blocks and each.row == new.row)
                    assert owner.sampling.grammar == (worker.grammars[new.matcher] if new.HasField("matcher") else None)
                width = limits.speculation.width if step.speculate else 1
                assert sum(array("i", step.token_counts) or [len(step.rows) // 4 * width]) <= limits.max_step_tokens
                results.append(worker.run(step))
                if stages > 1:
                    check_awaited(step, results[-1], last_draws)
                seen["passed prompts"] += len(scheduler._prefilling) > 1
                seen["runs"] += step.repeat > 1
                seen += Counter(snapshots=len(step.snapshots), copies=len(step.copies))
                seen += Counter("hits inside a block" for new in step.new_rows if new.computed % limits.block_size)
                scheduler.check()
            assert results or compiles or not unfinished, "requests are waiting, yet nothing runs"
        elif results:
            for request in scheduler.record(results.popleft()):
                assert request in unfinished
                if request.ended:
                    unfinished.remove(request)
                    seen[request.finish_reason or "not finite"] += 1
    else:
        pytest.fail("the requests never ended")

    scheduler.check()
    stats = scheduler.stats()
    assert (stats.running, stats.waiting, stats.kv_usage) == (0, 0, 0)
    for request in requests:
        check_output(request)
    seen += Counter(accepted=stats.accepted_draft_tokens, rejected=stats.draft_tokens - stats.accepted_draft_tokens)
    return seen + Counter(preemptions=stats.preemptions, hits=stats.prefix_hit_tokens)


def check_awaited(step, result, last_draws: dict[int, int]) -> None:
    """The first stage must know what each of the step's rows has drawn. `last_draws` has the steps, by row."""
    rows, tokens = array("i", step.rows), array("i", result.tokens)
    last_draws |= {new.row: 0 for new in step.new_rows}
    assert max(last_draws[row] for row in rows) <= step.awaited_step_id < step.id and step.repeat == 1
    firsts = tokens[:: len(tokens) // len(rows)]
    last_draws |= {row: step.id for row, token in zip(rows, firsts, strict=True) if token != NO_TOKEN}


def check_output(request: Request) -> None:
    prompt, output = (list(request.tokens[: request.prompt_length]), request.tokens[request.prompt_length :])
    if request.sampling.prompt_logprobs is not None:
        scored = [(-token, [(before, -before)]) for before, token in pairwise(prompt)]
        found = [(each.logprob, each.top) for each in request.prompt_logprobs]
        assert found == (scored if output else scored[: len(found)])
    if POISON in prompt or request.sampling.grammar == "invalid":
        assert not output and request.finish_reason is None
        return
    expected = expected_output(prompt, request.sampling)
    assert not request.not_finite
    assert list(output) == (expected if request.ended else expected[: len(output)])
    if request.ended:
        assert request.finish_reason == ("stop" if output[-1] in request.sampling.stop_token_ids else "length")
    if request.sampling.logprobs is not None:
        places = range(1, 1 + request.sampling.logprobs)
        assert [(each.logprob, each.top) for each in request.logprobs] == [
            (-token, [(token + place, -token - place) for place in places]) for token in output
        ]


@pytest.mark.parametrize(
    ("method", "grouped", "seeds"),
    [
        (None, False, range(150)),
        ("mtp", False, range(60)),
        ("ngram", False, range(60, 90)),
        (None, True, range(4, 12)),
        ("mtp", True, range(20, 28)),
        full(None, False, range(150, 2000)),
        full("mtp", False, range(90, 300)),
        full("ngram", False, range(300, 400)),
        full(None, True, range(12, 220)),
        full("mtp", True, range(220, 370)),
        full("ngram", True, range(370, 420)),
    ],
    ids=str,
)
def test_every_request_ends_once_with_the_right_tokens_and_every_block_returns(method, grouped, seeds):
    seen = Counter()
    for seed in seeds:
        try:
            seen += simulate(seed, method, grouped)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    of_drafts = {"accepted", "rejected"} if method else set()
    of_groups = {"snapshots", "copies", "hits inside a block"} if grouped else set()
    always = {"aborts", "runs", "stop", "length", "not finite", "preemptions", "hits", "invalid"}
    assert set(seen) - {"passed prompts"} == always | of_drafts | of_groups


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("seeds", [range(12), full(range(12, 100))], ids=str)
def test_so_too_when_prompts_pass_each_other(monkeypatch, grouped, seeds):
    monkeypatch.setattr(prompt_order, "_SHORT_TOKENS", 8)
    seen = sum((simulate(seed, (None, None, "mtp")[seed % 3], grouped, calm=True) for seed in seeds), Counter())
    assert seen["passed prompts"] and seen["preemptions"]


@pytest.mark.parametrize("seeds", [range(1, 7), full(range(7, 200))], ids=str)
def test_so_it_does_through_pipeline_stages(seeds):
    runs = (
        simulate(seed, (None, "mtp", "ngram")[seed % 3], seed % 7 == 0, seed % 5 == 1, 2 + seed % 4) for seed in seeds
    )
    assert set(sum(runs, Counter())) >= {"aborts", "stop", "length", "preemptions", "hits", "accepted", "rejected"}
