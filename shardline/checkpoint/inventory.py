"""Accounting for a checkpoint from its headers: each tensor is there, has the right shape, and is used or skipped."""

import mmap
from pathlib import Path

from shardline.checkpoint.formats import EncodedLinear, Encoding, Format, Quantization
from shardline.checkpoint.headers import StoredTensor, read_headers
from shardline.checkpoint.tensors import Linear, Part, Shape
from shardline.errors import ConfigError

FLOATS = ("BF16", "F16", "F32", "F64")
_ADVICE = "Check that config.json and the weights are from the same model, or download them again."


class Inventory:
    """With no folder, every claim succeeds, and a projection has the format that the config implies."""

    def __init__(self, folder: Path | None = None, quantization: Quantization | None = None) -> None:
        self._folder = folder
        self._assumed = None if folder and quantization and not quantization.while_loading else quantization
        self._stored_formats: tuple[Format, ...] = quantization.formats if quantization and not self._assumed else ()
        self.stored: dict[str, StoredTensor] = read_headers(folder) if folder else {}
        self._unclaimed = set(self.stored)
        self._encodings: dict[str, Encoding | None] = {}
        self._ties: dict[range, bool] = {}
        self._mappings: dict[Path, mmap.mmap] = {}

    def has_format(self, name: str) -> bool:
        return any(each.name == name for each in (self._assumed.formats if self._assumed else self._stored_formats))

    def first_present(self, *names: str) -> str | None:
        return next((name for name in names if name in self.stored), None)

    def holds(self, part: Part) -> bool:
        """Whether the projection is stored, in any format."""
        return part.name in self.stored or self._stored_format(part) is not None

    def claim(self, name: str, *shapes: Shape, dtypes: tuple[str, ...] = FLOATS) -> None:
        """The tensor must have one of the shapes."""
        if not self._folder:
            return
        if not (found := self.stored.get(name)):
            raise self.missing(name)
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
        """Claim all of a projection's tensors. Returns None if it is unquantised."""
        if part.name not in self._encodings:
            if stored_format := self._stored_format(part):
                self._encodings[part.name] = stored_format.claim(self, part)
            else:
                self.claim(part.name, part.stored_shape)
                self._encodings[part.name] = self._assumed.assume(part, quantisable) if self._assumed else None
        return self._encodings[part.name]

    def claim_linear(self, linear: Linear) -> EncodedLinear:
        claimed = [[(part, self.claim_projection(part, linear.quantisable)) for part in m] for m in linear.matrices]
        held = [pair for index in ((0,) if linear.held is None else linear.held) for pair in claimed[index]]
        return EncodedLinear(linear, held, [encoding for pairs in claimed for _, encoding in pairs if encoding])

    def tie_head(self, embedding: str, head: Part) -> bool:
        """Whether the embedding can serve as this part of the head. If so, a stored head is only a copy."""
        if not self.holds(head):
            return True
        from shardline.checkpoint.tied_head import head_differs  # Not before it is needed: it loads numpy.

        if head.rows not in self._ties:  # A model is built twice.
            differs = self._stored_format(head) or head_differs(self.stored, embedding, head.name, head.rows)
            self._ties[head.rows] = not differs
        if self._ties[head.rows]:
            self.skip(head.name)
        return self._ties[head.rows]

    def skip(self, *names: str) -> None:
        """Let the checkpoint hold tensors that nothing reads."""
        self._unclaimed.difference_update(names)

    def skip_module(self, *names: str) -> None:
        prefixes = tuple(f"{name}." for name in names)
        self.skip(*(tensor for tensor in self._unclaimed if tensor.startswith(prefixes)))

    def skip_zero_points(self, *names: str) -> None:
        """For symmetric formats. Any that are stored must be zero."""
        for name in self._unclaimed.intersection(names):
            if not self.is_filled(name, 0):
                raise ConfigError(
                    f"Tensor {name} in {self.stored[name].file} is not zero, but its format is symmetric."
                )
            self.skip(name)

    def content(self, name: str) -> bytes:
        """Of a small tensor that says how to read a projection."""
        file, _, _, span = self.stored[name]
        if (mapping := self._mappings.get(file)) is None:
            with file.open("rb") as raw:
                mapping = self._mappings[file] = mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ)
        return mapping[span.start : span.stop]

    def is_filled(self, name: str, byte: int) -> bool:
        content = self.content(name)
        return content == bytes([byte]) * len(content)

    def missing(self, name: str) -> ConfigError:
        return ConfigError(f"The checkpoint in {self._folder} is missing the tensor {name}. {_ADVICE}")

    def check_all_claimed(self) -> None:
        if self._unclaimed:
            others = len(self._unclaimed) - 1
            names = min(self._unclaimed) + (f" (and {others} more)" if others else "")
            raise ConfigError(f"The checkpoint in {self._folder} has an unexpected tensor {names}. {_ADVICE}")

    def _stored_format(self, part: Part) -> Format | None:
        for each in self._stored_formats:
            if each.recognises(self.stored, part):
                return each
        return None
