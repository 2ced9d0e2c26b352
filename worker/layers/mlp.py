"""The gated MLP."""

from shardline.kernels.layouts import Batch, Output
from shardline.models.mlp import Mlp
from shardline.models.sublayer import Scope
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.lora import with_adapters
from shardline.worker.layers.residual import AllReduceAddNorm, HiddenStates


class MlpLayer:
    def __init__(self, build: BuildContext, spec: Mlp, scope: Scope, norm: AllReduceAddNorm, form: Output) -> None:
        held = build.weights.declare(spec.tensors(scope))
        self._ops, self._norm, self._form, self._matrices = build.ops, norm, form, (held["gate_up"], held["down"])
        self._activation = spec.activation

    def __call__(self, states: HiddenStates, batch: Batch) -> HiddenStates:
        ops = with_adapters(self._ops, batch)
        return HiddenStates(
            *ops.gated_mlp(*self._norm(states), *self._matrices, self._activation, self._form), states.top_k_slots
        )
