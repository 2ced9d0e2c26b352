"""Gemma 3 and Gemma 4 match transformers, on contexts of several windows."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from shardline.config.settings import Settings
from shardline.errors import ConfigError
from shardline.models.defaults import model_dtype
from shardline.models.families import load_model_spec, parse_model_spec
from shardline.planning.cards import parse_gpus
from shardline.planning.memory import Layout
from shardline.worker.layers.rope import build_rope
from tests.checkpoints import GEMMA4_MOE, edit_config, edit_tensors, randomise, save_random_checkpoint, tiny_shape
from tests.e2e.reference import LOGPROB_TOLERANCE
from tests.w4_checkpoints import FORMATS, quantise
from tests.worker.threaded_gang import TOKENS, ThreadedGang, assert_shardings_match

SLICED = [(ranks, None) for ranks in (1, 2, 3, 4)]
CONFIGS = Path(__file__).resolve().parents[4] / "shared/configs"
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


@pytest.mark.parametrize(
    ("family", "shape", "shardings"),
    [
        ("gemma3_text", {}, SLICED),
        ("gemma4_text", {}, SLICED),
        ("gemma4_text", {"attention_k_eq_v": False, "final_logit_softcapping": None}, [(2, None)]),
        ("gemma4_text", GEMMA4_MOE, [*SLICED, (2, "linear"), (3, "round_robin"), (4, "linear")]),
    ],
    ids=["3", "4", "4 with values and no cap", "4 MoE"],
)
def test_any_ranks_match_whole_and_in_chunks(tmp_path, family, shape, shardings):
    folder = save_random_checkpoint(tmp_path, family, **shape)
    gang = assert_shardings_match(folder, folder, shardings)[0]
    for chunk in (1, 19):
        assert (gang.logprobs(chunk=chunk) - gang.logprobs()).abs().max() <= LOGPROB_TOLERANCE


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_a_multimodal_checkpoint_serves_text(tmp_path, family):
    text = copy.deepcopy(tiny_shape(f"{family}_text")) | (GEMMA4_MOE if family == "gemma4" else {})
    config = AutoConfig.for_model(family, text_config=text, vision_config=VISION | {"num_key_value_heads": 1})
    torch.manual_seed(0)
    with torch.no_grad():
        model = randomise(AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval())
        expected = model(input_ids=TOKENS[None]).logits[0].log_softmax(1)
    model.save_pretrained(tmp_path)
    assert (ThreadedGang(tmp_path, 2).logprobs() - expected).abs().max() <= LOGPROB_TOLERANCE


def test_nvfp4_experts_beside_a_16_bit_mlp(tmp_path):
    """NVIDIA's release stores the experts one by one."""
    shape, stored = GEMMA4_MOE | {"moe_intermediate_size": 160}, {}
    plain = save_random_checkpoint(tmp_path / "plain", "gemma4_text", **shape)
    edit_tensors(plain, lambda tensors: stored.update(quantise(tensors, "modelopt", r"experts\.")))
    packed = shutil.copytree(plain, tmp_path / "packed")
    edit_tensors(packed, lambda tensors: (tensors.clear(), tensors.update(stored)))
    edit_config(packed, quantization_config=FORMATS["modelopt"].config)
    assert_shardings_match(packed, plain, [(1, None), (3, None), (2, "linear")])


@pytest.mark.skipif(not CONFIGS.exists(), reason="needs the released configs")
@pytest.mark.parametrize("name", ["gemma-3-27b-it", "gemma-4-26B-A4B", "gemma-4-31B-it"])
def test_a_released_config_means_what_transformers_makes_of_it(tmp_path, name):
    """It fills in the defaults, and spells RoPE and the full layers' sizes in another way."""
    AutoConfig.from_pretrained(CONFIGS / name).save_pretrained(tmp_path)
    assert load_model_spec(CONFIGS / name, {}) == load_model_spec(tmp_path, {})


def test_gemma_3_never_runs_in_float16():
    spec, cards = (
        parse_model_spec({"model_type": "gemma3_text", "dtype": "float16"}),
        parse_gpus("H100") + parse_gpus("T4"),
    )
    assert [model_dtype(Settings(""), spec, card) for card in cards] == ["bfloat16", "float32"]
    with pytest.raises(ConfigError, match="overflow"):
        model_dtype(Settings("", dtype="float16"), spec, cards[0])


def test_an_override_of_rope_keeps_the_other_settings(tmp_path):
    folder = save_random_checkpoint(tmp_path, "gemma4_text")
    for override in ({"rope_theta": 77}, {"rope_parameters": {"full_attention": {"rope_theta": 77}}}):
        first, *_, last = (layer.mixer.rope for layer in load_model_spec(folder, override).layers)
        assert (first.theta, last.theta, last.rotated_share) == (1e4, 77, 0.25)


def test_rope_tables_hold_only_the_rotated_pairs_as_the_plan_says():
    spec = parse_model_spec({"model_type": "gemma4_text", "num_hidden_layers": 6, "hidden_size_per_layer_input": 0})
    tables = [build_rope(spec.layers[index].mixer.rope, 64, torch.device("cpu")).cos_sin for index in (0, 5)]
    assert [table.shape[-1] for table in tables] == [128, 64]
    short, long = (
        Layout(Settings("", max_model_len=length, max_num_seqs=1), spec, parse_gpus("H100")[0]).ranks[0].tables
        for length in (64, 128)
    )
    assert 1 < (long - short) / sum(table.nbytes for table in tables) < 1.01  # The rest is one request's row.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size_per_layer_input": 256}, "E2B"),
        ({"num_kv_shared_layers": 2}, "shared KV"),
        ({"attn_logit_softcapping": 50.0}, "soft-capping of attention"),
        ({"use_bidirectional_attention": "all"}, "only causal"),
        ({"rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 1e-3}}}, "2 to"),
        ({"hidden_activation": "relu"}, "hidden_activation"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "set only head_dim"),
        ({"per_layer_config": {"last": {"head_dim": 8}}}, "a layer's number"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(change, message):
    config = tiny_shape("gemma4_text") | {"model_type": "gemma4_text"}
    with pytest.raises(ConfigError, match=message):
        parse_model_spec(config | change)
