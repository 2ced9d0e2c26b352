"""gpt-oss matches transformers, on contexts of several windows."""

import json
import shutil

import pytest
import torch

from shardline.cli.command_line import parse_settings
from shardline.errors import ConfigError
from shardline.kernels.formats import Fp8Matrix, W4Matrix
from shardline.models.families import load_model_spec
from tests.checkpoints import edit_config, edit_tensors, save_random_checkpoint, tiny_shape
from tests.e2e.reference import LOGPROB_TOLERANCE
from tests.models.test_costs import assert_as_the_worker
from tests.w4_checkpoints import GPT_OSS_MXFP4, quantise_gpt_oss
from tests.worker.threaded_gang import ThreadedGang, assert_shardings_match

SHARDINGS = [(1, None), (2, None), (3, None), (4, None), (2, "linear"), (3, "round_robin"), (4, "linear")]


def test_16_bit_experts_match_on_any_ranks_whole_and_in_chunks(tmp_path):
    folder = save_random_checkpoint(tmp_path, "gpt_oss")
    gang = assert_shardings_match(folder, folder, SHARDINGS)[0]
    for chunk in (1, 19):
        assert (gang.logprobs(chunk=chunk) - gang.logprobs()).abs().max() <= LOGPROB_TOLERANCE


@pytest.mark.parametrize("width", [96, 160], ids=["square and narrower than four ranks", "uneven"])
def test_the_released_layout_matches_and_stays_in_4_bits(tmp_path, width):
    torch.manual_seed(0)
    plain, stored = save_random_checkpoint(tmp_path / "plain", "gpt_oss", intermediate_size=width), {}
    edit_tensors(plain, lambda tensors: stored.update(quantise_gpt_oss(tensors)))
    packed = shutil.copytree(plain, tmp_path / "packed")
    edit_tensors(packed, lambda tensors: (tensors.clear(), tensors.update(stored)))
    edit_config(packed, quantization_config=GPT_OSS_MXFP4)
    for gang in assert_shardings_match(packed, plain, SHARDINGS):
        for model in gang.models[:3]:
            assert all(isinstance(stack, W4Matrix) for stack in model.mlps[0]._experts[1:3])
    assert_as_the_worker(load_model_spec(packed, {}), packed, tensor_parallel_size=3)


def test_quantising_while_loading_keeps_the_weights_in_their_places(tmp_path):
    folder = save_random_checkpoint(tmp_path, "gpt_oss", intermediate_size=192)
    plain, fp8 = (ThreadedGang(folder, 2, quantization=each).models[1].mlps[0]._experts for each in (None, "fp8"))
    for exact, rounded in zip(plain[1:3], fp8[1:3], strict=True):
        assert isinstance(rounded, Fp8Matrix)
        assert torch.dist(rounded.dequantise(torch.float32), exact.values) < 0.04 * exact.values.norm()


def test_another_clamp_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"'swiglu_limit'.*only 7"):
        load_model_spec(save_random_checkpoint(tmp_path, "gpt_oss"), {"swiglu_limit": 10})


@pytest.mark.parametrize("flag", ["mxfp4", "gpt_oss_mxfp4"])
def test_the_quantization_flag_takes_vllms_names(tmp_path, flag):
    (tmp_path / "config.json").write_text(json.dumps(tiny_shape("gpt_oss") | {"model_type": "gpt_oss"}))
    edit_config(tmp_path, quantization_config=GPT_OSS_MXFP4)
    assert load_model_spec(tmp_path, {}, parse_settings(["m", "-q", flag]).quantization).has_4_bits
