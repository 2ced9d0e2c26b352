"""FP8 (e4m3) weights with a scale for each tensor, channel or block. A projection's tensors say which it has."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple, Self

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.formats import ADVICE, WHOLE, EncodedLinear, Encoding, Format
from shardline.checkpoint.headers import StoredTensor
from shardline.checkpoint.inventory import FLOATS, Inventory
from shardline.checkpoint.tensors import Part, Shape

_FINEST_COLUMNS, _COARSEST_BLOCK = 32, 128  # The former is the depth of one FP8 tensor core instruction.

Activations = Literal["static", "dynamic", "unquantised"]


class Scheme(NamedTuple):
    """One scale serves each block: (WHOLE, WHOLE) is per tensor, and (1, WHOLE) per channel."""

    block_rows: int
    block_columns: int
    activations: Activations
    power_of_two_scales: bool = False  # Dynamic activations' scales are rounded up to one.

    def grid(self, shape: Shape) -> tuple[int, int]:
        """The rows and columns of one matrix's scales."""
        return -(-shape[-2] // (self.block_rows or shape[-2])), -(-shape[-1] // (self.block_columns or shape[-1]))

    @cache  # noqa: B019  # An MoE asks the same for every expert, and there are few schemes.
    def scale_shapes(self, shape: Shape) -> list[Shape]:
        """Writers may drop the last axes where one block spans them."""
        full = (*shape[:-2], *self.grid(shape))
        return [full[: len(full) - dropped] for dropped in range(self[:2].count(WHOLE) + 1)]


class Fp8Packing(NamedTuple):
    shape: Shape
    scale_shape: Shape
    block_rows: int
    block_columns: int
    format: str = "fp8"

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) + 4 * math.prod(self.scale_shape)


@dataclass(frozen=True)
class Fp8(Format):
    schemes: tuple[Scheme, ...]

    name, description, methods, group_kind = "fp8", "symmetric 8-bit floats", ("fp8",), ("float", 8)
    weight_bytes, fp8_inputs, shard_unit = 1, True, _FINEST_COLUMNS

    @classmethod
    def read(cls, config: Fields) -> Self:
        if config.get("fmt", str, "e4m3") not in ("e4m3", "float8_e4m3fn"):
            raise config.refuse("fmt", f"only e4m3 is supported. {ADVICE}")
        activations = config.get("activation_scheme", str, "dynamic")
        if activations not in ("static", "dynamic"):
            raise config.refuse("activation_scheme", "it must be static or dynamic")
        block = _block(config, "weight_block_size") if "weight_block_size" in config.values else (WHOLE, WHOLE)
        scale_format = config.get("scale_fmt", str, "float")
        if scale_format not in ("float", "ue8m0"):
            raise config.refuse("scale_fmt", "it must be ue8m0 or float")
        return cls((Scheme(*block, "static" if activations == "static" else "dynamic", scale_format == "ue8m0"),))

    @classmethod
    def read_groups(cls, groups: list[Fields]) -> Self:
        return cls(tuple(map(_group_scheme, groups)))

    def assume(self, part: Part, quantisable: bool) -> Encoding | None:
        return Encoding(self, self.schemes[0], {}) if quantisable else None

    def recognises(self, stored: Mapping[str, StoredTensor], part: Part) -> bool:
        """A transposed one, as Qwen3-VL-MoE's experts are, must have square blocks and whole runs of rows."""
        is_fp8 = part.name in stored and stored[part.name].dtype == "F8_E4M3"
        if is_fp8 and part.transposed:
            return part.rows.step == 1 and all(each.block_rows == each.block_columns > 1 for each in self.schemes)
        return is_fp8

    def claim(self, inventory: Inventory, part: Part) -> Encoding:
        inventory.claim(part.name, shape := part.stored_shape, dtypes=("F8_E4M3",))
        spellings = (f"{part.name}_scale_inv", f"{part.name}_scale")  # Both multiply.
        if not (scale := inventory.first_present(*spellings)):
            raise inventory.missing(f"{' or '.join(spellings)}, the scale of an FP8 weight")
        fitting = [each for each in self.schemes if inventory.stored[scale].shape in each.scale_shapes(shape)]
        shapes = (fitting or self.schemes)[0].scale_shapes(shape)
        inventory.claim(scale, *shapes, dtypes=(*FLOATS, "F8_E8M0", "U8"))
        input_scale = inventory.first_present(part.sibling("activation_scale")) or part.sibling("input_scale")
        is_static = input_scale in inventory.stored
        scheme = next((each for each in fitting if (each.activations == "static") == is_static), fitting[0])
        # Some writers store the zero points of a symmetric format, or input scales that the config turns off.
        inventory.skip_zero_points(f"{part.name}_zero_point", part.sibling("input_zero_point"))
        inventory.skip(input_scale)
        if scheme.activations != "static":
            return Encoding(self, scheme, {"scale": scale})
        inventory.claim(input_scale, (*part.shape[:-2], 1), part.shape[:-2])
        return Encoding(self, scheme, {"scale": scale, "input_scale": input_scale})

    def pack(self, matrix: EncodedLinear) -> Fp8Packing | None:
        """Uses the largest block that lies within one stored block everywhere."""
        *experts, outputs, inputs = matrix.linear.shape
        rows = columns = _COARSEST_BLOCK
        for index, (part, encoding) in enumerate(matrix.held, 1):
            assert encoding
            end = 0 if matrix.linear.padded and index == len(matrix.held) else len(part.rows)
            rows = math.gcd(rows, encoding.scheme.block_rows or 1, part.rows.start, end)
            if encoding.scheme.block_columns != WHOLE:
                columns = math.gcd(columns, encoding.scheme.block_columns, part.columns.start)
        if columns < _FINEST_COLUMNS:
            return None
        if experts and math.gcd(columns, inputs) >= _FINEST_COLUMNS:  # A partial tile wastes the MoE kernels' work.
            columns = math.gcd(columns, inputs)
        outputs += -outputs % rows
        one_a_row = all(each.scheme.block_columns == WHOLE for each in matrix.encodings)
        scales = (*experts, outputs // rows, 1 if one_a_row else -(-inputs // columns))
        return Fp8Packing((*experts, outputs, inputs), scales, rows, columns)


def _group_scheme(group: Fields) -> Scheme:
    weights, inputs = group.section("weights"), group.section("input_activations")
    activations: Activations = "unquantised"
    if inputs.values:
        activations = "dynamic" if inputs.get("dynamic", bool, False) else "static"
    for fields in (weights, inputs) if inputs.values else (weights,):
        for key, wanted, default in (("type", "float", "int"), ("num_bits", 8, 8), ("symmetric", True, True)):
            if fields.values.get(key, default) != wanted:
                raise fields.refuse(key, f"only {Fp8.description} are supported. {ADVICE}")
    strategy = weights.get("strategy", str, "tensor")
    if strategy == "block":
        return Scheme(*_block(weights, "block_structure"), activations)
    if strategy not in ("tensor", "channel"):
        raise weights.refuse("strategy", f"supported are tensor, channel and block. {ADVICE}")
    return Scheme(1 if strategy == "channel" else WHOLE, WHOLE, activations)


def _block(fields: Fields, key: str) -> tuple[int, int]:
    sizes = fields.counts(key)
    if len(sizes) != 2 or not all(sizes):
        raise fields.refuse(key, "it must give a block's rows and columns, such as [128, 128]")
    return sizes[0], sizes[1]
