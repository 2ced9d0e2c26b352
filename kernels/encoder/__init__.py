"""The ops of encoders, whose sequences are packed end to end: LayerNorm, bidirectional attention and pooling."""

from shardline.kernels.dispatch import first_over_limit, triton_op
from shardline.kernels.elementwise import over_norm_limit

ADD_LAYER_NORM = triton_op("encoder.layer_norm", "add_layer_norm", over_norm_limit)
PACKED_ATTENTION = triton_op("encoder.attention", "packed_attention", lambda dim: first_over_limit(head_dim=(dim, 128)))
POOL_TOKENS = triton_op("encoder.pooling", "pool_tokens")
OPS = (ADD_LAYER_NORM, PACKED_ATTENTION, POOL_TOKENS)
