"""Speed must cost no accuracy: at real widths, the fastest kernels are about as close to float32 as plain torch is."""

import random

import pytest
import torch

from tests.checkpoints import load_reference, save_random_checkpoint
from tests.e2e.reference import generate_together, reference_logprobs
from tests.fp8_bounds import TOP, rms_error
from tests.serving import serve

pytestmark = pytest.mark.gpu

SHAPE = {"num_hidden_layers": 4, "head_dim": 128, "max_position_embeddings": 4096, "initializer_range": 0.03}
DENSE = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
MIXTURE = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "mlp_only_layers": []}
MIXTURE |= {"moe_intermediate_size": 768, "num_experts": 8, "num_experts_per_tok": 4}
LATENT = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 20, "num_key_value_heads": 20}
LATENT |= {"q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256}
LATENT |= {"head_dim": 64, "first_k_dense_replace": 4}
SPARSE = LATENT | {"num_attention_heads": 64, "num_key_value_heads": 64, "index_head_dim": 128, "index_topk": 2048}
FLAGS = ("--skip-tokenizer-init", "--device", "cuda", "--dtype", "bfloat16", "--max-num-batched-tokens", 2048)
FLAGS += ("--gpu-memory-utilization", 0.5, "--num-gpu-blocks-override", 200, "--max-num-seqs", 8)


def served_error(folder, model, *flags):
    draw = random.Random(0)
    prompts = [draw.choices(range(1000), k=length) for length in (5, 130, 700, 1500, 3000)]
    with serve(folder, *FLAGS, *flags) as server:
        replies = generate_together(server.grpc_address, prompts, [60, 60, 60, 60, 120], TOP)
    pairs = zip(prompts, replies, strict=True)
    expected = torch.cat([reference_logprobs(model, prompt, reply.token_ids) for prompt, reply in pairs])
    tops = [position.top for reply in replies for position in reply.logprobs]
    return rms_error(torch.tensor([[*top.values()] for top in tops]), torch.tensor([[*top] for top in tops]), expected)


@pytest.mark.parametrize(
    ("family", "shape", "flags"),
    [
        ("qwen3", DENSE, []),
        ("qwen3_moe", MIXTURE, []),
        ("qwen3", DENSE, ["--quantization", "fp8"]),
        ("glm4_moe_lite", LATENT, []),
        ("glm_moe_dsa", SPARSE, []),
    ],
    ids=["dense", "mixture", "fp8", "latent", "sparse"],
)
def test_the_error_is_at_most_half_again_that_of_plain_torch(tmp_path, family, shape, flags):
    folder = save_random_checkpoint(tmp_path, family, dtype=torch.bfloat16, **SHAPE | shape)
    model = load_reference(folder)
    fast, plain = (served_error(folder, model, *flags, "--kernels", kernels) for kernels in ("auto", "reference"))
    print(f"RMS error of the logprobs: {fast:.4f}, and {plain:.4f} in plain torch")
    assert fast <= 1.5 * plain
