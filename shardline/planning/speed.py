"""How fast a layout could be: the roofline, and an estimate of what its collectives add."""

import math
from collections import Counter
from dataclasses import dataclass

from shardline.models.mla import Mla
from shardline.planning.advice import RANK_COUNTS, replan
from shardline.planning.cards import GPUS_IN_A_HOST, NETWORK, Interconnect
from shardline.planning.memory import Layout
from shardline.planning.roofline import PeakRates, floor
from shardline.planning.workloads import WORKLOADS, Shapes, Workload

_PLANNED = ("chat", "prefill", "batch64")
_WORTH_DOUBLING = 1.1  # Twice the ranks must gain more than this to count as faster.


@dataclass(frozen=True)
class Speed:
    workload: str  # As `shardline bench` names it.
    unit: str
    floor: float
    with_collectives: float


def find_speeds(layout: Layout) -> list[Speed]:
    """The speed of each workload that fits the KV cache. Empty for a card whose peak rates are unknown."""
    return [speed for name in _PLANNED if (speed := _speed(layout, name))]


def link_of(layout: Layout) -> Interconnect:
    return layout.card.link if len(layout.shards) <= GPUS_IN_A_HOST else NETWORK


def find_as_fast(layout: Layout) -> tuple[Layout, Speed] | None:
    """The fewest ranks that hold the same context, and that one chat would find about as fast."""
    ranks, chat = len(layout.shards), _speed(layout, "chat")
    for count in (count for count in RANK_COUNTS if count < ranks):
        fewer = replan(layout, {"tensor_parallel_size": count})
        speed = _speed(fewer, "chat") if fewer.fits and fewer.longest_context >= layout.longest_context else None
        margin = _WORTH_DOUBLING if 2 * count <= ranks else 1
        if chat and speed and speed.with_collectives <= chat.with_collectives * margin:
            return fewer, speed
    return None


def _speed(layout: Layout, name: str) -> Speed | None:
    if layout.spec.encoder or (layout.spec.pooler and name != "prefill"):
        return None
    workload, card = WORKLOADS[name], layout.card
    blocks = sum(layout.groups.blocks_for(sum(shape), layout.settings.block_size) for shape in workload.shapes)
    has_room = workload.context <= layout.longest_context and blocks <= layout.blocks
    if not (has_room and len(workload.shapes) <= layout.settings.max_num_seqs and card.bytes_per_second and card.flops):
        return None
    peak = PeakRates(card.bytes_per_second, card.flops, layout.value_bytes, layout.cache_bytes, card.has_fp8)
    floors = [floor(workload, layout.spec, peak, shard) for shard in layout.shards]
    added = 0.0 if len(layout.shards) == 1 else _collective_figure(layout, workload)
    fetching = _fetch_figure(layout, workload) if any(each.pools for each in layout.offloads) else 0.0
    if workload.unit == "tokens/s":  # The busiest rank sets the pace.
        least = 1 / min(floors) + (fetching and 1 / fetching)
        return Speed(name, workload.unit, 1 / least, 1 / (least + (added and 1 / added)))
    return Speed(name, workload.unit, max(floors) + fetching, max(floors) + fetching + added)


def _fetch_figure(layout: Layout, workload: Workload) -> float:
    """The workload's figure if nothing but fetching offloaded experts took time."""

    def seconds(shapes: Shapes) -> float:
        full, rest = divmod(sum(tokens_in for tokens_in, _ in shapes), layout.step_tokens)
        steps = Counter(sum(out > step for _, out in shapes) for step in range(1, max(out for _, out in shapes)))
        steps.update([layout.step_tokens] * full + [rest])
        missed = max(sum(n * each.missed_bytes(tokens) for tokens, n in steps.items()) for each in layout.offloads)
        return missed / layout.card.host_bytes_per_second

    return workload.figure(seconds(workload.shapes), seconds(workload.first_token_shapes))


def _collective_figure(layout: Layout, workload: Workload) -> float:
    """The workload's figure if nothing but the collectives took time."""
    ranks, link = len(layout.shards), link_of(layout)
    sums = 2 * len(layout.spec.layers) + 1

    def seconds(shapes: Shapes) -> float:
        prompts = sum(tokens_in for tokens_in, _ in shapes)
        steps = math.ceil(prompts / layout.step_tokens) + max(out for _, out in shapes) - 1
        tokens = prompts + sum(out - 1 for _, out in shapes)
        sent_bytes = 2 * (ranks - 1) / ranks * tokens * layout.spec.hidden * layout.value_bytes
        taken = steps * (sums + 1) * link.hop_seconds * math.log2(ranks) + sums * sent_bytes / link.bytes_per_second
        return taken + _split_cache_seconds(layout, link, steps, prompts, tokens - prompts)

    return workload.figure(seconds(workload.shapes), seconds(workload.first_token_shapes))


def _split_cache_seconds(layout: Layout, link: Interconnect, steps: int, prompt_tokens: int, decodes: int) -> float:
    """A decode sends its queries, its results and an indexer's scores. A prompt sends its keys."""
    parts, seconds = layout.cache_ranks, 0.0
    for mla, layers in layout.spec.sublayers.items():
        if isinstance(mla, Mla):
            heads = mla.heads * parts / layout.shards[0].ranks
            values = decodes * heads * (mla.row_width + mla.kv_rank) + prompt_tokens * (mla.row_width + mla.index_dim)
            sent = values * layout.value_bytes + bool(mla.indexer) * decodes * parts * 4 * mla.top_k
            hops = steps * (2 + bool(mla.indexer)) * math.log2(parts)
            seconds += layers * (hops * link.hop_seconds + (parts - 1) / parts * sent / link.bytes_per_second)
    return seconds
