"""The gated MLP (SwiGLU or GeGLU)."""

from dataclasses import dataclass

from shardline.checkpoint.tensors import Tensors
from shardline.models.activations import Activation
from shardline.models.sublayer import Scope, StepSize, Sublayer


@dataclass(frozen=True)
class Mlp(Sublayer):
    width: int
    bias: bool = False
    module: str = "mlp"
    activation: Activation = "silu"

    def tensors(self, scope: Scope) -> Tensors:
        scope, rows = scope.within(self.module), (self.width, scope.shard.width(self.width))
        return {
            "gate_up": scope.column_parallel({"gate_proj": rows, "up_proj": rows}, self.bias),
            "down": scope.row_parallel("down_proj", *rows, self.bias),
        }

    def scratch_bytes(self, scope: Scope, step: StepSize) -> int:
        return step.tokens * len(scope.shard.width(self.width)) * (2 * step.value_bytes + step.input_bytes)
