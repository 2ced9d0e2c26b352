"""Dense Mistral and Ministral: Llama without biases, with sliding windows in some releases and YaRN in others."""

from dataclasses import replace

from shardline.checkpoint.config_fields import Fields
from shardline.models.attention import read_attention, read_window
from shardline.models.mlp import Mlp
from shardline.models.rope import rope_settings
from shardline.models.spec import OUTER_TEXT_MODEL, Family, LayerSpec

_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "attention_factor": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def _layer(config: Fields, index: int) -> LayerSpec:
    attention = replace(
        read_attention(config), window=read_window(config, index, bool(config.count("sliding_window", 0)))
    )
    if (settings := rope_settings(config)).values.get("llama_4_scaling_beta"):
        growth = settings.get("llama_4_scaling_beta", float)
        original = settings.get("original_max_position_embeddings", int)
        attention = replace(attention, rope=replace(attention.rope, query_growth=growth, original_context=original))
    return LayerSpec(attention, Mlp(config.get("intermediate_size", int)))


def _ministral3(config: Fields, index: int) -> LayerSpec:
    if config.values.keys().isdisjoint(("rope_parameters", "rope_scaling")):
        config = Fields(config.values | {"rope_parameters": _MINISTRAL3_ROPE}, config.where)
    return _layer(config, index)


def _mistral3(config: Fields, index: int) -> LayerSpec:
    """It puts a vision tower beside any text model."""
    text = config.get("text_model_type", str, "mistral")
    if text not in ("mistral", "ministral3"):
        raise config.refuse("text_model_type", "the model_type in 'text_config' must be mistral or ministral3")
    if text == "mistral" and "sliding_window" not in config.nulls:
        config = Fields(_EARLY | config.values, config.where)
    return (_layer if text == "mistral" else _ministral3)(config, index)


_RECENT = {"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
_EARLY = {"num_key_value_heads": 8, "sliding_window": 4096}
FAMILIES = [
    Family("MistralForCausalLM", ("mistral",), _layer, _EARLY, special_keys=("layer_types",)),
    Family("MinistralForCausalLM", ("ministral", "mistral"), _layer, _EARLY, special_keys=("layer_types",)),
    Family("Ministral3ForCausalLM", ("ministral3",), _ministral3, _RECENT, tool_syntax="mistral"),
    Family(
        "Mistral3ForConditionalGeneration", ("mistral3",), _mistral3, _RECENT,
        names=OUTER_TEXT_MODEL, skipped=("vision_tower", "multi_modal_projector"), tool_syntax="mistral",
    ),
]  # fmt: skip
