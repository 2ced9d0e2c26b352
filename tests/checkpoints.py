"""Checkpoints for tests: a real small model, and random ones that transformers saves."""

import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from shardline import hub

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_VOCAB = 49152

# No size is a round number, so that shards come out uneven.
TINY_SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 1000,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,  # Sharp enough attention that a wrong position shows.
}
TINY_MIXTURES = {
    "qwen3_moe": {
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 10,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 72,
        "norm_topk_prob": True,
    },
    "glm4_moe": {
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "n_routed_experts": 12,
        "n_shared_experts": 2,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 72,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "attention_bias": True,
        "use_qk_norm": True,
    },
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}


@cache
def smollm2_folder() -> Path:
    source = hub.locate(SMOLLM2)
    source.download(weights=True, tokenizer=True)
    return source.folder


def save_random_checkpoint(
    folder: Path,
    family: str,
    *,
    tokenizer: bool = False,
    dtype: torch.dtype = torch.float32,
    max_shard_size: str = "1GB",
    seed: int = 0,
    fused_experts: bool = False,
    **config,
) -> Path:
    """Save a small model of a `model_type`. `config` overrides the tiny shapes; the tokenizer is SmolLM2's."""
    shape = TINY_SHAPE | TINY_MIXTURES.get(family, {}) | ({"vocab_size": SMOLLM2_VOCAB} if tokenizer else {}) | config
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape))
        for tensor in model.state_dict().values():
            if tensor.ndim == 1:  # At their defaults, norm weights and biases do nothing.
                tensor.add_(0.3 * torch.randn_like(tensor))
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size, save_original_format=not fused_experts)
    if tokenizer:
        for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
            shutil.copyfile(smollm2_folder() / name, folder / name)
    return folder


def edit_tensors(folder: Path, edit: Callable[[dict[str, torch.Tensor]], object]) -> None:
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def load_reference(folder: Path):
    """The checkpoint in transformers, in fp32."""
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
