"""Llama 3."""

from dataclasses import replace

from shardline.checkpoint.config_fields import Fields
from shardline.models.attention import read_attention
from shardline.models.mlp import Mlp
from shardline.models.spec import Family, LayerSpec


def _layer(config: Fields, index: int) -> LayerSpec:
    bias = config.get("attention_bias", bool, False)
    attention = replace(read_attention(config), qkv_bias=bias, output_bias=bias)
    return LayerSpec(attention, Mlp(config.get("intermediate_size", int), config.get("mlp_bias", bool, False)))


FAMILIES = [Family("LlamaForCausalLM", ("llama",), _layer)]
