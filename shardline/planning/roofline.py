"""The roofline: the best figure that the hardware allows for a workload, if tokens choose their experts uniformly."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardline.checkpoint.formats import Format
from shardline.models.costs import head_format, total, weights_read
from shardline.models.recurrent import Recurrent
from shardline.models.sharding import Shard
from shardline.models.spec import ModelSpec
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
    runs = (workload.shapes, workload.first_token_shapes)
    return workload.figure(*(least_seconds(shapes, spec, peak, shard) for shapes in runs))


def conversations_floor(workload: Conversations, spec: ModelSpec, peak: PeakRates) -> float | None:
    """If no token is prefilled twice, and the clients decode each turn as one batch. Arrivals have none."""
    if workload.name == "arrivals":
        return None
    cached, seconds = [workload.shared] * len(workload.clients), []
    for turns in zip(*workload.clients, strict=True):
        shapes = [(known + turn.new, turn.out) for known, turn in zip(cached, turns, strict=True)]
        seconds.append(least_seconds(shapes, spec, peak, None, cached))
        cached = [prompt for prompt, _ in shapes]
    if workload.name == "turn":
        return 1e3 * statistics.median(seconds)
    return least_seconds([(workload.shared, 1)], spec, peak) + sum(seconds)


def weight_seconds(spec: ModelSpec, peak: PeakRates, shard: Shard, tokens: int) -> float:
    """Of reading the weights for one step, at full bandwidth."""
    read = weights_read(spec, shard, tokens)
    head = (head_format(spec), len(shard.vocab) * spec.hidden * shard.stage.is_last)
    sizes = (weights * (form.weight_bytes if form else peak.value_bytes) for form, weights in (*read.items(), head))
    return sum(sizes) / peak.bytes_per_second


def least_seconds(
    shapes: Shapes, spec: ModelSpec, peak: PeakRates, shard: Shard | None = None, cached: Sequence[int] = ()
) -> float:
    """Prefill's FLOPs at the peak rate, plus decode's weight, KV and state bytes at full bandwidth.

    `cached` are the lengths of the prompts' prefixes that need no prefill.
    """
    scope = spec.scope(shard)
    held = replace(spec, layers=spec.layers[scope.shard.stage.start : scope.shard.stage.stop])

    def attention(prompt: int) -> float:
        return sum(count * each.attention_flops(scope, prompt) for each, count in held.sublayers.items())

    def speed(form: Format | None) -> int:
        return 2 if form and form.fp8_inputs and peak.has_fp8 else 1

    def cache(context: float) -> float:
        return total(held, lambda each: each.cache_read(scope, context)).bytes(peak.cache_bytes, peak.value_bytes)

    a_token = sum(weights / speed(form) for form, weights in weights_read(spec, scope.shard, 1).items())
    flops = 2 * (sum(n for n, _ in shapes) - sum(cached)) * a_token - sum(map(attention, cached))
    state = sum(n * each.state_bytes(scope) for each, n in held.sublayers.items() if isinstance(each, Recurrent))
    read = 0.0
    for (prompt, out), requests in Counter(shapes).items():
        flops += requests * attention(prompt)
        read += requests * (out - 1) * (cache(prompt + out / 2) + 2 * state)  # A state is written back.
    batches = Counter(sum(out > step for _, out in shapes) for step in range(1, max(out for _, out in shapes)))
    weights = sum(steps * weight_seconds(spec, peak, scope.shard, tokens) for tokens, steps in batches.items())
    return flops / peak.flops + read / peak.bytes_per_second + weights
