"""Speed must cost no accuracy: at real widths, the fastest kernels are about as close to float32 as plain torch is.

The cases are slow to start, and any three fit one 80 GB card at once: run them with `-n 3 -rP`.
"""

import copy
import random

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from shardline import Client
from tests.checkpoints import TINY_FAMILIES, TINY_SHAPE
from tests.e2e.reference import generate_together
from tests.fp8_bounds import TOP, rms_error
from tests.serving import launch
from tests.w4_checkpoints import FORMATS, GPT_OSS_MXFP4, quantise, quantise_gpt_oss

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
SHAPE = {"num_hidden_layers": 4, "head_dim": 128, "max_position_embeddings": 4096, "initializer_range": 0.03}
# The widths of Qwen3-8B, Qwen3-30B-A3B, GLM-4.7-Flash and GLM-5. Tuned tiles depend on the counts of experts too.
DENSE = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
DENSE |= {"vocab_size": 151936}
MOE = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "mlp_only_layers": []}
MOE |= {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
LATENT = {"hidden_size": 2048, "intermediate_size": 10240, "num_attention_heads": 20, "num_key_value_heads": 20}
LATENT |= {"q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256}
LATENT |= {"head_dim": 64, "moe_intermediate_size": 1536, "n_routed_experts": 64, "num_experts_per_tok": 4}
LATENT |= {"n_shared_experts": 1, "routed_scaling_factor": 1.8}
SPARSE = LATENT | {"hidden_size": 6144, "intermediate_size": 12288, "q_lora_rank": 2048, "num_attention_heads": 64}
SPARSE |= {"num_key_value_heads": 64, "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048}
SPARSE |= {"first_k_dense_replace": 4}  # One layer of its experts would take 39 GB in float32.
# Those of gpt-oss-20b, Gemma 3 27B and Gemma 4 26B-A4B.
GPT_OSS = {"hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8}
GPT_OSS |= {"head_dim": 64, "num_local_experts": 32}
GEMMA = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 1024}
GEMMA3 = GEMMA | {"hidden_size": 5376, "intermediate_size": 21504, "query_pre_attn_scalar": 168}
GEMMA3 |= {"num_attention_heads": 32, "num_key_value_heads": 16}
GEMMA4 = GEMMA | {"hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16, "num_key_value_heads": 8}
GEMMA4 |= {"head_dim": 256, "num_global_key_value_heads": 2, "attention_k_eq_v": True, "final_logit_softcapping": 30.0}
GEMMA4 |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
GEMMA4 |= {"hidden_size_per_layer_input": 0}
# Those of Qwen3.8-27B and Qwen3.6-35B-A3B. Every fourth layer is attention.
HYBRID = {"hidden_size": 5120, "intermediate_size": 17408, "num_attention_heads": 24, "num_key_value_heads": 4}
HYBRID |= {"head_dim": 256, "linear_num_value_heads": 48}
HYBRID_MOE = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256}
HYBRID_MOE |= {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
ROOM_FOR_STATE = ["--num-gpu-blocks-override", 16000]
FLAGS = ("--skip-tokenizer-init", "--dtype", "bfloat16", "--max-num-batched-tokens", 2048, "--max-num-seqs", 128)
# The pool is fixed. A smaller share would only count what the other cases take meanwhile against this one.
FLAGS += ("--num-gpu-blocks-override", 200, "--gpu-memory-utilization", 1)

LENGTHS = {5: 60, 130: 60, 700: 60, 1500: 60, 3000: 120}  # Tokens in and out. The last is past top-k, and ends alone.
# Choices and tokens out. They are admitted together, so the batch is that large.
CROWDS = {2: 32, 4: 32, 12: 32, 48: 12, 128: 6}


def save_reference(folder, family, shape, w4=None):
    """A random float32 model whose weights are stored exactly. No fused kernel or TF32 takes part in it."""
    config = AutoConfig.for_model(family, **copy.deepcopy(TINY_SHAPE | TINY_FAMILIES.get(family, {}) | SHAPE | shape))
    assert torch.get_float32_matmul_precision() == "highest"
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    tensors = model.state_dict()
    for name, tensor in tensors.items():
        if tensor.ndim == 1 or name.endswith("_bias"):  # At their defaults, norm weights and biases do nothing.
            tensor.add_(0.3 * torch.randn_like(tensor))
        if family == "gemma4_text" and name.endswith("k_norm.weight"):  # Its scores have no other scale.
            tensor.mul_(len(tensor) ** -0.5)
        if name.endswith("A_log"):  # At its default, a state forgets within a token or two.
            tensor.normal_(-3, 1.5)
        tensor.copy_(tensor.bfloat16())
    stored = {name: tensor.bfloat16().cpu() for name, tensor in tensors.items()}
    if w4:
        is_gpt_oss = family == "gpt_oss"
        packed = quantise_gpt_oss(tensors, -2) if is_gpt_oss else quantise(tensors, w4, exponent=-2)
        stored = {name: stored[name] if each is tensors.get(name) else each for name, each in packed.items()}
        config.quantization_config = GPT_OSS_MXFP4 if is_gpt_oss else FORMATS[w4].config
    save_file(stored, folder / "model.safetensors")
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    return model.eval()


def ask(server):
    """Prompts with their replies, for each kind of work."""
    server.wait_ready()
    draw = random.Random(0)
    prompts = [draw.choices(range(1000), k=length) for length in LENGTHS]
    replies = generate_together(server.grpc_address, prompts, list(LENGTHS.values()), TOP)
    crowds = []
    with Client(server.grpc_address) as client:
        for choices, tokens in CROWDS.items():
            prompt = draw.choices(range(1000), k=20)
            reply = client.generate(prompt, n=choices, max_tokens=tokens, seed=0, logprobs=TOP, ignore_eos=True)
            assert len({tuple(choice.token_ids) for choice in reply.choices}) > choices / 2
            crowds.append((prompt, reply.choices))
    return {"few": [(prompt, [reply]) for prompt, reply in zip(prompts, replies, strict=True)], "many": crowds}


def error(model, answered):
    expected, tops = [], []
    for prompt, replies in answered:
        first = int(len(replies) > 1)  # All choices have their first position in common, which would outweigh the rest.
        tokens = torch.tensor([[*prompt, *reply.token_ids[:-1]] for reply in replies], device=DEVICE)
        with torch.no_grad():
            logits = model(tokens, use_cache=False).logits[:, len(prompt) - 1 + first :]
        expected.append(logits.log_softmax(2).flatten(0, 1).cpu())
        tops += [position.top for reply in replies for position in reply.logprobs[first:]]
    reported, ids = torch.tensor([[*top.values()] for top in tops]), torch.tensor([[*top] for top in tops])
    return rms_error(reported, ids, torch.cat(expected))


@pytest.fixture(autouse=True)
def leave_memory_to_other_tests():
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("family", "shape", "flags"),
    [
        ("glm_moe_dsa", SPARSE, []),
        ("glm4_moe_lite", LATENT, []),
        ("qwen3_moe", MOE, ["--quantization", "fp8"]),
        ("qwen3_moe", MOE, []),
        ("qwen3", DENSE, ["--quantization", "fp8"]),
        ("qwen3", DENSE, []),
        ("gemma3_text", GEMMA3, []),
        ("gemma4_text", GEMMA4, []),
        ("qwen3_5_text", HYBRID, ROOM_FOR_STATE),
        ("qwen3_5_moe_text", HYBRID_MOE, [*ROOM_FOR_STATE, "--quantization", "fp8"]),
    ],
    ids=["sparse", "latent", "fp8_moe", "moe", "fp8", "dense", "gemma3", "gemma4", "hybrid", "fp8_hybrid_moe"],
)
def test_the_error_is_at_most_half_again_that_of_plain_torch(tmp_path, capsys, family, shape, flags):
    assert_as_accurate(tmp_path, capsys, save_reference(tmp_path, family, shape), flags)


@pytest.mark.parametrize(
    ("family", "shape", "name", "dtype"),
    [
        pytest.param("qwen3", DENSE, "awq", "float16", id="awq"),
        pytest.param("qwen3", DENSE, "modelopt", "bfloat16", id="nvfp4"),
        pytest.param("qwen3_moe", MOE, "gptq", "float16", id="gptq_moe"),
        pytest.param("qwen3_moe", MOE, "mxfp4", "bfloat16", id="mxfp4_moe"),
        pytest.param("glm4_moe_lite", LATENT, "int4", "bfloat16", id="int4_latent"),
        pytest.param("gpt_oss", GPT_OSS, "mxfp4", "bfloat16", id="gpt_oss"),
    ],
)
def test_so_is_that_of_4_bit_weights(tmp_path, capsys, family, shape, name, dtype):
    assert_as_accurate(tmp_path, capsys, save_reference(tmp_path, family, shape, name), ["--dtype", dtype])


def assert_as_accurate(tmp_path, capsys, model, flags):
    torch.cuda.empty_cache()
    flags = ("--device", DEVICE, *FLAGS, *flags)
    with launch(tmp_path, *flags) as fast_server, launch(tmp_path, *flags, "--kernels", "reference") as plain_server:
        plain_replies, fast_replies = ask(plain_server), ask(fast_server)  # The second has kernels to compile first.
        assert DEVICE == "cpu" or "CUDA graphs" in fast_server.log
    capsys.readouterr()  # The servers' logs would bury the figures.
    errors = {kind: (error(model, fast_replies[kind]), error(model, plain_replies[kind])) for kind in fast_replies}
    for kind, (fast, plain) in errors.items():
        print(f"RMS error of the logprobs, {kind} requests at once: {fast:.4f}, and {plain:.4f} in plain torch")
    assert all(fast <= 1.5 * plain for fast, plain in errors.values())
