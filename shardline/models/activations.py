"""The activations of a gated MLP, by the names that the kernels know."""

from typing import Literal

# SwiGLU, GeGLU, and gpt-oss's SwiGLU: g * sigmoid(1.702 g) * (u + 1), with g at most 7 and u within 7 of zero.
Activation = Literal["silu", "gelu_tanh", "clamped_swiglu"]
