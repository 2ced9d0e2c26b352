"""The cost model: the seconds that a layout takes over some requests. docs/planning.md states it."""

import math
from collections import Counter
from enum import IntEnum

from shardline.models.mla import Mla
from shardline.planning.cards import Interconnect
from shardline.planning.memory import Layout
from shardline.planning.roofline import PeakRates, least_seconds, weight_seconds
from shardline.planning.workloads import Shapes, Workload

# Fitted to the H100's figures in docs/performance.md.
_BANDWIDTH_REACHED, _FLOPS_REACHED, _LAYER_SECONDS = 0.9, 0.55, 15e-6
_STAGE_BUSY = 0.9  # Of the slowest stage under load, as simulated.
_LEAST_CHUNK = 128


class Detail(IntEnum):
    """What a figure counts. Each counts what those before it do."""

    FLOOR = 0  # The roofline, and fetching offloaded experts.
    COLLECTIVES = 1
    PREDICTED = 2  # The share of the peak rates that kernels reach, and each layer's fixed cost.


def stage_link(layout: Layout) -> Interconnect:
    """Between the ranks of a stage."""
    card = layout.card
    return card.link if layout.settings.tensor_parallel_size <= card.gpus_in_a_host else card.network


def estimate(layout: Layout, workload: Workload, detail: Detail) -> float:
    """The workload's figure. The card's peak rates must be known."""
    size = layout.settings.tensor_parallel_size
    stages = [_StageTime(layout, range(first, first + size), detail) for first in range(0, len(layout.shards), size)]
    prefill = _prefill_seconds(stages, workload.first_token_shapes, layout.step_tokens)
    return workload.figure(prefill + _decode_seconds(stages, workload.shapes), prefill)


def _prefill_seconds(stages: list["_StageTime"], prompts: Shapes, step_tokens: int) -> float:
    """The slowest stage takes all chunks, and each other adds one. Stages use the size of chunk that is quickest."""
    tokens = sum(tokens_in for tokens_in, _ in prompts)

    def seconds(chunk: int) -> float:
        each = [stage.prefill(prompts, chunk) for stage in stages]
        return max(each) / stages[0].busy + (sum(each) - max(each)) / math.ceil(tokens / chunk)

    halvings = (step_tokens // _LEAST_CHUNK).bit_length() if len(stages) > 1 else 0
    return min(seconds(step_tokens >> shift) for shift in range(max(1, halvings)))


def _decode_seconds(stages: list["_StageTime"], shapes: Shapes) -> float:
    """A microbatch passes through all stages for each token, and each stage takes all microbatches."""
    microbatches = min(len(stages), len(shapes))
    each = [stage.decode(shapes[::microbatches]) for stage in stages]
    return max(sum(each), microbatches * max(each) / stages[0].busy)


class _StageTime:
    """That of its rank with the most weights."""

    def __init__(self, layout: Layout, ranks: range, detail: Detail) -> None:
        card, busiest = layout.card, max(ranks, key=lambda rank: layout.resident_ranks[rank].weights)
        assert card.bytes_per_second and card.flops
        self._layout, self._detail, self._shard = layout, detail, layout.shards[busiest]
        self._peak = PeakRates(card.bytes_per_second, card.flops, layout.value_bytes, layout.cache_bytes, card.has_fp8)
        self._offloads = [layout.offloads[rank] for rank in ranks]
        self._layers = layout.spec.layers[self._shard.stage.start : self._shard.stage.stop]
        self.busy = _STAGE_BUSY if detail == Detail.PREDICTED and len(ranks) < len(layout.shards) else 1
        self._onward = card.link if ranks.stop % card.gpus_in_a_host else card.network

    def prefill(self, prompts: Shapes, chunk: int) -> float:
        spec, (full, rest) = self._layout.spec, divmod(sum(tokens_in for tokens_in, _ in prompts), chunk)
        steps, seconds = +Counter({chunk: full, rest: rest > 0}), least_seconds(prompts, spec, self._peak, self._shard)
        if self._detail == Detail.PREDICTED:  # Each chunk reads the weights, which for an MoE can take longer.
            reading = sum(n * weight_seconds(spec, self._peak, self._shard, tokens) for tokens, n in steps.items())
            seconds = max(seconds / _FLOPS_REACHED, reading / _BANDWIDTH_REACHED)
        return seconds + self._added(steps, are_prompts=True)

    def decode(self, shapes: Shapes) -> float:
        steps = Counter(sum(out > step for _, out in shapes) for step in range(1, max(out for _, out in shapes)))
        runs = (shapes, [(tokens_in, 1) for tokens_in, _ in shapes])
        whole, prefill = (least_seconds(each, self._layout.spec, self._peak, self._shard) for each in runs)
        reached = _BANDWIDTH_REACHED if self._detail == Detail.PREDICTED else 1
        return (whole - prefill) / reached + self._added(steps, are_prompts=False)

    def _added(self, steps: Counter[int], are_prompts: bool) -> float:
        """`steps` are counted by their tokens."""
        missed = max(sum(n * each.missed_bytes(tokens) for tokens, n in steps.items()) for each in self._offloads)
        seconds = missed / self._layout.card.host_bytes_per_second
        if self._detail >= Detail.COLLECTIVES:
            sizes = (steps.total(), sum(steps.elements()))
            seconds += self._collectives(*sizes) + self._split_cache(*sizes, are_prompts)
        return seconds + (self._detail == Detail.PREDICTED) * steps.total() * len(self._layers) * _LAYER_SECONDS

    def _collectives(self, steps: int, tokens: int) -> float:
        layout, ranks, link = self._layout, self._shard.ranks, stage_link(self._layout)
        sums, stream_bytes = 2 * len(self._layers) + 1, tokens * layout.spec.hidden * layout.value_bytes
        seconds = steps * (sums + 1) * link.hop_seconds * math.log2(ranks)
        seconds += sums * 2 * (ranks - 1) / ranks * stream_bytes / link.bytes_per_second
        if layout.settings.pipeline_parallel_size > 1:
            sent = stream_bytes * (not self._shard.stage.is_last)
            seconds += steps * self._onward.hop_seconds + sent / self._onward.bytes_per_second
        return seconds

    def _split_cache(self, steps: int, tokens: int, are_prompts: bool) -> float:
        """A decode sends its queries, its results and an indexer's scores. A prompt sends its keys."""
        layout, parts, link, seconds = self._layout, self._shard.cache_ranks, stage_link(self._layout), 0.0
        for mla in (layer.mixer for layer in self._layers if parts > 1 and isinstance(layer.mixer, Mla)):
            if are_prompts:
                sent: float = (mla.row_width + mla.index_dim) * layout.value_bytes
            else:
                sent = mla.heads * parts / self._shard.ranks * (mla.row_width + mla.kv_rank) * layout.value_bytes
                sent += bool(mla.indexer) * parts * 4 * mla.top_k
            hops = steps * (2 + bool(mla.indexer)) * math.log2(parts)
            seconds += hops * link.hop_seconds + (parts - 1) / parts * tokens * sent / link.bytes_per_second
        return seconds
