"""Vision towers. Each file here states one's tensors, and how an image is resized and written into a prompt."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.tensors import Linear, Tensors
from shardline.models.sharding import split
from shardline.models.sublayer import Scope

Size = tuple[int, int]  # Height and width.
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers, which processors' configs use too.

_PATCHES_A_STEP_TOKEN = 4  # The tower then takes about half as long as the step's text model.


class Tiling(NamedTuple):
    """How an image becomes frames of one size, each of which the tower sees alone."""

    resizes: tuple[Size, ...]  # In turn. The last result is cut into frames, row by row.
    frame: Size
    text: tuple[str | int, ...]  # Text and token ids that replace the placeholder, with one `token_id` for each frame.
    thumbnail: bool = False  # One more frame follows, with the whole image.


class EncoderLimits(NamedTuple):
    """In tokens. A step's first image may exceed either."""

    step_tokens: int = 0  # The most that the tower encodes in a step.
    cache_tokens: int = 0  # The most of its outputs that a rank keeps.


@dataclass(frozen=True, kw_only=True)
class Tower(ABC):
    """A vision transformer. Ranks split its heads and MLPs, and its outputs are partial sums, as embeddings are."""

    options: ClassVar[tuple[str, ...]] = ()  # The keys of --mm-processor-kwargs that it honours.
    modules: ClassVar[tuple[str, ...]]  # Hold all of its tensors. They may be under `model.`.
    inner_copies: ClassVar[int] = 1  # How many tensors as wide as its MLP a layer holds at once.

    layers: int
    hidden: int
    heads: int
    head_dim: int
    width: int  # Of its MLPs.
    norm_eps: float
    patch: int  # A patch's side, in pixels.
    merge: int  # A token's side, in patches.
    most_tokens: int  # Of a frame.
    token_id: int  # Repeated for each of a frame's tokens.
    placeholder_id: int  # What the chat template writes for an image.
    resample: int
    # A pixel's value becomes value * scale + offset, by channel.
    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    outputs: int = 1  # For each token: its embedding, and then what DeepStack adds after each of the first layers.
    # The text model's layers in which a frame's tokens all see each other.
    bidirectional_windows: bool = False
    bidirectional_full: bool = False

    @abstractmethod
    def tiling(self, height: int, width: int) -> Tiling:
        """Raises ValueError, with words that follow "The image", if the model cannot take it."""

    @abstractmethod
    def tensors(self, root: Scope) -> Tensors:
        """Those outside its layers."""

    @abstractmethod
    def layer_tensors(self, root: Scope, index: int) -> Tensors: ...

    @property
    def bidirectional(self) -> bool:
        return self.bidirectional_windows or self.bidirectional_full

    @property
    def stored_modules(self) -> list[str]:
        """Every name that a checkpoint may give its `modules`."""
        return [prefix + module for module in self.modules for prefix in ("", "model.")]

    def grid(self, frame: Size) -> Size:
        """A frame's rows and columns of tokens."""
        return frame[0] // (self.patch * self.merge), frame[1] // (self.patch * self.merge)

    def limits(self, step_tokens: int) -> EncoderLimits:
        return EncoderLimits(_PATCHES_A_STEP_TOKEN * step_tokens // self.merge**2, 2 * step_tokens)

    def working_bytes(self, root: Scope, step_tokens: int, context: int, value_bytes: int) -> int:
        """An upper bound on a rank's cached outputs and scratch memory. Warm-up would take seconds to measure it."""
        limits, ranks = self.limits(step_tokens), root.shard.ranks
        tokens = max(limits.step_tokens, min(self.most_tokens, context))
        inner = math.ceil(self.inner_copies * max(self.width, 4 * self.heads * self.head_dim) / ranks)
        scratch = tokens * self.merge**2 * (inner + 4 * self.hidden + 6 * self.patch**2)
        outputs = max(limits.cache_tokens, tokens) + limits.step_tokens  # Several images' outputs are copied apart.
        return (scratch + outputs * self.outputs * root.hidden) * value_bytes

    def scope(self, root: Scope, module: str) -> Scope:
        """Of one of its `modules`."""
        is_inner = any(name.startswith(f"model.{module}.") for name in root.inventory.stored)
        own = root._replace(hidden=self.hidden, norm_eps=self.norm_eps, zero_centred_norms=False)
        return own.within(f"model.{module}" if is_inner else module)


def dense(**tensors: Any) -> Tensors:
    """Towers multiply in the model's dtype, however they are stored."""
    return {
        role: each._replace(quantisable=False, dequantised=True) if isinstance(each, Linear) else each
        for role, each in tensors.items()
    }


def layer_norm(scope: Scope, role: str, name: str, width: int | None = None) -> Tensors:
    return {role: scope.norm(name, width), f"{role}_bias": scope.replicated(f"{name}.bias", width or scope.hidden)}


def held_inputs(scope: Scope, inputs: int) -> range:
    """A rank's share of the inputs of the projection into the text model."""
    return split(inputs, scope.shard.ranks, finest=scope.shard.unit)[scope.shard.rank]


def read_heads(vision: Fields, key: str, hidden: int, default: int) -> dict[str, Any]:
    heads = vision.get(key, int, default)
    if hidden % heads:
        raise vision.refuse(key, f"it must divide hidden_size ({hidden})")
    return {"hidden": hidden, "heads": heads, "head_dim": hidden // heads}


def read_pixel_format(processor: Fields, resample: int, normalises: bool = True) -> dict[str, Any]:
    """Tower's `resample`, `scales` and `offsets`. The arguments are the family's defaults."""
    processor.require(do_resize=True, do_rescale=True)
    if (resample := processor.count("resample", resample)) > 5:
        raise processor.refuse("resample", "it must be one of Pillow's filters, from 0 to 5")
    means, deviations = [0.0] * 3, [1.0] * 3
    if processor.get("do_normalize", bool, normalises):
        means, deviations = (_by_channel(processor, key) for key in ("image_mean", "image_std"))
    if not all(deviations):
        raise processor.refuse("image_std", "it must not be 0")
    factor = processor.get("rescale_factor", float, 1 / 255)
    scales = tuple(factor / deviation for deviation in deviations)
    offsets = tuple(-mean / deviation for mean, deviation in zip(means, deviations, strict=True))
    return {"resample": resample, "scales": scales, "offsets": offsets}


def _by_channel(processor: Fields, key: str) -> list[float]:
    given = processor.values.get(key, 0.5)
    values = given if isinstance(given, list) else [given] * 3
    if len(values) != 3 or not all(type(value) in (int, float) for value in values):
        raise processor.refuse(key, "it must be three numbers")
    return values
