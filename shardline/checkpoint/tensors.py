"""Declarations of a rank's parameters, as slices of a checkpoint's tensors. The loader fills them; `plan` sums them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

Shape = tuple[int, ...]
Rows = tuple[int, range]  # How many rows a stored tensor has, and which of them a rank holds.


class Part(NamedTuple):
    """A rank's slice of a stored projection. Its name and sizes are those of the unquantised weight, in any format."""

    name: str
    shape: Shape  # [outputs, inputs], or [experts, outputs, inputs].
    rows: range
    columns: range
    expert: tuple[int, ...] = ()  # The index on the axis of experts, if there is one.
    transposed: bool = False  # Unless it is in 4 bits, it is stored as [inputs, outputs].

    @property
    def stored_shape(self) -> Shape:
        return (*self.shape[:-2], self.shape[-1], self.shape[-2]) if self.transposed else self.shape

    def sibling(self, suffix: str) -> str:
        """The name of another tensor of the same projection, such as its `input_scale`."""
        return self.name.removesuffix("weight") + suffix if self.name.endswith(".weight") else f"{self.name}_{suffix}"


class Plain(NamedTuple):
    """A parameter that is never quantised: rows of one or more stored tensors, concatenated."""

    sources: dict[str, Rows]
    columns: Shape = ()
    dummy_deviation: float = 0.02  # Of random weights. 0 gives all ones.
    replicated: bool = False  # Every rank holds the same values.
    float32: bool = False  # Whatever the model's dtype.
    norm_eps: float | None = None  # Set if it is a norm's weight.
    offset: float = 0  # Added to the stored values while loading.
    factor: float = 1  # Multiplies them, likewise.
    runs: tuple[range, ...] = ()  # The columns of a matrix that are held, side by side. All, if there are none.

    @property
    def shape(self) -> Shape:
        columns = (sum(map(len, self.runs)),) if self.runs else self.columns
        return sum(len(held) for _, held in self.sources.values()), *columns

    def bytes(self, value_bytes: int) -> int:
        return math.prod(self.shape) * (4 if self.float32 else value_bytes)


class Linear(NamedTuple):
    """One matmul's weights: the rows of one or more projections, concatenated. For an MoE, a stack of those."""

    matrices: list[list[Part]]  # One, or one for each expert on any rank.
    held: Sequence[int] | None = None  # The experts in this rank's stack.
    bias: Plain | None = None
    dummy_gain: float = 1.0  # With random weights, the size of the outputs over that of the inputs.
    quantisable: bool = True  # If not, it is quantised only where the checkpoint says so by name or by its tensors.
    padded: bool = False  # Spare rows may complete the last block of scales, which the fastest GEMMs need.
    dequantised: bool = False  # Held in the model's dtype, however it is stored.

    @property
    def shape(self) -> Shape:
        first = self.matrices[0]
        experts = () if self.held is None else (len(self.held),)
        return *experts, sum(len(part.rows) for part in first), len(first[0].columns)


Tensors = dict[str, Plain | Linear]  # By the role that each has in its layer.
