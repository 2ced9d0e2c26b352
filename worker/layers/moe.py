"""The mixture of experts (MoE). Every rank routes every token, and runs the experts or slices that it holds."""

import torch
from torch import Tensor

from shardline.checkpoint.tensors import Linear
from shardline.kernels.layouts import Batch, Experts, Router
from shardline.models.moe import Moe
from shardline.models.sublayer import Scope
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.residual import AllReduceAddNorm, HiddenStates


class MoeLayer:
    def __init__(self, build: BuildContext, spec: Moe, scope: Scope, norm: AllReduceAddNorm, usage: Tensor) -> None:
        self._ops, self._norm = build.ops, norm
        tensors, shard = spec.tensors(scope), spec.held(scope)
        held, stack = build.weights.declare(tensors), tensors["down"]
        assert isinstance(stack, Linear)
        places = {expert: place for place, expert in enumerate(stack.held or ())}
        table = [places.get(expert, -1) for expert in range(len(stack.matrices))]
        router = Router(
            weight=held["router"],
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
        )
        self._experts = Experts(router, held["gate_up"], held["down"])
        self._shared_mlp = (held["shared_gate_up"], held["shared_down"]) if "shared_down" in held else None

    def __call__(self, states: HiddenStates, batch: Batch) -> HiddenStates:
        inputs = self._norm(states)
        out, residual = self._ops.fused_moe(*inputs, self._experts, batch.slots)
        if self._shared_mlp:
            out += self._ops.gated_mlp(*inputs, *self._shared_mlp)[0]
        return HiddenStates(out, residual, states.top_k_slots)
