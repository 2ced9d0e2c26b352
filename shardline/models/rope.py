"""Rotary position embeddings and their long-context scalings, from `config.json`."""

import math
from dataclasses import dataclass, replace
from typing import Any

from shardline.checkpoint.config_fields import Fields
from shardline.errors import ConfigError

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
_SECTIONS = ("rope_scaling", "rope_parameters")  # As transformers 4 and 5 write them.
_FALLBACKS = ("rope_theta", "partial_rotary_factor")


@dataclass(frozen=True)
class RopeSpec:
    kind: str  # One of ROPE_TYPES.
    theta: float
    dim: int  # The dimensions of a head that are paired.
    interleaved: bool = False  # Dimensions 2i and 2i + 1 are a pair.
    factor: float = 1.0
    original_context: int = 0
    # The band of frequencies that is blended, in turns per original context.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    truncate: bool = True  # YaRN: round that band outwards to whole dimensions.
    amplitude: float = 1.0  # Multiplies cos and sin.
    # Llama 4's query scaling: queries grow by this times ln(1 + the original contexts that precede them).
    query_growth: float = 0.0
    rotated_share: float = 1.0  # Proportional RoPE: only this share of the pairs, the fastest, are rotated.
    mrope_axes: tuple[int, ...] = ()  # M-RoPE: whether each pair turns with an image's time (0), row (1) or column (2).

    @property
    def rotated_pairs(self) -> int:
        return int(self.rotated_share * self.dim) // 2

    @property
    def extended_context(self) -> int:
        """What YaRN stretches the context to, whatever `max_position_embeddings` says."""
        return int(self.original_context * self.factor) if self.kind == "yarn" else 0


def rope_settings(fields: Fields) -> Fields:
    """With transformers' precedence: `rope_scaling` replaces `rope_parameters`, and top-level keys fill its gaps."""
    old, new = (_section(fields, key) for key in _SECTIONS)
    values = {key: fields.values[key] for key in _FALLBACKS if key in fields.values} | (old or new)
    for key in _FALLBACKS:
        if old and key not in old and key in new and new[key] != values.get(key):
            raise ConfigError(
                f"{fields.where} has both 'rope_scaling' and 'rope_parameters', so transformers would drop the "
                f"latter's '{key}' of {new[key]!r}. Move the scaling into 'rope_parameters', and remove 'rope_scaling'."
            )
    if "original_max_position_embeddings" in fields.values:
        values["original_max_position_embeddings"] = fields.values["original_max_position_embeddings"]
    rope = Fields(values, f"the rope settings of {fields.where}")
    for key, value in values.items():
        if isinstance(value, dict):
            raise rope.refuse(key, "settings for each type of layer are not supported")
    return rope


def layer_type_rope_settings(config: Fields, layer_type: str, unset: dict[str, Any]) -> Fields:
    """Where each type of layer has its own. Settings that name no type are those of the full layers."""
    old, new = (_section(config, key) for key in _SECTIONS)
    values = {"rope_theta": unset["rope_theta"]} | (_section(config.section("rope_parameters"), layer_type) or unset)
    if layer_type == "full_attention":
        values |= {key: value for key, value in (new | old).items() if not isinstance(value, dict)}
    return Fields(values, f"the {layer_type} rope settings of {config.where}")


def rope_overrides(config: Fields, overrides: Fields) -> dict[str, Any]:
    """Further overrides, so that the user's RoPE settings win whichever spelling the file has."""
    wanted = {key: overrides.values[key] for key in _FALLBACKS if key in overrides.values}
    wanted |= _section(overrides, "rope_parameters") | _section(overrides, "rope_scaling")
    if not wanted:
        return {}
    stored: dict[str, Any] = {}
    for key in reversed(_SECTIONS):
        if key not in overrides.nulls:
            stored |= _section(config, key)
    for key, value in wanted.items():
        if isinstance(value, dict) and isinstance(stored.get(key), dict):  # One type of layer's settings.
            wanted[key] = stored[key] | value
    original = {key: value for key, value in wanted.items() if key == "original_max_position_embeddings"}
    return {"rope_scaling": None, "rope_parameters": stored | wanted} | original


def _section(fields: Fields, key: str) -> dict[str, Any]:
    values = fields.section(key).values
    return ({"rope_type": values["type"]} if "type" in values else {}) | values


def read_rope(config: Fields, rope: Fields, width: int, interleaved: bool = False, partial: bool = False) -> RopeSpec:
    """From its `rope_settings`, for heads of `width` dimensions. Only a `partial` RoPE may rotate fewer."""
    if width % 2:
        raise ConfigError(f"{config.where} gives heads of {width} dimensions; RoPE needs an even number.")
    if rope.values.get("rope_type") == "proportional":
        if not 2 <= width * (share := rope.get("partial_rotary_factor", float, 1.0)) <= width:
            raise rope.refuse("partial_rotary_factor", f"it must select from 2 to all of a head's {width} dimensions")
        theta, factor = rope.get("rope_theta", float, 10000.0), rope.get("factor", float, 1.0)
        return RopeSpec("proportional", theta, width, interleaved, factor, rotated_share=share)
    share = rope.get("partial_rotary_factor", float, 0.5 if partial else 1.0)
    if share != 1 and not partial:
        raise rope.refuse("partial_rotary_factor", "this architecture rotates whole heads, so it must be 1")
    if int(width * share) not in range(2, width + 1, 2):
        raise rope.refuse("partial_rotary_factor", f"it must select an even number of a head's {width} dimensions")
    kind = rope.get("rope_type", str, "default")
    if kind not in ROPE_TYPES:
        raise rope.refuse("rope_type", f"supported are {', '.join(ROPE_TYPES)}")
    common = (kind, rope.get("rope_theta", float, 10000.0), int(width * share), interleaved)
    if kind == "default":
        return RopeSpec(*common)
    factor = rope.get("factor", float)
    original = rope.get("original_max_position_embeddings", int, config.get("max_position_embeddings", int))
    if kind == "linear":
        return RopeSpec(*common, factor)
    if kind == "llama3":
        slow, fast = rope.get("low_freq_factor", float), rope.get("high_freq_factor", float)
        if fast <= slow:
            raise rope.refuse("high_freq_factor", f"it must exceed low_freq_factor ({slow})")
        return RopeSpec(*common, factor, original, slow, fast)
    amplitude = _yarn_scale(rope, 1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        amplitude = _yarn_scale(rope, rope.get("mscale", float)) / yarn_head_scale(rope)
    return RopeSpec(
        *common,
        factor,
        original,
        slow_turns=rope.get("beta_slow", float, 1.0),
        fast_turns=rope.get("beta_fast", float, 32.0),
        truncate=rope.get("truncate", bool, True),
        amplitude=rope.get("attention_factor", float, amplitude),
    )


def with_mrope(spec: RopeSpec, config: Fields, sections: list[int]) -> RopeSpec:
    """Interleaved M-RoPE. Text has one position on all axes. `sections` is the default count of each axis's pairs."""
    rope = rope_settings(config)
    if len(sections := rope.counts("mrope_section") or sections) != 3:
        raise rope.refuse("mrope_section", "it must have three numbers")
    axes = (pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(spec.rotated_pairs))
    return replace(spec, mrope_axes=tuple(axes))


def yarn_head_scale(rope: Fields) -> float:
    """DeepSeek's YaRN multiplies queries and keys by this, the dimensions without RoPE included."""
    if rope.get("rope_type", str, "default") == "default" or not rope.values.get("mscale_all_dim"):
        return 1.0
    return _yarn_scale(rope, rope.get("mscale_all_dim", float))


def _yarn_scale(rope: Fields, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(rope.get("factor", float), 1))
