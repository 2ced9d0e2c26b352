"""Weight formats: how a linear layer's matrix, or a stack of experts' matrices, is held on the device.

`outputs` and `inputs` are the logical sizes, whatever the storage. A gated matrix holds all gate rows, then all up
rows. `dequantise` defines what a format's bits mean, and is what the references multiply by.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.w4_packing import unpack_codes


class DenseMatrix(NamedTuple):
    """Unquantised weights, in the model's dtype."""

    values: Tensor  # [(experts,) outputs, inputs], contiguous.
    bias: Tensor | None = None  # [(experts,) outputs]

    @property
    def outputs(self) -> int:
        return self.values.shape[-2]

    @property
    def inputs(self) -> int:
        return self.values.shape[-1]

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        return self.values.to(dtype)

    def expert(self, index: int) -> Self:
        return self._replace(values=self.values[index], bias=_of_expert(self.bias, index))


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
        return self._replace(values=self.values[index], scales=self.scales[index], bias=_of_expert(self.bias, index))


class W4Matrix(NamedTuple):
    """4-bit weights for 16-bit activations: int4 with a zero point, or FP4 (E2M1). Inputs are a multiple of 32.

    An int4 weight is (code - zero point) * scale. An FP4 weight is E2M1(code) * 2**-14 * scale * row scale: the
    constant is what E2M1's bits mean when shifted into a float16. `w4_packing.py` makes these tensors.
    """

    # int32, [(experts,) outputs, inputs / 8], contiguous. In a run of 32 inputs, input 8 n + 2 w + h is nibble n of
    # half h of word w, so that a lane's word is its fragment of an MMA operand.
    values: Tensor
    # [(experts,) ceil(inputs / group), outputs], contiguous. For int4, any float, as stored. For FP4, uint8: bits 7 to
    # 14 of a normal float16, which hold both NVFP4's and MXFP4's scales exactly.
    scales: Tensor
    group: int  # 32, 64 or 128 inputs share a scale; for FP4, 16 or 32.
    zeros: Tensor | None = None  # int4: uint8, shaped as the scales. None where all are 8.
    row_scales: Tensor | None = None  # FP4: float32, [(experts,) outputs].
    bias: Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.values.shape[-2]

    @property
    def inputs(self) -> int:
        return 8 * self.values.shape[-1]

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        codes = F.pad(unpack_codes(self.values), (0, -self.inputs % self.group))
        codes, scales = torch.unflatten(codes, -1, (-1, self.group)), self.scales.mT[..., None]
        if self.row_scales is None:
            weights = codes.float().sub_(8 if self.zeros is None else self.zeros.mT[..., None]).mul_(scales)
        else:
            weights = ((codes.short() & 8) << 12 | (codes.short() & 7) << 9).view(torch.float16).float()
            weights.mul_((scales.short() << 7).view(torch.float16)).mul_(self.row_scales[..., None, None])
        return weights.flatten(-2)[..., : self.inputs].to(dtype)

    def expert(self, index: int) -> Self:
        zeros, row_scales, bias = (_of_expert(each, index) for each in (self.zeros, self.row_scales, self.bias))
        return type(self)(self.values[index], self.scales[index], self.group, zeros, row_scales, bias)


def _of_expert(stack: Tensor | None, index: int) -> Tensor | None:
    return None if stack is None else stack[index]


Matrix = DenseMatrix | Fp8Matrix | W4Matrix
