"""The ops of encoders, whose sequences are packed end to end: LayerNorm, bidirectional attention and pooling."""

from typing import NamedTuple

from shardline.kernels.dispatch import Implementation, Op, first_over_limit, triton_op
from shardline.kernels.elementwise import over_norm_limit
from shardline.kernels.platform import Platform


class PackedShape(NamedTuple):
    itemsize: int
    head_dim: int


def _sm90_attends(shape: PackedShape, platform: Platform) -> bool:
    """It pads values to 128 columns, which would double the work of narrower heads."""
    return platform.runs_sm90 and shape.itemsize == 2 and shape.head_dim > 64 and shape.head_dim % 8 == 0


ADD_LAYER_NORM = triton_op("encoder.layer_norm", "add_layer_norm", over_norm_limit)
PACKED_ATTENTION = Op[PackedShape](
    "packed_attention",
    (
        Implementation("CUDA", "encoder.attention:packed_attention_sm90", _sm90_attends),
        Implementation("Triton", "encoder.attention:packed_attention"),
    ),
    lambda shape: first_over_limit(head_dim=(shape.head_dim, 128)),
)
POOL_TOKENS = triton_op("encoder.pooling", "pool_tokens")
BY_WIDTH = (ADD_LAYER_NORM, POOL_TOKENS)  # The ops whose shape is the hidden size.
