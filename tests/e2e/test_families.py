"""Small random checkpoints of each family match transformers, however they are sharded."""

import random

import pytest
import torch

from tests.checkpoints import LLAMA3_ROPE, TINY_SHAPE, YARN_ROPE, load_reference, save_random_checkpoint
from tests.e2e.reference import assert_greedy, generate_together
from tests.serving import serve

# All have 2 KV heads unless they say otherwise, so 3 and 4 workers replicate them.
CHECKPOINTS = {
    "qwen2": ("qwen2", {"max_shard_size": "300KB"}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True, "head_dim": 128}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN_ROPE, "dtype": torch.bfloat16}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "fewer-heads-than-ranks": ("llama", {"num_attention_heads": 2, "num_key_value_heads": 1}),
}
BY_DEFAULT = {
    *((name, workers) for name in ("qwen2", "qwen3") for workers in (1, 2, 3, 4)),
    ("qwen3-yarn", 1),
    ("llama3", 2),
    ("fewer-heads-than-ranks", 3),
}


@pytest.mark.parametrize(
    ("name", "workers"),
    [
        pytest.param(name, workers, marks=[] if (name, workers) in BY_DEFAULT else pytest.mark.full)
        for name in CHECKPOINTS
        for workers in (1, 2, 3, 4)
    ],
)
def test_greedy_replies_match_transformers(tmp_path, name, workers):
    family, options = CHECKPOINTS[name]
    folder = save_random_checkpoint(tmp_path, family, **options)
    rng = random.Random(0)
    prompts = [rng.choices(range(TINY_SHAPE["vocab_size"]), k=length) for length in (1, 15, 16, 70, 300)]
    prompts.append(prompts[3][:40])
    flags = ["--dtype", "float32", "--skip-tokenizer-init", "--max-num-batched-tokens", 128]
    with serve(folder, "-tp", workers, *flags) as server:
        replies = generate_together(server.grpc_address, prompts, [20, 3, 18, 1, 12, 9])
    model = load_reference(folder)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_greedy(model, prompt, reply)
