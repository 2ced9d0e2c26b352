"""Derives the GPU tests' bound, by rounding on the CPU wherever a GPU does: bf16, FP8 activations and an FP8 cache."""

import re

import pytest
import torch
import torch.nn.functional as F

from shardline.kernels.formats import Fp8Matrix
from shardline.kernels.matmul import reference as dense
from shardline.kernels.moe import reference as experts
from shardline.kernels.quant.reference import quantise
from tests.checkpoints import edit_tensors
from tests.fp8_bounds import RMS_BOUND, TOP, add_cache_scales, rms_error
from tests.fp8_checkpoints import BLOCKS, FORMATS, WHILE_LOADING, save_fp8_checkpoint
from tests.worker.threaded_gang import ThreadedGang, expected_logprobs

# Over a few dozen positions, the error varies by a third from one text to another.
TOKENS = torch.randint(1000, (192,), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def has_fp8(monkeypatch):
    def linear(x, matrix, output=None):
        inputs = x.float()
        if isinstance(matrix, Fp8Matrix) and matrix.quantise_inputs:
            values, scales = quantise(x, matrix)
            inputs = values.float() * scales.repeat_interleave(matrix.block_columns, 1)[:, : x.shape[1]]
        bias = None if matrix.bias is None else matrix.bias.float()
        return F.linear(inputs, matrix.dequantise(torch.float32), bias).to(x.dtype)

    for module in (dense, experts):
        monkeypatch.setattr(module, "linear", linear)


def emulated_error(saved, **options) -> float:
    gang = ThreadedGang(saved.folder, quantization=saved.quantization, dtype=torch.bfloat16, **options)
    return rms_error(*gang.logprobs(TOKENS).topk(TOP), expected_logprobs(saved.dequantised, TOKENS))


@pytest.mark.parametrize("name", [*FORMATS, WHILE_LOADING])
@pytest.mark.full
def test_rounding_stays_well_within_the_bound(tmp_path, name):
    assert emulated_error(save_fp8_checkpoint(tmp_path, name)) < RMS_BOUND / 1.5


@pytest.mark.full
def test_so_does_an_fp8_cache(tmp_path):
    saved = save_fp8_checkpoint(tmp_path, BLOCKS)
    add_cache_scales(saved.folder)
    assert emulated_error(saved, fp8_cache=True) < RMS_BOUND / 1.5


@pytest.mark.parametrize(
    "projection", ["v_proj", "o_proj", "mlp.up_proj", "mlp.down_proj", "experts.*up_proj", "experts.*down_proj"]
)
@pytest.mark.parametrize("name", [BLOCKS, "compressed-tensors-channel-dynamic"])
@pytest.mark.full
def test_taking_a_neighbours_scale_breaks_the_bound(tmp_path, name, projection):
    def shift(tensors):
        for tensor in [tensor for tensor in tensors if re.search(f"{projection}.weight_scale", tensor)]:
            tensors[tensor] = tensors[tensor].roll(1)

    saved = save_fp8_checkpoint(tmp_path, name)
    edit_tensors(saved.folder, shift)
    assert emulated_error(saved) > RMS_BOUND * 1.5
