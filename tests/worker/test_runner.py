"""The fused kernels, padded to graph shapes, against the references run eagerly: whole steps, in float32."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton

from shardline.config.settings import Settings
from shardline.contracts.sampling import Sampling
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from shardline.kernels.ops import Ops
from shardline.models.defaults import gemv_tokens, largest_graph_tokens
from shardline.models.families import parse_model_spec
from shardline.planning.cards import parse_gpus
from shardline.worker.collectives import Group
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.decoder import Decoder
from shardline.worker.layers.rope import build_rope
from shardline.worker.loading.weights import Weights
from shardline.worker.step.graphs import Graphed, token_buckets
from shardline.worker.step.runner import Runner
from shardline.worker.step.sampler import SampleShape
from shardline.worker.step.warmup import capture_graphs, warm_up, warm_up_graphs
from tests.kernels.cases import DEVICE, ON_GPU, REFERENCE, fused_ops, make_launcher, on_gpu
from tests.serving import full

SPEC = parse_model_spec(
    {
        "model_type": "qwen3_moe",
        "mlp_only_layers": [0],
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "num_hidden_layers": 2,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "vocab_size": 200,
        "max_position_embeddings": 512,
    }
)
SMALL = {"model_type": "qwen3", "num_hidden_layers": 1, "vocab_size": 200, "max_position_embeddings": 512}
SMALL |= {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
LARGE = SMALL | {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LIMITS = Limits(num_blocks=12, block_size=16, max_rows=6, max_step_tokens=40)
OPTIONS = [
    {"temperature": 0, "logprobs": 3},
    {"prompt_logprobs": 2} if ON_GPU else {},  # Slow in the interpreter.
    {"top_k": 5, "top_p": 0.8, "logprobs": 0},
    {"repetition_penalty": 1.5, "frequency_penalty": 1.0, "logit_bias": {7: 4.0}},
    {"stop_token_ids": frozenset(range(60)), "min_tokens": 2},
]


def make_runner(ops, limits=LIMITS):
    weights = Weights(DEVICE, torch.float32)
    build = BuildContext(
        SPEC, SPEC.shards(1)[0], Group(), ops, weights, lambda spec: build_rope(spec, SPEC.max_context, DEVICE)
    )
    model = Decoder(build)
    weights.fill_randomly(0)
    settings = Settings("", block_size=limits.block_size, max_num_seqs=limits.max_rows)
    runner = Runner(model, build, settings, SPEC.max_context, limits.max_step_tokens)
    runner.allocate_cache(limits.num_blocks)
    return runner


def generate(runner, count, limits=LIMITS, shortest=1, options=OPTIONS):
    rng, scheduler = random.Random(0), Scheduler(limits)
    requests = [
        Request(
            rng.choices(range(200), k=shortest + rng.randrange(70)),
            Sampling(rng.randint(3, 9), i, **options[i % len(options)]),
        )
        for i in range(count)
    ]
    for request in requests:
        scheduler.add(request)
    while pending := [runner.run(step) for step in iter(scheduler.plan, None)]:
        for result in pending:
            scheduler.record(result.wait())
    assert all(request.finish_reason for request in requests)
    return requests


def assert_same(requests, expected_requests):
    for actual, expected in zip(requests, expected_requests, strict=True):
        assert (actual.tokens, actual.finish_reason) == (expected.tokens, expected.finish_reason)
        logprobs = (
            [entry.logprob for entry in request.logprobs or request.prompt_logprobs or []]
            for request in (actual, expected)
        )
        np.testing.assert_allclose(*logprobs, atol=1e-4)


@pytest.fixture
def own_stream(monkeypatch):
    if ON_GPU:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
    else:  # Steps are padded as for a graph, and then run eagerly.
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
        monkeypatch.setattr(Graphed, "capture", lambda *_: None)
        yield


@pytest.mark.parametrize(("graphs", "few_tokens"), [full(True, 4), full(True, 1), on_gpu(False, 4), on_gpu(False, 1)])
def test_fused_steps_match_reference_steps(own_stream, monkeypatch, graphs, few_tokens):
    launcher = make_launcher()
    launcher.gemv_tokens = few_tokens
    runner = make_runner(fused_ops(launcher))
    warm_up(runner)
    if graphs:
        capture_graphs(runner)
    # Called when a kernel is about to be compiled, which must not happen in the middle of a request.
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **kernel: pytest.fail(kernel["repr"]))
    if graphs:
        warm_up_graphs(runner)  # Nor while the graphs' memory is measured.
    count = 60 if ON_GPU else 5
    assert_same(generate(runner, count), generate(make_runner(REFERENCE), count))


@pytest.mark.gpu
def test_a_large_batch_is_filtered_without_a_graph(own_stream, monkeypatch):
    rows = 80
    limits = replace(LIMITS, num_blocks=6 * rows, max_rows=rows, max_step_tokens=1536)
    runner, eager = make_runner(fused_ops(), limits), set()
    warm_up(runner)
    capture_graphs(runner)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **kernel: pytest.fail(kernel["repr"]))
    monkeypatch.setattr(runner.sample, "_function", lambda shape: eager.add(shape) or runner._run_sample(shape))
    assert_same(generate(runner, 2 * rows, limits), generate(make_runner(REFERENCE, limits), 2 * rows, limits))
    assert eager == {SampleShape(rows, whole_vocabulary=True)}


def test_a_long_step_finishes_the_last_layer_for_each_prompts_last_token_alone():
    ops, attended = Ops(), []
    ops.paged_attention = lambda q, *rest: attended.append(len(q)) or REFERENCE.paged_attention(q, *rest)
    long, short = (replace(LIMITS, num_blocks=80, max_step_tokens=tokens) for tokens in (1200, 40))
    actual = generate(make_runner(ops, long), 3, long, shortest=300, options=OPTIONS[:1])
    assert attended[0] > 900 and attended[1] == 3
    assert_same(actual, generate(make_runner(REFERENCE, short), 3, short, shortest=300, options=OPTIONS[:1]))


def test_the_last_layer_is_warmed_up_for_all_tokens_too():
    """Prompt logprobs need them, and no other layer here has experts."""
    ops, sizes = Ops(), set()
    ops.fused_moe = lambda *args, **_: sizes.add(len(args[0])) or REFERENCE.fused_moe(*args)
    warm_up(make_runner(ops, replace(LIMITS, max_step_tokens=1200)))
    assert {LIMITS.max_rows, 1024, 1200} <= sizes


def test_a_long_steps_padding_chooses_no_experts():
    ops, live = Ops(), []
    ops.fused_moe = lambda *args, **_: live.append((args[-1] >= 0).tolist()) or REFERENCE.fused_moe(*args)
    limits = replace(LIMITS, num_blocks=80, max_step_tokens=400)
    runner = make_runner(ops, limits)
    runner.token_buckets = [400]
    generate(runner, 1, limits, shortest=300)
    assert live[0] == [True] + [False] * 5


@pytest.mark.parametrize("graphs", [pytest.param(True, marks=pytest.mark.full), on_gpu(False)])
def test_long_fused_steps_match_reference_steps(own_stream, graphs):
    """The second step has a row that decodes, and the rest of a prompt."""
    limits = replace(LIMITS, num_blocks=60, max_step_tokens=270)
    runner = make_runner(fused_ops(), limits)
    if graphs:
        warm_up(runner)
        capture_graphs(runner)
    work = (3, limits, 170, OPTIONS[:1])
    assert_same(generate(runner, *work), generate(make_runner(REFERENCE, limits), *work))


@pytest.mark.parametrize(
    ("model", "ranks", "card", "tokens"),
    [
        (SMALL, 1, "H100", 8192),
        (LARGE, 1, "H100", 1536),
        (LARGE, 2, "H100", 3072),
        (SMALL | EXPERTS, 1, "H100", 1536),
        (SMALL, 1, "L40S", 1536),
    ],
)
def test_a_model_with_less_work_in_a_layer_has_graphs_for_longer_steps(model, ranks, card, tokens):
    buckets = token_buckets(largest_graph_tokens(parse_model_spec(model), ranks, parse_gpus(card)[0]))
    assert buckets[-1] == tokens and buckets == sorted(set(buckets))


@pytest.mark.parametrize(
    ("model", "ranks", "tokens"),
    [(SMALL, 1, 3), (SMALL | EXPERTS, 1, 22), (LARGE, 1, 1), (LARGE, 4, 2), (LARGE | EXPERTS, 1, 2)],
)
def test_a_model_with_more_work_in_a_layer_leaves_the_gemv_kernels_sooner(model, ranks, tokens):
    assert gemv_tokens(parse_model_spec(model), ranks) == tokens
