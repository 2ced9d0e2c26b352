"""Mixtral: Mistral with an MoE in every layer."""

from dataclasses import replace

from shardline.checkpoint.config_fields import Fields
from shardline.models.attention import read_attention
from shardline.models.moe import Moe, read_top_k
from shardline.models.spec import Family, LayerSpec


def _layer(config: Fields, index: int) -> LayerSpec:
    attention = replace(read_attention(config), window=config.count("sliding_window", 0) or None)
    routed = config.get(config.spelling("num_experts", "num_local_experts"), int, 8)
    moe = Moe(
        routed,
        read_top_k(config, routed),
        config.get("intermediate_size", int),
        renormalise=True,
        modules=("block_sparse_moe", "mlp"),  # As released, and in transformers 5's fused layout.
        projections=("w1", "w3", "w2"),
    )
    return LayerSpec(attention, moe)


_DEFAULTS = {"num_key_value_heads": 8, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
FAMILIES = [Family("MixtralForCausalLM", ("mixtral",), _layer, _DEFAULTS)]
