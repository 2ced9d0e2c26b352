"""Sampling and logprobs."""

from shardline.kernels.dispatch import triton_op

OPS = (triton_op("sampling.draw", "draw_candidates"), triton_op("sampling.logprobs", "top_logprobs"))
