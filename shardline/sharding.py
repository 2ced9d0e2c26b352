"""Which part of a model each rank holds. Pure arithmetic; shards may be uneven, so any rank count works."""

from dataclasses import dataclass

from shardline.model_spec import ModelSpec

_ALIGNMENT = 128  # Keeps the matrix units' fast paths.


@dataclass(frozen=True)
class Shard:
    heads: range  # Empty when there are more ranks than query heads.
    kv_heads: range  # Those that `heads` read; several ranks may hold the same one.
    intermediate: range
    vocab: range


def plan_shards(spec: ModelSpec, ranks: int) -> list[Shard]:
    parts = zip(
        _split_heads(spec, ranks), split(spec.intermediate, ranks), split(spec.vocab, ranks), strict=True
    )
    return [Shard(heads, kv_heads, width, vocab) for (heads, kv_heads), width, vocab in parts]


def split(total: int, parts: int, unit: int = _ALIGNMENT) -> list[range]:
    """Cut `total` into consecutive runs of whole units, longest first. Small totals get a finer unit."""
    while unit > 1 and total < unit * parts:
        unit //= 2
    each, extra = divmod(-(-total // unit), parts)
    edges = [min(total, (part * each + min(part, extra)) * unit) for part in range(parts + 1)]
    return [range(edges[part], edges[part + 1]) for part in range(parts)]


def _split_heads(spec: ModelSpec, ranks: int) -> list[tuple[range, range]]:
    group = spec.heads // spec.kv_heads
    if ranks <= spec.kv_heads:
        return [(range(kv.start * group, kv.stop * group), kv) for kv in split(spec.kv_heads, ranks, 1)]
    return [
        (range(kv * group + heads.start, kv * group + heads.stop), range(kv, kv + bool(heads)))
        for kv, holders in enumerate(split(ranks, spec.kv_heads, 1))
        for heads in split(group, len(holders), 1)
    ]
