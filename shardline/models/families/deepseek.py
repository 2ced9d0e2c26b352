"""DeepSeek-V2-Lite, V3 (and R1) and V3.2: MLA, which V3.2 makes sparse, and an MoE with shared experts."""

from shardline.checkpoint.config_fields import Fields
from shardline.models.mla import read_mla, read_sparse_mla
from shardline.models.moe import moe_or_mlp, read_grouped_moe, read_shared_moe
from shardline.models.spec import Family, LayerSpec, Mtp


def _v2(config: Fields, index: int) -> LayerSpec:
    config.require(rope_interleave=True, scoring_func="softmax", topk_method="greedy")
    config.require(norm_topk_prob=False)  # transformers ignores it, and DeepSeek's own code does not.
    return LayerSpec(read_mla(config), moe_or_mlp(config, index, read_shared_moe(config, renormalise=False)))


def v3_layer(config: Fields, index: int) -> LayerSpec:
    return LayerSpec(read_mla(config), moe_or_mlp(config, index, read_grouped_moe(config)))


def _v32(config: Fields, index: int) -> LayerSpec:
    mla = read_sparse_mla(config, index, interleaved_indexer=False)
    return LayerSpec(mla, moe_or_mlp(config, index, read_grouped_moe(config)))


V3_DEFAULTS = {"first_k_dense_replace": 3, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4}
FAMILIES = [
    Family("DeepseekV2ForCausalLM", ("deepseek_v2",), _v2, {"first_k_dense_replace": 0, "n_shared_experts": 2}),
    Family(
        "DeepseekV3ForCausalLM", ("deepseek_v3", "kimi_k2"), v3_layer, V3_DEFAULTS,
        mtp=Mtp(), tool_syntax="deepseek_v3",
    ),
    Family(
        "DeepseekV32ForCausalLM", ("deepseek_v32",), _v32, V3_DEFAULTS,
        mtp=Mtp(), tool_syntax="deepseek_v32",
    ),
]  # fmt: skip
