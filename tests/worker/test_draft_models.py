"""DFlash and EAGLE-3 under the real scheduler and runners, in float32."""

import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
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
from shardline.errors import ConfigError
from shardline.models.draft import with_draft
from shardline.models.families import load_model_spec
from shardline.worker.assembly import assemble
from shardline.worker.collectives import Group
from shardline.worker.device import describe_device
from shardline.worker.step.runner import Runner
from shardline.worker.step.warmup import capture_graphs, warm_up
from tests.checkpoints import edit_tensors, save_random_checkpoint
from tests.draft_models import MASK, THETA, PlainDraft, drafting, save_draft
from tests.fp8_checkpoints import BLOCKS, save_fp8_checkpoint
from tests.kernels.cases import DEVICE, ON_GPU, REFERENCE, fused_ops, make_launcher
from tests.serving import full
from tests.worker.test_runner import own_stream  # noqa: F401
from tests.worker.test_speculation import CONTEXT, OPTIONS, VOCAB, assert_same_replies, make_requests

BLOCK_SIZE, ROWS, STEP_TOKENS = 16, 4, 32
on_cpu = pytest.mark.skipif(ON_GPU, reason="its ranks are threads, or its kernels interpreted")


class ThreadGroup(Group):
    def __init__(self, rank, parts, barrier):
        super().__init__(rank, len(parts))
        self._parts, self._barrier = parts, barrier

    def all_reduce(self, x, residual, norm):
        return sum(self._all(x)), residual, norm

    def gather_columns(self, x, widths):
        return torch.cat(self._all(x), 1)

    def _all(self, x):
        self._parts[self.rank] = x
        self._barrier.wait(60)
        parts = list(self._parts)
        self._barrier.wait(60)
        return parts


class Gang:
    """Its pool starts as NaNs, and is so small that requests are preempted."""

    def __init__(self, folder, config=None, ranks=1, ops=REFERENCE, **flags):
        self._settings = settings = Settings(
            "", dtype="float32", block_size=BLOCK_SIZE, max_num_seqs=ROWS, tensor_parallel_size=ranks,
            speculative_config=config or {}, **flags,
        )  # fmt: skip
        spec, shared = with_draft(load_model_spec(folder, {}), settings), ([None] * ranks, threading.Barrier(ranks))
        self.ranks, self._threads = [], ThreadPoolExecutor(ranks)
        for rank in range(ranks):
            group = ThreadGroup(rank, *shared) if ranks > 1 else Group()
            place = (describe_device(DEVICE), DEVICE, Inventory(folder, spec.quantization))
            self.ranks.append(assemble(settings, spec, rank, group, ops, *place))
            self.ranks[-1][1].weights.load(lambda *_: None)
        if ON_GPU:
            torch.cuda.synchronize()
        self.start()

    def start(self):
        self.runners = [Runner(*rank, self._settings, CONTEXT, STEP_TOKENS) for rank in self.ranks]
        groups = self.runners[0].pool.layout.groups
        blocks = 2 * groups.blocks_for(CONTEXT, BLOCK_SIZE)
        for runner in self.runners:
            runner.allocate_cache(blocks)
            for pages in (runner.pool.memory, *(pages for each in runner.pool.caches for pages in each[:2])):
                if isinstance(pages, torch.Tensor) and pages.numel():
                    pages.view(torch.uint8).fill_(255)
        limits = Limits(blocks, BLOCK_SIZE, ROWS, STEP_TOKENS, speculation=self._settings.speculation, groups=groups)
        self.scheduler = Scheduler(limits)

    def run(self, step):
        if len(self.runners) == 1:
            return self.runners[0].run(step)
        first, *_ = self._threads.map(lambda runner: runner.run(step), self.runners)
        return first

    def generate(self, requests, pass_seconds=0.002, results=10_000):
        """Every pass is said to take the same time, so that drafting never backs off. Quick ones repeat."""
        pending = deque()
        for request in requests:
            self.scheduler.add(request)
        for _ in range(results):
            pending += ((self.run(step), step.repeat) for step in iter(self.scheduler.plan, None))
            if not pending:
                break
            result, repeat = pending[0][0].wait(), pending.popleft()[1]
            result.busy_seconds = pass_seconds * repeat
            self.scheduler.record(result)
            self.scheduler.check()
        return requests


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def save(family):
        options = {"gemma4_text": {"final_logit_softcapping": None}, "qwen3": {"num_hidden_layers": 3}}.get(family, {})
        return save_random_checkpoint(tmp_path_factory.mktemp(family), family, vocab_size=VOCAB, **options)

    return save


def assert_logits_match(gang, plain, requests):
    """Equal output cannot show a wrong draft cache, after chunks, plain passes, preemption or a prefix hit."""
    seen, compared, run = [[] for _ in gang.ranks], [], gang.run
    for (model, _), own in zip(gang.ranks, seen, strict=True):
        head = model.draft_model.head
        head.logits = lambda x, own=own, logits=head.logits: own.append(logits(x)) or own[-1]

    def run_and_compare(step):
        for own in seen:
            own.clear()
        result, table = run(step), gang.runners[0]._state.table
        if step.speculate and (step.id % 3 == 0 or gang.runners[0].width > 8):  # Wide passes are few.
            rows, calls = np.frombuffer(step.rows, np.int32), [torch.cat(each, 1) for each in zip(*seen, strict=True)]
            is_block = len(calls[0]) > len(rows)
            logits = calls[0].unflatten(0, (len(rows), -1))[:, 1:] if is_block else torch.stack(calls, 1)
            for row, actual in zip(rows, logits.cpu(), strict=True):
                length, count = int(table.length[row]), int(table.drafts[row])
                tokens = table.token_ids[row, : length + count].tolist()
                if not table.frozen[row]:
                    assert count == min(len(actual), int(table.max_length[row]) - 1 - length)
                if count:
                    expected = plain.logits(tokens[:length], tokens[length:])
                    torch.testing.assert_close(actual[:count], expected, atol=1e-3, rtol=0)
                    compared.append(count)
        return result

    gang.run = run_and_compare
    gang.generate(requests, pass_seconds=0.02)
    assert len(compared) > 10
    return requests


@on_cpu
@pytest.mark.parametrize(
    ("family", "method", "drafts", "ranks", "options"),
    [
        ("qwen3", "dflash", 7, 1, {}),
        ("qwen3", "eagle3", 3, 1, {"vocab": 24}),
        full("qwen3", "dflash", 15, 3, {"bias": True, "taps": [1, 2, 3]}),
        full("qwen3", "dflash", 1, 2, {"speculators": True, "vocab": 24, "window": 9}),
        full("qwen3", "eagle3", 2, 3, {"speculators": True, "vocab": 24, "norm_before_fc": True}),
        full("qwen3", "eagle3", 2, 7, {"fc_norm": True, "norm_output": True, "taps": [0, 3, 1]}),
        full("qwen3_5_text", "dflash", 15, 1, {"window": 9}),
        full("qwen3_5_text", "eagle3", 3, 2, {"vocab": 24}),
        full("gemma4_text", "dflash", 5, 1, {"window": 20}),
        full("gpt_oss", "eagle3", 3, 1, {"taps": [0, 1]}),
        full("glm4_moe_lite", "dflash", 5, 2, {"window": 9}),
    ],
)
def test_draft_logits_match_a_plain_reference_and_change_no_output(
    checkpoint, tmp_path, family, method, drafts, ranks, options
):
    target = checkpoint(family)
    folder = save_draft(tmp_path, target, method, **options)
    gang = Gang(target, drafting(folder, drafts, method), ranks)
    replies = assert_logits_match(gang, PlainDraft(folder, target), make_requests(7))
    assert_same_replies(replies, plain_replies(target))
    stats = gang.scheduler.stats()
    assert 10 < stats.accepted_draft_tokens < stats.draft_tokens - 10
    assert stats.preemptions and (stats.prefix_hit_tokens or family == "qwen3_5_text")


@cache
def plain_replies(target):
    return Gang(target).generate(make_requests(7))


@torch.no_grad()
def test_the_dflash_reference_matches_the_one_in_transformers(checkpoint, tmp_path):
    from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel  # Older releases lack them.

    plain = PlainDraft(save_draft(tmp_path, checkpoint("qwen3"), "dflash"), checkpoint("qwen3"))
    shape = {key: plain.config[key] for key in MuseGlimmerAssistantConfig.__annotations__ if key in plain.config}
    rope, layer_types = {"rope_type": "default", "rope_theta": THETA}, ["full_attention"] * 2
    config = MuseGlimmerAssistantConfig(**shape, target_layer_ids=[0, 1], layer_types=layer_types, rope_parameters=rope)
    theirs, renamed = MuseGlimmerAssistantModel(config), {"fc": "encoder.fc", "hidden_norm": "encoder.output_norm_enc"}
    stored = ((name.removesuffix(".weight"), tensor) for name, tensor in plain.tensors.items())
    theirs.load_state_dict({f"{renamed.get(name, name)}.weight": tensor for name, tensor in stored})
    tokens = list(range(10, 30))
    outputs = plain.target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    block = plain.target.get_input_embeddings()(torch.tensor([[tokens[-1], MASK, MASK, MASK]]))
    out = theirs(block, torch.cat(outputs[1:3], 2), use_cache=False).last_hidden_state
    torch.testing.assert_close(plain.logits(tokens, [0] * 3), plain.target.lm_head(out[0, 1:]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("method", "options"), [("dflash", {}), ("eagle3", {"vocab": 24})])
def test_drafts_have_the_noise_of_the_draws_that_verify_them(checkpoint, tmp_path, method, options):
    """At this temperature the logits no longer matter, so the drafts are right if their ids were mapped first."""
    folder = save_draft(tmp_path, checkpoint("qwen3"), method, **options)
    known = PlainDraft(folder, checkpoint("qwen3")).logits([1, 2], [0])[0].isfinite().nonzero().int()
    gang = Gang(checkpoint("qwen3"), drafting(folder, 3, method))
    gang.generate([Request([1, 2], Sampling(30, 0, temperature=1e6, allowed_token_ids=known.numpy().tobytes()))])
    stats = gang.scheduler.stats()
    assert stats.accepted_draft_tokens == stats.draft_tokens > 15


@pytest.mark.full
@pytest.mark.parametrize(("family", "method"), [("qwen3_5_text", "dflash"), ("qwen3", "eagle3")])
def test_requests_go_on_drafting_rightly_after_their_worker_is_lost(checkpoint, tmp_path, family, method):
    folder, requests = save_draft(tmp_path, checkpoint(family), method), make_requests(7)
    gang = Gang(checkpoint(family), drafting(folder, 4, method))
    gang.generate(requests, results=9)
    assert gang.scheduler.stats().draft_tokens
    unfinished = gang.scheduler.take_all()
    gang.start()
    assert_logits_match(gang, PlainDraft(folder, checkpoint(family)), unfinished)
    assert_same_replies(requests, plain_replies(checkpoint(family)))


@pytest.mark.full
@on_cpu
@pytest.mark.parametrize("method", ["dflash", "eagle3"])
def test_a_quantised_target_takes_a_draft_model_that_is_not(tmp_path, method):
    saved = save_fp8_checkpoint(tmp_path / "target", BLOCKS, "qwen3", vocab_size=VOCAB)
    folder = save_draft(tmp_path / "draft", saved.dequantised, method, taps=[1, 2])
    gang = Gang(saved.folder, drafting(folder, 3, method), ranks=2)
    assert_logits_match(gang, PlainDraft(folder, saved.dequantised), make_requests(3))


@pytest.mark.full
@pytest.mark.parametrize("method", ["dflash", "eagle3"])
def test_an_fp8_draft_model_and_cache_change_no_output(checkpoint, tmp_path, method):
    config = drafting(save_draft(tmp_path, checkpoint("qwen3"), method), 3, method)
    gangs = [
        Gang(checkpoint("qwen3"), each, kv_cache_dtype="fp8") for each in ({}, config, config | {"quantization": "fp8"})
    ]
    plain, *drafted = ([each.tokens for each in gang.generate(make_requests(3))] for gang in gangs)
    assert drafted == [plain, plain] and gangs[2].scheduler.stats().accepted_draft_tokens
    assert gangs[2].ranks[0][1].weights.bytes < gangs[1].ranks[0][1].weights.bytes


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors["d2t"].add_(VOCAB), "d2t .* does not map to distinct token ids"),
        (lambda tensors: tensors["d2t"].copy_(-torch.arange(24)), "d2t .* does not map to distinct token ids"),
        (lambda tensors: tensors.pop("d2t"), "missing the tensor d2t"),
        (lambda tensors: tensors.update({"markov_w1": torch.ones(1)}), "unexpected tensor markov_w1"),
    ],
)
def test_every_tensor_of_a_draft_model_is_accounted_for(checkpoint, tmp_path, edit, message):
    edit_tensors(save_draft(tmp_path, checkpoint("qwen3"), "eagle3", vocab=24), edit)
    with pytest.raises(ConfigError, match=message):
        Gang(checkpoint("qwen3"), drafting(tmp_path, 3, "eagle3"))


CASES = {
    "dflash": ("qwen3", "dflash", 7, {}),
    "eagle3": ("qwen3", "eagle3", 2, {"vocab": 24}),
    "hybrid-dflash": ("qwen3_5_text", "dflash", 15, {"window": 9}),
}


@pytest.mark.full
@on_cpu
@pytest.mark.parametrize("case", ["dflash", "eagle3"])
@pytest.mark.usefixtures("own_stream")
def test_interpreted_kernels_draft_as_the_references_do(checkpoint, tmp_path, case):
    """Only whole steps show the memory watch which kernels follow each other, and the padding of graphs."""
    family, method, drafts, options = CASES[case]
    config = drafting(save_draft(tmp_path, checkpoint(family), method, **options), min(drafts, 2), method)
    gangs = Gang(checkpoint(family), config, ops=fused_ops()), Gang(checkpoint(family), config)
    capture_graphs(gangs[0].runners[0])
    prompts = [[5, 6] * 5, [6, 5, 5]]
    assert_same_replies(
        *(
            gang.generate([Request(prompt, Sampling(6, 0, **OPTIONS[3 * i])) for i, prompt in enumerate(prompts)], 0.02)
            for gang in gangs
        )
    )
    assert_drafted_alike(*gangs)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("own_stream")
def test_fused_graphs_draft_as_the_references_do(checkpoint, tmp_path, monkeypatch, case):
    launcher = make_launcher()
    family, method, drafts, options = CASES[case]
    config = drafting(save_draft(tmp_path, checkpoint(family), method, **options), drafts, method)
    gangs = Gang(checkpoint(family), config, ops=fused_ops(launcher)), Gang(checkpoint(family), config)
    with launcher.compiling(4):
        warm_up(gangs[0].runners[0])
    warm_up(gangs[0].runners[0])
    # Called when a kernel is about to be compiled, which must not happen in a capture or a request.
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **kernel: pytest.fail(kernel["repr"]))
    capture_graphs(gangs[0].runners[0])
    assert_same_replies(*(gang.generate(make_requests(7)) for gang in gangs))
    assert_drafted_alike(*gangs)


def assert_drafted_alike(*gangs):
    fused, reference = (gang.scheduler.stats() for gang in gangs)
    assert fused.draft_tokens == reference.draft_tokens > fused.accepted_draft_tokens
    assert fused.accepted_draft_tokens == reference.accepted_draft_tokens > 0
