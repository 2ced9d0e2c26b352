"""Which part of a model each rank holds. Pure arithmetic; shards may be uneven, so any rank count works."""

from dataclasses import dataclass
from itertools import accumulate

from shardline.checkpoint.formats.fp8 import FINEST_BLOCK_COLUMNS
from shardline.models.spec import ModelSpec
from shardline.settings import ExpertPlacement

_ALIGNMENT = 128  # Keeps the matrix units' fast paths.
_MOST_OVER_MEAN = 1.1  # Experts are most of a model, so their balance comes before their alignment.


@dataclass(frozen=True)
class ExpertShard:
    """Shared experts are held at the same width, by every rank."""

    routed: range = range(0)
    width: range = range(0)
    # Ranks that all hold the whole shared experts take turns over the tokens.
    turn: int = 0
    turns: int = 1


@dataclass(frozen=True)
class Shard:
    heads: range  # Empty when there are more ranks than query heads.
    kv_heads: range  # Those that `heads` read; several ranks may hold the same one.
    intermediate: range
    vocab: range
    experts: ExpertShard


def plan_shards(spec: ModelSpec, ranks: int, placement: ExpertPlacement | None = None) -> list[Shard]:
    """With a `placement`, ranks hold whole experts; without, a slice of every expert's width."""
    parts = zip(
        _split_heads(spec, ranks),
        split_width(spec, spec.intermediate, ranks),
        split(spec.vocab, ranks),
        _split_experts(spec, ranks, placement),
        strict=True,
    )
    return [Shard(heads, kv_heads, width, vocab, experts) for (heads, kv_heads), width, vocab, experts in parts]


def split(total: int, parts: int, unit: int = _ALIGNMENT, finest: int = 1) -> list[range]:
    """Cut `total` into consecutive runs of whole units, longest first. Small totals get a finer unit."""
    while unit > finest and total < unit * parts:
        unit //= 2
    each, extra = divmod(-(-total // unit), parts)
    edges = [min(total, (part * each + min(part, extra)) * unit) for part in range(parts + 1)]
    return [range(edges[part], edges[part + 1]) for part in range(parts)]


def split_width(spec: ModelSpec, width: int, ranks: int, unit: int = _ALIGNMENT) -> list[range]:
    """Cut an MLP where its scales, if it has any, can be cut too."""
    return split(width, ranks, unit, finest=FINEST_BLOCK_COLUMNS if spec.fp8 else 1)


def head_rows(heads: int, held: range, width: int) -> tuple[int, range]:
    """The rows of a projection with `width` for each head, and those of the `held` heads."""
    return heads * width, range(held.start * width, held.stop * width)


def joined_rows(parts: list[tuple[int, range]]) -> list[range]:
    """Where the held rows of several projections lie, if one tensor stores them one after another."""
    firsts = accumulate((rows for rows, _ in parts), initial=0)
    return [range(first + held.start, first + held.stop) for first, (_, held) in zip(firsts, parts, strict=False)]


def _split_heads(spec: ModelSpec, ranks: int) -> list[tuple[range, range]]:
    group = spec.heads // spec.kv_heads
    if ranks <= spec.kv_heads:
        return [(range(kv.start * group, kv.stop * group), kv) for kv in split(spec.kv_heads, ranks, 1)]
    return [
        (range(kv * group + heads.start, kv * group + heads.stop), range(kv, kv + bool(heads)))
        for kv, holders in enumerate(split(ranks, spec.kv_heads, 1))
        for heads in split(group, len(holders), 1)
    ]


def _split_experts(spec: ModelSpec, ranks: int, placement: ExpertPlacement | None) -> list[ExpertShard]:
    if spec.mixture is None:
        return [ExpertShard()] * ranks
    routed, width = spec.mixture.routed, spec.mixture.width
    if placement is None:
        for unit in (_ALIGNMENT, _ALIGNMENT // 2, FINEST_BLOCK_COLUMNS):
            slices = split_width(spec, width, ranks, unit)
            if len(slices[0]) <= _MOST_OVER_MEAN * width / ranks:
                break
        return [ExpertShard(range(routed), held) for held in slices]
    runs = split(routed, ranks, 1) if placement == "linear" else [range(rank, routed, ranks) for rank in range(ranks)]
    return [ExpertShard(run, range(width), rank, ranks) for rank, run in enumerate(runs)]
