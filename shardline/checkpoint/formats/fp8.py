"""The FP8 formats that a checkpoint's `quantization_config` allows. Its tensors say which linear is in which."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from shardline.checkpoint.config_fields import Fields
from shardline.errors import ConfigError
from shardline.files import read_json_object

WHOLE = 0  # A block that spans its axis.
FINEST_BLOCK_COLUMNS = 32  # The depth of one FP8 matrix instruction.
_ADVICE = "Use the model's FP8 or bf16 release"
_MODELOPT_FILE = "hf_quant_config.json"
QUANTIZATION_FILES = {_MODELOPT_FILE: "ModelOpt", "quantize_config.json": "GPTQ", "quant_config.json": "AWQ"}

Activations = Literal["static", "dynamic", "unquantised"]


class Scheme(NamedTuple):
    """One scale serves each block: (WHOLE, WHOLE) is per tensor, and (1, WHOLE) per channel."""

    block_rows: int
    block_columns: int
    activations: Activations
    power_of_two_scales: bool = False  # Dynamic activations' scales are rounded up to one.


@dataclass(frozen=True)
class Fp8Spec:
    schemes: tuple[Scheme, ...]
    while_loading: bool = False  # The checkpoint itself is not quantised.


QUANTISE_WHILE_LOADING = Fp8Spec((Scheme(128, 128, "dynamic"),), while_loading=True)


def parse_fp8_spec(config: Fields) -> Fp8Spec | None:
    fields = config.section(config.spelling("quantization_config", "compression_config"))
    if not fields.values:
        return None
    method = fields.values.get("quant_method")
    if method == "fp8":
        return Fp8Spec((_fp8_scheme(fields),))
    if method != "compressed-tensors":
        raise fields.refuse("quant_method", f"only fp8 and compressed-tensors FP8 are supported. {_ADVICE}")
    sparsity = fields.section("sparsity_config")
    if sparsity.get("format", str, "dense") != "dense":
        raise sparsity.refuse("format", f"sparse storage is not supported. {_ADVICE}")
    if fields.values.get("transform_config"):
        raise fields.refuse("transform_config", f"rotated weights are not supported. {_ADVICE}")
    # Calibrating only attention or the KV cache leaves groups without weights, or no groups.
    groups = [fields.section("config_groups").section(name) for name in fields.section("config_groups").values]
    schemes = tuple(_compressed_scheme(group) for group in groups if "weights" in group.values)
    return Fp8Spec(schemes) if schemes else None


def check_quantization_files(folder: Path, declared: Fp8Spec | None) -> None:
    """Some tools record their format in a file of their own, and leave config.json as it was."""
    for name, tool in QUANTIZATION_FILES.items():
        if not (path := folder / name).exists():
            continue
        if name == _MODELOPT_FILE:
            fields = Fields(read_json_object(path), str(path))
            algorithm = fields.section("quantization").values.get("quant_algo", fields.values.get("quant_algo"))
            if algorithm is None or (declared and str(algorithm).startswith("FP8")):  # None: only the KV cache.
                continue
            tool += f" ({algorithm})"
        elif declared:
            continue
        raise ConfigError(
            f"{path} says that the weights are quantised with {tool}, which is not supported. Use the model's bf16 "
            "release, or one whose config.json declares fp8 or compressed-tensors FP8."
        )


def _fp8_scheme(fields: Fields) -> Scheme:
    if fields.get("fmt", str, "e4m3") != "e4m3":
        raise fields.refuse("fmt", f"only e4m3 is supported. {_ADVICE}")
    activations = fields.get("activation_scheme", str, "dynamic")
    if activations not in ("static", "dynamic"):
        raise fields.refuse("activation_scheme", "it must be static or dynamic")
    block = _block(fields, "weight_block_size") if "weight_block_size" in fields.values else (WHOLE, WHOLE)
    scale_format = fields.get("scale_fmt", str, "float")
    if scale_format not in ("float", "ue8m0"):
        raise fields.refuse("scale_fmt", "it must be ue8m0 or float")
    return Scheme(*block, "static" if activations == "static" else "dynamic", scale_format == "ue8m0")


def _compressed_scheme(group: Fields) -> Scheme:
    weights, inputs = group.section("weights"), group.section("input_activations")
    _require_fp8(weights)
    activations: Activations = "unquantised"
    if inputs.values:
        _require_fp8(inputs)
        activations = "dynamic" if inputs.get("dynamic", bool, False) else "static"
    strategy = weights.get("strategy", str, "tensor")
    if strategy == "block":
        return Scheme(*_block(weights, "block_structure"), activations)
    if strategy not in ("tensor", "channel"):
        raise weights.refuse("strategy", f"supported are tensor, channel and block. {_ADVICE}")
    return Scheme(1 if strategy == "channel" else WHOLE, WHOLE, activations)


def _require_fp8(fields: Fields) -> None:
    for key, wanted, default in (("type", "float", "int"), ("num_bits", 8, 8), ("symmetric", True, True)):
        if fields.values.get(key, default) != wanted:
            raise fields.refuse(key, f"only symmetric 8-bit floats are supported. {_ADVICE}")


def _block(fields: Fields, key: str) -> tuple[int, int]:
    sizes = fields.counts(key)
    if len(sizes) != 2 or not all(sizes):
        raise fields.refuse(key, "it must give a block's rows and columns, such as [128, 128]")
    return sizes[0], sizes[1]
