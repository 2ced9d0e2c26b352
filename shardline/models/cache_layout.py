"""Where each layer's cache lies in the pool's blocks.

Blocks are all of one size, so that any may serve any cache group. A block of a block table holds `block_size` tokens of
that table's layers, which all have one window. A block of a recurrent state holds a run of its state rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from shardline.config.cache_groups import CacheGroups
from shardline.models.attention import Attention
from shardline.models.mla import Mla
from shardline.models.recurrent import Recurrent, StateShape
from shardline.models.sharding import WHOLE_MODEL, Stage, cache_offsets
from shardline.models.spec import ModelSpec
from shardline.models.sublayer import Scope, Sublayer

_LITTLE_WASTE = 0.1  # Up to this share of a group's blocks may go unused, for the sake of fewer tables.


class RankLayout(NamedTuple):
    block_bytes: int
    offsets: tuple[tuple[int, ...], ...]  # Of each layer's keys and values in a block, in bytes. Only if `shared`.
    state: StateShape | None  # Of each recurrent layer.


@dataclass(frozen=True)
class CacheLayout:
    groups: CacheGroups
    tables: tuple[int, ...]  # Each layer's block table, the drafting ones last. Recurrent layers have 0 and read none.
    ranks: tuple[RankLayout, ...]

    @property
    def shared(self) -> bool:
        """Whether the pool is one tensor. If a block can hold only one thing, each layer has tensors of its own."""
        return len(self.groups.windows) > 1 or self.groups.state_blocks > 0


@lru_cache(256)
def lay_out_cache(
    spec: ModelSpec, ranks: int, drafts: bool, context: int, block_size: int, cache_bytes: int, value_bytes: int,
    stage: Stage = WHOLE_MODEL, cache_ranks: int = 1,
) -> CacheLayout:  # fmt: skip
    """`cache_bytes` are those of a value in --kv-cache-dtype, and `value_bytes` in the model's dtype.

    A pipeline stage has the whole model's groups, since one scheduler serves all stages, in smaller blocks.
    """
    mixers: list[Sublayer] = [layer.mixer for layer in spec.cached_layers(drafts)]
    scopes = [spec.scope(shard) for shard in spec.shards(ranks)]

    def page_bytes(mixer: Sublayer, scope: Scope) -> int:
        tokens = len(cache_offsets(scope.shard.rank, cache_ranks, block_size)) if isinstance(mixer, Mla) else block_size
        return int(tokens * mixer.cache(scope).bytes(cache_bytes, value_bytes))

    sizes = {mixer: [page_bytes(mixer, scope) for scope in scopes] for mixer in set(mixers)}
    by_window: dict[int, list[int]] = {}
    for index, mixer in enumerate(mixers):
        if not isinstance(mixer, Recurrent):
            # MLA's pages cannot share a pool, so a draft model's windows then keep their whole context.
            window = mixer.window or 0 if isinstance(mixer, Attention) and not spec.has(Mla) else 0
            by_window.setdefault(window if window < context else 0, []).append(index)
    tables = _fill_tables(dict(sorted(by_window.items())) or {0: []}, [max(sizes[mixer]) for mixer in mixers])
    groups = CacheGroups(tuple(window for window, _ in tables))
    recurrent, column_bytes = [mixer for mixer in mixers if isinstance(mixer, Recurrent)], block_size * cache_bytes
    if recurrent:
        pages = max(_place_pages(mixers, tables, scope, column_bytes).block_bytes for scope in scopes)
        groups = groups._replace(state_blocks=_count_state_blocks(recurrent, scopes, pages))
    held = stage.indices(len(mixers))
    if stage != WHOLE_MODEL:
        tables = _deal_tables(groups.windows, by_window, held)
    table_of = {index: table for table, (_, layers) in enumerate(tables) for index in layers}
    if len(tables) == 1 and not recurrent:
        layouts = [RankLayout(sum(sizes[mixers[index]][rank] for index in held), (), None) for rank in range(ranks)]
    else:
        layouts = [_place_pages(mixers, tables, scope, column_bytes) for scope in scopes]
        layouts = [layout._replace(offsets=layout.offsets[stage.start : stage.stop]) for layout in layouts]
    if recurrent := [mixer for mixer in mixers[stage.start : stage.stop] if isinstance(mixer, Recurrent)]:
        layouts = _place_states(recurrent, scopes, layouts, groups.state_blocks, _alignment(mixers, column_bytes))
    return CacheLayout(groups, tuple(table_of.get(index, 0) for index in held), tuple(layouts))


def _deal_tables(windows: Sequence[int], by_window: dict[int, list[int]], held: range) -> list[tuple[int, list[int]]]:
    """The same tables, with a stage's layers spread evenly over those of their window."""
    own = {window: [index for index in by_window.get(window, ()) if index in held] for window in windows}
    return [
        (window, own[window][windows[:table].count(window) :: windows.count(window)])
        for table, window in enumerate(windows)
    ]


def _fill_tables(by_window: dict[int, list[int]], sizes: Sequence[int]) -> list[tuple[int, list[int]]]:
    """Each table's window and layers: the fewest tables that waste little, or else those that waste least."""

    def fill(block_bytes: int) -> list[tuple[int, list[int]]]:
        tables: list[tuple[int, list[int]]] = []
        for window, layers in by_window.items():
            tables.append((window, []))
            used = 0
            for index in layers:
                if used and used + sizes[index] > block_bytes:
                    tables.append((window, []))
                    used = 0
                tables[-1][1].append(index)
                used += sizes[index]
        return tables

    def cost(tables: list[tuple[int, list[int]]]) -> tuple[float, int]:
        block_bytes = max(sum(sizes[index] for index in layers) for _, layers in tables)
        waste = max(
            1 - sum(sizes[index] for index in layers) / (block_bytes * sum(each == window for each, _ in tables))
            for window, layers in by_window.items()
        )
        return max(waste, _LITTLE_WASTE), len(tables)

    if len(by_window) == 1:
        return list(by_window.items())
    runs = {sum(sizes[i] for i in layers[: end + 1]) for layers in by_window.values() for end in range(len(layers))}
    return min(map(fill, sorted(runs)), key=cost)


def _place_pages(
    mixers: Sequence[Sublayer], tables: list[tuple[int, list[int]]], scope: Scope, column_bytes: int
) -> RankLayout:
    """`column_bytes` are those of one dimension of one head in a block. Kernels address pages in whole heads."""
    offsets: list[tuple[int, ...]] = [()] * len(mixers)
    block_bytes = 0
    for _, layers in tables:
        end = 0
        for index in layers:
            mixer = mixers[index]
            assert isinstance(mixer, Attention), "only these pages can be strided"
            for width in (mixer.head_dim, mixer.value_dim):
                offsets[index] += (_round_up(end, width * column_bytes),)
                kv_heads = len(scope.shard.heads(mixer.heads, mixer.kv_heads)[1])
                end = offsets[index][-1] + kv_heads * width * column_bytes
        block_bytes = max(block_bytes, end)
    return RankLayout(_round_up(max(block_bytes, 1), _alignment(mixers, column_bytes)), tuple(offsets), None)


def _count_state_blocks(layers: Sequence[Recurrent], scopes: Sequence[Scope], page_bytes: int) -> int:
    assert all(len({layer.state_shape(scope) for layer in set(layers)}) == 1 for scope in scopes)
    shapes = [layers[0].state_shape(scope) for scope in scopes]
    return -(-len(layers) * max(shape.rows for shape in shapes) // max(1, page_bytes // (4 * shapes[0].width)))


def _place_states(
    layers: Sequence[Recurrent], scopes: Sequence[Scope], layouts: Sequence[RankLayout], blocks: int, alignment: int
) -> list[RankLayout]:
    """A rank that has more than its share of a state's `blocks` for its pages gets larger ones."""
    shapes = [layers[0].state_shape(scope) for scope in scopes]
    needs = [_round_up(-(-len(layers) * shape.rows // blocks) * 4 * shape.width, alignment) for shape in shapes]
    return [
        RankLayout(max(layout.block_bytes, need), layout.offsets, shape)
        for layout, need, shape in zip(layouts, needs, shapes, strict=True)
    ]


def _alignment(mixers: Sequence[Sublayer], column_bytes: int) -> int:
    widths = (width for each in mixers if isinstance(each, Attention) for width in (each.head_dim, each.value_dim))
    return column_bytes * math.lcm(*widths)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
