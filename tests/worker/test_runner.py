"""The fused kernels, padded to graph shapes, against the references run eagerly: whole steps, in float32."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton

from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from shardline.kernels.ops import Ops
from shardline.model_spec import parse_model_spec
from shardline.sampling import Sampling
from shardline.settings import Settings
from shardline.sharding import plan_shards
from shardline.worker.collectives import Group
from shardline.worker.graphs import Graphed
from shardline.worker.layers import Rank
from shardline.worker.models import build_model
from shardline.worker.rope import build_rope
from shardline.worker.runner import Runner
from shardline.worker.weights import Weights
from tests.kernels.cases import DEVICE, ON_GPU, REFERENCE, fused_ops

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
LIMITS = Limits(num_blocks=12, block_size=16, max_rows=6, max_step_tokens=40)
OPTIONS = [
    {"temperature": 0, "logprobs": 3},
    {"prompt_logprobs": 2} if ON_GPU else {},  # Slow in the interpreter.
    {"top_k": 5, "top_p": 0.8, "logprobs": 0},
    {"repetition_penalty": 1.5, "frequency_penalty": 1.0, "logit_bias": {7: 4.0}},
    {"stop_token_ids": frozenset(range(60)), "min_tokens": 2},
]


def make_runner(ops, limits=LIMITS):
    rank = Rank(SPEC, plan_shards(SPEC, 1)[0], Group(), ops, Weights(DEVICE, torch.float32))
    model = build_model(rank, build_rope(SPEC.rope, SPEC.head_dim, SPEC.max_context, DEVICE))
    rank.weights.fill_randomly(0)
    settings = Settings("", block_size=limits.block_size, max_num_seqs=limits.max_rows)
    runner = Runner(model, rank, settings, SPEC.max_context, limits.max_step_tokens)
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


@pytest.fixture
def own_stream(monkeypatch):
    if ON_GPU:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
    else:  # Steps are padded as for a graph, and then run eagerly.
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
        monkeypatch.setattr(Graphed, "capture", lambda *_: None)
        yield


@pytest.mark.parametrize("graphs", [True, pytest.param(False, marks=pytest.mark.gpu)])
def test_fused_steps_match_reference_steps(own_stream, monkeypatch, graphs):
    runner = make_runner(fused_ops())
    runner.rehearse()
    if graphs:
        runner.capture_graphs()
    # Called when a kernel is about to be compiled, which must not happen in the middle of a request.
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **kernel: pytest.fail(kernel["repr"]))
    if graphs:
        runner.graph_rehearsals[0]()  # Nor while the graphs' memory is measured.
    count = 60 if ON_GPU else 5
    for actual, expected in zip(generate(runner, count), generate(make_runner(REFERENCE), count), strict=True):
        assert (actual.tokens, actual.finish_reason) == (expected.tokens, expected.finish_reason)
        logprobs = (
            [entry.logprob for entry in request.logprobs or request.prompt_logprobs or []]
            for request in (actual, expected)
        )
        np.testing.assert_allclose(*logprobs, atol=1e-4)


def test_a_long_step_runs_the_last_block_on_each_prompts_last_token_alone():
    ops, routed = Ops(), []
    ops.mix_experts = lambda x, *rest: routed.append(len(x)) or REFERENCE.mix_experts(x, *rest)
    long, short = (replace(LIMITS, num_blocks=80, max_step_tokens=tokens) for tokens in (1200, 40))
    actual = generate(make_runner(ops, long), 3, long, shortest=300, options=OPTIONS[:1])
    expected = generate(make_runner(REFERENCE, short), 3, short, shortest=300, options=OPTIONS[:1])
    assert routed[0] == 3
    assert [request.tokens for request in actual] == [request.tokens for request in expected]
    np.testing.assert_allclose(
        *([entry.logprob for request in run for entry in request.logprobs] for run in (actual, expected)), atol=1e-4
    )
