"""Gemma 4's tower. An image keeps its aspect ratio, and is scaled to fill a budget of tokens."""

import math
from dataclasses import dataclass

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.tensors import Tensors
from shardline.models.sharding import head_rows
from shardline.models.sublayer import Scope
from shardline.models.towers import BICUBIC, Tiling, Tower, dense, held_inputs, read_pixel_format

_BUDGETS = (70, 140, 280, 560, 1120)


@dataclass(frozen=True, kw_only=True)
class Gemma4Tower(Tower):
    options = ("max_soft_tokens",)
    modules = ("vision_tower", "embed_vision")
    inner_copies = 3

    start_id: int
    end_id: int
    table_size: int  # The learned positions of each axis.
    theta: float
    standardises: bool  # Its outputs get a learned shift and scale.

    def tiling(self, height: int, width: int) -> Tiling:
        unit, most = self.patch * self.merge, self.most_tokens
        scale = math.sqrt(most * unit**2 / (height * width))
        rows, columns = (math.floor(scale * side / unit) for side in (height, width))
        if not rows:
            rows, columns = 1, min(width // height, most)
        elif not columns:
            rows, columns = min(height // width, most), 1
        frame = (rows * unit, columns * unit)
        return Tiling((frame,), frame, (self.start_id, self.token_id, self.end_id))

    def tensors(self, root: Scope) -> Tensors:
        scope, embedder = (
            self.scope(root, "vision_tower"),
            self.scope(root, "embed_vision")._replace(hidden=root.hidden),
        )
        tensors = dense(
            patches=scope.replicated("patch_embedder.input_proj.weight", self.hidden, 3 * self.patch**2),
            positions=scope.replicated("patch_embedder.position_embedding_table", 2, self.table_size, self.hidden),
            projection=embedder.row_parallel("embedding_projection", self.hidden, held_inputs(scope, self.hidden)),
        )
        for name in ("std_bias", "std_scale") if self.standardises else ():
            tensors[name] = scope.replicated(name, self.hidden, dummy_deviation=0)
        return tensors

    def layer_tensors(self, root: Scope, index: int) -> Tensors:
        scope = self.scope(root, "vision_tower").within(f"encoder.layers.{index}")
        rows = head_rows(self.heads, scope.shard.heads(self.heads, self.heads)[0], self.head_dim)
        inner = (self.width, scope.shard.width(self.width))
        return dense(
            qkv=scope.column_parallel({f"self_attn.{part}_proj.linear": rows for part in "qkv"}),
            q_norm=scope.norm("self_attn.q_norm", self.head_dim),
            k_norm=scope.norm("self_attn.k_norm", self.head_dim),
            output=scope.row_parallel("self_attn.o_proj.linear", *rows),
            gate_up=scope.column_parallel({"mlp.gate_proj.linear": inner, "mlp.up_proj.linear": inner}),
            down=scope.row_parallel("mlp.down_proj.linear", *inner),
            pre_attention=scope.norm("input_layernorm"),
            post_attention=scope.norm("post_attention_layernorm"),
            pre_mlp=scope.norm("pre_feedforward_layernorm"),
            post_mlp=scope.norm("post_feedforward_layernorm"),
        )


def read_gemma4_tower(config: Fields, processor: Fields) -> Tower:
    vision = config.section("vision_config")
    heads, patch = vision.get("num_attention_heads", int, 12), vision.get("patch_size", int, 16)
    merge, tokens = vision.get("pooling_kernel_size", int, 3), processor.get("max_soft_tokens", int, 280)
    vision.require(hidden_activation="gelu_pytorch_tanh", use_clipped_linears=False, num_key_value_heads=heads)
    processor.require(patch_size=patch, pooling_kernel_size=merge)
    if tokens not in _BUDGETS:
        raise processor.refuse("max_soft_tokens", f"it must be one of {_BUDGETS}")
    pixels, token_id = (
        read_pixel_format(processor, BICUBIC, normalises=False),
        config.get("image_token_id", int, 258880),
    )
    return Gemma4Tower(
        layers=vision.get("num_hidden_layers", int, 16),
        hidden=vision.get("hidden_size", int, 768),
        heads=heads,
        head_dim=vision.get("head_dim", int, 64),
        width=vision.get("intermediate_size", int, 3072),
        norm_eps=vision.get("rms_norm_eps", float, 1e-6),
        patch=patch,
        merge=merge,
        most_tokens=tokens,
        token_id=token_id,
        placeholder_id=token_id,
        resample=pixels["resample"],
        # The model itself maps 0 to 1 onto -1 to 1.
        scales=tuple(2 * scale for scale in pixels["scales"]),
        offsets=tuple(2 * offset - 1 for offset in pixels["offsets"]),
        bidirectional_windows=config.section("text_config").values.get("use_bidirectional_attention") == "vision",
        start_id=config.get("boi_token_id", int, 255999),
        end_id=config.get("eoi_token_id", int, 258882),
        table_size=vision.get("position_embedding_size", int, 10240),
        theta=vision.section("rope_parameters").get("rope_theta", float, 100.0),
        standardises=vision.get("standardize", bool, False),
    )
