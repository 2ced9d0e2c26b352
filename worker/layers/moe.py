"""The mixture of experts (MoE). Every rank routes every token, and runs the experts or slices that it holds."""

import torch
from torch import Tensor

from shardline.checkpoint.tensors import Linear
from shardline.kernels.formats import Matrix
from shardline.kernels.layouts import Batch, Experts, Output, Router
from shardline.models.moe import Moe
from shardline.models.sublayer import Scope
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.lora import with_adapters
from shardline.worker.layers.residual import AllReduceAddNorm, HiddenStates


class MoeLayer:
    def __init__(
        self, build: BuildContext, spec: Moe, scope: Scope, norm: AllReduceAddNorm, usage: Tensor, form: Output
    ) -> None:
        self._ops, self._norm, self._form = build.ops, norm, form
        tensors, shard = spec.tensors(scope), spec.held(scope)
        self._offloaded = build.expert_pools and build.expert_pools.layers.get(scope.prefix)
        held, stack = build.weights.declare(tensors, bool(self._offloaded)), tensors["down"]
        assert isinstance(stack, Linear)
        places = {expert: place for place, expert in enumerate(stack.held or ())}
        table = [places.get(expert, -1) for expert in range(len(stack.matrices))]
        router = Router(
            weight=held["router"][: spec.routed],
            bias=held.get("router_bias"),
            sigmoid=spec.sigmoid,
            top_k=spec.top_k,
            groups=spec.groups,
            top_groups=spec.top_groups,
            renormalise=spec.renormalise,
            scale=spec.scale,
            held=torch.tensor(table, dtype=torch.int32, device=build.weights.device),
            turn=shard.turn,
            turns=shard.turns,
            usage=usage,
            logit_bias=held.get("router_logit_bias"),
            expert_scales=held.get("expert_scales"),
            norm=held.get("router_norm"),
            with_shared_gate=held["router"] if spec.shared_gate else None,
        )
        self._experts = Experts(router, held["gate_up"], held["down"], spec.activation)
        if self._offloaded:
            self._offloaded.declare(router, held["gate_up"], held["down"], spec.activation)
        self._parallel_mlp = (held["parallel_gate_up"], held["parallel_down"]) if "parallel_down" in held else None
        self._experts_norm = held.get("experts_norm")
        self._shared_mlp = (held["shared_gate_up"], held["shared_down"]) if "shared_down" in held else None

    def __call__(self, states: HiddenStates, batch: Batch) -> HiddenStates:
        if self._offloaded:
            with self._offloaded.running(len(states.x)) as experts:
                return self._run(states, batch, experts)
        return self._run(states, batch, self._experts)

    def _run(self, states: HiddenStates, batch: Batch, experts: Experts) -> HiddenStates:
        if self._parallel_mlp:
            return self._beside_mlp(states, batch, experts, *self._parallel_mlp)
        ops, inputs = with_adapters(self._ops, batch), self._norm(states)
        is_gated_apart = self._shared_mlp and experts.router.with_shared_gate is not None
        gates = states.x.new_empty(len(states.x), 1) if is_gated_apart else None
        out, residual = ops.fused_moe(*inputs, experts, batch.slots, shared_gates=gates)
        if self._shared_mlp:
            shared = ops.gated_mlp(*inputs, *self._shared_mlp)[0]
            out = out.add_(shared) if gates is None else out.addcmul_(shared, gates)
        return HiddenStates(out, residual, states.top_k_slots)

    def _beside_mlp(
        self, states: HiddenStates, batch: Batch, experts: Experts, gate_up: Matrix, down: Matrix
    ) -> HiddenStates:
        """The two outputs stay apart, since each has a post-norm. The layer's pre-norm is the MLP's alone."""
        ops, (normed, summed), dense = with_adapters(self._ops, batch), self._norm.complete(states), []

        def run_mlp() -> None:
            dense.append(ops.gated_mlp(normed, summed, None, gate_up, down, experts.activation, self._form)[0])

        routed, _ = ops.fused_moe(summed, None, self._experts_norm, experts, batch.slots, run_mlp)
        return HiddenStates(dense[0], summed, states.top_k_slots, routed)
