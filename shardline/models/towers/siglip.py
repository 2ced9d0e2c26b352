"""SigLIP, which takes square frames of one size, under SmolVLM's connector and under Gemma 3's."""

import math
from dataclasses import dataclass
from typing import Any

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.tensors import Plain, Tensors
from shardline.models.sharding import head_rows
from shardline.models.sublayer import Scope
from shardline.models.towers import (
    BILINEAR,
    LANCZOS,
    Size,
    Tiling,
    Tower,
    dense,
    held_inputs,
    layer_norm,
    read_heads,
    read_pixel_format,
)

_LONGEST_EDGE = 4096  # transformers' cap for SmolVLM.


@dataclass(frozen=True, kw_only=True)
class Siglip(Tower):
    side: int  # Of a frame, in pixels.

    def tensors(self, root: Scope) -> Tensors:
        scope = self._encoder(root)
        scope.inventory.skip_module(f"{scope.prefix}head")  # It pools for contrastive training.
        return dense(
            patches=scope.replicated("embeddings.patch_embedding.weight", self.hidden, 3, self.patch, self.patch),
            patches_bias=scope.replicated("embeddings.patch_embedding.bias", self.hidden),
            positions=scope.replicated(
                "embeddings.position_embedding.weight", (self.side // self.patch) ** 2, self.hidden
            ),
            **layer_norm(scope, "norm", "post_layernorm"),
        )

    def layer_tensors(self, root: Scope, index: int) -> Tensors:
        scope = self._encoder(root).within(f"encoder.layers.{index}")
        rows = head_rows(self.heads, scope.shard.heads(self.heads, self.heads)[0], self.head_dim)
        inner = (self.width, scope.shard.width(self.width))
        return dense(
            qkv=scope.column_parallel({f"self_attn.{part}_proj": rows for part in "qkv"}, bias=True),
            output=scope.row_parallel("self_attn.out_proj", *rows, bias=True),
            up=scope.column_parallel({"mlp.fc1": inner}, bias=True),
            down=scope.row_parallel("mlp.fc2", *inner, bias=True),
            **layer_norm(scope, "pre_attention", "layer_norm1"),
            **layer_norm(scope, "pre_mlp", "layer_norm2"),
        )

    def _encoder(self, root: Scope) -> Scope:
        scope = self.scope(root, self.modules[0])
        return scope.within("vision_model") if scope.first_stored("vision_model.post_layernorm.weight") else scope


@dataclass(frozen=True, kw_only=True)
class SmolVlmTower(Siglip):
    """A large image is cut into tiles, which a thumbnail follows. A token is its patches' outputs, side by side."""

    options = ("size", "do_image_splitting")
    modules = ("vision_model", "connector")

    longest_edge: int  # Every image is first scaled to this.
    splits: bool

    def tiling(self, height: int, width: int) -> Tiling:
        frame, around = (self.side, self.side), "<fake_token_around_image>"
        whole = (around, "<global-img>", self.token_id, around)
        scaled = _with_longest_edge((height, width), self.longest_edge, 2)
        if max(scaled) > _LONGEST_EDGE:
            scaled = _with_longest_edge(scaled, _LONGEST_EDGE)
        tiled = _with_longest_edge(scaled, math.ceil(max(scaled) / self.side) * self.side, self.side, self.side)
        if not self.splits or tiled == frame:
            return Tiling((scaled, frame), frame, whole)
        text: list[str | int] = []
        for row in range(1, tiled[0] // self.side + 1):
            for column in range(1, tiled[1] // self.side + 1):
                text += (around, f"<row_{row}_col_{column}>", self.token_id)
            text.append("\n")
        return Tiling((scaled, tiled), frame, (*text, "\n", *whole), thumbnail=True)

    def tensors(self, root: Scope) -> Tensors:
        scope, inputs = self.scope(root, "connector")._replace(hidden=root.hidden), self.hidden * self.merge**2
        projection = scope.row_parallel("modality_projection.proj", inputs, held_inputs(scope, inputs))
        return super().tensors(root) | dense(projection=projection)


@dataclass(frozen=True, kw_only=True)
class Gemma3Tower(Siglip):
    """An image is stretched to one frame. A token is the mean of its patches' outputs."""

    options = ("do_pan_and_scan",)
    modules = ("vision_tower", "multi_modal_projector")

    end_id: int

    def tiling(self, height: int, width: int) -> Tiling:
        frame = (self.side, self.side)
        return Tiling((frame,), frame, ("\n\n", self.placeholder_id, self.token_id, self.end_id, "\n\n"))

    def tensors(self, root: Scope) -> Tensors:
        scope = self.scope(root, "multi_modal_projector")._replace(zero_centred_norms=True)
        rows = {f"{scope.prefix}mm_input_projection_weight": (self.hidden, held_inputs(scope, self.hidden))}
        connector = {"pooled_norm": scope.norm("mm_soft_emb_norm"), "projection": Plain(rows, (root.hidden,))}
        return super().tensors(root) | connector


def _with_longest_edge(size: Size, longest: int, unit: int = 1, least: int = 1) -> Size:
    """The other edge keeps the aspect ratio, and is rounded up to whole units."""
    height, width = size
    ratio = width / height
    other = math.ceil(int(longest / ratio if width >= height else longest * ratio) / unit) * unit or least
    return (other, longest) if width >= height else (longest, other)


def _read_siglip(vision: Fields, hidden: int, heads: int, patch: int) -> dict[str, Any]:
    """The arguments are the family's defaults."""
    vision.require(hidden_act="gelu_pytorch_tanh", num_channels=3)
    return read_heads(vision, "num_attention_heads", vision.get("hidden_size", int, hidden), heads) | {
        "layers": vision.get("num_hidden_layers", int, 12),
        "width": vision.get("intermediate_size", int, 3072),
        "norm_eps": vision.get("layer_norm_eps", float, 1e-6),
        "patch": vision.get("patch_size", int, patch),
        "side": vision.get("image_size", int, 224),
    }


def read_smolvlm_tower(config: Fields, processor: Fields) -> Tower:
    siglip, merge = _read_siglip(config.section("vision_config"), 1152, 16, 32), config.get("scale_factor", int, 2)
    side, token_id = siglip["side"], config.get("image_token_id", int, 128257)
    processor.section("max_image_size").require(longest_edge=side)
    if side // siglip["patch"] % merge:
        raise config.refuse("scale_factor", f"it must divide a frame's side of {side // siglip['patch']} patches")
    return SmolVlmTower(
        **siglip,
        **read_pixel_format(processor, LANCZOS),
        merge=merge,
        most_tokens=(side // siglip["patch"] // merge) ** 2,
        token_id=token_id,
        placeholder_id=token_id,
        longest_edge=processor.section("size").get("longest_edge", int, 4 * side),
        splits=processor.get("do_image_splitting", bool, True),
    )


def read_gemma3_tower(config: Fields, processor: Fields) -> Tower:
    siglip, tokens = (
        _read_siglip(config.section("vision_config"), 768, 12, 16),
        config.get("mm_tokens_per_image", int, 256),
    )
    processor.require(do_pan_and_scan=False)
    processor.section("size").require(height=siglip["side"], width=siglip["side"])
    patches = siglip["side"] // siglip["patch"]
    if math.isqrt(tokens) ** 2 != tokens or patches % math.isqrt(tokens):
        raise config.refuse("mm_tokens_per_image", f"it must be the square of a divisor of {patches}")
    return Gemma3Tower(
        **siglip,
        **read_pixel_format(processor, BILINEAR),
        merge=patches // math.isqrt(tokens),
        most_tokens=tokens,
        token_id=config.get(config.spelling("image_token_index", "image_token_id"), int, 262144),
        placeholder_id=config.get(config.spelling("boi_token_index", "boi_token_id"), int, 255999),
        end_id=config.get(config.spelling("eoi_token_index", "eoi_token_id"), int, 256000),
        bidirectional_windows=True,
        bidirectional_full=True,
    )
