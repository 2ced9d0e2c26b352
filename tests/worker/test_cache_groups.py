"""The real scheduler and runner on a hybrid and a windowed model, in float32. Nothing may change a reply."""

import random
from collections import Counter, deque
from functools import cache
from itertools import pairwise

import pytest
import torch

from shardline.checkpoint.inventory import Inventory
from shardline.config.settings import Settings
from shardline.contracts.sampling import Sampling
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from shardline.models.draft import with_draft
from shardline.models.families import load_model_spec
from shardline.worker.assembly import assemble
from shardline.worker.collectives import Group
from shardline.worker.device import describe_device
from shardline.worker.step.runner import Runner
from shardline.worker.step.warmup import capture_graphs, warm_up
from tests.checkpoints import save_random_checkpoint
from tests.kernels.cases import DEVICE, ON_GPU, REFERENCE, fused_ops
from tests.serving import full
from tests.worker.test_runner import own_stream  # noqa: F401
from tests.worker.test_speculation import FAVOURITES, VOCAB, assert_same_replies, mtp, ngram

HYBRID, WINDOWED = "qwen3_5_text", "gemma4_text"
CONTEXT, BLOCK_SIZE, ROWS = 112, 16, 4


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def save(family):
        options = {"draft": True} if family == HYBRID else {"final_logit_softcapping": None}
        return save_random_checkpoint(tmp_path_factory.mktemp(family), family, vocab_size=VOCAB, **options)

    return save


class Gang:
    """Its pool starts as NaNs, with `room` for so many requests of 48 tokens. Steps are padded, as in graphs."""

    def __init__(self, folder, drafts=None, room=20, step_tokens=48, caching=True, ops=REFERENCE):
        self._settings = Settings(
            "", dtype="float32", block_size=BLOCK_SIZE, max_num_seqs=ROWS, speculative_config=drafts or {}
        )
        spec = with_draft(load_model_spec(folder, {}, None), self._settings)
        place = (describe_device(DEVICE), DEVICE, Inventory(folder, spec.quantization))
        self._model, self._build = assemble(self._settings, spec, 0, Group(), ops, *place)
        self._build.weights.load(lambda *_: None)
        if ON_GPU:
            torch.cuda.synchronize()
        self._options, self.steps, self.seen = (room, step_tokens, caching), [], Counter()
        self._start()

    def _start(self):
        room, step_tokens, caching = self._options
        self.runner = runner = Runner(self._model, self._build, self._settings, CONTEXT, step_tokens)
        groups = runner.pool.layout.groups
        blocks = max(groups.blocks_for(CONTEXT, BLOCK_SIZE), room * groups.blocks_for(48, BLOCK_SIZE))
        runner.allocate_cache(blocks)
        runner.pool.memory.fill_(255)
        if ON_GPU and self._build.ops is not REFERENCE:
            warm_up(runner)
            capture_graphs(runner)
        else:
            runner.row_buckets, runner.token_buckets = [runner.max_entries], [step_tokens]
            runner.speculating_buckets = [runner.max_speculating]
        limits = Limits(blocks, BLOCK_SIZE, ROWS, step_tokens, caching, self._settings.speculation, groups=groups)
        self.scheduler, self._pending = Scheduler(limits), deque()

    def kill_worker(self):
        """The results in flight are lost with the pool."""
        self.count()
        requests = self.scheduler.take_all()
        self.scheduler.check()
        self._start()
        for request in requests:
            self.scheduler.add(request)

    def count(self):
        stats = self.scheduler.stats()
        rejected = stats.draft_tokens - stats.accepted_draft_tokens
        self.seen += Counter(accepted=stats.accepted_draft_tokens, rejected=rejected, preemptions=stats.preemptions)

    def advance(self) -> bool:
        """Plan as far ahead as the scheduler will, and record one result. Passes are said to take equally long."""
        for step in iter(self.scheduler.plan, None):
            self._pending.append((step, self.runner.run(step)))
        if not self._pending:
            return False
        step, result = self._pending[0][0], self._pending.popleft()[1].wait()
        result.busy_seconds = 0.002 * step.repeat
        self.scheduler.record(result)
        self.scheduler.check()
        self.steps.append((step, torch.frombuffer(bytearray(result.tokens), dtype=torch.int32)))
        return True

    def generate(self, *requests):
        for request in requests:
            self.scheduler.add(request)
        while self.advance():
            pass
        return requests


def ask(prompt, max_tokens=12, seed=0, **options) -> Request:
    return Request(prompt, Sampling(max_tokens, seed, logit_bias=FAVOURITES, logprobs=2, **options))


def text(tokens: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(VOCAB), k=tokens)


def assert_undisturbed(folder, *requests):
    """Each is what it would be alone, in one chunk, without drafts or hits. An aborted one is so as far as it got."""
    alone = Gang(folder, step_tokens=CONTEXT, caching=False)
    alone.runner.row_buckets = alone.runner.token_buckets = []
    for request in requests:
        again = Request(request.tokens[: request.prompt_length], request.sampling)
        if request.ended:
            assert_same_replies([request], alone.generate(again))
        elif len(request.tokens) > request.prompt_length:
            again.max_length = len(request.tokens)
            assert alone.generate(again)[0].tokens == request.tokens


def random_request(rng: random.Random, earlier: list[Request]) -> Request:
    prompt, answered = text(rng.choice([0, 20, 40])), [each for each in earlier[-4:] if each.ended]
    if answered and len((last := rng.choice(answered)).tokens) < CONTEXT - 30:
        prompt = list(last.tokens[: rng.choice([None, None, last.prompt_length - 1])])
    prompt += rng.choices(range(VOCAB), k=rng.randint(1, 12))
    stops = rng.choice([{}, {"stop_token_ids": frozenset({6}), "min_tokens": 7}])
    max_tokens = rng.randint(10, min(40, CONTEXT - len(prompt)))
    return ask(prompt, max_tokens, rng.randrange(100), temperature=rng.choice([0, 1]), **stops)


def run_mixed_traffic(folder, drafts, seed, count, ops=REFERENCE, make_gang=Gang) -> Counter:
    rng, requests, aborted = random.Random(seed), [], []
    gang = make_gang(folder, drafts, 2 + seed % 3, rng.choice([19, 48]), ops=ops)
    kill_at, abort_at = rng.randrange(count // 3, count - 3), rng.sample(range(2, count), 2)
    while gang.advance() | (len(requests) < count):
        unfinished = [each for each in requests if not each.ended and each not in aborted]
        if len(requests) < count and len(unfinished) < 3 and rng.random() < 0.4:
            if len(requests) >= kill_at and gang.scheduler.running and not gang.seen["resumed"]:
                gang.seen["resumed"] += gang.scheduler.running
                gang.kill_worker()
            if len(requests) in abort_at and unfinished:
                aborted.append(rng.choice(unfinished))
                gang.scheduler.abort(aborted[-1])
            requests.append(random_request(rng, requests))
            gang.scheduler.add(requests[-1])
    gang.count()
    assert gang.scheduler.stats().kv_usage == 0
    assert all(request.finish_reason or request in aborted for request in requests)
    assert_undisturbed(folder, *requests)
    return gang.seen + Counter(aborts=len(aborted), hits=sum(bool(request.cached_tokens) for request in requests))


EVENTS = {"accepted", "rejected", "preemptions", "resumed", "aborts", "hits"}


@pytest.mark.parametrize(
    ("family", "drafts", "seeds"),
    [
        (WINDOWED, ngram(3), [0]),
        full(HYBRID, mtp(2), [0]),
        full(HYBRID, mtp(4), range(1, 4)),
        full(HYBRID, ngram(3), range(4, 7)),
        full(WINDOWED, ngram(5), range(1, 4)),
    ],
    ids=str,
)
def test_hits_drafts_preemption_aborts_and_a_killed_worker_change_no_reply(checkpoint, family, drafts, seeds):
    seen = sum((run_mixed_traffic(checkpoint(family), drafts, seed, 12) for seed in seeds), Counter())
    assert set(seen) == EVENTS


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "drafts"), [(HYBRID, mtp(2)), (WINDOWED, ngram(3))], ids=str)
def test_nor_do_they_with_kernels_in_graphs(own_stream, checkpoint, family, drafts):  # noqa: F811
    assert set(run_mixed_traffic(checkpoint(family), drafts, 0, 12, fused_ops())) == EVENTS


class TestKnownFaultsOfRecurrentState:
    """Those about missing hits are in tests/coordinator/scheduling/test_cache_groups.py."""

    @pytest.fixture
    def folder(self, checkpoint):
        return checkpoint(HYBRID)

    def test_prompts_with_the_shape_of_a_verification(self, folder):
        assert_undisturbed(folder, *Gang(folder, mtp(3)).generate(ask(text(4), 4), ask(text(4, 1), 4)))

    @pytest.mark.full
    def test_a_step_without_drafts_after_one_that_kept_some(self, folder):
        gang, requests = Gang(folder, ngram(3)), [ask([5] * 8, 40, temperature=0)]
        gang.scheduler.add(requests[0])
        while gang.advance():
            if len(requests) < 3 and gang.steps[-1][0].speculate:  # A prompt makes a step go without drafts.
                requests.append(ask([1, 2], 1))
                gang.scheduler.add(requests[-1])
        assert any(
            before.speculate and drawn[-3] >= 0 and not after.speculate
            for (before, drawn), (after, _) in pairwise(gang.steps)
        )
        assert_undisturbed(folder, requests[0])

    def test_a_hit_with_a_draft_head_changes_neither_the_reply_nor_the_drafts(self, folder):
        def next_turn(caching):
            gang = Gang(folder, mtp(2), caching=caching)
            (first,) = gang.generate(ask(text(36), 5))
            turns = [gang.generate(ask(prompt, 12))[0] for prompt in ([*first.tokens, 1, 2], [*text(20), 3])]
            return turns, gang.scheduler.stats().accepted_draft_tokens

        (turns, accepted), (cold_turns, cold_accepted) = next_turn(True), next_turn(False)
        assert [turn.cached_tokens for turn in turns] == [40, 16] and accepted == cold_accepted > 0
        assert_same_replies(turns, cold_turns)

    def test_a_reused_state_starts_from_zero(self, folder):
        assert_undisturbed(folder, *Gang(folder, room=1).generate(ask(text(9), 2), ask([3], 3)))

    def test_padding_writes_to_no_live_state(self, folder):
        """Padding entries name row 0, which here runs, and then is a snapshot while row 1 runs on."""
        gang = Gang(folder, mtp(2))
        first, second = gang.generate(ask(text(17), 3), ask(text(5, 1), 9))
        (turn,) = gang.generate(ask([*first.tokens, 4], 3))
        assert turn.cached_tokens == 19
        assert_undisturbed(folder, second, turn)

    @pytest.mark.parametrize("chunk", [1, 2])
    def test_chunks_shorter_than_the_convolution(self, folder, chunk):
        gang = Gang(folder, step_tokens=chunk)
        requests = [gang.generate(ask(text(length), 2))[0] for length in (33, 19)]
        assert requests[1].cached_tokens == 16
        assert_undisturbed(folder, *requests)

    @pytest.mark.full
    def test_a_stop_inside_accepted_drafts_is_not_snapshotted_past_its_end(self, folder):
        """At this temperature the noise decides, so all drafts are right."""
        (endless,) = Gang(folder).generate(ask(text(9), 16, temperature=1e6))
        reply, stopped_early = list(endless.tokens[9:]), 0
        for place in [place for place in range(8, 16) if reply[place] not in reply[:place]][:3]:
            gang = Gang(folder, mtp(3))
            (first,) = gang.generate(ask(text(9), 30, temperature=1e6, stop_token_ids=frozenset({reply[place]})))
            last_draws = [drawn for step, drawn in gang.steps if step.speculate and drawn.max() >= 0][-1].view(-1, 4)
            stopped_early += bool(last_draws[last_draws[:, 0] >= 0][-1, 3] < 0)
            (turn,) = gang.generate(ask([*first.tokens, 4], 2))
            assert turn.cached_tokens == 9 + place
            assert_undisturbed(folder, turn)
        assert stopped_early
