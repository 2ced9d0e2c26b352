"""MiniMax-M2 to M2.7: Q and K norms over all heads together, partial RoPE, and a sigmoid router."""

from dataclasses import replace

from shardline.checkpoint.config_fields import Fields
from shardline.models.attention import read_attention
from shardline.models.moe import Moe, read_top_k
from shardline.models.spec import Family, LayerSpec


def _layer(config: Fields, index: int) -> LayerSpec:
    config.require(qk_norm_type="per_layer", scoring_func="sigmoid", shared_intermediate_size=0)
    head_dim = config.get("head_dim", int)
    rotated = {"partial_rotary_factor": config.get("rotary_dim", int, head_dim) / head_dim}
    attention = read_attention(Fields(rotated | config.values, config.where), partial_rope=True)
    if config.get("use_qk_norm", bool, True):
        attention = replace(attention, q_norm="q_norm", k_norm="k_norm", norms_span_heads=True)
    routed = config.get(config.spelling("num_local_experts", "num_experts"), int)
    moe = Moe(
        routed,
        read_top_k(config, routed),
        config.get("intermediate_size", int),
        renormalise=True,
        sigmoid=True,
        biased=config.get("use_routing_bias", bool, True),
        modules=("block_sparse_moe", "mlp"),  # As released, and in transformers 5's fused layout.
        projections=("w1", "w3", "w2"),
    )
    return LayerSpec(attention, moe)


# Their configs count MTP layers, but the releases store none.
_DEFAULTS = {"head_dim": 128, "rope_theta": 5e6}
FAMILIES = [Family("MiniMaxM2ForCausalLM", ("minimax_m2",), _layer, _DEFAULTS, tool_syntax="minimax_m2")]
