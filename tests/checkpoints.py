"""Checkpoints for tests: a real small model, and random ones that transformers saves."""

import copy
import json
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from shardline.checkpoint import hub
from tests import pangu

PANGU = "pangu_pro_moe_v2"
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
TINY_MOES = {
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

_TINY_LATENT = TINY_MOES["glm4_moe"] | {
    "attention_bias": False,
    "num_key_value_heads": 6,
    "head_dim": 16,  # To transformers, the width that turns.
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 24,
    "v_head_dim": 20,
    "q_lora_rank": 56,
    "kv_lora_rank": 48,
}
# With few heads, ReLU would give many keys a score of exactly 0, and ties are broken differently.
_TINY_SPARSE = _TINY_LATENT | {"index_n_heads": 32, "index_head_dim": 24, "index_topk": 12}
_ONE_GROUP = {"n_group": 1, "topk_group": 1}
_DEEPSEEK_ROPE = {"rope_parameters": YARN_ROPE | {"mscale": 1.0, "mscale_all_dim": 0.707}}
TINY_LATENTS = {
    "deepseek_v2": _TINY_LATENT | _ONE_GROUP | _DEEPSEEK_ROPE | {"q_lora_rank": None, "norm_topk_prob": False},
    "deepseek_v3": _TINY_LATENT | _DEEPSEEK_ROPE,
    "deepseek_v32": _TINY_SPARSE | _DEEPSEEK_ROPE,
    "glm4_moe_lite": _TINY_LATENT | _ONE_GROUP,
    "glm_moe_dsa": _TINY_SPARSE | _ONE_GROUP,
}
TINY_PANGU = TINY_MOES["glm4_moe"] | {
    "attention_bias": False,
    "qk_nope_dim": 32,
    "qk_rope_dim": 16,
    "v_channels": 24,
    "param_sink_number": 20,
    "param_sink_with_value": True,
    "sandwich_norm": True,
    "router_enable_expert_bias": True,
    "norm_topk_prob": True,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
}
_TINY_GDN = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
_TINY_GDN_MOE = _TINY_GDN | {
    "num_experts": 10,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 72,
    "shared_expert_intermediate_size": 72,
}
TINY_HYBRIDS = {
    "qwen3_5_text": _TINY_GDN,
    "qwen3_5_moe_text": _TINY_GDN_MOE,
    "qwen3_next": _TINY_GDN_MOE | {"mlp_only_layers": [2], "shared_expert_intermediate_size": 144},
}
TINY_MINIMAX = {"intermediate_size": 72, "num_local_experts": 10, "num_experts_per_tok": 3, "rotary_dim": 32}
_GEMMA = {"sliding_window": 11, "tie_word_embeddings": True}
_GEMMA |= {"num_hidden_layers": 3, "layer_types": [*["sliding_attention"] * 2, "full_attention"]}
_GEMMA3_ROPE = {"sliding_attention": {"rope_theta": 50.0}, "full_attention": {"rope_type": "linear", "factor": 8.0}}
TINY_WINDOWED = {
    "gpt_oss": {
        "sliding_window": 11,
        "intermediate_size": 72,
        "num_local_experts": 10,
        "num_experts_per_tok": 3,
        "rope_parameters": YARN_ROPE | {"truncate": False},
    },
    "gemma3_text": _GEMMA | {"query_pre_attn_scalar": 40, "rope_parameters": _GEMMA3_ROPE},
    "gemma4_text": {
        **_GEMMA,
        "head_dim": 16,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 3.0,
    },
}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 10, "top_k_experts": 3, "moe_intermediate_size": 72}
TINY_FAMILIES = TINY_MOES | TINY_LATENTS | {PANGU: TINY_PANGU}
DRAFTING_FAMILIES = [family for family in TINY_FAMILIES if family not in ("qwen3_moe", "deepseek_v2")]
DRAFT_FOLDER = "draft"  # Beside a stored head: the same layer, embedding and head as a model of their own.


@cache
def smollm2_folder() -> Path:
    source = hub.locate(SMOLLM2)
    source.download(weights=True, tokenizer=True)
    return source.folder


def tiny_shape(family: str) -> dict:
    return TINY_SHAPE | (TINY_FAMILIES | TINY_HYBRIDS | TINY_WINDOWED | {"minimax_m2": TINY_MINIMAX}).get(family, {})


def randomise(model):
    """At their defaults, norm weights and biases do nothing, and a recurrent state forgets within a token or two."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.normal_(-3, 1.5)
        elif name.endswith("proj_bias"):  # gpt-oss's experts'. The first reach its activation's clamps.
            tensor.normal_(0, 4 if "gate_up" in name else 0.3)
        elif tensor.ndim == 1:
            tensor.add_(0.3 * torch.randn_like(tensor))
    return model


def save_random_checkpoint(
    folder: Path,
    family: str,
    *,
    tokenizer: bool = False,
    dtype: torch.dtype = torch.float32,
    max_shard_size: str = "1GB",
    seed: int = 0,
    fused_experts: bool = False,
    draft: bool = False,
    **config,
) -> Path:
    """Save a small model of a `model_type`. `config` overrides the tiny shapes; the tokenizer is SmolLM2's.

    With `draft`, it also stores a multi-token-prediction head, with an embedding and a head of its own.
    """
    shape = tiny_shape(family) | ({"vocab_size": SMOLLM2_VOCAB} if tokenizer else {}) | config
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        if family == PANGU:
            pangu.save_pangu(folder, shape, dtype)
        else:
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **copy.deepcopy(shape)))
            randomise(model).to(dtype).save_pretrained(
                folder, max_shard_size=max_shard_size, save_original_format=not fused_experts
            )
        if draft:
            (_store_mtp_module if family in TINY_HYBRIDS else _store_draft_head)(folder, family, shape, dtype, seed + 1)
    if tokenizer:
        for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
            shutil.copyfile(smollm2_folder() / name, folder / name)
    return folder


def _store_draft_head(folder: Path, family: str, shape: dict, dtype: torch.dtype, seed: int) -> None:
    alone = {
        "num_hidden_layers": 1,
        "first_k_dense_replace": 0,
        "mlp_layer_types": ["sparse"],
        "indexer_types": ["full"],
    }
    save_random_checkpoint(folder / DRAFT_FOLDER, family, dtype=dtype, seed=seed, **shape | alone)
    hidden, layer = shape["hidden_size"], f"model.layers.{shape['num_hidden_layers']}."
    head = {f"{norm}.weight": 1 + 0.3 * torch.randn(hidden) for norm in ("enorm", "hnorm")}
    head["eh_proj.weight"] = shape["initializer_range"] * torch.randn(hidden, 2 * hidden)
    renamed = {"model.norm.weight": "shared_head.norm.weight", "lm_head.weight": "shared_head.head.weight"}
    for name, tensor in load_file(folder / DRAFT_FOLDER / "model.safetensors").items():
        head[renamed.get(name, name).removeprefix("model.").removeprefix("layers.0.")] = tensor
    edit_tensors(folder, lambda tensors: tensors.update({layer + name: each.to(dtype) for name, each in head.items()}))
    edit_config(folder, num_nextn_predict_layers=1)


def _store_mtp_module(folder: Path, family: str, shape: dict, dtype: torch.dtype, seed: int) -> None:
    """Qwen's layout, with no embedding or head of its own. Its experts are stored singly, whatever the model's are."""
    alone = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    save_random_checkpoint(folder / DRAFT_FOLDER, family, dtype=dtype, seed=seed, **shape | alone)
    hidden, stored = shape["hidden_size"], load_file(folder / DRAFT_FOLDER / "model.safetensors")
    head = {
        name.removeprefix("model."): each for name, each in stored.items() if ".layers." in name or ".norm." in name
    }
    head |= {f"pre_fc_norm_{name}.weight": 0.3 * torch.randn(hidden) for name in ("embedding", "hidden")}
    head["fc.weight"] = shape["initializer_range"] * torch.randn(hidden, 2 * hidden)
    head = {f"mtp.{name.removeprefix('language_model.')}": each.to(dtype) for name, each in head.items()}
    edit_tensors(folder, lambda tensors: tensors.update(head))


def edit_config(folder: Path, **changes) -> None:
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder: Path, edit: Callable[[dict[str, torch.Tensor]], object]) -> None:
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def load_reference(folder: Path):
    """The checkpoint in transformers, in fp32."""
    if pangu.ARCHITECTURE in (config := (folder / "config.json").read_text()):
        return pangu.PlainPangu(folder)
    loader = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    model = loader.from_pretrained(folder, dtype=torch.float32).eval()
    for name, module in model.named_modules():
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")):  # Left at 1e-6, unlike in GLM's makers' code and vLLM.
            module.variance_epsilon = model.config.get_text_config().rms_norm_eps
    return model
