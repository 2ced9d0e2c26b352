"""Mixtures of experts and FP8 through real servers on a GPU. Several of these tests can share one."""

import pytest
import torch

from tests.checkpoints import TINY_MOES, load_reference, save_random_checkpoint
from tests.e2e.reference import assert_serves_like_transformers, reference_logprobs, serve_mixed_prompts
from tests.fp8_bounds import RMS_BOUND, TOP, add_cache_scales, rms_error
from tests.fp8_checkpoints import BLOCKS, FORMATS, WHILE_LOADING, Fp8Checkpoint, save_fp8_checkpoint

pytestmark = pytest.mark.gpu

# A worker counts what its neighbours take while it starts against its share. So the share is wide, and the pool small.
ON_GPU = ("--device", "cuda", "--gpu-memory-utilization", 0.4, "--num-gpu-blocks-override", 128, "--max-num-seqs", 8)
SHARE_GPUS = {"SHARDLINE_SHARE_GPUS": "1"}


def assert_within_bound(saved: Fp8Checkpoint, *flags: object) -> None:
    flags = (*ON_GPU, "--dtype", "bfloat16", *saved.flags, *flags)
    replies = serve_mixed_prompts(saved.folder, *flags, top=TOP, env=SHARE_GPUS)
    model = load_reference(saved.dequantised)
    expected = torch.cat([reference_logprobs(model, prompt, reply.token_ids) for prompt, reply in replies])
    tops = [position.top for _, reply in replies for position in reply.logprobs]
    reported, ids = torch.tensor([[*top.values()] for top in tops]), torch.tensor([[*top] for top in tops])
    assert rms_error(reported, ids, expected) < RMS_BOUND


@pytest.mark.parametrize("family", TINY_MOES)
def test_moe_models_match_transformers_in_float32(tmp_path, family):
    assert_serves_like_transformers(save_random_checkpoint(tmp_path, family), *ON_GPU)


@pytest.mark.parametrize("name", [*FORMATS, WHILE_LOADING])
def test_each_fp8_format(tmp_path, name):
    assert_within_bound(save_fp8_checkpoint(tmp_path, name))


@pytest.mark.parametrize("flags", [[], ["--enable-expert-parallel"]], ids=["blocks-cut", "whole-experts"])
def test_fp8_on_two_ranks(tmp_path, flags):
    assert_within_bound(save_fp8_checkpoint(tmp_path, BLOCKS), "-tp", 2, "--disable-custom-all-reduce", *flags)


def test_an_fp8_cache(tmp_path):
    saved = save_fp8_checkpoint(tmp_path, BLOCKS)
    add_cache_scales(saved.folder)
    assert_within_bound(saved, "--kv-cache-dtype", "fp8")
