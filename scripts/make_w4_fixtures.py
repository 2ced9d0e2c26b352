"""Write tests/stored/w4: one small matrix in each 4-bit format, packed and dequantised by the format's own library.

It needs compressed-tensors, auto-round and nvidia-modelopt. Tests tile these matrices into whole models.
"""

import importlib
from pathlib import Path

import numpy as np
import torch
from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
from compressed_tensors.compressors import MXFP4PackedCompressor, NVFP4PackedCompressor, PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.quantization.qtensor import NVFP4QTensor

FOLDER = Path(__file__).parents[1] / "tests" / "stored" / "w4"
OUTPUTS, INPUTS = 32, 128


def random_linear() -> torch.nn.Linear:
    """Every 16 inputs of a row have a size of their own, so that a misplaced scale shows."""
    linear = torch.nn.Linear(INPUTS, OUTPUTS, bias=False).requires_grad_(False)
    sizes = 0.02 + 0.14 * torch.rand(OUTPUTS, INPUTS // 16, 1)
    linear.weight.copy_((sizes * torch.randn(OUTPUTS, INPUTS // 16, 16)).flatten(1))
    return linear


def int4_grid(weight: torch.Tensor, group: int, symmetric: bool) -> tuple[torch.Tensor, torch.Tensor]:
    low, high = weight.unflatten(1, (-1, group)).aminmax(dim=2)
    scales = (2 * torch.maximum(-low, high) if symmetric else high - low).div(15).half().float()
    return scales, torch.full_like(scales, 8) if symmetric else (-low / scales).round()


def awq() -> dict:
    linear = random_linear()
    scales, zeros = int4_grid(linear.weight, 64, symmetric=False)
    packed = WQLinear_GEMM.from_linear(linear, 4, 64, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    weight = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 64).T
    return packed.state_dict() | {"dequantised": weight}


def gptq(module: str, group: int, symmetric: bool) -> dict:
    linear = random_linear()
    packed = importlib.import_module(f"auto_round_extension.torch.{module}").QuantLinear(
        4, group, INPUTS, OUTPUTS, False
    )
    packed.device = "cpu"
    packed.pack(linear, *int4_grid(linear.weight, group, symmetric))
    stored = dict(packed.state_dict())
    packed.scales = packed.scales.float()
    return stored | {"dequantised": packed(torch.eye(INPUTS)).T}


def compressed(compressor: type, scheme: QuantizationScheme) -> dict:
    weight, arguments, state = random_linear().weight.bfloat16(), scheme.weights, {}
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(*weight.aminmax())
    low, high = weight.unflatten(1, (-1, arguments.group_size or INPUTS)).aminmax(dim=2)
    scale, zero_point = calculate_qparams(low, high, arguments, state.get("weight_global_scale"))
    stored = compressor.compress(
        state | {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}, scheme
    )
    wide = stored | ({"weight_scale": stored["weight_scale"].float()} if arguments.type == "int" else {})
    if second := state.get("weight_global_scale"):  # It would round the product to bfloat16. Without this, it is exact.
        wide["weight_global_scale"] = torch.ones(1)
    return stored | {"dequantised": compressor.decompress(wide, scheme)["weight"].float() / (second or 1)}


def compressed_int4(**arguments: object) -> dict:
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(num_bits=4, **arguments))
    return compressed(PackedQuantizationCompressor, scheme)


def modelopt() -> dict:
    packed, scale, second = NVFP4QTensor.quantize(random_linear().weight, 16)
    stored = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": second}
    return stored | {
        "dequantised": packed.dequantize(torch.float32, scale=scale, double_scale=second, block_sizes={-1: 16})
    }


def main() -> None:
    torch.manual_seed(0)
    fixtures = {
        "awq": awq(),
        "gptq": gptq("qlinear_torch_zp", 128, symmetric=True),
        "gptq-asymmetric": gptq("qlinear_torch_zp", 32, symmetric=False),
        "gptq-v2": gptq("qlinear_torch", 64, symmetric=False),
        "int4": compressed_int4(group_size=128),
        "int4-asymmetric": compressed_int4(group_size=64, symmetric=False),
        "int4-channel": compressed_int4(strategy="channel", symmetric=False),
        "nvfp4": compressed(NVFP4PackedCompressor, preset_name_to_scheme("NVFP4A16", ["Linear"])),
        "mxfp4": compressed(MXFP4PackedCompressor, preset_name_to_scheme("MXFP4A16", ["Linear"])),
        "modelopt": modelopt(),
    }
    FOLDER.mkdir(exist_ok=True)
    for name, tensors in fixtures.items():
        arrays = {}
        for role, tensor in tensors.items():  # As bytes, since numpy lacks some of the dtypes.
            key = f"{role}:{str(tensor.dtype).removeprefix('torch.')}"
            arrays[key] = tensor.contiguous()[..., None].view(torch.uint8).numpy()
        np.savez_compressed(FOLDER / name, **arrays)
        print(name, {role: (tensor.dtype, *tensor.shape) for role, tensor in tensors.items()})


if __name__ == "__main__":
    main()
