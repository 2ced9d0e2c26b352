"""RMSNorm over all of a token's query heads, and all its key heads. Ranks all-reduce between the two ops."""

from shardline.kernels.dispatch import triton_op

OPS = (triton_op("qk_norm.norm", "qk_squares"), triton_op("qk_norm.norm", "qk_norm"))
