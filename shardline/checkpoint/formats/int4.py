"""The configs of 4-bit integers: AWQ, GPTQ, auto-round and compressed-tensors."""

from dataclasses import dataclass
from typing import Self

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.formats import ADVICE, WHOLE, Rule
from shardline.checkpoint.formats.w4 import AWQ, GPTQ, GPTQ_V2, PACKED_INT4, RUN, W4, Layout, Scheme
from shardline.checkpoint.module_names import ModuleNames, parse_module_names

_ACT_ORDER = "act-order (reordered groups) is not supported. Use a release without it, such as an AWQ one"
# For each method: the keys that may name its layout, and the layouts, of which the first is the default.
_LAYOUTS = {
    "awq": (("version", "format"), {"gemm": AWQ}),
    "gptq": (("checkpoint_format", "format"), {"gptq": GPTQ, "gptq_v2": GPTQ_V2}),
    "auto-round": (
        ("packing_format",),
        {
            "auto_round:auto_gptq": GPTQ,
            "auto_round:auto_awq": AWQ,
            "auto_round:gptqmodel": GPTQ_V2,
            "auto_round": GPTQ_V2,
        },
    ),
}


@dataclass(frozen=True)
class Int4(W4):
    overrides: tuple[Rule, ...] = ()

    name, description, methods, group_kind = "int4", "4-bit integers", tuple(_LAYOUTS), ("int", 4)

    @classmethod
    def read(cls, config: Fields) -> Self:
        keys, layouts = _LAYOUTS[config.get("quant_method", str)]
        key = config.spelling(*keys)
        if not (layout := layouts.get(config.get(key, str, next(iter(layouts))).lower())):
            raise config.refuse(key, f"supported are {', '.join(layouts)}. {ADVICE}")
        if config.values.get("is_marlin_format"):
            raise config.refuse("is_marlin_format", f"weights that are stored repacked are not supported. {ADVICE}")
        schemes, rules = [_scheme(config, layout)], []

        def override(modules: ModuleNames, changes: Fields, by_name: bool) -> None:
            if changes.values.get("bits") in (16, 32):
                rules.append(Rule(modules, None))
            else:
                schemes.append(_scheme(Fields(config.values | changes.values, changes.where), layout))
                rules.append(Rule(modules, cls((schemes[-1],)), by_name))

        if has_head := config.get("lm_head", bool, False):
            head = Rule(ModuleNames(frozenset(["lm_head"])), cls((schemes[0],)), by_name=True)
        for pattern in (dynamic := config.section("dynamic")).values:  # GPTQModel's. The first match applies.
            modules = parse_module_names([f"re:{pattern.removeprefix('+:').removeprefix('-:')}"], config, "dynamic")
            if pattern.startswith("-:"):
                rules.append(Rule(modules, None))
            else:
                override(modules, dynamic.section(pattern), has_head and modules.match("lm_head"))
        for name in (extra := config.section("extra_config")).values:  # auto-round's: names, or else patterns.
            modules = parse_module_names([f"re:{name}" if "*" in name else name], config, "extra_config")
            override(modules, extra.section(name), by_name=True)
        return cls(tuple(dict.fromkeys(schemes)), (*rules, head) if has_head else tuple(rules))

    @classmethod
    def read_groups(cls, groups: list[Fields]) -> Self:
        return cls(tuple(map(_group_scheme, groups)))

    def rules(self) -> tuple[Rule, ...]:
        return *self.overrides, *super().rules()


def _scheme(config: Fields, layout: Layout) -> Scheme:
    bits = config.spelling("bits", "w_bit")
    if config.get(bits, int) != 4:
        raise config.refuse(bits, f"only 4-bit integers are supported. {ADVICE}")
    if config.get("data_type", str, "int") != "int":
        raise config.refuse("data_type", f"only 'int' is supported in this packing. {ADVICE}")
    group = _group(config, config.spelling("group_size", "q_group_size"))
    if config.get("desc_act", bool, False) and group != WHOLE and not config.get("static_groups", bool, False):
        raise config.refuse("desc_act", _ACT_ORDER)
    return Scheme(layout, group, zero_points=not config.get("sym", bool, layout != AWQ))


def _group_scheme(group: Fields) -> Scheme:
    weights = group.section("weights")
    if group.get("format", str, "pack-quantized") != "pack-quantized":
        raise group.refuse("format", f"4-bit integers must be pack-quantized. {ADVICE}")
    if group.section("input_activations").values:
        raise group.refuse("input_activations", f"4-bit integers take only 16-bit activations (W4A16). {ADVICE}")
    if weights.values.get("actorder") in (True, "group", "dynamic"):
        raise weights.refuse("actorder", _ACT_ORDER)
    strategy = weights.get("strategy", str, "group")
    if strategy not in ("group", "channel"):
        raise weights.refuse("strategy", f"supported are group and channel. {ADVICE}")
    size = WHOLE if strategy == "channel" else _group(weights, "group_size")
    return Scheme(PACKED_INT4, size, zero_points=not weights.get("symmetric", bool, True))


def _group(config: Fields, key: str) -> int:
    if config.values.get(key) == -1:
        return WHOLE
    if (size := config.get(key, int, 128)) % RUN:
        raise config.refuse(key, f"it must be a multiple of {RUN}, or -1 for one scale a channel. {ADVICE}")
    return size
