"""GLM-4.5 (GQA with partial RoPE), GLM-4.7-Flash (MLA) and GLM-5 (sparse MLA). All have DeepSeek-V3's MoE."""

from dataclasses import replace

from shardline.checkpoint.config_fields import Fields
from shardline.models.attention import read_attention
from shardline.models.mla import read_mla, read_sparse_mla
from shardline.models.moe import moe_or_mlp, read_grouped_moe
from shardline.models.spec import Family, LayerSpec, Mtp


def _glm45(config: Fields, index: int) -> LayerSpec:
    attention = replace(read_attention(config, partial_rope=True), qkv_bias=config.get("attention_bias", bool, False))
    if config.get("use_qk_norm", bool, False):
        attention = replace(attention, q_norm="q_norm", k_norm="k_norm")
    return LayerSpec(attention, moe_or_mlp(config, index, read_grouped_moe(config)))


def _flash(config: Fields, index: int) -> LayerSpec:
    return LayerSpec(read_mla(config), moe_or_mlp(config, index, read_grouped_moe(config)))


def _glm5(config: Fields, index: int) -> LayerSpec:
    mla = read_sparse_mla(config, index, interleaved_indexer=True)
    return LayerSpec(mla, moe_or_mlp(config, index, read_grouped_moe(config)))


_GLM = {"rms_norm_eps": 1e-5}
_FLASH = _GLM | {"routed_scaling_factor": 1.8}
_GLM5 = _GLM | {"first_k_dense_replace": 3, "routed_scaling_factor": 2.5}
_GLM4_MTP = Mtp(chains_normed=False)
FAMILIES = [
    Family("Glm4MoeForCausalLM", ("glm4_moe",), _glm45, _GLM, mtp=_GLM4_MTP, tool_syntax="glm45"),
    Family("Glm4MoeLiteForCausalLM", ("glm4_moe_lite",), _flash, _FLASH, mtp=_GLM4_MTP, tool_syntax="glm47"),
    Family("GlmMoeDsaForCausalLM", ("glm_moe_dsa",), _glm5, _GLM5, mtp=Mtp(stores_vocab=False), tool_syntax="glm47"),
]
