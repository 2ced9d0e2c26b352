"""The roofline: the best figure that the hardware allows for a workload, if tokens choose their experts uniformly."""

from collections import Counter
from dataclasses import dataclass

from shardline.checkpoint.formats import Format
from shardline.models.costs import head_format, total, weights_read
from shardline.models.recurrent import Recurrent
from shardline.models.sharding import Shard
from shardline.models.spec import ModelSpec
from shardline.models.sublayer import Scope
from shardline.planning.workloads import Shapes, Workload


@dataclass(frozen=True)
class PeakRates:
    bytes_per_second: float
    flops: float
    value_bytes: int  # Of the model's dtype.
    cache_bytes: int  # Of --kv-cache-dtype.
    has_fp8: bool = True  # FP8 GEMMs then count as running at twice `flops`.


def floor(workload: Workload, spec: ModelSpec, peak: PeakRates, shard: Shard | None = None) -> float:
    """For one rank's `shard` on its device, or else for the whole model on all devices together."""
    scope, runs = spec.scope(shard), (workload.shapes, workload.first_token_shapes)
    return workload.figure(*(_least_seconds(shapes, spec, scope, peak) for shapes in runs))


def _least_seconds(shapes: Shapes, spec: ModelSpec, scope: Scope, peak: PeakRates) -> float:
    """Prefill's FLOPs at the peak rate, plus decode's weight, KV and state bytes at full bandwidth."""

    def size(form: Format | None) -> float:
        return form.weight_bytes if form else peak.value_bytes

    def speed(form: Format | None) -> int:
        return 2 if form and form.fp8_inputs and peak.has_fp8 else 1

    def cache(context: float) -> float:
        return total(spec, lambda each: each.cache_read(scope, context)).bytes(peak.cache_bytes, peak.value_bytes)

    a_token = sum(weights / speed(form) for form, weights in weights_read(spec, scope.shard, 1).items())
    flops = 2 * sum(n for n, _ in shapes) * a_token
    state = sum(n * each.state_bytes(scope) for each, n in spec.sublayers.items() if isinstance(each, Recurrent))
    read = 0.0
    for (prompt, out), requests in Counter(shapes).items():
        flops += requests * sum(count * each.attention_flops(scope, prompt) for each, count in spec.sublayers.items())
        read += requests * (out - 1) * (cache(prompt + out / 2) + 2 * state)  # A state is written back.
    head = len(scope.shard.vocab) * spec.hidden * size(head_format(spec))
    batches = Counter(sum(out > step for _, out in shapes) for step in range(1, max(out for _, out in shapes)))
    for tokens, steps in batches.items():
        layers = weights_read(spec, scope.shard, tokens)
        read += steps * (head + sum(weights * size(form) for form, weights in layers.items()))
    return flops / peak.flops + read / peak.bytes_per_second
