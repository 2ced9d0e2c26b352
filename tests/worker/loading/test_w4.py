"""Loading 4-bit checkpoints. They must match transformers on the weights that each format's library dequantised."""

import json

import pytest
import torch
from safetensors.torch import save_file

from shardline.checkpoint.inventory import Inventory
from shardline.checkpoint.tensors import Linear, Part
from shardline.errors import ConfigError
from shardline.kernels.formats import DenseMatrix, Fp8Matrix, W4Matrix
from shardline.models.families import load_model_spec, parse_model_spec
from shardline.worker.loading.formats import w4
from shardline.worker.loading.weights import Weights
from tests.checkpoints import edit_config, edit_tensors
from tests.configs import LLAMA
from tests.models.test_costs import assert_as_the_worker
from tests.w4_checkpoints import FORMATS, PROJECTIONS, gptq, save_w4_checkpoint, tile
from tests.worker.loading.test_fp8 import matrices
from tests.worker.threaded_gang import ThreadedGang, assert_shardings_match

EVERY_SHARDING = [(1, None), (2, None), (3, None), (4, None), (2, "linear"), (3, "round_robin"), (4, "linear")]


def load(folder, config, linears, device="cpu"):
    quantization = parse_model_spec(LLAMA | {"quantization_config": config}).quantization
    weights = Weights(torch.device(device), torch.float32, Inventory(folder, quantization))
    held = weights.declare(dict(enumerate(linears)))
    weights.load(lambda *_: None)
    return held.values()


def save_projections(folder, name, modules, shape):
    generator = torch.Generator().manual_seed(0)
    tiled = {module: tile(name, *shape, generator) for module in modules}
    expected = {module: tensors.pop("dequantised") for module, tensors in tiled.items()}
    stored = {f"{module}.{role}": each for module, tensors in tiled.items() for role, each in tensors.items()}
    save_file(stored, folder / "model.safetensors")
    return expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", FORMATS)
def test_every_cut_holds_the_librarys_weights(tmp_path, monkeypatch, name, device):
    monkeypatch.setattr(w4, "BYTES_AT_ONCE", 8000)  # A few experts, or some rows of one.
    shape, experts = (72, 416), [[f"{expert}.gate", f"{expert}.up"] for expert in range(5)]
    expected = save_projections(tmp_path, name, [module for each in experts for module in each], shape)
    whole = [(range(72), range(416)), (range(8, 24), range(128, 256)), (range(16, 21), range(96, 416))]
    ragged = [(range(3, 50), range(64, 128)), (range(72), range(20, 100))]  # Some formats have to dequantise these.
    cases = [(cut, held) for cut in whole + ragged for held in (None, [4, 0, 1, 2])]
    linears = [
        Linear([[Part(f"{module}.weight", shape, *cut) for module in each] for each in experts], held)
        for cut, held in cases
    ]
    for ((rows, columns), held), matrix in zip(
        cases, load(tmp_path, FORMATS[name].config, linears, device), strict=True
    ):
        assert isinstance(matrix, W4Matrix) or (rows, columns) in ragged
        cut = (slice(rows.start, rows.stop), slice(columns.start, columns.stop))
        stack = torch.stack([torch.cat([expected[module][cut] for module in experts[each]]) for each in held or [0]])
        actual = matrix.dequantise(torch.float32).cpu()
        # Only NVFP4's second scale is rounded, in float32.
        torch.testing.assert_close(actual, stack if held else stack[0], rtol=3e-7, atol=0)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("family", "shardings"),
    [
        ("glm4_moe", [(3, None)]),
        *(pytest.param(each, EVERY_SHARDING, marks=pytest.mark.full) for each in ("glm4_moe", "qwen2", "mixtral")),
    ],
)
def test_each_format_matches_its_dequantised_weights(tmp_path, name, family, shardings):
    saved = save_w4_checkpoint(tmp_path, name, family)
    for gang in assert_shardings_match(*saved, shardings):
        assert not any(weights._widened for weights in gang.weights)
    assert_as_the_worker(load_model_spec(saved.folder, {}), saved.folder, tensor_parallel_size=3)


@pytest.mark.parametrize(
    "name", ["awq", *(pytest.param(each, marks=pytest.mark.full) for each in ("gptq", "modelopt"))]
)
def test_mla_and_a_quantised_head_match(tmp_path, name):
    shape = {"head_dim": 16, "q_lora_rank": 64, "kv_lora_rank": 64, "v_head_dim": 32}
    quantised = rf"{PROJECTIONS}|lm_head"
    saved = save_w4_checkpoint(tmp_path, name, "deepseek_v3", quantised, **shape)
    for gang in assert_shardings_match(*saved, [(1, None), (4, "round_robin")]):
        assert isinstance(gang.models[0].head.matrix, W4Matrix) and not gang.weights[0]._widened


def add_fp8(saved, modules):
    """As ModelOpt stores it, with one scale for the weights and one for the inputs."""
    stored = {}

    def round_weights(tensors):
        for module in filter(lambda each: each.endswith(modules), [key.removesuffix(".weight") for key in tensors]):
            scale = tensors[f"{module}.weight"].abs().max() / 448
            stored[f"{module}.weight"] = (tensors[f"{module}.weight"] / scale).to(torch.float8_e4m3fn)
            stored.update({f"{module}.weight_scale": scale, f"{module}.input_scale": torch.tensor(0.1)})
            tensors[f"{module}.weight"] = stored[f"{module}.weight"].float() * scale

    edit_tensors(saved.dequantised, round_weights)
    edit_tensors(saved.folder, lambda tensors: tensors.update(stored))
    return [key.removesuffix(".weight") for key in stored if key.endswith(".weight")]


def describe_mixture(folder, fp8, fp4):
    layers = {module: {"quant_algo": "FP8"} for module in fp8} | {each: {"quant_algo": "W4A16_NVFP4"} for each in fp4}
    described = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (folder / "hf_quant_config.json").write_text(json.dumps(described))
    edit_config(folder, quantization_config=None)


def test_modelopt_mixes_formats_by_module_in_a_file_of_its_own(tmp_path):
    saved = save_w4_checkpoint(tmp_path, "modelopt", quantised=r"(0\.mlp|\.experts)\..*_proj|lm_head")
    fp8 = add_fp8(saved, ("q_proj", "k_proj", "v_proj", "o_proj"))
    describe_mixture(saved.folder, fp8, ["model.layers.0.mlp", "model.layers.1.mlp.experts", "lm_head"])
    (gang,) = assert_shardings_match(*saved, [(2, None)])
    for model in (gang.models[0], ThreadedGang(saved.folder, 2, dummy=True).models[0]):
        kinds = [type(each) for each in (*matrices(model), model.head.matrix, model.mlps[1]._shared_mlp[0])]
        assert kinds == [Fp8Matrix] * 2 + [W4Matrix] * 5 + [DenseMatrix]
    assert_as_the_worker(load_model_spec(saved.folder, {}), saved.folder, tensor_parallel_size=2)


def test_experts_are_in_fp8_on_both_sides_or_on_neither(tmp_path):
    saved = save_w4_checkpoint(tmp_path, "modelopt", quantised=r"experts.*(gate|up)_proj")
    describe_mixture(saved.folder, add_fp8(saved, ("down_proj",)), ["gate_proj", "up_proj"])
    experts = assert_shardings_match(*saved, [(1, None)])[0].models[0].mlps[1]._experts
    assert (type(experts.gate_up), type(experts.down)) == (W4Matrix, DenseMatrix)


def test_a_matrix_that_has_to_be_dequantised_is_named(tmp_path, caplog):
    assert_shardings_match(*save_w4_checkpoint(tmp_path, "gptq", "qwen3", r"[qk]_proj"), [(1, None)])
    assert "2 quantised matrices, such as the one with model.layers.0.self_attn.q_proj" in caplog.text


@pytest.mark.parametrize(
    ("name", "config", "has_zeros"),
    [
        ("gptq", gptq(128, sym=True), False),
        ("gptq-asymmetric", gptq(32, sym=True), True),  # The config is wrong.
        ("gptq-asymmetric", gptq(128, dynamic={"+:only": {"group_size": 32, "sym": False}}), True),
        ("gptq", gptq(128, desc_act=True, static_groups=True), False),
        ("gptq", gptq(128, quant_method="auto-round", packing_format="auto_round:auto_gptq"), False),
        ("gptq-v2", gptq(64, quant_method="auto-round", packing_format="auto_round", sym=False), True),
        ("awq", gptq(64, quant_method="auto-round", packing_format="auto_round:auto_awq", sym=False), True),
    ],
)
def test_zero_points_and_groups_are_those_stored(tmp_path, name, config, has_zeros):
    expected = save_projections(tmp_path, name, ["only"], (16, 256))["only"]
    edit_tensors(tmp_path, lambda tensors: tensors.update({"only.bias": torch.zeros(16)}))  # As AutoGPTQ does.
    (matrix,) = load(tmp_path, config, [Linear([[Part("only.weight", (16, 256), range(16), range(256))]])])
    assert torch.equal(matrix.dequantise(torch.float32), expected) and (matrix.zeros is not None) == has_zeros
    assert matrix.scales.dtype == torch.float16


@pytest.mark.parametrize(
    ("name", "tensor", "replacement", "message"),
    [
        ("awq", "scales", torch.ones(16, 4), r"has shape \[16, 4\], but config.json implies \[4, 16\]"),
        ("awq", "qzeros", torch.ones(4, 16, dtype=torch.int32), r"implies \[4, 2\]"),
        ("awq", "qzeros", None, "missing"),
        ("gptq", "qweight", torch.ones(64, 16, dtype=torch.int32), r"implies \[32, 16\]"),  # 8 bits.
        ("gptq", "g_idx", torch.arange(256, dtype=torch.int32) % 2, "act-order"),
        ("int4", "weight_g_idx", torch.arange(256, dtype=torch.int32) % 2, "act-order"),
        ("int4", "weight_zero_point", torch.ones(16, 2, dtype=torch.int8), "is not zero"),
        ("int4-asymmetric", "weight_zero_point", torch.ones(16, 4, dtype=torch.int32), r"implies \[2, 4\]"),
        ("mxfp4", "weight_scale", torch.ones(16, 8), "is F32"),
        ("nvfp4", "weight_global_scale", torch.ones(2), r"has shape \[2\]"),
        ("modelopt", "weight_scale_2", None, "missing"),
        ("modelopt", "pre_quant_scale", torch.ones(256), "unexpected"),
    ],
)
def test_a_bad_tensor_is_named_before_any_weights_are_read(tmp_path, monkeypatch, name, tensor, replacement, message):
    monkeypatch.delattr(w4.W4Loader, "load")
    assert_refused(tmp_path, name, tensor, replacement, message)


@pytest.mark.parametrize(
    ("name", "tensor", "replacement", "message"),
    [
        ("nvfp4", "weight_global_scale", torch.zeros(1), "finite and above 0"),
        ("modelopt", "weight_scale_2", torch.tensor(torch.nan), "finite and above 0"),
        ("modelopt", "weight_scale", torch.full((16, 16), -1.0).to(torch.float8_e4m3fn), "negative or NaN"),
    ],
)
def test_a_scale_with_a_bad_value_is_named(tmp_path, name, tensor, replacement, message):
    assert_refused(tmp_path, name, tensor, replacement, message)


def assert_refused(folder, name, tensor, replacement, message):
    save_projections(folder, name, ["only"], (16, 256))
    key = f"only.{tensor}"
    edit_tensors(folder, lambda found: found.pop(key) if replacement is None else found.update({key: replacement}))
    with pytest.raises(ConfigError, match=message) as raised:
        load(folder, FORMATS[name].config, [Linear([[Part("only.weight", (16, 256), range(16), range(256))]])])
    assert key in str(raised.value)


@pytest.mark.parametrize("name", ["awq", "int4", "nvfp4", "mxfp4"])
def test_random_weights_have_no_mean_and_keep_the_inputs_size(name):
    quantization = parse_model_spec(LLAMA | {"quantization_config": FORMATS[name].config}).quantization
    weights = Weights(torch.device("cpu"), torch.float32, Inventory(None, quantization))
    (matrix,) = weights.declare({"": Linear([[Part("only.weight", (512, 1024), range(512), range(1024))]])}).values()
    weights.fill_randomly(0)
    values = matrix.dequantise(torch.float32) * 1024**0.5
    assert isinstance(matrix, W4Matrix) and abs(values.mean()) < 0.005 and abs(values.std() - 1) < 0.01
