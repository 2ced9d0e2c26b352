"""Small random checkpoints of each family match transformers, however they are sharded."""

import random
from itertools import product

import pytest
import torch

from tests.checkpoints import (
    GEMMA4_MOE,
    LLAMA3_ROPE,
    PANGU,
    TINY_LATENTS,
    TINY_MOES,
    TINY_WINDOWED,
    YARN_ROPE,
    load_reference,
    save_random_checkpoint,
)
from tests.e2e.reference import assert_greedy, assert_serves_like_transformers, generate_together
from tests.e2e.test_on_gpu import ON_GPU
from tests.fp8_checkpoints import BLOCKS, FORMATS, WHILE_LOADING, save_fp8_checkpoint
from tests.serving import serve

# All have 2 KV heads unless they say otherwise, so 3 and 4 workers replicate them.
CHECKPOINTS = {
    "qwen2": ("qwen2", {"max_shard_size": "300KB"}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True, "head_dim": 128}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN_ROPE, "dtype": torch.bfloat16}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "fewer-heads-than-ranks": ("llama", {"num_attention_heads": 2, "num_key_value_heads": 1}),
}
BY_DEFAULT = {("qwen2", 3), ("qwen3", 2), ("qwen3-yarn", 1), ("llama3", 2), ("fewer-heads-than-ranks", 3)}
WINDOWED = {family: (family, {}) for family in TINY_WINDOWED} | {"gemma4_moe": ("gemma4_text", GEMMA4_MOE)}
EXPERT_FLAGS = {
    "sliced": [],
    "linear": ["--enable-expert-parallel"],
    "round_robin": ["--enable-expert-parallel", "--expert-placement-strategy", "round_robin"],
}


def matrix(by_default: set[tuple], *axes) -> list:
    return [pytest.param(*case, marks=[] if case in by_default else pytest.mark.full) for case in product(*axes)]


@pytest.mark.parametrize(("name", "workers"), matrix(BY_DEFAULT, CHECKPOINTS, (1, 2, 3, 4)))
def test_greedy_replies_match_transformers(tmp_path, name, workers):
    family, options = CHECKPOINTS[name]
    assert_serves_like_transformers(save_random_checkpoint(tmp_path, family, **options), "-tp", workers)


@pytest.mark.parametrize(
    ("family", "workers", "experts"),
    matrix({("glm4_moe", 3, "round_robin")}, TINY_MOES, (1, 2, 3, 4), EXPERT_FLAGS),
)
def test_moe_models_match_transformers(tmp_path, family, workers, experts):
    assert_serves_like_transformers(save_random_checkpoint(tmp_path, family), "-tp", workers, *EXPERT_FLAGS[experts])


@pytest.mark.parametrize(
    ("family", "workers", "experts"),
    [
        ("glm_moe_dsa", 2, "linear"),
        *matrix(set(), [*TINY_LATENTS, PANGU], [1], ["sliced"]),
        *matrix(set(), ["deepseek_v3"], [2], ["sliced"]),
        *matrix(set(), ["deepseek_v32"], [4], ["round_robin"]),
        *matrix(set(), [PANGU], [3, 8], ["linear"]),
    ],
)
@pytest.mark.full
def test_latent_caches_and_sinks_survive_chunks_preemption_and_prefix_hits(tmp_path, family, workers, experts):
    folder, rng = save_random_checkpoint(tmp_path, family), random.Random(0)
    prompts = [rng.choices(range(1000), k=length) for length in (1, 15, 16, 30, 45, 70)]
    small = (
        "--block-size",
        16,
        "--num-gpu-blocks-override",
        14,
        "--max-model-len",
        128,
        "--max-num-batched-tokens",
        32,
    )
    flags = ("--skip-tokenizer-init", "--dtype", "float32", "-tp", workers, *EXPERT_FLAGS[experts], *small)
    with serve(folder, *flags) as server:
        replies = generate_together(server.grpc_address, prompts, [40] * len(prompts))
        assert server.metric("preemptions_total") > 0
        for ending in ([], [7, 8, 9]):
            prompts.append(prompts[5] + ending)
            replies += generate_together(server.grpc_address, prompts[-1:], [5])
    assert replies[-1].usage.cached_tokens == 64
    model = load_reference(folder)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_greedy(model, prompt, reply)


@pytest.mark.parametrize(
    ("name", "workers", "experts"),
    [
        *matrix({("gemma4_moe", 2, "sliced")}, WINDOWED, (1, 2, 3, 4), ["sliced"]),
        *matrix(set(), ["gpt_oss", "gemma4_moe"], (2, 3), ["round_robin"]),
    ],
)
def test_windowed_models_match_transformers(tmp_path, name, workers, experts):
    family, options = WINDOWED[name]
    folder = save_random_checkpoint(tmp_path, family, **options)
    assert_serves_like_transformers(folder, "-tp", workers, "--max-num-batched-tokens", 29, *EXPERT_FLAGS[experts])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["deepseek_v2", "glm_moe_dsa", PANGU])
def test_latent_attention_and_sinks_match_on_a_gpu(tmp_path, family):
    assert_serves_like_transformers(save_random_checkpoint(tmp_path, family), *ON_GPU)


@pytest.mark.full
def test_72_experts_on_5_workers(tmp_path):
    folder = save_random_checkpoint(tmp_path, "qwen3_moe", num_experts=72, num_experts_per_tok=8)
    assert_serves_like_transformers(folder, "-tp", 5, *EXPERT_FLAGS["linear"])


@pytest.mark.parametrize(
    ("name", "family", "workers"),
    matrix({(BLOCKS, "glm4_moe", 2)}, [*FORMATS, WHILE_LOADING], ("qwen3", "glm4_moe"), (1, 2)),
)
def test_fp8_checkpoints_match_their_dequantised_weights(tmp_path, name, family, workers):
    saved = save_fp8_checkpoint(tmp_path, name, family)
    assert_serves_like_transformers(saved.folder, "-tp", workers, *saved.flags, reference=saved.dequantised)
