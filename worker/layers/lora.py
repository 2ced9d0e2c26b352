"""The linear ops of a step that has LoRA adapters. Any other step never comes here."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from shardline.kernels.formats import DenseMatrix, Matrix
from shardline.kernels.layouts import Batch, Experts, GdnWeights, Norm, Output
from shardline.kernels.lora_layouts import LoraBatch
from shardline.kernels.ops import Ops
from shardline.models.activations import Activation


def with_adapters(ops: Ops, batch: Batch) -> Ops:
    return ops if batch.lora is None else cast(Ops, _AdaptedOps(ops, batch.lora))


def project_gdn_gates(
    ops: Ops, batch: Batch, x: Tensor, norm: Norm | None, weights: GdnWeights
) -> tuple[Tensor, Norm | None, GdnWeights]:
    """The GDN op projects its gates itself. If they have adapters, it is given them ready, and an identity matrix."""
    if batch.lora is None or weights.ba.data_ptr() not in batch.lora.loras:
        return x, norm, weights
    identity = torch.eye(len(weights.ba), dtype=x.dtype, device=x.device)
    gates = with_adapters(ops, batch).norm_linear(x, None if norm else x, norm, DenseMatrix(weights.ba))[0]
    return gates, None, weights._replace(ba=identity)


class _AdaptedOps:
    """As `Ops`. The base matmul runs between LoRA's shrink and its expand, whatever its format."""

    def __init__(self, ops: Ops, batch: LoraBatch) -> None:
        self._ops, self._batch, self._rows = ops, batch, batch.rows

    def __getattr__(self, name: str) -> object:
        return getattr(self._ops, name)

    def norm_linear(
        self, x: Tensor, residual: Tensor | None, norm: Norm | None, matrix: Matrix, output: Output = Output.WHOLE,
        activation: Activation | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        if (lora := self._batch.loras.get(matrix.values.data_ptr())) is None:
            return self._ops.norm_linear(x, residual, norm, matrix, output)
        normed, summed, shrunk = self._ops.lora_shrink(x, residual, norm, lora, self._rows)
        y = self._ops.norm_linear(normed, summed, None, matrix, output)[0]
        return self._ops.lora_expand(y, shrunk, lora, self._rows, activation), summed

    def output_projection(
        self, x: Tensor, residual: Tensor, matrix: Matrix, output: Output = Output.WHOLE
    ) -> tuple[Tensor, Tensor | None]:
        if (lora := self._batch.loras.get(matrix.values.data_ptr())) is None:
            return self._ops.output_projection(x, residual, matrix, output)
        shrunk = self._ops.lora_shrink(x, x, None, lora, self._rows)[2]
        y, stream = self._ops.output_projection(x, residual, matrix, output)
        return self._ops.lora_expand(y, shrunk, lora, self._rows), stream

    def gated_mlp(
        self, x: Tensor, residual: Tensor | None, norm: Norm | None, gate_up: Matrix, down: Matrix,
        activation: Activation = "silu", output: Output = Output.WHOLE,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        if gate_up.values.data_ptr() not in self._batch.loras:
            return self._ops.gated_mlp(x, residual, norm, gate_up, down, activation, output)
        return self.output_projection(
            *self.norm_linear(x, residual, norm, gate_up, activation=activation), down, output
        )

    def fused_moe(
        self, x: Tensor, residual: Tensor | None, norm: Norm | None, experts: Experts, slots: Tensor,
        after_routing: Callable[[], object] = lambda: None, shared_gates: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        if (loras := self._batch.moes.get(experts.router.weight.data_ptr())) is None:
            return self._ops.fused_moe(x, residual, norm, experts, slots, after_routing, shared_gates)
        return self._ops.lora_moe(x, residual, norm, experts, slots, loras, self._batch, after_routing, shared_gates)
