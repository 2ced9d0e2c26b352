"""The best figure that the hardware allows for a workload, if tokens choose their experts uniformly."""

from dataclasses import dataclass

from shardline.bench.workloads import Shapes, Workload
from shardline.model_spec import ModelSpec


@dataclass(frozen=True)
class Ceilings:
    """Of all the gang's devices together."""

    bytes_per_second: float
    flops: float
    value_bytes: int  # Of a weight that is not FP8.
    cache_bytes: int  # Of a cached value.
    fp8_units: bool = True  # With them, FP8 products count as running at twice `flops`.


def floor(workload: Workload, spec: ModelSpec, ceilings: Ceilings) -> float:
    return workload.figure(*(_least_seconds(s, spec, ceilings) for s in (workload.shapes, workload.first_token_shapes)))


def _least_seconds(shapes: Shapes, spec: ModelSpec, ceilings: Ceilings) -> float:
    """Prefill's operations at the peak rate, plus decode's weight and KV bytes at full bandwidth."""
    routers = len(spec.mixture.layers) * spec.mixture.routed * spec.hidden if spec.mixture else 0
    products = _projection_weights(spec, tokens=1) / (2 if spec.fp8 and ceilings.fp8_units else 1) + routers
    operations = sum(2 * n * products + 2 * n * n * spec.layers * spec.heads * spec.head_dim for n, _ in shapes)

    batches = [sum(out > step for _, out in shapes) for step in range(1, max(out for _, out in shapes))]
    projections = sum(_projection_weights(spec, tokens) for tokens in batches)
    weight_bytes = projections * (1 if spec.fp8 else ceilings.value_bytes)
    weight_bytes += len(batches) * (routers + spec.vocab * spec.hidden) * ceilings.value_bytes
    cached_tokens = sum((out - 1) * (n + out / 2) for n, out in shapes)
    cache_bytes = cached_tokens * spec.layers * 2 * spec.kv_heads * spec.head_dim * ceilings.cache_bytes
    return operations / ceilings.flops + (weight_bytes + cache_bytes) / ceilings.bytes_per_second


def _projection_weights(spec: ModelSpec, tokens: int) -> float:
    """How many weights of the layers a step of this many tokens is expected to read."""
    widths: float = spec.layers * (2 * (spec.heads + spec.kv_heads) * spec.head_dim + 3 * spec.intermediate)
    if mixture := spec.mixture:
        experts = mixture.shared + mixture.routed * (1 - (1 - mixture.top_k / mixture.routed) ** tokens)
        widths += len(mixture.layers) * 3 * (experts * mixture.width - spec.intermediate)
    return widths * spec.hidden
