"""Dense Mistral: Llama without biases, and in the first releases with a sliding window."""

from dataclasses import replace

from shardline.checkpoint.config_fields import Fields
from shardline.models.attention import read_attention
from shardline.models.mlp import Mlp
from shardline.models.spec import Family, LayerSpec


def _layer(config: Fields, index: int) -> LayerSpec:
    attention = replace(read_attention(config), window=config.count("sliding_window", 0) or None)
    return LayerSpec(attention, Mlp(config.get("intermediate_size", int)))


FAMILIES = [Family("MistralForCausalLM", ("mistral",), _layer, {"sliding_window": 4096, "num_key_value_heads": 8})]
