"""What the configs of 4-bit checkpoints imply, and which of them are refused."""

import json
from pathlib import Path
from typing import get_args

import pytest

from shardline.checkpoint.tensors import Part
from shardline.config.settings import QuantizationName, Settings
from shardline.errors import ConfigError
from shardline.models.costs import weight_bytes
from shardline.models.families import load_model_spec, parse_model_spec
from shardline.planning.advice import suggest_4_bits
from shardline.planning.cards import parse_gpus
from shardline.planning.memory import Layout
from shardline.planning.roofline import PeakRates, floor
from shardline.planning.workloads import WORKLOADS
from tests.configs import BLOCK_FP8, LLAMA, QWEN3_MOE
from tests.w4_checkpoints import FORMATS, compressed, gptq

RELEASED = Path(__file__).resolve().parents[3] / "shared" / "configs"
AWQ, MODELOPT = FORMATS["awq"].config, FORMATS["modelopt"].config


def spec_of(config, model=LLAMA):
    return parse_model_spec(model | {"quantization_config": config})


def with_activations(config):
    (group,) = config["config_groups"].values()
    return config | {"config_groups": {"group_0": group | {"input_activations": {"num_bits": 8}}}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (AWQ | {"version": "gemv"}, "'gemv'.*gemm"),
        (AWQ | {"bits": 8}, "'bits'.* is 8"),
        (AWQ | {"group_size": 16}, "multiple of 32"),
        (gptq(128, bits=3), "'bits'.* is 3"),
        (gptq(128, desc_act=True), "'desc_act'.*act-order"),
        (gptq(128, checkpoint_format="marlin"), "'marlin'"),
        (gptq(128, dynamic={"+:.*down_proj": {"bits": 8}}), "down_proj.* is 8"),
        (gptq(128, dynamic={"-:(": {}}), "'dynamic'.*broken"),
        (gptq(32, quant_method="auto-round", data_type="mx_fp"), "'mx_fp'"),
        (gptq(32, quant_method="auto-round", extra_config={"lm_head": {"bits": 8}}), "lm_head.* is 8"),
        (compressed("pack-quantized", actorder="group"), "'actorder'.*act-order"),
        (compressed("pack-quantized", num_bits=8), "int8 is not supported"),
        (compressed("pack-quantized", strategy="tensor"), "group and channel"),
        (compressed("marlin-24"), "'marlin-24'"),
        (with_activations(compressed("pack-quantized")), "W4A16"),
        (compressed("nvfp4-pack-quantized", type="float", group_size=64), "'group_size'.* is 64"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "'NVFP4_AWQ'"),
        (MODELOPT | {"quant_algo": "MIXED_PRECISION"}, "'quantized_layers'"),
        ({"quant_method": "modelopt"}, "no 'quant_algo'"),
        ({"load_in_4bit": True}, "no 'quant_method'"),
    ],
)
def test_a_scheme_that_we_lack_is_refused_by_name(config, message):
    with pytest.raises(ConfigError, match=message):
        spec_of(config)


def test_gptqs_overrides_apply_in_order():
    dynamic = {"lm_head": {}, r"-:.*\.0\.": {}, "+:.*down_proj": {"group_size": 32}, "-:.*attn": {}}

    def groups(**settings):
        assume = spec_of(gptq(128, dynamic=dynamic, **settings)).quantization.assume
        modules = ("lm_head", "layers.0.mlp.down_proj", "layers.1.mlp.down_proj", "layers.1.attn.o", "layers.1.mlp.up")
        found = (assume(Part(f"{name}.weight", (8, 8), range(8), range(8)), name != "lm_head") for name in modules)
        return [each and each.scheme.group for each in found]

    assert groups() == [None, None, 32, None, 128] and groups(lm_head=True) == [128, None, 32, None, 128]


def test_the_flag_must_agree_with_the_checkpoint(tmp_path):
    def accepted(config):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": config}))
        for flag in get_args(QuantizationName):
            try:
                load_model_spec(tmp_path, {}, flag)
                yield flag
            except ConfigError as error:
                assert f"--quantization is {flag}, but" in str(error)

    assert [*accepted(None)] == [*accepted(BLOCK_FP8["quantization_config"])] == ["fp8"]
    assert [*accepted(AWQ)] == ["awq", "awq_marlin", "auto_awq", "moe_wna16"]
    assert [*accepted(gptq(128))] == ["gptq", "gptq_marlin", "auto_gptq", "moe_wna16"]
    assert [*accepted(FORMATS["nvfp4"].config)] == ["compressed-tensors"]
    assert [*accepted(MODELOPT)] == ["modelopt", "modelopt_fp4", "modelopt_mixed"]


@pytest.mark.parametrize(
    ("name", "quantised", "plain", "each"),
    [
        ("Qwen3-8B-AWQ", 6.946e9, 1.245e9, 0.5 + 3 / 128),
        ("Qwen3-8B-W4A16", 6.946e9, 1.245e9, 0.5 + 2 / 128),
        ("Qwen3-32B-AWQ", 31.206e9, 1.556e9, 0.5 + 3 / 128),
        ("Qwen3-30B-A3B-GPTQ-Int4", 29.897e9, 0.635e9, 0.5 + 2 / 128),
        ("Qwen3-235B-A22B-NVFP4", 233.80e9, 1.295e9, 0.5 + 1 / 16),
        ("GLM-5.2-NVFP4", 75 * 256 * 3 * 6144 * 2048, 18.6e9, 0.5 + 1 / 16),  # Only its routed experts.
    ],
)
def test_released_models_sizes(name, quantised, plain, each):
    if not (RELEASED / name).exists():
        pytest.skip("needs the released configs")
    spec = load_model_spec(RELEASED / name, {})
    assert weight_bytes(spec, spec.shards(1)[0], 2, False) == pytest.approx(quantised * each + 2 * plain, rel=0.004)


def test_the_roofline_reads_each_module_in_its_own_format():
    layers = {
        "self_attn": {"quant_algo": "FP8"},
        "experts": {"quant_algo": "NVFP4"},
        "lm_head": {"quant_algo": "NVFP4"},
    }
    spec = spec_of(MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}, QWEN3_MOE)
    layer = 2048 * (2 * 4096 + 2 * 512) + 8 * 3 * 768 * 2048 * 0.5625 + 128 * 2048 * 2 + (128 + 257 / 2) * 1024 * 2
    read = 48 * layer + 151936 * 2048 * 0.5625
    assert floor(WORKLOADS["chat"], spec, PeakRates(1e12, 1e15, 2, 2)) == pytest.approx(read / 1e9)


def test_4_bits_are_suggested_only_where_they_would_fit():
    def suggested(card, config=None):
        return suggest_4_bits(Layout(Settings(""), spec_of(config, QWEN3_MOE), parse_gpus(card)[0]))

    assert "4-bit release" in suggested("1x24GB")[0]
    assert not suggested("1x16GB") and not suggested("1x24GB", AWQ)
