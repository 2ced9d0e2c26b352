"""The row table: reading a step's inputs from it, and writing the step's tokens back."""

from shardline.kernels.dispatch import triton_op

OPS = (
    triton_op("rows.batch", "prepare_batch"),
    triton_op("rows.batch", "commit_tokens"),
    triton_op("rows.copies", "copy_blocks"),
)
