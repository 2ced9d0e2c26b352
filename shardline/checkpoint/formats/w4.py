"""4-bit weights: how each tool stores a projection, and the one layout that all are repacked into."""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from shardline.checkpoint.formats import ADVICE, WHOLE, EncodedLinear, Encoding, Format
from shardline.checkpoint.headers import ITEM_BYTES, StoredTensor
from shardline.checkpoint.inventory import Inventory
from shardline.checkpoint.tensors import Part, Shape
from shardline.errors import ConfigError

RUN = 32  # The kernels read a row's inputs in runs of this many.
_LARGEST_GROUP = 128  # Of the kernels. A larger one's scale is repeated.
_FLOATS = ("F16", "BF16", "F32")


class Layout(NamedTuple):
    """How a tool stores a projection. Tensors are named by what follows the module's name."""

    codes: str
    code_dtype: str
    code_span: tuple[int, int]  # The outputs and inputs whose codes one element holds.
    scales: str
    scale_dtypes: tuple[str, ...]
    zeros: str | None = None  # int32, with eight outputs' zero points in each.
    tensor_scale: str | None = None  # NVFP4's second scale.
    inputs_first: bool = False  # Every tensor is [inputs, outputs].
    interleaved: bool = False  # A word's nibbles are outputs 0, 2, 4, 6, 1, 3, 5, 7.
    zero_offset: int = 0  # To add to a stored zero point.
    tensor_scale_divides: bool = False
    element: Shape = ()  # The shape of one element of the codes, if it is several values.


AWQ = Layout("qweight", "I32", (8, 1), "scales", _FLOATS, "qzeros", inputs_first=True, interleaved=True)
GPTQ_V2 = Layout("qweight", "I32", (1, 8), "scales", _FLOATS, "qzeros", inputs_first=True)
GPTQ = GPTQ_V2._replace(zero_offset=1)
MODELOPT_NVFP4 = Layout("weight", "U8", (1, 2), "weight_scale", ("F8_E4M3",), tensor_scale="weight_scale_2")
BLOCKS_MXFP4 = Layout("blocks", "U8", (1, 32), "scales", ("U8",), element=(16,))  # gpt-oss's.
# Those of compressed-tensors.
PACKED_INT4 = Layout("weight_packed", "I32", (1, 8), "weight_scale", ("BF16", "F16", "F32"), "weight_zero_point")
PACKED_MXFP4 = Layout("weight_packed", "U8", (1, 2), "weight_scale", ("U8", "F8_E8M0"))
PACKED_NVFP4 = MODELOPT_NVFP4._replace(
    codes="weight_packed", tensor_scale="weight_global_scale", tensor_scale_divides=True
)


class Scheme(NamedTuple):
    layout: Layout
    group: int  # The inputs that share a scale, or WHOLE.
    zero_points: bool = False  # Or else all are 8.
    stored_scale_dtype: str | None = None  # Known once the tensors are.

    @property
    def scale_dtype(self) -> str:
        return self.stored_scale_dtype or self.layout.scale_dtypes[0]

    def slices(self, role: str, shape: Shape, rows: range, columns: range) -> tuple[range, ...]:
        """The elements of the stored "codes", "scales" or "zeros" that cover these rows and columns."""
        spans = self.layout.code_span if role == "codes" else (8 if role == "zeros" else 1, self.group or shape[-1])
        pairs = zip((rows, columns), spans, strict=True)
        runs = [range(held.start // n, -(-held.stop // n), held.step) for held, n in pairs]
        return tuple(runs[::-1] if self.layout.inputs_first else runs)


class W4Packing(NamedTuple):
    shape: Shape  # In weights.
    group: int
    scale_dtype: str
    zero_points: bool
    format: str

    @property
    def scale_shape(self) -> Shape:
        return *self.shape[:-2], -(-self.shape[-1] // self.group), self.shape[-2]

    @property
    def bytes(self) -> int:
        groups = math.prod(self.scale_shape) * (ITEM_BYTES[self.scale_dtype] + self.zero_points)
        return math.prod(self.shape) // 2 + groups + 4 * math.prod(self.shape[:-1]) * (self.format == "fp4")


@dataclass(frozen=True)
class W4(Format):
    """Activations stay in 16 bits. A projection has the scheme that its scales' shape fits."""

    schemes: tuple[Scheme, ...]

    fp8_inputs, shard_unit = False, RUN

    @property
    def weight_bytes(self) -> float:
        first = self.schemes[0]
        return 0.5 + (ITEM_BYTES[first.scale_dtype] + first.zero_points / 2) / (first.group or math.inf)

    def assume(self, part: Part, quantisable: bool) -> Encoding | None:
        return Encoding(self, self.schemes[0], {}) if quantisable else None

    def recognises(self, stored: Mapping[str, StoredTensor], part: Part) -> bool:
        layout = self.schemes[0].layout  # A format's schemes all name their codes alike.
        codes = stored.get(part.sibling(layout.codes))
        return codes is not None and (codes.dtype == layout.code_dtype or layout.inputs_first)

    def claim(self, inventory: Inventory, part: Part) -> Encoding:
        module, stored = part.sibling(""), inventory.stored
        layout = self.schemes[0].layout
        scales, zeros = stored.get(module + layout.scales), stored.get(f"{module}{layout.zeros}")
        scheme, (code_shape, scale_shape, zero_shape) = _choose(
            self.schemes, part.shape, scales and scales.shape, scales and scales.dtype, zeros and zeros.dtype
        )
        layout = scheme.layout
        tensors = {"codes": module + layout.codes, "scales": module + layout.scales}
        inventory.claim(tensors["codes"], code_shape, dtypes=(layout.code_dtype,))
        inventory.claim(tensors["scales"], scale_shape, dtypes=layout.scale_dtypes)
        if layout.tensor_scale:
            tensors["tensor_scale"] = module + layout.tensor_scale
            inventory.claim(tensors["tensor_scale"], (1,), ())
        if layout.zeros and (scheme.zero_points or layout.inputs_first):  # GPTQ stores them even if symmetric.
            inventory.claim(name := module + layout.zeros, zero_shape, dtypes=("I32",))
            if not scheme.zero_points and not inventory.is_filled(name, 0x11 * (8 - layout.zero_offset)):
                scheme = scheme._replace(zero_points=True)
            if scheme.zero_points:
                tensors["zeros"] = name
        elif layout.zeros:
            inventory.skip_zero_points(module + layout.zeros)
        _skip_unread(inventory, module, scheme, part.shape[-1])
        return Encoding(self, scheme, tensors)

    def pack(self, matrix: EncodedLinear) -> W4Packing | None:
        """Uses the largest group that lies within one stored group everywhere."""
        cuts = {(encoding.scheme, part.rows, part.columns) for part, encoding in matrix.held if encoding}
        group, schemes = _LARGEST_GROUP, {scheme for scheme, _, _ in cuts}
        for scheme, rows, columns in cuts:
            if columns.start % RUN or len(columns) % RUN or (rows.start % 8 and scheme.layout.interleaved):
                return None
            if scheme.group != WHOLE:
                group = math.gcd(group, scheme.group, columns.start)
        if self.name == "fp4":
            is_uniform = len({scheme.group for scheme in schemes}) == 1
            return W4Packing(matrix.linear.shape, group, "U8", False, self.name) if is_uniform else None
        dtypes, zero_points = {each.scale_dtype for each in schemes}, any(each.zero_points for each in schemes)
        return W4Packing(
            matrix.linear.shape, group, dtypes.pop() if len(dtypes) == 1 else "F32", zero_points, self.name
        )


@cache  # An MoE asks the same for every expert.
def _choose(
    schemes: tuple[Scheme, ...],
    shape: Shape,
    scale_shape: Shape | None,
    scale_dtype: str | None,
    zero_dtype: str | None,
) -> tuple[Scheme, list[Shape]]:
    """The scheme that best fits what is stored, with the shapes of its codes, scales and zero points."""

    def shapes(scheme: Scheme) -> list[Shape]:
        whole = (shape, range(shape[-2]), range(shape[-1]))
        codes, *rest = ((*shape[:-2], *map(len, scheme.slices(role, *whole))) for role in ("codes", "scales", "zeros"))
        return [codes + scheme.layout.element, *rest]

    best = max(schemes, key=lambda each: (shapes(each)[1] == scale_shape, each.zero_points == (zero_dtype == "I32")))
    return best._replace(stored_scale_dtype=scale_dtype), shapes(best)


def _skip_unread(inventory: Inventory, module: str, scheme: Scheme, inputs: int) -> None:
    """The activations' scales, and tensors that must say nothing new."""
    if scheme.layout.tensor_scale:
        inventory.skip(f"{module}input_scale", f"{module}input_global_scale")
    order = module + ("g_idx" if scheme.layout.inputs_first else "weight_g_idx")
    if order in inventory.stored:
        inventory.claim(order, (inputs,), dtypes=("I32",))
        if inventory.content(order) != _groups_in_order(inputs, scheme.group or inputs):
            raise ConfigError(f"Tensor {order} reorders the groups (act-order), which is not supported. {ADVICE}.")
    if not scheme.layout.inputs_first:
        inventory.skip(f"{module}weight_shape")
    elif (bias := f"{module}bias") in inventory.stored and inventory.is_filled(bias, 0):
        inventory.skip(bias)  # AutoGPTQ stores one for every projection.


@cache
def _groups_in_order(inputs: int, group: int) -> bytes:
    return struct.pack(f"<{inputs}i", *(index // group for index in range(inputs)))
