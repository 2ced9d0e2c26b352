"""Reading `quantization_config`: which weight formats a checkpoint may use, and which modules it leaves out."""

import re
from collections.abc import Callable
from fnmatch import translate
from functools import cache
from pathlib import Path

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.formats import ADVICE, Format, Quantization
from shardline.checkpoint.formats.fp8 import Fp8, Scheme
from shardline.errors import ConfigError
from shardline.system.files import read_json_object

FORMATS: tuple[type[Format], ...] = (Fp8,)
QUANTISE_WHILE_LOADING = Quantization((Fp8((Scheme(128, 128, "dynamic"),)),), while_loading=True)
_MODELOPT_FILE = "hf_quant_config.json"
QUANTIZATION_FILES = {_MODELOPT_FILE: "ModelOpt", "quantize_config.json": "GPTQ", "quant_config.json": "AWQ"}


def read_quantization(config: Fields) -> Quantization | None:
    section = _section(config)
    if not section.values:
        return None
    method = section.values.get("quant_method")
    if method == "compressed-tensors":
        formats = _read_groups(section)
    elif not (formats := [found for each in FORMATS if method in each.methods and (found := each.read(section))]):
        known = ", ".join(name for each in FORMATS for name in each.methods)
        raise section.refuse("quant_method", f"only {known} and compressed-tensors are supported. {ADVICE}")
    return Quantization(tuple(formats)) if formats else None


def read_ignored(config: Fields) -> Callable[[str], bool]:
    """Whether the config lists a module as unquantised. Only `plan` asks: the loader goes by the stored tensors."""
    section, names, patterns = _section(config), set(), []
    for key in ("modules_to_not_convert", "ignored_layers", "ignore"):
        listed = section.values.get(key) or []
        if not isinstance(listed, list) or not all(isinstance(entry, str) for entry in listed):
            raise section.refuse(key, "it must be a list of module names")
        names |= set(listed)
        try:
            patterns += [re.compile(entry[3:]) for entry in listed if entry.startswith("re:")]
        except re.error as error:
            raise section.refuse(key, f"one of its patterns is broken ({error})") from error
        patterns += [re.compile(translate(entry)) for entry in listed if "*" in entry]

    @cache
    def is_listed(module: str) -> bool:
        words = module.split(".")  # By whole words: mlp.gate is not mlp.gate_proj.
        runs = (".".join(words[start:stop]) for stop in range(len(words) + 1) for start in range(stop))
        return not names.isdisjoint(runs) or any(pattern.match(module) for pattern in patterns)

    return is_listed


def check_quantization_files(folder: Path, declared: Quantization | None) -> None:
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


def _section(config: Fields) -> Fields:
    return config.section(config.spelling("quantization_config", "compression_config"))


def _read_groups(section: Fields) -> list[Format]:
    sparsity, groups = section.section("sparsity_config"), section.section("config_groups")
    if sparsity.get("format", str, "dense") != "dense":
        raise sparsity.refuse("format", f"sparse storage is not supported. {ADVICE}")
    if section.values.get("transform_config"):
        raise section.refuse("transform_config", f"rotated weights are not supported. {ADVICE}")
    taken: dict[type[Format], list[Fields]] = {}
    for group in map(groups.section, groups.values):
        if "weights" not in group.values:  # It calibrates only attention or the KV cache.
            continue
        weights = group.section("weights")
        kind = (weights.values.get("type", "int"), weights.values.get("num_bits", 8))
        if not (owner := next((each for each in FORMATS if each.group_kind == kind), None)):
            key = "num_bits" if any(each.group_kind[0] == kind[0] for each in FORMATS) else "type"
            raise weights.refuse(key, f"only {', '.join(each.description for each in FORMATS)} are supported. {ADVICE}")
        taken.setdefault(owner, []).append(group)
    return [owner.read_groups(own) for owner, own in taken.items()]
