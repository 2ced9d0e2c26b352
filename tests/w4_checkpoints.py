"""4-bit checkpoints of any size, tiled from small matrices that each format's own library packed and dequantised.

scripts/make_w4_fixtures.py wrote those. Tiles are whole words and groups, so nothing here knows what the bits mean.
"""

import re
import shutil
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.checkpoints import edit_config, edit_tensors, save_random_checkpoint

PROJECTIONS = r"(_proj|_proj_with_mqa|\.w[123]|indexer\.w(k|q_b))(\.weight)?$"
# Ranks cut these inside groups, and the last groups are partial.
SHAPE = {"num_hidden_layers": 2, "hidden_size": 160, "intermediate_size": 416, "head_dim": 32}
MOE_SHAPE = SHAPE | {"moe_intermediate_size": 160, "n_routed_experts": 8}
_OUTPUTS, _INPUTS = 32, 128  # Of a fixture.


class W4Format(NamedTuple):
    group: int | None  # None is one scale a channel.
    config: dict


def compressed(form, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "strategy": "group"} | weights}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}


def gptq(group, **settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": group, "desc_act": False} | settings


FORMATS = {
    "awq": W4Format(64, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}),
    "gptq": W4Format(128, gptq(128, sym=True)),
    "gptq-asymmetric": W4Format(32, gptq(32, sym=False)),
    "gptq-v2": W4Format(64, gptq(64, sym=False, checkpoint_format="gptq_v2")),
    "int4": W4Format(128, compressed("pack-quantized", group_size=128, actorder="weight")),
    "int4-asymmetric": W4Format(64, compressed("pack-quantized", group_size=64, symmetric=False)),
    "int4-channel": W4Format(None, compressed("pack-quantized", strategy="channel", symmetric=False)),
    "nvfp4": W4Format(16, compressed("nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16)),
    "mxfp4": W4Format(32, compressed("mxfp4-pack-quantized", type="float", group_size=32)),
    "modelopt": W4Format(16, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}
GPT_OSS_MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


@cache
def fixture(name):
    with np.load(Path(__file__).parent / "stored" / "w4" / f"{name}.npz") as arrays:
        return {
            role: torch.from_numpy(arrays[key]).view(getattr(torch, dtype))[..., 0]
            for key in arrays
            for role, dtype in [key.split(":")]
        }


def tile(name, outputs, inputs, generator, exponent=0):
    """A random projection's tensors, by suffix. "dequantised" is its weights, about 0.1 * 2**exponent in size."""
    group, tensors = FORMATS[name].group, {}
    width = group or 32
    grid = (-(-outputs // 8), -(-inputs // width))
    rows = torch.randint(_OUTPUTS // 8, grid if group else (grid[0], 1), generator=generator)
    columns = torch.randint(_INPUTS // width, grid, generator=generator)
    if "fp4" in name or name == "modelopt":  # Projections that share a matmul have different second scales.
        exponent -= int(torch.randint(2, (), generator=generator))
    for role, stored in fixture(name).items():
        if role == "weight_shape":
            tensors[role] = torch.tensor([outputs, inputs])
        elif stored.ndim < 2:
            tensors[role] = stored * 2.0 ** (-exponent if role == "weight_global_scale" else exponent)
        else:
            is_transposed = role in ("qweight", "qzeros", "scales")
            source = stored.T if is_transposed else stored
            source = source.view(torch.uint8) if source.itemsize == 1 else source
            size = (-(-outputs * len(source) // _OUTPUTS), -(-inputs * source.shape[1] // _INPUTS))
            if not group and source.shape[1] == 1:
                whole = source.unflatten(0, (_OUTPUTS // 8, -1))[rows[:, 0]].flatten(0, 1)
            else:
                tiles = source.unflatten(1, (_INPUTS // width, -1)).unflatten(0, (_OUTPUTS // 8, -1))
                whole = tiles[rows, :, columns].transpose(1, 2).flatten(2).flatten(0, 1)
            whole = whole[: size[0], : size[1] if group or source.shape[1] > 1 else 1]
            if whole.is_floating_point():
                whole = whole * 2.0**exponent
            elif name == "mxfp4" and role == "weight_scale":
                whole = (whole.int() + exponent).to(torch.uint8)
            tensors[role] = (whole.T if is_transposed else whole).contiguous().view(stored.dtype)
    if name.startswith("gptq"):
        tensors["g_idx"] = torch.arange(inputs, dtype=torch.int32) // group
    return tensors


def quantise(tensors, name, quantised=PROJECTIONS, exponent=0):
    """Overwrite the projections among `tensors` with random 4-bit weights. Returns all, as the format stores them."""
    stored, generator = {}, torch.Generator().manual_seed(0)
    for key, tensor in tensors.items():
        if not re.search(quantised, key):
            stored[key] = tensor
            continue
        modules = {key.removesuffix(".weight"): tensor}
        if tensor.ndim == 3:  # transformers holds experts fused.
            experts, _, fused = key.rpartition(".")
            names = ("gate_proj", "up_proj") if fused == "gate_up_proj" else (fused,)
            modules = {
                f"{experts}.{index}.{projection}": weight
                for index, expert in enumerate(tensor)
                for projection, weight in zip(names, expert.chunk(len(names)), strict=True)
            }
        for module, weight in modules.items():
            packed = tile(name, *weight.shape, generator, exponent)
            weight.copy_(packed.pop("dequantised"))
            stored |= {f"{module}.{role}": each for role, each in packed.items()}
    return stored


def quantise_gpt_oss(tensors, exponent=0):
    """Likewise for its experts. transformers says what the random bits mean."""
    stored = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        like = {"dtype": torch.uint8, "device": tensors[name].device}
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), **like)
        scales = torch.randint(3, blocks.shape[:3], **like) + (121 + exponent)
        tensors[name].copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        stored |= {f"{name}_blocks": blocks.cpu(), f"{name}_scales": scales.cpu()}
    return stored


class Saved(NamedTuple):
    folder: Path
    dequantised: Path


def save_w4_checkpoint(folder, name, family="glm4_moe", quantised=PROJECTIONS, **shape):
    plain, stored = save_random_checkpoint(folder / "dequantised", family, **MOE_SHAPE | shape), {}
    edit_tensors(plain, lambda tensors: stored.update(quantise(tensors, name, quantised)))
    packed = shutil.copytree(plain, folder / "packed")
    edit_tensors(packed, lambda tensors: (tensors.clear(), tensors.update(stored)))
    edit_config(packed, quantization_config=FORMATS[name].config)
    return Saved(packed, plain)
