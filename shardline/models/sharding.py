"""Which slice of each sublayer a rank holds. Pure arithmetic; shards may be uneven, so any rank count works."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from shardline.config.settings import ExpertPlacement

_ALIGNMENT = 128  # Keeps the tensor cores' fast paths.
_MOST_OVER_MEAN = 1.1  # Experts are most of a model, so their balance comes before their alignment.


@dataclass(frozen=True)
class ExpertShard:
    """Shared experts are held at the same width, by every rank."""

    routed: range
    width: range
    # Ranks that all hold the whole shared experts take turns over the tokens.
    turn: int = 0
    turns: int = 1


class Stage(NamedTuple):
    """A pipeline stage: a slice of the model's layers. By default, the whole model."""

    start: int = 0
    stop: int | None = None  # None for the last stage, which also has the output head and the MTP head.

    @property
    def is_first(self) -> bool:
        return self.start == 0

    @property
    def is_last(self) -> bool:
        return self.stop is None

    def indices(self, layers: int) -> range:
        return range(layers)[self.start : self.stop]


WHOLE_MODEL = Stage()


@dataclass(frozen=True)
class Shard:
    rank: int  # Within its stage.
    ranks: int
    vocab: range
    placement: ExpertPlacement | None  # Of whole experts. Without one, a rank holds a slice of every expert's width.
    unit: int  # The finest cut that the weight format allows.
    stage: Stage = WHOLE_MODEL
    cache_ranks: int = 1  # Each run of this many ranks splits an MLA cache by position.

    def heads(self, heads: int, kv_heads: int = 1) -> tuple[range, range]:
        """Its query heads, which may be none, and the KV heads that they read, which other ranks may hold too."""
        return _split_heads(heads, kv_heads, self.ranks)[self.rank]

    def width(self, width: int) -> range:
        """Its slice of an MLP."""
        return split(width, self.ranks, finest=self.unit)[self.rank]

    def experts(self, routed: int, width: int) -> ExpertShard:
        rank, ranks = self.rank, self.ranks
        if self.placement:
            held = split(routed, ranks, 1)[rank] if self.placement == "linear" else range(rank, routed, ranks)
            return ExpertShard(held, range(width), rank, ranks)
        for unit in (_ALIGNMENT, _ALIGNMENT // 2, _ALIGNMENT // 4):
            slices = split(width, ranks, unit, self.unit)
            if len(slices[0]) <= _MOST_OVER_MEAN * width / ranks:
                break
        return ExpertShard(range(routed), slices[rank])


@cache
def split(total: int, parts: int, unit: int = _ALIGNMENT, finest: int = 1) -> list[range]:
    """Cut `total` into consecutive runs of whole units, longest first. Small totals get a finer unit."""
    unit = max(unit, finest)
    while unit > finest and total < unit * parts:
        unit //= 2
    each, extra = divmod(-(-total // unit), parts)
    edges = [min(total, (part * each + min(part, extra)) * unit) for part in range(parts + 1)]
    return [range(edges[part], edges[part + 1]) for part in range(parts)]


def cache_offsets(rank: int, cache_ranks: int, block_size: int) -> range:
    """The positions within each block whose rows of an MLA cache a rank holds."""
    return range(rank % cache_ranks, block_size, cache_ranks)


def head_rows(heads: int, held: range, width: int) -> tuple[int, range]:
    """The rows of a projection with `width` for each head, and those of the `held` heads."""
    return heads * width, range(held.start * width, held.stop * width)


@cache
def _split_heads(heads: int, kv_heads: int, ranks: int) -> list[tuple[range, range]]:
    group = heads // kv_heads
    if ranks <= kv_heads:
        return [(range(kv.start * group, kv.stop * group), kv) for kv in split(kv_heads, ranks, 1)]
    return [
        (range(kv * group + held.start, kv * group + held.stop), range(kv, kv + bool(held)))
        for kv, holders in enumerate(split(ranks, kv_heads, 1))
        for held in split(group, len(holders), 1)
    ]
