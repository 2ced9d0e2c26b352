"""Gemma 3 and Gemma 4: mostly sliding windows, GeGLU, and a norm after each sublayer as well as before it."""

from dataclasses import dataclass
from typing import Any

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.tensors import Tensors
from shardline.models.attention import Attention, read_heads, read_window
from shardline.models.mlp import Mlp
from shardline.models.moe import Moe, read_top_k
from shardline.models.rope import layer_type_rope_settings, read_rope
from shardline.models.spec import INNER_TEXT_MODEL, OUTER_TEXT_MODEL, Family, LayerSpec, Norms
from shardline.models.sublayer import Scope, StepSize, Values
from shardline.models.towers.gemma4 import read_gemma4_tower
from shardline.models.towers.siglip import read_gemma3_tower

_SANDWICH = Norms(
    pre_ffn="pre_feedforward_layernorm", post_mixer="post_attention_layernorm", post_ffn="post_feedforward_layernorm"
)
_PROPORTIONAL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
_PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}


@dataclass(frozen=True, kw_only=True)
class _MoeBesideMlp(Moe):
    """The MLP, the router and the experts each read the residual stream through a norm of their own."""

    mlp: Mlp

    def tensors(self, scope: Scope) -> Tensors:
        router = scope.within("router")
        scale = router.replicated("scale", scope.hidden, dummy_deviation=0)
        return {
            "router_norm": scale._replace(norm_eps=scope.norm_eps, float32=True, factor=scope.hidden**-0.5),
            "router": router.replicated("proj.weight", self.routed, scope.hidden, dummy_deviation=scope.hidden**-0.5),
            "expert_scales": router.replicated("per_expert_scale", self.routed, dummy_deviation=0),
            "experts_norm": scope.norm("pre_feedforward_layernorm_2"),
            **self.stacks(scope, self.routed_experts(scope)),
            **{f"parallel_{role}": linear for role, linear in self.mlp.tensors(scope).items()},
        }

    def weights_read(self, scope: Scope, tokens: int) -> Values:
        experts = super().weights_read(scope, tokens)
        return experts._replace(quantisable=experts.quantisable + self.mlp.weights_read(scope, tokens).quantisable)

    def scratch_bytes(self, scope: Scope, step: StepSize) -> int:
        """The MLP's input and output and the router's input stay while the experts run."""
        held = 3 * step.tokens * scope.hidden * step.value_bytes
        return held + max(super().scratch_bytes(scope, step), self.mlp.scratch_bytes(scope, step))


def _layer(config: Fields, window: int | None, rope: dict[str, Any], **attention: Any) -> LayerSpec:
    """`rope` has the settings for a config that gives none."""
    config.require(hidden_activation="gelu_pytorch_tanh")
    if "attn_logit_softcapping" in config.values:
        raise config.refuse("attn_logit_softcapping", "soft-capping of attention scores is not supported")
    if config.values.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise config.refuse("use_bidirectional_attention", "only causal models are supported")
    width, bias = config.get("head_dim", int), config.get("attention_bias", bool, False)
    settings = layer_type_rope_settings(config, "sliding_attention" if window else "full_attention", rope)
    attention |= {"window": window, "qkv_bias": bias, "output_bias": bias, "q_norm": "q_norm", "k_norm": "k_norm"}
    mixer = Attention(*read_heads(config), width, width, read_rope(config, settings, width), **attention)
    return LayerSpec(mixer, Mlp(config.get("intermediate_size", int), activation="gelu_tanh"), _SANDWICH)


def _gemma3(config: Fields, index: int) -> LayerSpec:
    window = read_window(config, index, (index + 1) % config.get("sliding_window_pattern", int, 6) > 0)
    theta = config.get("rope_local_base_freq", float, 1e4) if window else config.get("rope_theta", float, 1e6)
    return _layer(config, window, {"rope_theta": theta}, scale=config.get("query_pre_attn_scalar", float) ** -0.5)


def _gemma4(config: Fields, index: int) -> LayerSpec:
    for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if config.count(key, 0):
            raise config.refuse(key, "per-layer embeddings and shared KV, as in E2B and E4B, are not supported")
    # As in transformers, the last layer never has a window.
    window = read_window(config, index, (index + 1) % 6 > 0) if index < config.layers - 1 else None
    k_eq_v = not window and config.get("attention_k_eq_v", bool, False)
    config = Fields(config.values | _own_settings(config, index, window, k_eq_v), config.where)
    rope = {"rope_theta": 1e4} if window else _PROPORTIONAL_ROPE
    layer = _layer(config, window, rope, scale=1.0, v_norm=True, k_eq_v=k_eq_v)._replace(output_scale="layer_scalar")
    if not config.get("enable_moe_block", bool, False):
        return layer
    assert isinstance(layer.ffn, Mlp)
    routed, width = config.get("num_experts", int), config.get("moe_intermediate_size", int)
    top_k = read_top_k(config, routed, "top_k_experts")
    moe = _MoeBesideMlp(routed, top_k, width, renormalise=True, activation="gelu_tanh", mlp=layer.ffn)
    norms = _SANDWICH._replace(post_mlp="post_feedforward_layernorm_1", post_experts="post_feedforward_layernorm_2")
    return layer._replace(ffn=moe, norms=norms)


def _own_settings(config: Fields, index: int, window: int | None, k_eq_v: bool) -> dict[str, Any]:
    """Releases give the full layers' sizes under keys of their own, and transformers saves them layer by layer."""
    if "per_layer_config" in config.values:
        layers = config.section("per_layer_config")
        for key in layers.values:
            if not key.isdecimal() or not layers.section(key).values.keys() <= _PER_LAYER_KEYS:
                raise layers.refuse(key, "it must be a layer's number, and set only head_dim and num_key_value_heads")
        return next((layers.section(key).values for key in layers.values if int(key) == index), {})
    if window:
        return {}
    own = {"head_dim": config.get("global_head_dim", int, 512)}
    if k_eq_v and "num_global_key_value_heads" in config.values:
        own["num_key_value_heads"] = config.get("num_global_key_value_heads", int)
    return own


# Gemma 3's releases leave out most of these.
_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_GEMMA3 = Family(
    "Gemma3ForCausalLM",
    ("gemma3_text",),
    _gemma3,
    _DEFAULTS | {"vocab_size": 262208, "num_hidden_layers": 26, "sliding_window": 4096, "query_pre_attn_scalar": 256},
    skipped=("vision_tower", "multi_modal_projector"),
    zero_centred_norms=True,
    overflows_float16=True,
    scales_embedding=True,
    special_keys=("layer_types", "hidden_act", "final_logit_softcapping"),
)
_GEMMA4 = Family(
    "Gemma4ForCausalLM",
    ("gemma4_text",),
    _gemma4,
    _DEFAULTS | {"vocab_size": 262144, "sliding_window": 512, "hidden_size_per_layer_input": 256},
    skipped=("vision_tower", "embed_vision", "audio_tower", "embed_audio"),
    scales_embedding=True,
    special_keys=(*_GEMMA3.special_keys, "per_layer_config"),
    tool_syntax="gemma4",
)
FAMILIES = [
    _GEMMA3,
    _GEMMA3._replace(
        architecture="Gemma3ForConditionalGeneration",
        model_types=("gemma3",),
        names=OUTER_TEXT_MODEL,
        tower=read_gemma3_tower,
    ),
    _GEMMA4,
    _GEMMA4._replace(
        architecture="Gemma4ForConditionalGeneration",
        model_types=("gemma4",),
        names=INNER_TEXT_MODEL,
        tower=read_gemma4_tower,
    ),
]
