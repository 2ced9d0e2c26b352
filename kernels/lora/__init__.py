"""LoRA with a different adapter for each token: the shrink (by A) and the expand (by B) around a base matmul."""

from shardline.kernels.dispatch import triton_op
from shardline.kernels.elementwise import over_norm_limit

SHRINK = triton_op("lora.linear", "lora_shrink", over_norm_limit)
EXPAND = triton_op("lora.linear", "lora_expand")
MOE = triton_op("lora.moe", "lora_moe", over_norm_limit)
