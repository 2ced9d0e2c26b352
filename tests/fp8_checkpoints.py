"""Writing a checkpoint again in each FP8 format's on-disk layout, beside the weights that it stands for."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

import torch

from tests.checkpoints import PANGU, TINY_LATENTS, edit_config, edit_tensors, save_random_checkpoint

# Wide enough for several blocks. GLM has a dense layer, routed experts and a shared one.
FP8_SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "initializer_range": 0.05,
}
FP8_MOE = FP8_SHAPE | {
    "moe_intermediate_size": 384,
    "n_shared_experts": 1,
    "n_routed_experts": 8,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
}
# As in GLM-5, a head's rows of kv_b_proj straddle blocks, and kv_a_proj_with_mqa ends inside one.
FP8_LATENT = FP8_MOE | {
    "moe_intermediate_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 32,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 96,
    "v_head_dim": 128,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "index_head_dim": 128,
}
_SHAPES = dict.fromkeys(TINY_LATENTS, FP8_LATENT) | {
    "glm4_moe": FP8_MOE,
    PANGU: FP8_MOE | {"qk_nope_dim": 128, "qk_rope_dim": 64, "v_channels": 128},
}
_QUANTISED = r"((?<!\.eh)(?<!weights)_proj|_with_mqa|\.wk|\.wq_b)(\.weight)?$"  # As in the released checkpoints.


class Format(NamedTuple):
    method: str
    strategy: str
    activations: str | None


FORMATS = {
    "-".join(filter(None, (form.method, form.strategy, form.activations))): form
    for form in (
        Format("fp8", "block", "dynamic"),
        Format("fp8", "tensor", "dynamic"),
        Format("fp8", "tensor", "static"),
        Format("compressed-tensors", "tensor", "static"),
        Format("compressed-tensors", "channel", "dynamic"),
        Format("compressed-tensors", "channel", "static"),
        Format("compressed-tensors", "channel", None),
        Format("compressed-tensors", "block", "dynamic"),
    )
}
BLOCKS = "fp8-block-dynamic"
WHILE_LOADING = "while-loading"  # Stands for --quantization fp8 on the plain checkpoint.


class Fp8Checkpoint(NamedTuple):
    folder: Path
    dequantised: Path
    quantization: str | None = None  # The flag that it needs.

    @property
    def flags(self) -> list[str]:
        return ["--quantization", self.quantization] if self.quantization else []


def quantization_config(form: Format) -> dict:
    if form.method == "fp8":
        block = [128, 128] if form.strategy == "block" else None
        return {"quant_method": "fp8", "activation_scheme": form.activations, "weight_block_size": block}
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    inputs = {
        "static": fp8 | {"dynamic": False, "strategy": "tensor"},
        "dynamic": fp8 | {"dynamic": True, "strategy": "group" if form.strategy == "block" else "token"},
    }
    weights = fp8 | {"strategy": form.strategy, "block_structure": [128, 128] if form.strategy == "block" else None}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs.get(form.activations)}
    return {"quant_method": form.method, "format": "float-quantized", "config_groups": {"group_0": group}}


def save_fp8_checkpoint(
    root: Path, name: str, family: str = "glm4_moe", *, quantised: str = _QUANTISED, **config
) -> Fp8Checkpoint:
    """`name` is one of FORMATS, or WHILE_LOADING. Tensors whose names match `quantised` become FP8."""
    folder = save_random_checkpoint(root / "fp8", family, **_SHAPES.get(family, FP8_SHAPE) | config)
    dequantised = shutil.copytree(folder, root / "dequantised")
    form = FORMATS[BLOCKS if name == WHILE_LOADING else name]
    generator, stored = torch.Generator().manual_seed(0), {}

    def quantise_all(tensors: dict[str, torch.Tensor]) -> None:
        for tensor in [tensor for tensor in tensors if re.search(quantised, tensor)]:
            values, scales, tensors[tensor] = _quantise(tensors[tensor], form, name != WHILE_LOADING, generator)
            stored[tensor] = values
            stored[tensor + ("_scale_inv" if form[:2] == ("fp8", "block") else "_scale")] = scales
            if form.activations == "static":
                peak = 16 + 16 * torch.rand(() if form.method == "fp8" else (1,), generator=generator)
                stored[tensor.removesuffix("weight") + "input_scale"] = peak / 448

    edit_tensors(dequantised, quantise_all)
    if name == WHILE_LOADING:
        return Fp8Checkpoint(folder, dequantised, "fp8")
    edit_tensors(folder, lambda tensors: tensors.update(stored))
    edit_config(folder, quantization_config=quantization_config(form))
    return Fp8Checkpoint(folder, dequantised)


def _quantise(weight: torch.Tensor, form: Format, slack: bool, generator: torch.Generator):
    """Returns values, scales and their product. `slack` makes scales differ, so that taking a neighbour's shows."""
    outputs, inputs = weight.shape[-2:]
    block = {"tensor": (outputs, inputs), "channel": (1, inputs), "block": (128, 128)}[form.strategy]
    scales = torch.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
    if slack:
        scales *= 1 + 3 * torch.rand(scales.shape, generator=generator)
    if form.method == "compressed-tensors":
        scales = scales.bfloat16()
    each = scales.float()[..., torch.arange(outputs) // block[0], :][..., torch.arange(inputs) // block[1]]
    values = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
    if form.strategy == "tensor":
        scales = scales.reshape(() if form.method == "fp8" else (1,))
    return values, scales, values.float() * each
