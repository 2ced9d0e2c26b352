"""The activations of a gated MLP. Apart from the layouts, so that the planner can name them without torch."""

from typing import Literal

Activation = Literal["silu", "gelu_tanh"]  # SwiGLU or GeGLU.
