"""Reading `quantization_config`: which weight formats a checkpoint may use, and which modules it puts in each."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.formats import ADVICE, WHOLE, Format, Quantization, Rule
from shardline.checkpoint.formats.fp4 import Fp4
from shardline.checkpoint.formats.fp8 import Fp8, Scheme
from shardline.checkpoint.formats.int4 import Int4
from shardline.checkpoint.module_names import parse_module_names, read_module_names
from shardline.errors import ConfigError
from shardline.system.files import read_json_object

FORMATS: tuple[type[Format], ...] = (Fp8, Int4, Fp4)
QUANTISE_WHILE_LOADING = Quantization((Fp8((Scheme(128, 128, "dynamic"),)),), while_loading=True)
# Some tools record their settings in a file of their own, and leave config.json as it was.
QUANTIZATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_MODELOPT_FP8 = {"FP8": Scheme(WHOLE, WHOLE, "static"), "FP8_PER_CHANNEL_PER_TOKEN": Scheme(1, WHOLE, "dynamic")}
_MODELOPT_FP4 = ("NVFP4", "W4A16_NVFP4")
# Other values of --quantization have a `quant_method` in their name.
_FLAG_METHODS = {"moe_wna16": ("awq", "gptq"), "inc": ("auto-round",)}
_IGNORE_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")

_Reading = tuple[list[Format], list[Rule]]


def read_quantization(config: Fields, folder: Path | None = None) -> Quantization | None:
    """From `config.json`, or else from a tool's own file in the `folder`."""
    section = config.section(config.spelling("quantization_config", "compression_config"))
    method = str(section.values.get("quant_method", "modelopt"))
    is_complete = not method.startswith("modelopt") or "quant_algo" in section.values
    declared = _read(section) if is_complete else None
    for name, tool in QUANTIZATION_FILES.items():
        if not folder or not (path := folder / name).exists() or (is_complete and tool != "modelopt"):
            continue
        fields = Fields(read_json_object(path), str(path))
        values = fields.section("quantization").values or fields.values
        if "fp8" in _names(declared) and str(values.get("quant_algo")).startswith("FP8"):
            continue  # Whichever kind it is, config.json describes it.
        found = _read(Fields({"quant_method": tool} | values, str(path)))
        if not is_complete:
            return found
        if found and not _names(found) <= _names(declared):
            raise ConfigError(
                f"{path} says that the weights are {values.get('quant_algo')}, but {section.where} says {method}. "
                "Remove the one that is stale."
            )
    if not is_complete and section.values:
        key = "quant_algo" if "quant_method" in section.values else "quant_method"
        raise ConfigError(f"{section.where} has no '{key}' to say how the weights are stored. {ADVICE}.")
    return declared


def apply_quantization_flag(flag: str | None, stored: Quantization | None) -> Quantization | None:
    """`--quantization fp8` quantises a 16-bit checkpoint. Otherwise the flag only has to agree with the checkpoint."""
    if flag is None or (stored and (stored.method in _FLAG_METHODS.get(flag, flag) or _names(stored) == {flag})):
        return stored
    if stored:
        raise ConfigError(f"--quantization is {flag}, but the checkpoint is {stored.method}. Leave the flag out.")
    if flag != "fp8":
        raise ConfigError(
            f"--quantization is {flag}, but the checkpoint is not quantised, and only fp8 can be applied while "
            f"loading. Serve a release of the model in {flag}, or pass --quantization fp8."
        )
    return QUANTISE_WHILE_LOADING


def _names(quantization: Quantization | None) -> set[str]:
    return {each.name for each in quantization.formats} if quantization else set()


def _read(section: Fields) -> Quantization | None:
    method = section.get("quant_method", str, "modelopt")
    if method == "compressed-tensors":
        formats, rules = _read_groups(section)
    elif method.startswith("modelopt"):
        method, (formats, rules) = "modelopt", _read_modelopt(section)
    elif formats := [found for each in FORMATS if method in each.methods and (found := each.read(section))]:
        rules = [rule for each in formats for rule in each.rules()]
    else:
        known = ", ".join(name for each in FORMATS for name in each.methods)
        raise section.refuse("quant_method", f"only {known}, compressed-tensors and modelopt are supported. {ADVICE}")
    ignored = [Rule(read_module_names(section, key), None) for key in _IGNORE_KEYS if section.values.get(key)]
    return Quantization(tuple(formats), method=method, rules=(*ignored, *rules)) if formats else None


def _read_groups(section: Fields) -> _Reading:
    sparsity, groups = section.section("sparsity_config"), section.section("config_groups")
    if sparsity.get("format", str, "dense") != "dense":
        raise sparsity.refuse("format", f"sparse storage is not supported. {ADVICE}")
    if section.values.get("transform_config"):
        raise section.refuse("transform_config", f"rotated weights are not supported. {ADVICE}")
    taken: defaultdict[type[Format], list[Fields]] = defaultdict(list)
    named, general = [], []
    for group in map(groups.section, groups.values):
        if "weights" not in group.values:  # It calibrates only attention or the KV cache.
            continue
        if len(groups.values) == 1:
            group = Fields({"format": section.values.get("format")} | group.values, group.where)
        weights = group.section("weights")
        kind = (weights.values.get("type", "int"), weights.values.get("num_bits", 8))
        if not (owner := next((each for each in FORMATS if each.group_kind == kind), None)):
            key = "num_bits" if any(each.group_kind[0] == kind[0] for each in FORMATS) else "type"
            known = ", ".join(each.description for each in FORMATS)
            raise weights.refuse(key, f"{kind[0]}{kind[1]} is not supported, only {known}. {ADVICE}")
        taken[owner].append(group)
        own, targets = owner.read_groups([group]), read_module_names(group, "targets")
        named.append(Rule(targets, own, by_name=True))
        if "targets" not in group.values or any(name[:1].isupper() for name in targets.names):  # A class: Linear.
            general.append(Rule(None, own))
    return [owner.read_groups(own) for owner, own in taken.items()], named + general


def _read_modelopt(section: Fields) -> _Reading:
    """Its `config_groups` can contradict `quantized_layers`, which is right."""
    if "quant_algo" not in section.values:  # Only the KV cache is calibrated.
        return [], []
    if section.values["quant_algo"] != "MIXED_PRECISION":
        only = _modelopt_format(section)
        return [only], list(only.rules())
    layers, modules = section.section("quantized_layers"), defaultdict[Format, list[str]](list)
    for name in layers.values:
        modules[_modelopt_format(layers.section(name))].append(name)
    if not modules:
        raise section.refuse("quantized_layers", "MIXED_PRECISION must list each quantised module there")
    rules = [Rule(parse_module_names(own, section, "quantized_layers"), each, True) for each, own in modules.items()]
    fp8 = [each for each in modules if isinstance(each, Fp8)]
    merged = [replace(fp8[0], schemes=tuple(each.schemes[0] for each in fp8))] if fp8 else []
    return [*(each for each in modules if each not in fp8), *merged], rules


def _modelopt_format(config: Fields) -> Format:
    if (algorithm := config.get("quant_algo", str)) in _MODELOPT_FP4:
        return Fp4.read(config)
    if algorithm not in _MODELOPT_FP8:
        raise config.refuse("quant_algo", f"supported are {', '.join([*_MODELOPT_FP8, *_MODELOPT_FP4])}. {ADVICE}")
    return Fp8((_MODELOPT_FP8[algorithm],))
