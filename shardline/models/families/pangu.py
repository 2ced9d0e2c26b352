"""openPangu Pro MoE v2: learned sinks, keys wider than values, and a norm after each sublayer as well as before it."""

from dataclasses import replace

from shardline.checkpoint.config_fields import Fields
from shardline.models.attention import Attention, Sinks, read_heads
from shardline.models.mlp import Mlp
from shardline.models.moe import Moe, moe_or_mlp, read_shared_moe
from shardline.models.rope import read_rope, rope_settings
from shardline.models.spec import Family, LayerSpec, Mtp, Norms

_SANDWICH = Norms(pre_ffn="pre_mlp_layernorm", post_mixer="post_attention_layernorm", post_ffn="post_mlp_layernorm")


def _attention(config: Fields) -> Attention:
    settings = rope_settings(config)
    settings.values.pop("rope_type", None)  # Its makers' code ignores any scaling.
    settings.values.pop("partial_rotary_factor", None)  # `qk_rope_dim` says the same.
    rope = read_rope(config, settings, config.get("qk_rope_dim", int), interleaved=True)
    count, has_values = config.count("param_sink_number", 0), config.get("param_sink_with_value", bool, False)
    return Attention(
        *read_heads(config),
        head_dim=config.get("qk_nope_dim", int) + rope.dim,
        value_dim=config.get("v_channels", int),
        rope=rope,
        k_norm="k_layernorm",
        fused_qkv="qkv_proj",
        sinks=Sinks(count, "param_sink_key", "param_sink_value" if has_values else None) if count else None,
    )


def _ffn(config: Fields, index: int) -> Mlp | Moe:
    moe = replace(read_shared_moe(config), sigmoid=True, biased=config.get("router_enable_expert_bias", bool, False))
    if "mlp_only_layers" not in config.values or "first_k_dense_replace" in config.values:
        return moe_or_mlp(config, index, moe)
    dense = index < config.layers and index in config.counts("mlp_only_layers")
    return Mlp(config.get("intermediate_size", int)) if dense else moe


def _layer(config: Fields, index: int) -> LayerSpec:
    config.refuse_biases()
    norms = _SANDWICH if config.get("sandwich_norm", bool, False) else Norms()
    return LayerSpec(_attention(config), _ffn(config, index), norms)


# The first model type is our own name: its checkpoints share the second with an older, different model.
_MODEL_TYPES = ("pangu_pro_moe_v2", "PanguProMoE")
FAMILIES = [Family("PanguProMoEV2ForCausalLM", _MODEL_TYPES, _layer, {"rms_norm_eps": 1e-5}, mtp=Mtp())]
