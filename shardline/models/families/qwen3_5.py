"""Qwen3-Next and Qwen3.5 (also released as 3.6 and 3.8): Gated DeltaNet, with gated attention in every fourth layer."""

from dataclasses import replace
from functools import partial

from shardline.checkpoint.config_fields import Fields
from shardline.models.attention import Attention, read_attention
from shardline.models.gdn import GatedDeltaNet, read_gdn
from shardline.models.mlp import Mlp
from shardline.models.moe import Moe, read_top_k
from shardline.models.rope import with_mrope
from shardline.models.spec import INNER_TEXT_MODEL, Family, LayerSpec, Mtp
from shardline.models.towers.qwen import read_qwen_tower


def _mixer(config: Fields, index: int, grouped: bool = False) -> Attention | GatedDeltaNet:
    config.require(attn_output_gate=True, mtp_use_dedicated_embeddings=False)
    if index >= config.layers:  # The MTP head's.
        is_linear = False
    elif "layer_types" in config.values:
        is_linear = config.marks("layer_types", index, "linear_attention", "full_attention")
    else:
        is_linear = (index + 1) % config.get("full_attention_interval", int, 4) > 0
    if is_linear:
        return read_gdn(config, grouped)
    attention, bias = read_attention(config, partial_rope=True), config.get("attention_bias", bool, False)
    if not grouped:  # Qwen3-Next takes no images.
        attention = replace(attention, rope=with_mrope(attention.rope, config, [11, 11, 10]))
    return replace(attention, qkv_bias=bias, output_bias=bias, q_norm="q_norm", k_norm="k_norm", gated=True)


def _experts(config: Fields, renormalise: bool) -> Moe:
    routed, width = config.get("num_experts", int), config.get("moe_intermediate_size", int)
    shared, rest = divmod(config.get("shared_expert_intermediate_size", int, width), width)
    if rest:
        raise config.refuse("shared_expert_intermediate_size", f"it must be a multiple of an expert's width ({width})")
    moe = Moe(routed, read_top_k(config, routed), width, renormalise, shared)
    return replace(moe, shared_module="shared_expert", shared_gate="shared_expert_gate")


def _dense(config: Fields, index: int) -> LayerSpec:
    return LayerSpec(_mixer(config, index), Mlp(config.get("intermediate_size", int)))


def _moe(config: Fields, index: int) -> LayerSpec:
    return LayerSpec(_mixer(config, index), _experts(config, renormalise=True))


def _next(config: Fields, index: int) -> LayerSpec:
    mixer = _mixer(config, index, grouped=True)
    place = index if index < config.layers else index - config.layers  # The MTP head numbers its layers from 0.
    if place in config.counts("mlp_only_layers") or (place + 1) % config.get("decoder_sparse_step", int, 1):
        return LayerSpec(mixer, Mlp(config.get("intermediate_size", int)))
    return LayerSpec(mixer, _experts(config, config.get("norm_topk_prob", bool, True)))


_DEFAULTS = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_MTP = Mtp(
    stores_vocab=False, masks_first_token=False, count_key="mtp_num_hidden_layers", module="mtp",
    token_norm="pre_fc_norm_embedding", hidden_norm="pre_fc_norm_hidden", join="fc", norm="norm",
)  # fmt: skip
_DENSE = Family(
    "Qwen3_5ForCausalLM", ("qwen3_5_text",), _dense, _DEFAULTS,
    skipped=("visual",), zero_centred_norms=True, mtp=_MTP, tool_syntax="qwen3_coder",
)  # fmt: skip
_MOE = _DENSE._replace(architecture="Qwen3_5MoeForCausalLM", model_types=("qwen3_5_moe_text",), layer=_moe)
_TOWER = partial(read_qwen_tower, token_id=248056, deepstack=False)
FAMILIES = [
    _DENSE._replace(
        architecture="Qwen3NextForCausalLM", model_types=("qwen3_next",), layer=_next, tool_syntax="hermes"
    ),
    _DENSE,
    _DENSE._replace(
        architecture="Qwen3_5ForConditionalGeneration", model_types=("qwen3_5",), names=INNER_TEXT_MODEL, tower=_TOWER
    ),
    _MOE,
    _MOE._replace(
        architecture="Qwen3_5MoeForConditionalGeneration",
        model_types=("qwen3_5_moe",),
        names=INNER_TEXT_MODEL,
        tower=_TOWER,
    ),
]
