import json
import math

import pytest

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.quantization import read_quantization
from shardline.errors import ConfigError
from shardline.models.families import load_model_spec, parse_model_spec
from shardline.models.moe import Moe
from shardline.models.rope import RopeSpec
from tests.configs import BLOCK_FP8, GLM_5, LLAMA, QWEN3_MOE

GLM = QWEN3_MOE | {"architectures": ["Glm4MoeForCausalLM"], "n_routed_experts": 16}
FP8_TYPE = {"type": "float", "num_bits": 8}
LINEAR = {"type": "linear", "factor": 2}


def compressed(**group) -> dict:
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}}


def test_families_differ_in_biases_norms_and_default_head_size():
    specs = [
        parse_model_spec(LLAMA | {"architectures": None, "model_type": family}).layers[0].mixer
        for family in ("llama", "qwen2", "qwen3")
    ]
    assert [(spec.qkv_bias, bool(spec.q_norm), spec.head_dim) for spec in specs] == [
        (False, False, 64),
        (True, False, 64),
        (False, True, 128),
    ]


@pytest.mark.parametrize(("written", "ids"), [(None, ()), (0, (0,)), ([1, 2], (1, 2))])
def test_eos_is_absent_one_id_or_several(written, ids):
    assert parse_model_spec(LLAMA | {"eos_token_id": written}).eos_token_ids == ids


def test_old_and_new_spellings_of_rope_agree():
    old = {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 2}}
    new = {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e6, "factor": 2.0}}
    assert (
        parse_model_spec(LLAMA | old).layers[0].mixer.rope
        == parse_model_spec(LLAMA | new).layers[0].mixer.rope
        == RopeSpec("linear", 1e6, 64, factor=2)
    )


def test_an_override_adds_yarn_and_extends_the_context(tmp_path):
    config = LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = load_model_spec(tmp_path, {"rope_parameters": {"rope_type": "yarn", "factor": 4}})
    assert (spec.max_context, spec.layers[0].mixer.rope.theta) == (32768, 1e6)
    assert spec.layers[0].mixer.rope.amplitude == pytest.approx(1 + 0.1 * math.log(4))


@pytest.mark.parametrize(
    ("stored", "overrides", "expected"),
    [
        ({"rope_parameters": {"rope_theta": 1e6}}, {"rope_theta": 5e6}, RopeSpec("default", 5e6, 64)),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}, {"rope_scaling": LINEAR}, None),
        ({"rope_theta": 1e6, "rope_scaling": LINEAR | {"factor": 8}}, {"rope_parameters": {"factor": 2}}, None),
        ({"rope_theta": 1e4, "rope_scaling": LINEAR}, {"rope_parameters": {"rope_theta": 1e6}}, None),
        ({"rope_scaling": LINEAR}, {"rope_scaling": None, "rope_theta": 5e6}, RopeSpec("default", 5e6, 64)),
    ],
)
def test_a_rope_override_wins_in_either_spelling(tmp_path, stored, overrides, expected):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | stored))
    assert load_model_spec(tmp_path, overrides).layers[0].mixer.rope == (
        expected or RopeSpec("linear", 1e6, 64, factor=2)
    )


@pytest.mark.parametrize(
    ("config", "name", "content", "formats"),
    [
        ({}, "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, ["fp4"]),
        ({}, "hf_quant_config.json", {"quant_algo": "FP8"}, ["fp8"]),
        (BLOCK_FP8, "hf_quant_config.json", {"quantization": {"quant_algo": "FP8_PB_WO"}}, ["fp8"]),
        ({}, "hf_quant_config.json", {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, None),
        ({}, "quantize_config.json", {"bits": 4}, ["int4"]),
        ({}, "quant_config.json", {"w_bit": 4, "q_group_size": 64}, ["int4"]),
        (BLOCK_FP8, "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "NVFP4.*stale"),
        ({}, "hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}, "W4A8_AWQ"),
        ({}, "quantize_config.json", {"bits": 4, "desc_act": True}, "act-order"),
    ],
)
def test_quantisation_that_is_declared_in_another_file(tmp_path, config, name, content, formats):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | config))
    (tmp_path / name).write_text(json.dumps(content))
    if isinstance(formats, str):
        with pytest.raises(ConfigError, match=f"{name}.*{formats}"):
            load_model_spec(tmp_path, {}, "fp8")
    else:
        found = load_model_spec(tmp_path, {}).quantization
        assert (found and [each.name for each in found.formats]) == formats


def test_an_override_of_the_architecture_outranks_the_stored_model_type(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"model_type": "mistral"}))
    assert load_model_spec(tmp_path, {"architectures": ["LlamaForCausalLM"]}) == parse_model_spec(LLAMA)


def test_which_layers_have_experts():
    def with_experts(config):
        return {index for index, layer in enumerate(parse_model_spec(config).layers) if isinstance(layer.ffn, Moe)}

    qwen = QWEN3_MOE | {"num_hidden_layers": 7, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    assert with_experts(qwen) == {1, 5}
    assert with_experts(GLM | {"num_hidden_layers": 5, "first_k_dense_replace": 3}) == {3, 4}
    assert with_experts(GLM | {"num_hidden_layers": 1}) == set()


@pytest.mark.parametrize(
    "sharing",
    [
        {"indexer_types": ["full"] * 3 + ["shared", "shared", "shared", "full"] * 9},
        {"index_topk_pattern": "FFFSSSFS"},
        {"index_topk_freq": 4, "index_skip_topk_offset": 3},
    ],
)
def test_each_spelling_of_which_layers_choose_keys(sharing):
    spec = parse_model_spec(GLM_5 | {"num_hidden_layers": 8} | sharing)
    assert {index for index, layer in enumerate(spec.built_layers(drafts=True)) if layer.mixer.indexer} == {
        0,
        1,
        2,
        6,
        8,
    }  # The last is the draft head.


@pytest.mark.parametrize(("stored", "while_loading"), [({}, True), (BLOCK_FP8, False)])
def test_the_quantization_flag_leaves_an_fp8_checkpoint_as_it_is(tmp_path, stored, while_loading):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | stored))
    assert load_model_spec(tmp_path, {}, "fp8").quantization.while_loading == while_loading


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*supported architectures are .*Llama"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope.*supported are default"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "no 'factor'"),
        ({"hidden_size": None}, "no 'hidden_size'"),
        ({"hidden_size": "576"}, "'hidden_size'.*whole number"),
        ({"num_hidden_layers": 0}, "'num_hidden_layers'.*positive"),
        ({"num_hidden_layers": 10**9}, "'num_hidden_layers'.*at most"),
        ({"num_key_value_heads": 2}, "must divide"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes'.*FP8 or bf16 release"),
        ({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "'e5m2'.*only e4m3"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128]}}, "rows and columns"),
        ({"quantization_config": "fp8"}, "must be an object"),
        (compressed(weights={"type": "int", "num_bits": 8}), "int8 is not supported.*8-bit floats"),
        (compressed(weights={"type": "float", "num_bits": 6}), "'num_bits'.* is 6"),
        (compressed(weights=FP8_TYPE | {"strategy": "group"}), "'group'.*tensor, channel and block"),
        (compressed(weights=FP8_TYPE, input_activations={"type": "int"}), "input_activations.*'int'"),
        (QWEN3_MOE | {"num_experts_per_tok": 129}, "only 128 experts"),
        (QWEN3_MOE | {"mlp_only_layers": "0,1"}, "list of whole numbers"),
        (QWEN3_MOE | {"partial_rotary_factor": 0.5}, "whole heads"),
        (GLM | {"partial_rotary_factor": 0.01}, "even number"),
        (GLM | {"n_group": 3}, "must divide n_routed_experts"),
        (GLM | {"n_group": 2, "topk_group": 3}, "at most n_group"),
        (GLM | {"n_group": 4}, "only 4 experts"),
        (GLM_5 | {"q_lora_rank": None}, "no 'q_lora_rank'"),
        (GLM_5 | {"qk_rope_head_dim": 63}, "even number"),
        (GLM_5 | {"index_head_dim": 32}, "at least qk_rope_head_dim"),
        (GLM_5 | {"indexer_types": ["full"]}, "each of the 78 layers"),
        (GLM_5 | {"index_topk_pattern": "SF" * 39}, "first layer"),
        (GLM_5 | {"mlp_layer_types": ["moe"] * 78}, "'moe' for layer 0.*'sparse' or 'dense'"),
        (GLM_5 | {"attention_bias": True}, "biases are not supported"),
        (GLM_5 | {"scoring_func": "softmax"}, "only 'sigmoid'"),
        (GLM_5 | {"architectures": ["DeepseekV2ForCausalLM"], "topk_method": "group_limited_greedy"}, "only 'greedy'"),
        ({"architectures": None, "model_type": "PanguProMoE"}, "supported architectures"),
        ({"quantization_config": {"quant_method": "fp8", "scale_fmt": "e4m3"}}, "ue8m0 or float"),
        ({"use_sliding_window": True}, "--hf-overrides"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "'layer_types'.*sliding windows"),
        ({"model_type": "granite"}, "'granite'.*disagrees with 'architectures'"),
        ({"is_causal": False}, "'is_causal'"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "'per_layer_config'"),
        ({"transformers_weights": "tuned.safetensors"}, "'transformers_weights'"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "MLX"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "each type of layer"),
        ({"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": LINEAR}, "both 'rope_scaling' and 'rope_parameters'"),
        (GLM_5 | {"rope_parameters": {"rope_type": "proportional"}}, "'proportional'.*with MLA"),
        (GLM_5 | {"rope_interleave": False}, "'rope_interleave'"),
        (GLM_5 | {"indexer_rope_interleave": False}, "'indexer_rope_interleave'"),
        (GLM_5 | {"architectures": ["DeepseekV2ForCausalLM"], "norm_topk_prob": True}, "'norm_topk_prob'"),
        ({"hidden_act": "gelu"}, "only 'silu'"),
        ({"eos_token_id": "</s>"}, "token id"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(change, message):
    with pytest.raises(ConfigError, match=message):
        parse_model_spec(LLAMA | change)


def test_a_group_that_calibrates_only_attention_quantises_no_weights():
    group = {"weights": None, "input_activations": {"type": "float", "num_bits": 8}}
    config = {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"attention": group}}}
    assert read_quantization(Fields(config, "config.json")) is None
