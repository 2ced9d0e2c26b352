"""The real scheduler and runner, with and without drafts, in float32."""

import random
from collections import deque
from functools import cache

import numpy as np
import pytest
import torch
import triton

from shardline.checkpoint.inventory import Inventory
from shardline.config.settings import Settings
from shardline.contracts.sampling import Sampling
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from shardline.models.families import load_model_spec
from shardline.worker.assembly import assemble
from shardline.worker.collectives import Group
from shardline.worker.device import describe_device
from shardline.worker.step.runner import Runner
from shardline.worker.step.warmup import capture_graphs, warm_up
from tests.checkpoints import PANGU, save_random_checkpoint
from tests.kernels.cases import DEVICE, ON_GPU, REFERENCE, fused_ops, make_batch, make_launcher
from tests.serving import full
from tests.worker.test_runner import own_stream  # noqa: F401

VOCAB, CONTEXT, BLOCK_SIZE, BLOCKS, ROWS, STEP_TOKENS = 40, 64, 8, 14, 5, 24
FAVOURITES = {5: 4.0, 6: 3.5}  # So few tokens come up that both kinds of draft are often right.
OPTIONS = [
    {"temperature": 0, "logit_bias": FAVOURITES, "logprobs": 3},
    {"temperature": 3},
    {"min_p": 0.1, "logit_bias": FAVOURITES, "logprobs": 0},
    {"top_k": 4, "top_p": 0.9, "logit_bias": FAVOURITES},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.5, "logit_bias": {5: 8.0, 6: 8.0}},
    {"stop_token_ids": frozenset({6}), "min_tokens": 7, "logit_bias": FAVOURITES},
]


def mtp(drafts):
    return {"method": "mtp", "num_speculative_tokens": drafts}


def suffix(drafts, **options):
    return {"method": "suffix", "num_speculative_tokens": drafts} | options


def ngram(drafts):
    return {"method": "ngram", "num_speculative_tokens": drafts, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(
        lambda family: save_random_checkpoint(tmp_path_factory.mktemp(family), family, draft=True, vocab_size=VOCAB)
    )


class Loop:
    def __init__(self, folder, config, ops=REFERENCE):
        settings = Settings("", dtype="float32", block_size=BLOCK_SIZE, max_num_seqs=ROWS, speculative_config=config)
        spec = load_model_spec(folder, {}, None)
        place = (describe_device(DEVICE), DEVICE, Inventory(folder, spec.quantization))
        self.model, build = assemble(settings, spec, 0, Group(), ops, *place)
        build.weights.load(lambda *_: None)
        if ON_GPU:
            torch.cuda.synchronize()
        self.runner = Runner(self.model, build, settings, CONTEXT, STEP_TOKENS)
        self.runner.allocate_cache(BLOCKS)
        self.scheduler = Scheduler(Limits(BLOCKS, BLOCK_SIZE, ROWS, STEP_TOKENS, speculation=settings.speculation))

    def generate(self, requests, pass_seconds=0.002):
        """Every pass is said to take the same time, so that drafting never backs off. Quick ones repeat."""
        pending = deque()
        for request in requests:
            self.scheduler.add(request)
        while True:
            pending += ((self.runner.run(step), step.repeat) for step in iter(self.scheduler.plan, None))
            if not pending:
                return requests
            result, repeat = pending[0][0].wait(), pending.popleft()[1]
            result.busy_seconds = pass_seconds * repeat
            self.scheduler.record(result)


def make_requests(count):
    """Prompts span chunks and share prefixes, and every third reply runs to the end of the context."""
    rng = random.Random(0)
    shared, requests = rng.choices(range(VOCAB), k=32), []
    for index in range(count):
        prompt = shared[: rng.choice([0, 16, 17, 32])] + rng.choices(range(VOCAB), k=rng.randint(1, 6))
        room = CONTEXT - len(prompt)
        max_tokens = room if index % 3 == 0 else rng.randint(room // 2, room)
        requests.append(Request(prompt, Sampling(max_tokens, index, **OPTIONS[(index + index // 6) % 6])))
    return requests


def assert_same_replies(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert one.finish_reason and (one.tokens, one.finish_reason) == (other.tokens, other.finish_reason)
        logprobs = ([[each.logprob, *sum(each.top, ())] for each in reply.logprobs or []] for reply in (one, other))
        np.testing.assert_allclose(*logprobs, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "configs"),
    [
        ("glm_moe_dsa", [mtp(2)]),
        ("glm4_moe", [ngram(3)]),
        full("glm4_moe_lite", [mtp(1), mtp(5), ngram(1), ngram(5)]),
        full(PANGU, [mtp(3)]),
        full("glm4_moe", [suffix(drafts, suffix_decoding_max_spec_factor=4) for drafts in (3, 7)]),
    ],
)
def test_drafts_change_no_output(checkpoint, family, configs):
    expected = Loop(checkpoint(family), {}).generate(make_requests(7))
    for config in configs:
        loop = Loop(checkpoint(family), config)
        assert_same_replies(loop.generate(make_requests(7)), expected)
        stats = loop.scheduler.stats()
        assert 20 < stats.accepted_draft_tokens < stats.draft_tokens - 20
        assert stats.preemptions and stats.prefix_hit_tokens


@pytest.mark.full
def test_nan_among_accepted_drafts_fails_its_request_alone(checkpoint):
    def generate(config):
        loop, poison = Loop(checkpoint("glm4_moe"), config), 9
        loop.model.embedding.weight[poison] = torch.nan
        # At this temperature the noise decides, so the drafts are right.
        doomed = Sampling(40, 1, temperature=1e6, logit_bias={poison: 1e6})
        sound = Sampling(20, 1, temperature=1e6, logit_bias={poison: -1e9})
        requests = loop.generate([Request([1] * 17, doomed), Request([1] * 17, sound)])
        requests += loop.generate([Request([1] * 17, sound)])  # In the blocks that hold the NaNs.
        assert [request.not_finite for request in requests] == [True, False, False]
        assert loop.scheduler.stats().accepted_draft_tokens or not config
        return [request.tokens for request in requests]

    assert generate(mtp(3)) == generate({})


def test_a_head_drafts_with_the_noise_of_the_draw_that_verifies_it(checkpoint):
    loop = Loop(checkpoint("glm4_moe"), mtp(3))
    loop.generate([Request([1, 2], Sampling(30, 0, temperature=1e6))])  # The logits no longer matter.
    stats = loop.scheduler.stats()
    assert stats.accepted_draft_tokens == stats.draft_tokens > 15


def recompute_draft_logits(model, tokens, drafts):
    """From empty caches, each time over all positions: the logits that gave each of the drafts."""

    def from_scratch(attentions, length):
        batch, blocks = make_batch([(length, length)])
        return batch, [attention.new_cache(blocks, 16) for attention in attentions]

    ids = torch.tensor(tokens + drafts, dtype=torch.int32, device=DEVICE)
    hidden = model.forward(model.embedding(ids[: len(tokens) - 1]), *from_scratch(model.attentions, len(tokens) - 1))
    for _ in drafts:
        batch, (own_cache,) = from_scratch([model.draft.attention], len(hidden))
        out, chained = model.draft.forward(ids[1 : len(hidden) + 1], hidden, batch, own_cache)
        hidden = torch.cat([hidden, chained[-1:]])
        yield model.draft.head.logits(out[-1:])[0]


@pytest.mark.parametrize("family", ["glm4_moe_lite", full("glm_moe_dsa"), full(PANGU)])
def test_the_running_head_gives_the_logits_of_a_plain_recomputation(checkpoint, monkeypatch, family):
    """Equal output cannot show a wrong draft cache, after chunks, plain passes, preemption or a prefix hit."""
    loop, plain = Loop(checkpoint(family), mtp(3)), Loop(checkpoint(family), mtp(3)).model
    table, head_logits, run = loop.runner._state.table, loop.model.draft.head.logits, loop.runner.run
    seen, compared = [], []

    def run_and_compare(step):
        seen.clear()
        result = run(step)
        for entry, row in enumerate(np.frombuffer(step.rows, np.int32) if step.speculate and step.id % 3 == 0 else ()):
            length, count = int(table.length[row]), int(table.drafts[row])
            tokens = table.token_ids[row, : length + count].tolist()
            for place, logits in enumerate(recompute_draft_logits(plain, tokens[:length], tokens[length:])):
                torch.testing.assert_close(seen[place][entry], logits, atol=1e-3, rtol=0)
                compared.append(place)
        return result

    monkeypatch.setattr(loop.model.draft.head, "logits", lambda x: seen.append(head_logits(x)) or seen[-1])
    monkeypatch.setattr(loop.runner, "run", run_and_compare)
    loop.generate(make_requests(7), pass_seconds=0.02)
    stats = loop.scheduler.stats()
    assert compared.count(2) > 15 and stats.accepted_draft_tokens and stats.preemptions and stats.prefix_hit_tokens


each_kind_of_draft = pytest.mark.parametrize(
    ("family", "config"),
    [
        ("glm4_moe_lite", mtp(1)),
        ("glm_moe_dsa", mtp(3)),
        ("glm4_moe", ngram(5)),
        (PANGU, mtp(2)),
        ("glm4_moe", suffix(7)),
    ],
    ids=["latent-mtp", "sparse-mtp", "ngram", "pangu-mtp", "suffix"],
)


@pytest.mark.full
@pytest.mark.skipif(ON_GPU, reason="the next test does this on a GPU")
@each_kind_of_draft
def test_interpreted_kernels_speculate_as_the_references_do(own_stream, checkpoint, monkeypatch, family, config):  # noqa: F811
    """Only whole steps show the memory watch which kernels follow each other, and the padding of graphs."""
    monkeypatch.setattr("shardline.worker.speculation.suffix.REPLY_TOKENS", 64)  # The interpreter is slow.
    loops = Loop(checkpoint(family), config, fused_ops()), Loop(checkpoint(family), config)
    capture_graphs(loops[0].runner)
    prompts = [[5, 6] * 10, [5], [6, 5, 5]]
    replies = (
        loop.generate([Request(prompt, Sampling(5, 0, **OPTIONS[i])) for i, prompt in enumerate(prompts)])
        for loop in loops
    )
    assert_same_replies(*replies)
    fused, reference = (loop.scheduler.stats() for loop in loops)
    assert fused.draft_tokens == reference.draft_tokens > 0


@pytest.mark.gpu
@each_kind_of_draft
def test_fused_graphs_speculate_as_the_references_do(own_stream, checkpoint, monkeypatch, family, config):  # noqa: F811
    launcher = make_launcher()
    loops = Loop(checkpoint(family), config, fused_ops(launcher)), Loop(checkpoint(family), config)
    with launcher.compiling(4):
        warm_up(loops[0].runner)
    warm_up(loops[0].runner)
    # Called when a kernel is about to be compiled, which must not happen in a capture or a request.
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **kernel: pytest.fail(kernel["repr"]))
    capture_graphs(loops[0].runner)
    assert_same_replies(*(loop.generate(make_requests(12)) for loop in loops))
    fused, reference = (loop.scheduler.stats() for loop in loops)
    assert fused.draft_tokens == reference.draft_tokens > fused.accepted_draft_tokens
    assert fused.accepted_draft_tokens == reference.accepted_draft_tokens > 0
