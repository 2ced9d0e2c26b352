"""The best figure that the hardware allows for a workload, if tokens choose their experts uniformly."""

from dataclasses import dataclass

from shardline.bench.workloads import Shapes, Workload
from shardline.models.spec import ModelSpec


@dataclass(frozen=True)
class Ceilings:
    """Of all the gang's devices together."""

    bytes_per_second: float
    flops: float
    value_bytes: int  # Of a weight that is not FP8.
    cache_bytes: int  # Of a cached value.
    has_fp8: bool = True  # With them, FP8 products count as running at twice `flops`.


def floor(workload: Workload, spec: ModelSpec, ceilings: Ceilings) -> float:
    return workload.figure(*(_least_seconds(s, spec, ceilings) for s in (workload.shapes, workload.first_token_shapes)))


def _least_seconds(shapes: Shapes, spec: ModelSpec, ceilings: Ceilings) -> float:
    """Prefill's operations at the peak rate, plus decode's weight and KV bytes at full bandwidth."""
    routers = len(spec.mixture.layers) * spec.mixture.routed * spec.hidden if spec.mixture else 0
    products = _projection_weights(spec, tokens=1) / (2 if spec.fp8 and ceilings.has_fp8 else 1) + routers
    operations = sum(2 * n * products + _attention_operations(spec, n) for n, _ in shapes)

    batches = [sum(out > step for _, out in shapes) for step in range(1, max(out for _, out in shapes))]
    projections = sum(_projection_weights(spec, tokens) for tokens in batches)
    weight_bytes = projections * (1 if spec.fp8 else ceilings.value_bytes)
    weight_bytes += len(batches) * (routers + spec.vocab * spec.hidden) * ceilings.value_bytes
    cache_bytes = sum((out - 1) * _cache_bytes(spec, n + out / 2, ceilings) for n, out in shapes)
    return operations / ceilings.flops + (weight_bytes + cache_bytes) / ceilings.bytes_per_second


def _attention_operations(spec: ModelSpec, prompt: int) -> float:
    pairs, indexing = prompt * prompt / 2, 0.0
    if spec.latent and (indexer := spec.latent.indexer):
        indexing = spec.indexed_layers * pairs * indexer.heads * indexer.width
        pairs -= max(0, prompt - indexer.top_k) ** 2 / 2
    return 2 * (spec.layers * pairs * spec.heads * (spec.head_dim + spec.value_dim) + indexing)


def _cache_bytes(spec: ModelSpec, context: float, ceilings: Ceilings) -> float:
    """What one token reads."""
    row = spec.latent.row_width if spec.latent else spec.kv_heads * (spec.head_dim + spec.value_dim)
    index_bytes = 0.0
    if spec.latent and (indexer := spec.latent.indexer):
        index_bytes = spec.indexed_layers * context * indexer.width * ceilings.value_bytes
        context = min(context, indexer.top_k)
    return spec.layers * context * row * ceilings.cache_bytes + index_bytes


def _projection_weights(spec: ModelSpec, tokens: int) -> float:
    """How many weights of the layers a step of this many tokens is expected to read."""
    widths: float = spec.layers * 3 * spec.intermediate
    if mixture := spec.mixture:
        experts = mixture.shared + mixture.routed * (1 - (1 - mixture.top_k / mixture.routed) ** tokens)
        widths += len(mixture.layers) * 3 * (experts * mixture.width - spec.intermediate)
    return widths * spec.hidden + spec.attention_weights
