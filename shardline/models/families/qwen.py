"""Qwen2 (QKV biases), Qwen3 (Q and K norms) and Qwen3-MoE."""

from dataclasses import replace

from shardline.checkpoint.config_fields import Fields
from shardline.models.attention import Attention, read_attention, read_window
from shardline.models.mlp import Mlp
from shardline.models.moe import Moe, read_top_k
from shardline.models.spec import Family, LayerSpec


def _attention(config: Fields, index: int) -> Attention:
    slides = config.get("use_sliding_window", bool, False) and "sliding_window" in config.values
    window = read_window(config, index, index >= config.count("max_window_layers", 28)) if slides else None
    return replace(read_attention(config), window=window)


def _qwen2(config: Fields, index: int) -> LayerSpec:
    return LayerSpec(replace(_attention(config, index), qkv_bias=True), Mlp(config.get("intermediate_size", int)))


def qwen3_layer(config: Fields, index: int) -> LayerSpec:
    bias = config.get("attention_bias", bool, False)
    attention = replace(_attention(config, index), qkv_bias=bias, output_bias=bias, q_norm="q_norm", k_norm="k_norm")
    return LayerSpec(attention, Mlp(config.get("intermediate_size", int)))


def qwen3_moe_layer(config: Fields, index: int) -> LayerSpec:
    dense = qwen3_layer(config, index)
    if index in config.counts("mlp_only_layers") or (index + 1) % config.get("decoder_sparse_step", int, 1):
        return dense
    routed = config.get(config.spelling("num_experts", "num_local_experts"), int)
    width, renormalise = config.get("moe_intermediate_size", int), config.get("norm_topk_prob", bool, False)
    return dense._replace(ffn=Moe(routed, read_top_k(config, routed), width, renormalise))


_WINDOW, _WINDOW_KEYS = {"sliding_window": 4096}, ("use_sliding_window", "layer_types")
FAMILIES = [
    Family("Qwen2ForCausalLM", ("qwen2",), _qwen2, _WINDOW, special_keys=_WINDOW_KEYS, tool_syntax="hermes"),
    Family(
        "Qwen3ForCausalLM",
        ("qwen3",),
        qwen3_layer,
        _WINDOW | {"head_dim": 128},
        special_keys=_WINDOW_KEYS,
        tool_syntax="hermes",
    ),
    Family("Qwen3MoeForCausalLM", ("qwen3_moe",), qwen3_moe_layer, tool_syntax="hermes"),
]
