"""The gated MLP."""

from shardline.kernels.layouts import Batch, Output
from shardline.models.mlp import Mlp
from shardline.models.sublayer import Scope
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.residual import AllReduceAddNorm, Stream


class MlpLayer:
    def __init__(self, build: BuildContext, spec: Mlp, scope: Scope, norm: AllReduceAddNorm, form: Output) -> None:
        held = build.weights.declare(spec.tensors(scope))
        self._ops, self._norm, self._form, self._matrices = build.ops, norm, form, (held["gate_up"], held["down"])

    def __call__(self, stream: Stream, batch: Batch) -> Stream:
        return Stream(*self._ops.gated_mlp(*self._norm(stream), *self._matrices, output=self._form), stream.top_k_slots)
