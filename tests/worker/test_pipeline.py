"""Pipeline stages as threads, with the real start-up, ring and scheduler, in float32. They change no reply."""

import math
import socket
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from queue import Empty
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from shardline.config.settings import Settings
from shardline.contracts.sampling import Sampling
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from shardline.errors import ConfigError
from shardline.worker.process.startup import Startup
from shardline.worker.step.warmup import warm_up
from tests.checkpoints import GEMMA4_MOE, edit_tensors, save_random_checkpoint
from tests.draft_models import drafting, save_draft
from tests.serving import full
from tests.worker.test_cache_groups import (
    BLOCK_SIZE,
    CONTEXT,
    EVENTS,
    ROWS,
    Gang,
    ask,
    assert_undisturbed,
    run_mixed_traffic,
    text,
)
from tests.worker.test_speculation import VOCAB, mtp, ngram, suffix

CHECKPOINTS = {
    "dense": ("qwen3", {"num_hidden_layers": 4, "tie_word_embeddings": True}),
    "moe": ("glm4_moe", {"draft": True}),
    # With 2 or 3 stages, a cut parts an indexer from a layer that shares its top-k.
    "sparse": ("glm_moe_dsa", {"draft": True, "num_hidden_layers": 4, "indexer_types": ["full", *["shared"] * 3]}),
    "hybrid": ("qwen3_5_text", {"draft": True}),
    "windowed": ("gemma4_text", GEMMA4_MOE | {"final_logit_softcapping": None}),  # Its last norms precede the cuts.
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def save(name):
        family, options = CHECKPOINTS[name]
        return save_random_checkpoint(tmp_path_factory.mktemp(name), family, vocab_size=VOCAB, **options)

    return save


class Stages(Gang):
    def __init__(self, folder, drafts=None, room=20, step_tokens=48, ops=None, stages=2, **flags):
        self._settings = Settings(
            "", device="cpu", dtype="float32", block_size=BLOCK_SIZE, max_num_seqs=ROWS, max_model_len=CONTEXT,
            max_num_batched_tokens=step_tokens, speculative_config=drafts or {}, pipeline_parallel_size=stages, **flags
        )  # fmt: skip
        self._folder, self._room, self.steps, self.seen = folder, room, [], Counter()
        self._threads = [ThreadPoolExecutor(1) for _ in range(stages)]
        self.runner = SimpleNamespace(run=self._run)
        self._start()

    def _start(self):
        settings, listener = self._settings, socket.create_server(("127.0.0.1", 0))
        rendezvous, stages = f"127.0.0.1:{listener.getsockname()[1]}", len(self._threads)

        def start(rank):
            startup = Startup(settings, self._folder, rank, rank, stages)
            startup.connect(rendezvous, None if rank else listener)
            startup.load(lambda *_: None)
            return startup

        started = [thread.submit(start, rank) for rank, thread in enumerate(self._threads)]
        self.ranks = [each.result() for each in started]
        (groups,) = {rank.runner.pool.layout.groups for rank in self.ranks}
        blocks = max(groups.blocks_for(CONTEXT, BLOCK_SIZE), self._room * groups.blocks_for(48, BLOCK_SIZE))
        for rank in self.ranks:
            rank.finish(blocks)
            for pages in (rank.runner.pool.memory, *(pages for each in rank.runner.pool.caches for pages in each[:2])):
                if isinstance(pages, torch.Tensor) and pages.numel():
                    pages.view(torch.uint8).fill_(255)
        for runner in (rank.runner for rank in self.ranks[::2]):  # Every other stage pads its steps, as in graphs.
            runner.row_buckets, runner.token_buckets = [runner.max_entries], [runner.max_step_tokens]
            runner.speculating_buckets = [runner.max_speculating]
        sizes = (blocks, BLOCK_SIZE, ROWS, settings.max_num_batched_tokens)
        limits = Limits(*sizes, speculation=settings.speculation, groups=groups, stages=stages)
        self.scheduler, self._pending = Scheduler(limits), deque()

    def _run(self, step):
        runners = (rank.stage or rank.runner for rank in self.ranks)
        runs = [thread.submit(runner.run, step) for thread, runner in zip(self._threads, runners, strict=True)]
        return SimpleNamespace(wait=lambda: [run.result(120) for run in runs][-1].wait())


@pytest.mark.parametrize(
    ("name", "stages", "drafts", "seeds"),
    [
        full("hybrid", 3, mtp(2), [0]),
        full("hybrid", 2, ngram(3), range(1, 4)),
        full("dense", 2, suffix(7), range(2)),
        full("hybrid", 4, mtp(4), range(4, 7)),
        *(full("dense", stages, drafts, range(2)) for stages, drafts in ((2, None), (3, ngram(3)))),
        *(full(name, stages, mtp(stages), range(2)) for name in ("moe", "sparse") for stages in (2, 3)),
        *(full("windowed", stages, ngram(3), range(2)) for stages in (2, 3)),
    ],
    ids=str,
)
def test_nor_do_hits_drafts_preemption_aborts_and_a_lost_gang(checkpoint, name, stages, drafts, seeds):
    traffic = partial(run_mixed_traffic, checkpoint(name), drafts, count=12, make_gang=partial(Stages, stages=stages))
    assert set(sum(map(traffic, seeds), Counter())) == EVENTS - (set() if drafts else {"accepted", "rejected"})


def test_recurrent_states_follow_the_drafts_that_the_last_stage_accepts(checkpoint):
    gang = Stages(checkpoint("hybrid"), mtp(2), stages=3)
    assert_undisturbed(
        checkpoint("hybrid"), *gang.generate(*(ask(text(6, seed), 10, seed) for seed in range(ROWS + 1)))
    )
    assert 0 < gang.scheduler.stats().accepted_draft_tokens < gang.scheduler.stats().draft_tokens


@pytest.mark.parametrize("name", ["sparse", full("windowed"), full("dense"), full("moe"), full("hybrid")])
def test_a_long_prompts_chunks_do_not_wait_for_each_other(checkpoint, name):
    gang, sampling = Stages(checkpoint(name), step_tokens=19, stages=3), Sampling(3, 0, prompt_logprobs=1, logprobs=1)
    gang.scheduler.add(request := Request(text(100), sampling))
    gang.advance()
    assert [step.awaited_step_id for step, _ in gang._pending] == [0] * 3
    gang.generate()
    assert_undisturbed(checkpoint(name), request)
    (alone,) = Gang(checkpoint(name)).generate(Request(text(100), sampling))
    scores = ([each.logprob for each in reply.prompt_logprobs] for reply in (request, alone))
    np.testing.assert_allclose(*scores, atol=1e-4)


@pytest.mark.parametrize("method", ["dflash", full("eagle3")])
def test_a_draft_model_gets_the_features_of_earlier_stages(checkpoint, tmp_path, method):
    """Equal replies could not show wrong features, but its cache is made of them."""
    config = drafting(save_draft(tmp_path, checkpoint("dense"), method, taps=[1, 2, 3]), 2, method)
    gangs = [Stages(checkpoint("dense"), config, stages=stages) for stages in (1, 3)]
    for gang in gangs:
        gang.generate(ask(text(70), 1))
    one, three = (gang.ranks[-1].runner.pool.caches[-1].keys for gang in gangs)
    assert one.isfinite().any()
    torch.testing.assert_close(three, one, equal_nan=True, atol=1e-4, rtol=0)
    assert_undisturbed(checkpoint("dense"), *gangs[1].generate(ask(text(9), 10), ask(text(5, 1), 10)))
    assert gangs[1].scheduler.stats().draft_tokens


@pytest.mark.full
@pytest.mark.parametrize("name", ["moe", "sparse"])
def test_each_stage_offloads_its_own_experts(tmp_path, name):
    family, options = CHECKPOINTS[name]
    options = options | {"num_hidden_layers": 6, "indexer_types": ["full", "shared"] * 3}
    folder = save_random_checkpoint(tmp_path, family, vocab_size=VOCAB, **options)
    gang = Stages(folder, mtp(2), cpu_offload_gb=1)
    assert_undisturbed(folder, *gang.generate(*(ask(text(30, seed), 20) for seed in range(3))))
    assert all(rank.expert_pools.fetched_bytes for rank in gang.ranks)


@pytest.mark.full
def test_a_gang_goes_on_under_a_new_coordinator(checkpoint):
    """Its step ids count from 1 again, while feedback for the old one's rows is still on its way."""
    gang = Stages(checkpoint("dense"), stages=3)
    for seed in range(ROWS):
        gang.scheduler.add(ask(text(5, seed), 30))
    for _ in range(6):
        gang.advance()
    requests = gang.scheduler.take_all()
    gang.scheduler, gang._pending = Scheduler(gang.scheduler._limits), deque()
    assert_undisturbed(checkpoint("dense"), *gang.generate(*requests[::-1]))


def test_the_warm_up_sends_nothing_and_an_idle_stage_takes_its_feedback(checkpoint):
    gang, waits = Stages(checkpoint("hybrid"), mtp(1), step_tokens=8), []
    for rank in gang.ranks:  # One after the other, so a receive would never end.
        warm_up(rank.runner)
    (first,) = gang.generate(ask(text(5), 4))

    def receive(timeout):
        waits.append(timeout)
        if timeout:
            raise Empty

    gang.ranks[0].stage.draining(receive)(None)
    gang.ranks[1].stage._ring.finish_sends(math.inf)
    assert waits[0] and waits[-1] is None
    assert_undisturbed(checkpoint("hybrid"), first, *gang.generate(ask(text(5, 1), 4)))


def test_each_stage_loads_and_accounts_for_its_own_tensors(checkpoint, tmp_path):
    held = [rank.runner.pool.block_bytes for rank in Stages(checkpoint("moe"), mtp(1), stages=3).ranks]
    assert held == [held[0], held[0], 2 * held[0]]
    folder = save_random_checkpoint(tmp_path, "llama")
    edit_tensors(folder, lambda tensors: tensors.update({"model.layers.1.odd": tensors["model.norm.weight"].clone()}))
    with pytest.raises(ConfigError, match=r"unexpected tensor model\.layers\.1\.odd"):
        Stages(folder)
