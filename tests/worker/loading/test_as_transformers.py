"""Checkpoints whose settings disagree, or that store more or less than usual, are read as transformers reads them."""

import json

import pytest
import torch

from shardline.errors import ConfigError
from tests.checkpoints import YARN_ROPE, edit_config, edit_tensors, save_random_checkpoint
from tests.fp8_checkpoints import BLOCKS, save_fp8_checkpoint
from tests.worker.threaded_gang import ThreadedGang, assert_shardings_match

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
ONE_RANK = [(1, None)]


@pytest.fixture
def tied(tmp_path):
    return save_random_checkpoint(tmp_path, "llama", tie_word_embeddings=True, dtype=torch.bfloat16)


@pytest.mark.parametrize("rows", [slice(None), slice(999, None)], ids=["all rows", "the last row"])
def test_a_stored_head_that_differs_from_its_tied_embedding_is_used(tied, rows):
    def fine_tune(tensors):
        tensors[HEAD] = tensors[EMBEDDING].clone()
        tensors[HEAD][rows] *= -1

    edit_tensors(tied, fine_tune)
    assert_shardings_match(tied, tied, [(1, None), (2, None)])


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}),
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].float()}),
        lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}),
    ],
    ids=["a copy", "a wider copy", "only the head"],
)
def test_an_equal_head_takes_no_memory(tied, edit):
    before = ThreadedGang(tied).weights[0].bytes
    edit_tensors(tied, edit)
    assert assert_shardings_match(tied, tied, ONE_RANK)[0].weights[0].bytes == before


@pytest.mark.parametrize(("name", "shape"), [("lm_head.bias", (1000,)), (HEAD, (1001, 96))])
def test_tying_hides_no_other_tensor_of_the_head(tied, name, shape):
    edit_tensors(tied, lambda tensors: tensors.update({name: torch.ones(shape)}))
    with pytest.raises(ConfigError, match=name):
        ThreadedGang(tied)


@pytest.mark.parametrize(
    "config",
    [
        {"rope_theta": 10000.0, "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}},
        {"rope_theta": 500000.0, "rope_parameters": {"rope_type": "default"}},
        {"rope_theta": 500000.0, "rope_scaling": YARN_ROPE},
        {"rope_parameters": YARN_ROPE | {"attention_factor": 2.0}, "rope_scaling": YARN_ROPE},
        {"rope_parameters": YARN_ROPE, "original_max_position_embeddings": 32},
    ],
)
def test_rope_settings_that_disagree(tmp_path, config):
    edit_config(save_random_checkpoint(tmp_path, "llama"), **config)
    assert_shardings_match(tmp_path, tmp_path, ONE_RANK)


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa"])
def test_absent_keys_take_the_familys_defaults(tmp_path, family):
    path = save_random_checkpoint(tmp_path, family, n_routed_experts=16) / "config.json"
    absent = ("routed_scaling_factor", "n_group", "topk_group", "norm_topk_prob", "rms_norm_eps", "rope_interleave")
    path.write_text(json.dumps({key: each for key, each in json.loads(path.read_text()).items() if key not in absent}))
    assert_shardings_match(tmp_path, tmp_path, ONE_RANK)


def test_a_layer_that_the_config_leaves_out_is_not_taken_for_a_draft_head(tmp_path):
    edit_config(save_random_checkpoint(tmp_path, "glm4_moe"), num_hidden_layers=2)
    with pytest.raises(ConfigError, match=r"unexpected tensor model\.layers\.2"):
        ThreadedGang(tmp_path)


def test_a_zero_point_must_be_zero(tmp_path):
    folder = save_fp8_checkpoint(tmp_path, BLOCKS).folder
    name = "model.layers.0.mlp.up_proj.weight_zero_point"
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.tensor([0.0, 1.0])}))
    with pytest.raises(ConfigError, match=f"{name}.* is not zero"):
        ThreadedGang(folder)
