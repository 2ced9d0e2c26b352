"""Loading FP8 checkpoints. The CPU leaves activations alone, so it must match the dequantised weights closely."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from shardline.checkpoint.inventory import Inventory
from shardline.errors import ConfigError
from shardline.kernels.formats import DenseMatrix
from shardline.models.families import parse_model_spec
from shardline.worker.loading.weights import Weights
from tests.checkpoints import edit_tensors, save_random_checkpoint
from tests.configs import BLOCK_FP8, QWEN3_MOE
from tests.fp8_checkpoints import BLOCKS, FORMATS, WHILE_LOADING, quantization_config, save_fp8_checkpoint
from tests.worker.threaded_gang import ThreadedGang, assert_shardings_match

STATIC = "compressed-tensors-channel-static"
EXPERT = "model.layers.1.mlp.experts.7.down_proj"
# Every cut falls inside a block, and the last blocks are partial.
RAGGED = {"hidden_size": 160, "intermediate_size": 300, "head_dim": 32, "num_attention_heads": 6}


def matrices(model):
    """Of the first attention, the dense MLP and the first mixture."""
    return [
        model.attentions[0]._qkv,
        model.attentions[0]._output,
        *model.mlps[0]._matrices,
        *model.mlps[1]._experts[1:3],
    ]


def assert_layouts_are_kept(gang):
    for matrix in (matrix for model in gang.models for matrix in matrices(model) if matrix.values.numel()):
        *experts, outputs, inputs = matrix.values.shape
        assert matrix.values.dtype == torch.float8_e4m3fn and matrix.values.is_contiguous()
        assert matrix.block_columns in (32, 64, 128) and outputs % matrix.block_rows == 0
        assert matrix.scales.shape == (*experts, outputs // matrix.block_rows, -(-inputs // matrix.block_columns))
        assert matrix.scales.is_contiguous() or (matrix.block_rows, matrix.scales.stride(-1)) == (1, 0)


@pytest.mark.parametrize("name", [*FORMATS, WHILE_LOADING])
@pytest.mark.parametrize(
    "shape", [{}, RAGGED | {"moe_intermediate_size": 160, "n_shared_experts": 2}], ids=["even", "ragged"]
)
def test_each_format_matches_its_dequantised_weights(tmp_path, name, shape):
    saved = save_fp8_checkpoint(tmp_path, name, num_hidden_layers=2, **shape)
    shardings = [(1, None), (2, None), (3, "round_robin"), (7, None)]
    for gang in assert_shardings_match(saved.folder, saved.dequantised, shardings, quantization=saved.quantization):
        assert_layouts_are_kept(gang)


@pytest.mark.parametrize(
    "options",
    [
        {"quantised": r"\.experts\.|self_attn.*_proj\.weight"},
        {"quantised": r"shared_experts"},
        {"quantised": r"(q_proj|up_proj|experts\.[0-3]\.down_proj|lm_head)\.weight"},
        {"fused_experts": True, "moe_intermediate_size": 192},
        {"head_dim": 40},
    ],
    ids=["16-bit-shared", "16-bit-routed", "mixed-stacks", "fused", "heads-cut-between-scales"],
)
def test_unusual_checkpoints_match(tmp_path, options):
    saved = save_fp8_checkpoint(tmp_path, BLOCKS, num_hidden_layers=2, **options)
    assert_shardings_match(saved.folder, saved.dequantised, [(1, None), (3, None), (2, "linear")])


def test_16_bit_shared_experts_leave_the_routed_ones_in_8_bits(tmp_path):
    saved = save_fp8_checkpoint(tmp_path, BLOCKS, quantised=r"\.experts\.")
    assert ThreadedGang(saved.folder).models[0].mlps[1]._experts.down.values.dtype == torch.float8_e4m3fn


def test_one_stack_takes_scales_of_several_kinds(tmp_path):
    blocks, channels = (
        save_fp8_checkpoint(tmp_path / name, name) for name in ("compressed-tensors-block-dynamic", STATIC)
    )
    for target, source in zip(blocks[:2], channels[:2], strict=True):
        others = {
            name: t for name, t in load_file(source / "model.safetensors").items() if re.search("[kp]_proj", name)
        }
        edit_tensors(target, lambda tensors, others=others: tensors.update(others))
    config = json.loads((blocks.folder / "config.json").read_text())
    second_group = quantization_config(FORMATS[STATIC])["config_groups"]["group_0"]
    config["quantization_config"]["config_groups"]["group_1"] = second_group
    (blocks.folder / "config.json").write_text(json.dumps(config))
    assert_layouts_are_kept(*assert_shardings_match(blocks.folder, blocks.dequantised, [(2, None)]))


@pytest.mark.parametrize("name", FORMATS)
def test_matrices_say_how_to_treat_inputs_with_stored_and_dummy_weights(tmp_path, name):
    folder, form = save_fp8_checkpoint(tmp_path, name, num_hidden_layers=2).folder, FORMATS[name]
    for dummy in (False, True):
        model = ThreadedGang(folder, dummy=dummy).models[0]
        assert isinstance(model.head.matrix, DenseMatrix)
        for matrix in matrices(model):
            assert (matrix.block_rows, matrix.block_columns) == (128 if form.strategy == "block" else 1, 128)
            assert (matrix.scales.stride(-1) == 0) == (form.strategy != "block")
            assert (matrix.input_scale is not None) == (form.activations == "static")
            assert matrix.quantise_inputs == (form.activations is not None)


def test_static_input_scales_merge_by_maximum_over_all_experts(tmp_path):
    folder = save_fp8_checkpoint(tmp_path, STATIC).folder
    edit_tensors(folder, lambda tensors: tensors[f"{EXPERT}.input_scale"].fill_(3))
    assert [model.mlps[1]._experts.down.input_scale.item() for model in ThreadedGang(folder, 2, "linear").models] == [
        3,
        3,
    ]


@pytest.mark.parametrize("name", [BLOCKS, STATIC, WHILE_LOADING])
def test_fnuz_holds_the_same_weights(tmp_path, name):
    saved = save_fp8_checkpoint(tmp_path, name, num_hidden_layers=2)
    edit_tensors(saved.folder, lambda tensors: tensors[f"{EXPERT}.weight"][0].copy_(torch.tensor(-0.0)))
    usual, fnuz = (
        matrices(ThreadedGang(saved.folder, quantization=saved.quantization, fp8_dtype=dtype).models[0])
        for dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
    )
    for before, after in zip(usual, fnuz, strict=True):
        assert after.values.dtype == torch.float8_e4m3fnuz
        assert torch.equal(after.dequantise(torch.float32), before.dequantise(torch.float32))
        assert name != STATIC or after.input_scale == 2 * before.input_scale


def test_scales_may_be_stored_as_exponents(tmp_path):
    folder = save_fp8_checkpoint(tmp_path, BLOCKS).folder
    exponents = torch.arange(120, 126, dtype=torch.uint8).view(2, 3)
    for stored in (exponents, exponents.view(torch.float8_e8m0fnu)):
        edit_tensors(folder, lambda tensors, stored=stored: tensors.update({f"{EXPERT}.weight_scale_inv": stored}))
        scales = ThreadedGang(folder).models[0].mlps[1]._experts.down.scales[7]
        assert scales.flatten().tolist() == [2.0**power for power in range(-7, -1)]


@pytest.mark.parametrize(
    ("name", "tensor", "replacement", "message"),
    [
        (BLOCKS, "weight_scale_inv", torch.ones(3, 2), r"has shape \[3, 2\], but config.json implies \[2, 3\]"),
        (BLOCKS, "weight_scale_inv", torch.ones(1), r"has shape \[1\]"),
        (BLOCKS, "weight_scale_inv", None, "the scale of an FP8 weight"),
        (BLOCKS, "weight", torch.ones(256, 384), "unexpected"),
        (BLOCKS, "weight", torch.ones(256, 384, dtype=torch.int8), "is I8"),
        (STATIC, "weight_scale", torch.ones(1, 256), r"implies \[256, 1\]"),
        (STATIC, "input_scale", torch.ones(2), r"has shape \[2\]"),
        (STATIC, "input_scale", None, "missing"),
        (STATIC, "input_scale", torch.tensor([torch.inf]), "above 0"),
        (STATIC, "input_scale", torch.tensor([torch.nan]), "above 0"),
    ],
)
def test_a_bad_tensor_fails_the_load_by_name(tmp_path, name, tensor, replacement, message):
    folder, tensor = save_fp8_checkpoint(tmp_path, name, num_hidden_layers=2).folder, f"{EXPERT}.{tensor}"
    edit_tensors(
        folder, lambda found: found.pop(tensor) if replacement is None else found.update({tensor: replacement})
    )
    with pytest.raises(ConfigError, match=message) as raised:
        ThreadedGang(folder)
    assert tensor in str(raised.value)


def test_cache_scales_are_read_when_the_cache_is_fp8_and_skipped_otherwise(tmp_path):
    save_random_checkpoint(tmp_path, "qwen3")
    scales = {"k_scale": torch.tensor(0.5), "v_proj.v_scale": torch.tensor([0.25]), "q_scale": torch.tensor(2.0)}
    edit_tensors(tmp_path, lambda found: found.update({f"model.layers.1.self_attn.{n}": s for n, s in scales.items()}))
    for fp8_cache, dtype, expected in ((True, torch.float8_e4m3fn, (0.5, 0.25)), (False, torch.float32, (1, 1))):
        model = ThreadedGang(tmp_path, fp8_cache=fp8_cache).models[0]
        first, second = (attention.new_cache(1, 16) for attention in model.attentions)
        assert (first.keys.dtype, first.values.dtype, first[2:4], second[2:4]) == (dtype, dtype, (1, 1), expected)


@pytest.mark.parametrize("ranks", [4, 8])
@pytest.mark.parametrize("placement", [None, "linear"])
def test_qwen3_30b_in_fp8_is_balanced(ranks, placement):
    spec, held = parse_model_spec(QWEN3_MOE | BLOCK_FP8), []
    for shard in spec.shards(ranks, placement):
        weights = Weights(torch.device("meta"), torch.bfloat16, Inventory(None, spec.quantization))
        weights.declare(spec.layers[0].ffn.tensors(spec.scope(shard, weights.inventory)))
        held.append(weights.bytes)
    assert max(held) <= 1.1 * 128 * 3 * 768 * 2048 / ranks
