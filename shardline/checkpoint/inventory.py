"""Accounting for a checkpoint from its headers: each tensor is there, has the right shape, and is used or skipped."""

from pathlib import Path
from typing import NamedTuple

from shardline.checkpoint.formats.fp8 import WHOLE, Fp8Spec, Scheme
from shardline.checkpoint.headers import StoredTensor, read_headers
from shardline.checkpoint.tied_head import HEAD, head_differs
from shardline.errors import ConfigError

Shape = tuple[int, ...]

_FLOATS = ("BF16", "F16", "F32", "F64")
_SCALE_DTYPES = (*_FLOATS, "F8_E8M0", "U8")
_ADVICE = "Check that config.json and the weights are from the same model, or download them again."


class Part(NamedTuple):
    """The piece of a stored projection that a rank holds."""

    name: str
    shape: Shape  # As stored: [outputs, inputs], or [experts, outputs, inputs].
    rows: range
    columns: range
    expert: tuple[int, ...] = ()  # The index on the axis of experts, if there is one.


def projection(name: str, inputs: int, outputs: int, held: range | None = None) -> Part:
    """The `held` outputs of a linear layer, or all of them."""
    return Part(f"{name}.weight", (outputs, inputs), range(outputs) if held is None else held, range(inputs))


class Encoding(NamedTuple):
    """How a projection is held in FP8, and the names of its scales if they are stored."""

    scheme: Scheme
    scale: str | None = None
    input_scale: str | None = None


class Inventory:
    """With no folder there is no checkpoint: every claim succeeds, and the config alone says what is FP8."""

    def __init__(self, folder: Path | None = None, fp8: Fp8Spec | None = None) -> None:
        self._folder, self._fp8 = folder, fp8
        self.stored: dict[str, StoredTensor] = read_headers(folder) if folder else {}
        self._unclaimed = set(self.stored)
        self._encodings: dict[str, Encoding | None] = {}
        self._ties: dict[range, bool] = {}
        self._imposed = Encoding(fp8.schemes[0]) if fp8 and (fp8.while_loading or not folder) else None

    def first_present(self, *names: str) -> str | None:
        return next((name for name in names if name in self.stored), None)

    def claim(self, name: str, *shapes: Shape, dtypes: tuple[str, ...] = _FLOATS) -> None:
        """The tensor must have one of the shapes."""
        if not self._folder:
            return
        found = self._find(name)
        if found.dtype not in dtypes:
            raise ConfigError(
                f"Tensor {name} in {found.file} is {found.dtype}, but config.json implies one of "
                f"{', '.join(dtypes)}. {_ADVICE}"
            )
        if found.shape not in shapes:
            raise ConfigError(
                f"Tensor {name} in {found.file} has shape {list(found.shape)}, "
                f"but config.json implies {list(shapes[0])}. {_ADVICE}"
            )
        self._unclaimed.discard(name)

    def claim_projection(self, part: Part, quantisable: bool = True) -> Encoding | None:
        """Claim a weight with its scales. One that is not `quantisable` is FP8 only if it is stored so."""
        imposed = self._imposed if quantisable else None
        if not self._folder:
            return imposed
        if part.name not in self._encodings:
            schemes = self._fp8.schemes if self._fp8 and not self._fp8.while_loading else ()
            self.claim(part.name, part.shape, dtypes=(*_FLOATS, "F8_E4M3") if schemes else _FLOATS)
            is_fp8 = self.stored[part.name].dtype == "F8_E4M3"
            self._encodings[part.name] = self._claim_scales(part, schemes) if is_fp8 else imposed
        return self._encodings[part.name]

    def tie_head(self, rows: range) -> bool:
        """Whether these rows of the embedding can serve as the head. If so, a stored head is only a copy."""
        if rows not in self._ties:  # A model is built twice.
            self._ties[rows] = not head_differs(self.stored, rows)
        if self._ties[rows]:
            self.skip(HEAD)
        return self._ties[rows]

    def skip(self, *names: str) -> None:
        """Let the checkpoint hold tensors that nothing reads."""
        self._unclaimed.difference_update(names)

    def skip_module(self, name: str) -> None:
        self.skip(*(tensor for tensor in self._unclaimed if tensor.startswith(f"{name}.")))

    def check_all_claimed(self) -> None:
        if self._unclaimed:
            others = len(self._unclaimed) - 1
            names = min(self._unclaimed) + (f" (and {others} more)" if others else "")
            raise ConfigError(f"The checkpoint in {self._folder} has an unexpected tensor {names}. {_ADVICE}")

    def _find(self, name: str) -> StoredTensor:
        if name not in self.stored:
            raise ConfigError(f"The checkpoint in {self._folder} is missing the tensor {name}. {_ADVICE}")
        return self.stored[name]

    def _skip_zeros(self, name: str) -> None:
        if name not in self._unclaimed:
            return
        found = self.stored[name]
        with found.file.open("rb") as raw:
            raw.seek(found.span.start)
            if raw.read(len(found.span)).strip(b"\0"):
                raise ConfigError(f"Tensor {name} in {found.file} is not zero, but only symmetric FP8 is supported.")
        self.skip(name)

    def _claim_scales(self, part: Part, schemes: tuple[Scheme, ...]) -> Encoding:
        name = part.name
        spellings = (f"{name}_scale_inv", f"{name}_scale")  # Both multiply.
        scale = self.first_present(*spellings)
        if scale is None:
            raise ConfigError(
                f"The checkpoint in {self._folder} is missing the tensor {' or '.join(spellings)}, "
                f"the scale of an FP8 weight. {_ADVICE}"
            )
        fitting = [scheme for scheme in schemes if self.stored[scale].shape in _scale_shapes(part.shape, scheme)]
        self.claim(scale, *_scale_shapes(part.shape, (fitting or schemes)[0]), dtypes=_SCALE_DTYPES)
        stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        input_scale = self.first_present(f"{stem}activation_scale") or f"{stem}input_scale"
        is_static = input_scale in self.stored
        scheme = next((scheme for scheme in fitting if (scheme.activations == "static") == is_static), fitting[0])
        # Some writers store the zero points of a symmetric format, or input scales that the config turns off.
        self._skip_zeros(f"{name}_zero_point")
        self._skip_zeros(f"{stem}input_zero_point")
        self.skip(input_scale)
        if scheme.activations != "static":
            return Encoding(scheme, scale)
        self.claim(input_scale, (*part.shape[:-2], 1), part.shape[:-2])
        return Encoding(scheme, scale, input_scale)


def scale_grid(shape: Shape, scheme: Scheme) -> tuple[int, int]:
    """The rows and columns of one matrix's scales."""
    return (
        1 if scheme.block_rows == WHOLE else -(-shape[-2] // scheme.block_rows),
        1 if scheme.block_columns == WHOLE else -(-shape[-1] // scheme.block_columns),
    )


def _scale_shapes(shape: Shape, scheme: Scheme) -> list[Shape]:
    """Writers may drop the last axes where one block spans them."""
    full = (*shape[:-2], *scale_grid(shape, scheme))
    spanned = (scheme.block_rows, scheme.block_columns).count(WHOLE)
    return [full[: len(full) - dropped] for dropped in range(spanned + 1)]
