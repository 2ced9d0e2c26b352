"""The configs of 4-bit floats: NVFP4 and MXFP4. Activations stay in 16 bits, whatever a config says of them."""

from dataclasses import dataclass
from typing import Self

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.formats import ADVICE, Rule
from shardline.checkpoint.formats.w4 import BLOCKS_MXFP4, MODELOPT_NVFP4, PACKED_MXFP4, PACKED_NVFP4, W4, Scheme
from shardline.checkpoint.module_names import ModuleNames

_PACKED = {16: ("nvfp4-pack-quantized", PACKED_NVFP4), 32: ("mxfp4-pack-quantized", PACKED_MXFP4)}  # By group size.


@dataclass(frozen=True)
class Fp4(W4):
    name, description, methods, group_kind = "fp4", "4-bit floats", ("mxfp4",), ("float", 4)

    @classmethod
    def read(cls, config: Fields) -> Self:
        """From gpt-oss's settings, or from ModelOpt's, of a model or of one module."""
        if config.values.get("quant_method") == "mxfp4":
            return cls((Scheme(BLOCKS_MXFP4, 32),))
        if config.get("group_size", int, 16) != 16:
            raise config.refuse("group_size", f"NVFP4 has groups of 16. {ADVICE}")
        return cls((Scheme(MODELOPT_NVFP4, 16),))

    @classmethod
    def read_groups(cls, groups: list[Fields]) -> Self:
        return cls(tuple(map(_group_scheme, groups)))

    def rules(self) -> tuple[Rule, ...]:
        only_experts = self.schemes[0].layout == BLOCKS_MXFP4
        return (Rule(ModuleNames(frozenset({"experts"})) if only_experts else None, self),)


def _group_scheme(group: Fields) -> Scheme:
    weights = group.section("weights")
    if (size := weights.get("group_size", int)) not in _PACKED:
        raise weights.refuse("group_size", f"4-bit floats have groups of 16 (NVFP4) or 32 (MXFP4). {ADVICE}")
    if not weights.get("symmetric", bool, True):
        raise weights.refuse("symmetric", f"4-bit floats have no zero points. {ADVICE}")
    name, layout = _PACKED[size]
    if group.get("format", str, name) != name:
        raise group.refuse("format", f"4-bit floats in groups of {size} must be {name}. {ADVICE}")
    return Scheme(layout, size)
