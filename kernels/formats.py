"""Weight formats: how a linear layer's matrix, or a stack of experts' matrices, is held on the device.

`outputs` and `inputs` are the logical sizes, whatever the storage. A gated matrix holds all gate rows, then all up
rows. `dequantise` defines what a format's bits mean, and is what the references multiply by.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class DenseMatrix(NamedTuple):
    """Unquantised weights, in the model's dtype."""

    values: Tensor  # [(experts,) outputs, inputs], contiguous.
    bias: Tensor | None = None  # [outputs]. Experts have none.

    @property
    def outputs(self) -> int:
        return self.values.shape[-2]

    @property
    def inputs(self) -> int:
        return self.values.shape[-1]

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        return self.values.to(dtype)

    def expert(self, index: int) -> Self:
        return self._replace(values=self.values[index])


class Fp8Matrix(NamedTuple):
    """FP8 weights: each is its value times its block's scale."""

    values: Tensor  # [(experts,) outputs, inputs], contiguous.
    # float32, [(experts,) outputs / block rows, ceil(inputs / block columns)]. Contiguous, or one scale a row
    # expanded along the last axis with a stride of 0.
    scales: Tensor
    block_rows: int = 1  # A power of two that divides the outputs, and half of them if gated.
    block_columns: int = 128  # 32, 64 or 128. Activations are quantised in groups of this many.
    input_scale: Tensor | None = None  # [1], float32: a static activation scale. None for dynamic scales.
    quantise_inputs: bool = True  # False is W8A16, even on a GPU with FP8 tensor cores.
    power_of_two_scales: bool = False  # Round dynamic scales up to a power of two (UE8M0).
    bias: Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.values.shape[-2]

    @property
    def inputs(self) -> int:
        return self.values.shape[-1]

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        scales = self.scales.repeat_interleave(self.block_rows, -2).repeat_interleave(self.block_columns, -1)
        return (self.values.float() * scales[..., : self.inputs]).to(dtype)

    def expert(self, index: int) -> Self:
        return self._replace(values=self.values[index], scales=self.scales[index])


Matrix = DenseMatrix | Fp8Matrix
