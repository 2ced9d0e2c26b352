"""Gated DeltaNet over a paged recurrent state."""

import torch
from torch import Tensor

from shardline.kernels.gdn import GdnShape
from shardline.kernels.layouts import Batch, Cache, Entries, GdnWeights, Output, RowTable, StateCache
from shardline.models.gdn import GatedDeltaNet
from shardline.models.sublayer import Scope
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.lora import project_gdn_gates, with_adapters
from shardline.worker.layers.residual import AllReduceAddNorm, HiddenStates, select_logits_tokens


class GdnLayer:
    verifies_singly = True

    def __init__(
        self, build: BuildContext, spec: GatedDeltaNet, scope: Scope, norm: AllReduceAddNorm, form: Output
    ) -> None:
        self._ops, self._norm, self._form = build.ops, norm, form
        held, (keys, values) = build.weights.declare(spec.tensors(scope)), spec.held(scope)
        self._shape = GdnShape(len(keys), len(values), spec.key_dim, spec.value_dim, spec.taps)
        self._qkvz, self._output, self._state_rows = held["qkvz"], held["output"], spec.state_shape(scope).rows
        stored = [held[f"conv_{name}"] for name in "qkv"]
        conv = stored[0].new_empty(spec.taps, self._shape.channels)
        build.weights.after_loading(lambda: conv.copy_(torch.cat(stored)[:, 0].T))
        self._weights = GdnWeights(held["ba"].values, conv, held["A_log"], held["dt_bias"], held["norm"])

    def __call__(self, states: HiddenStates, batch: Batch, cache: Cache) -> HiddenStates:
        """Takes in all tokens. Returns only those at the batch's logits indices, if it has any."""
        assert isinstance(cache, StateCache)
        ops, (inputs, residual, norm) = with_adapters(self._ops, batch), self._norm(states)
        x, residual = ops.norm_linear(inputs, residual, norm, self._qkvz)
        if self._shape.key_heads:
            inputs, norm, weights = project_gdn_gates(
                self._ops, batch, residual if norm else inputs, norm, self._weights
            )
            x = self._ops.gated_delta_net(self._shape, x, inputs, norm, batch, cache, weights)
        x, residual = select_logits_tokens(batch, x, residual)
        return HiddenStates(*ops.output_projection(x, residual, self._output, self._form), states.top_k_slots)

    def replay(self, cache: StateCache, table: RowTable, entries: Entries, drawn: Tensor) -> None:
        if self._shape.key_heads:
            self._ops.replay_gdn(self._shape, cache, self._state_rows, table, entries, drawn)
