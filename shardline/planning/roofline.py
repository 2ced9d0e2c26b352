"""The roofline: the best figure that the hardware allows for a workload, if tokens choose their experts uniformly."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from shardline.checkpoint.formats import Format
from shardline.models.costs import head_format, total, weights_read
from shardline.models.recurrent import Recurrent
from shardline.models.sharding import Shard
from shardline.models.spec import ModelSpec
from shardline.models.sublayer import Scope
from shardline.planning.workloads import Conversations, Shapes, Workload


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


def conversations_floor(workload: Conversations, spec: ModelSpec, peak: PeakRates) -> float | None:
    """If no token is prefilled twice, and the clients decode each turn as one batch. Arrivals have none."""
    if workload.name == "arrivals":
        return None
    scope, cached, seconds = spec.scope(None), [workload.shared] * len(workload.clients), []
    for turns in zip(*workload.clients, strict=True):
        shapes = [(known + turn.new, turn.out) for known, turn in zip(cached, turns, strict=True)]
        seconds.append(_least_seconds(shapes, spec, scope, peak, cached))
        cached = [prompt for prompt, _ in shapes]
    if workload.name == "turn":
        return 1e3 * statistics.median(seconds)
    return _least_seconds([(workload.shared, 1)], spec, scope, peak) + sum(seconds)


def _least_seconds(shapes: Shapes, spec: ModelSpec, scope: Scope, peak: PeakRates, cached: Sequence[int] = ()) -> float:
    """Prefill's FLOPs at the peak rate, plus decode's weight, KV and state bytes at full bandwidth.

    `cached` are the lengths of the prompts' prefixes that need no prefill.
    """

    def attention(prompt: int) -> float:
        return sum(count * each.attention_flops(scope, prompt) for each, count in spec.sublayers.items())

    def size(form: Format | None) -> float:
        return form.weight_bytes if form else peak.value_bytes

    def speed(form: Format | None) -> int:
        return 2 if form and form.fp8_inputs and peak.has_fp8 else 1

    def cache(context: float) -> float:
        return total(spec, lambda each: each.cache_read(scope, context)).bytes(peak.cache_bytes, peak.value_bytes)

    a_token = sum(weights / speed(form) for form, weights in weights_read(spec, scope.shard, 1).items())
    flops = 2 * (sum(n for n, _ in shapes) - sum(cached)) * a_token - sum(map(attention, cached))
    state = sum(n * each.state_bytes(scope) for each, n in spec.sublayers.items() if isinstance(each, Recurrent))
    read = 0.0
    for (prompt, out), requests in Counter(shapes).items():
        flops += requests * attention(prompt)
        read += requests * (out - 1) * (cache(prompt + out / 2) + 2 * state)  # A state is written back.
    head = len(scope.shard.vocab) * spec.hidden * size(head_format(spec))
    batches = Counter(sum(out > step for _, out in shapes) for step in range(1, max(out for _, out in shapes)))
    for tokens, steps in batches.items():
        layers = weights_read(spec, scope.shard, tokens)
        read += steps * (head + sum(weights * size(form) for form, weights in layers.items()))
    return flops / peak.flops + read / peak.bytes_per_second
