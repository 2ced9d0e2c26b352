"""The tower of Qwen3-VL and of Qwen3.5 onwards. It takes an image whole, at nearly its own size."""

import math
from dataclasses import dataclass

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.tensors import Linear, Tensors
from shardline.models.sharding import head_rows
from shardline.models.sublayer import Scope
from shardline.models.towers import BICUBIC, Tiling, Tower, dense, layer_norm, read_heads, read_pixel_format

_MOST_ASPECT_RATIO = 200


@dataclass(frozen=True, kw_only=True)
class QwenTower(Tower):
    options = ("min_pixels", "max_pixels", "size")
    modules = ("visual",)

    least_pixels: int
    most_pixels: int
    time_steps: int  # A patch spans so many frames of a video. An image is repeated.
    table_side: int  # The learned positions are a square, which is interpolated to each image.
    theta: float
    deepstack: tuple[int, ...]  # The layers whose outputs have mergers of their own.

    def tiling(self, height: int, width: int) -> Tiling:
        if max(height, width) > _MOST_ASPECT_RATIO * min(height, width):
            raise ValueError(
                f"is {width} by {height} pixels; one side may be at most {_MOST_ASPECT_RATIO} times the other"
            )
        unit, sides = self.patch * self.merge, (height, width)
        tokens = [round(side / unit) for side in sides]
        if (pixels := math.prod(tokens) * unit**2) > self.most_pixels:
            excess = math.sqrt(height * width / self.most_pixels)
            tokens = [max(1, math.floor(side / excess / unit)) for side in sides]
        elif pixels < self.least_pixels:
            growth = math.sqrt(self.least_pixels / (height * width))
            tokens = [math.ceil(side * growth / unit) for side in sides]
        frame = (tokens[0] * unit, tokens[1] * unit)
        return Tiling((frame,), frame, (self.token_id,))

    def tensors(self, root: Scope) -> Tensors:
        scope, kernel = self.scope(root, "visual"), (3, self.time_steps, self.patch, self.patch)
        tensors = dense(
            patches=scope.replicated("patch_embed.proj.weight", self.hidden, *kernel),
            patches_bias=scope.replicated("patch_embed.proj.bias", self.hidden),
            positions=scope.replicated("pos_embed.weight", self.table_side**2, self.hidden),
        )
        joined = self.hidden * self.merge**2
        inner = (joined, scope.shard.width(joined))
        for index in range(self.outputs):
            merger = scope.within(f"deepstack_merger_list.{index - 1}" if index else "merger")._replace(hidden=joined)
            own = dense(
                up=merger.column_parallel({"linear_fc1": inner}, bias=True),
                down=merger._replace(hidden=root.hidden).row_parallel("linear_fc2", *inner, bias=True),
                **layer_norm(merger, "norm", "norm", joined if index else self.hidden),
            )
            tensors |= {f"{index}.{role}": each for role, each in own.items()}
        return tensors

    def layer_tensors(self, root: Scope, index: int) -> Tensors:
        scope, hidden = self.scope(root, "visual").within(f"blocks.{index}"), self.hidden
        _, held = rows = head_rows(self.heads, scope.shard.heads(self.heads, self.heads)[0], self.head_dim)
        runs = [range(first + held.start, first + held.stop) for first in (0, hidden, 2 * hidden)]
        inner = (self.width, scope.shard.width(self.width))
        return dense(
            qkv=Linear([[scope.projection("attn.qkv", hidden, 3 * hidden, run) for run in runs]]),
            whole_qkv_bias=scope.replicated("attn.qkv.bias", 3 * hidden),
            output=scope.row_parallel("attn.proj", *rows, bias=True),
            up=scope.column_parallel({"mlp.linear_fc1": inner}, bias=True),
            down=scope.row_parallel("mlp.linear_fc2", *inner, bias=True),
            **layer_norm(scope, "pre_attention", "norm1"),
            **layer_norm(scope, "pre_mlp", "norm2"),
        )


def read_qwen_tower(config: Fields, processor: Fields, token_id: int, deepstack: bool) -> Tower:
    """`token_id` is the family's default. Qwen3.5's configs have DeepStack's key, but the model has no such thing."""
    vision, size = config.section("vision_config"), processor.section("size")
    vision.require(hidden_act="gelu_pytorch_tanh", in_channels=3)
    patch, merge = vision.get("patch_size", int, 16), vision.get("spatial_merge_size", int, 2)
    processor.require(patch_size=patch, merge_size=merge)
    least = processor.get("min_pixels", int, size.get("shortest_edge", int, 2**16))
    most = processor.get("max_pixels", int, size.get("longest_edge", int, 2**24))
    layers, token_id = vision.get("depth", int, 27), config.get("image_token_id", int, token_id)
    taps = vision.counts(key) if (key := "deepstack_visual_indexes") in vision.values else [8, 16, 24]
    if deepstack and (taps != sorted(set(taps)) or max(taps, default=0) >= layers):
        raise vision.refuse(key, f"it must list some of the {layers} layers, in order")
    return QwenTower(
        **read_heads(vision, "num_heads", vision.get("hidden_size", int, 1152), 16),
        **read_pixel_format(processor, BICUBIC),
        layers=layers,
        width=vision.get("intermediate_size", int, 4304),
        norm_eps=1e-6,
        patch=patch,
        merge=merge,
        most_tokens=max(least, most) // (patch * merge) ** 2,
        token_id=token_id,
        placeholder_id=token_id,
        outputs=1 + deepstack * len(taps),
        least_pixels=least,
        most_pixels=most,
        time_steps=vision.get("temporal_patch_size", int, 2),
        table_side=math.isqrt(vision.get("num_position_embeddings", int, 2304)),
        theta=vision.section("rope_parameters").get("rope_theta", float, 1e4),
        deepstack=tuple(taps * deepstack),
    )
