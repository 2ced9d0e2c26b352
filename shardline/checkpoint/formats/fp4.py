"""The configs of 4-bit floats: NVFP4 and MXFP4. Activations stay in 16 bits, whatever a config says of them."""

from dataclasses import dataclass
from typing import Self

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.formats import ADVICE
from shardline.checkpoint.formats.w4 import MODELOPT_NVFP4, PACKED_MXFP4, PACKED_NVFP4, W4, Scheme

_PACKED = {16: ("nvfp4-pack-quantized", PACKED_NVFP4), 32: ("mxfp4-pack-quantized", PACKED_MXFP4)}  # By group size.


@dataclass(frozen=True)
class Fp4(W4):
    name, description, methods, group_kind = "fp4", "4-bit floats", (), ("float", 4)

    @classmethod
    def read(cls, config: Fields) -> Self:
        """From ModelOpt's settings, of a model or of one module."""
        if config.get("group_size", int, 16) != 16:
            raise config.refuse("group_size", f"NVFP4 has groups of 16. {ADVICE}")
        return cls((Scheme(MODELOPT_NVFP4, 16),))

    @classmethod
    def read_groups(cls, groups: list[Fields]) -> Self:
        return cls(tuple(map(_group_scheme, groups)))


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
