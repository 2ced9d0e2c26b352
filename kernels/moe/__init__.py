"""Mixture of experts (MoE): routing, and grouped GEMMs over the chosen experts."""

from shardline.kernels.dispatch import triton_op
from shardline.kernels.elementwise import over_norm_limit

FUSED_MOE = triton_op("moe.fused_moe", "fused_moe", over_norm_limit)
