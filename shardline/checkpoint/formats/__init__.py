"""Weight formats: the half that needs no torch. worker/loading/formats has the other half."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.headers import StoredTensor
from shardline.checkpoint.module_names import ModuleNames
from shardline.checkpoint.tensors import Linear, Part

if TYPE_CHECKING:
    from shardline.checkpoint.inventory import Inventory

ADVICE = "Use the model's FP8 or bf16 release"
WHOLE = 0  # The size of a block or a group that spans its axis.


class Encoding(NamedTuple):
    """How one projection is quantised."""

    format: "Format"
    scheme: Any  # The format's own parameters, such as a block size.
    tensors: Mapping[str, str]  # The stored tensors' names, by role. Empty unless it is stored in this format.


class Packing(Protocol):
    """A format's layout of one matrix on the device."""

    @property
    def format(self) -> str:
        """The name of the format whose loader takes it. Formats that repack into one layout may share a loader."""

    @property
    def bytes(self) -> int: ...


class EncodedLinear(NamedTuple):
    """A Linear with the encoding of each of its parts. None means unquantised."""

    linear: Linear
    held: list[tuple[Part, Encoding | None]]  # In the order of the matrix's rows.
    encodings: list[Encoding]  # Those of other ranks' experts too.

    def packing(self) -> Packing | None:
        """None if the matrix is held in the model's dtype, as it is when its parts' formats differ."""
        formats = {encoding and encoding.format.name for _, encoding in self.held}
        if self.linear.dequantised or len(formats) > 1 or not math.prod(self.linear.shape):
            return None
        first = self.held[0][1]
        return first.format.pack(self) if first else None

    def bytes(self, value_bytes: int) -> int:
        packing, bias = self.packing(), self.linear.bias
        matrix = packing.bytes if packing else math.prod(self.linear.shape) * value_bytes
        return matrix + (bias.bytes(value_bytes) if bias else 0)


class Format(ABC):
    """A weight format, with the settings that one checkpoint's config gives it."""

    name: ClassVar[str]
    description: ClassVar[str]  # For errors.
    methods: ClassVar[tuple[str, ...]]  # The values of `quant_method` for which `read` is asked.
    group_kind: ClassVar[tuple[str, int]]  # The `type` and `num_bits` of compressed-tensors groups for `read_groups`.
    fp8_inputs: ClassVar[bool]  # Its GEMMs quantise their inputs, and so run at the FP8 rate.

    @classmethod
    @abstractmethod
    def read(cls, config: Fields) -> Self | None:
        """From `quantization_config`. None if that puts no module in this format."""

    @classmethod
    @abstractmethod
    def read_groups(cls, groups: list[Fields]) -> Self:
        """From compressed-tensors' `config_groups`."""

    def rules(self) -> "tuple[Rule, ...]":
        """Which modules the config that `read` took puts in this format."""
        return (Rule(None, self),)

    @property
    @abstractmethod
    def weight_bytes(self) -> float:
        """Of one weight, in the roofline."""

    @property
    @abstractmethod
    def shard_unit(self) -> int:
        """An MLP's width is cut among ranks at multiples of this power of two."""

    @abstractmethod
    def assume(self, part: Part, quantisable: bool) -> Encoding | None:
        """The encoding that the config alone implies: for random weights, and for `plan`."""

    @abstractmethod
    def recognises(self, stored: Mapping[str, StoredTensor], part: Part) -> bool:
        """Whether the checkpoint stores the projection in this format."""

    @abstractmethod
    def claim(self, inventory: "Inventory", part: Part) -> Encoding:
        """Check and claim every stored tensor of a projection that it `recognises`."""

    @abstractmethod
    def pack(self, matrix: EncodedLinear) -> Packing | None:
        """Lay out a matrix whose parts are all in this format. None has it dequantised, as for a cut inside a group."""


class Rule(NamedTuple):
    """What a config says of some modules. Random weights and `plan` go by it; the loader goes by the stored tensors."""

    modules: ModuleNames | None  # None is all.
    format: Format | None  # None leaves them unquantised.
    by_name: bool = False  # It reaches even those that are seldom quantised, such as the head.


@dataclass(frozen=True)
class Quantization:
    formats: tuple[Format, ...]  # A projection is in the first that takes it, or else unquantised.
    while_loading: bool = False  # The checkpoint itself is not quantised.
    method: str = "fp8"  # The config's `quant_method`.
    rules: tuple[Rule, ...] = ()  # The first that matches applies. With none, the first format has every module.

    def assume(self, part: Part, quantisable: bool) -> Encoding | None:
        """The encoding that the config alone implies."""
        module = part.name.removesuffix(".weight")
        for modules, form, by_name in self.rules or self.formats[0].rules():
            if modules is None or modules.match(module):
                return form.assume(part, quantisable or by_name) if form else None
        return None
