"""Comparing the ways to lay a model out on some GPUs: replicas, stages, ranks in a stage, and a split cache."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardline.batch.options import settings_flags
from shardline.errors import ConfigError
from shardline.models.context_parallel import most_cache_ranks
from shardline.planning.advice import RANK_COUNTS, replan
from shardline.planning.memory import Layout
from shardline.planning.step_time import Detail, estimate
from shardline.planning.workloads import WORKLOADS

LOAD = 256  # Requests at once, over all replicas.
_REPLY_TOKENS = 256
_AMPLE_CONTEXT = 32768
_SIZES = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "decode_context_parallel_size": "-dcp",
}


@dataclass(frozen=True)
class Candidate:
    """`shardline plan --json` prints this, so its fields are public. Speeds are predicted, and None if unknown."""

    flags: list[str]
    offloads: bool
    kv_tokens: int  # Of one replica.
    longest_context: int
    chat_ms_per_token: float | None = None
    prefill_ms: float | None = None
    tokens_per_second: float | None = None  # Of all replicas.

    @property
    def merit(self) -> float:
        """The throughput under load, over the time of a lone request: a long prompt and its reply."""
        if self.chat_ms_per_token and self.prefill_ms and self.tokens_per_second:
            return self.tokens_per_second / (self.prefill_ms + _REPLY_TOKENS * self.chat_ms_per_token)
        return -self.offloads


class GivenSizes(NamedTuple):
    """-pp, -dp and -dcp, or None for one that was left out."""

    stages: int | None
    replicas: int | None
    cache_ranks: int | None  # 0 for auto.


def alternatives(layout: Layout, gpus: int, given: GivenSizes) -> Iterator[Layout]:
    """Those that fit, fill the GPUs and keep the `given` sizes, the plainest first."""
    settings, host = layout.settings, layout.card.gpus_in_a_host

    def divisors(total: int) -> list[int]:
        """Short of all of them, no stage or gang takes only part of a second host."""
        sizes = (size for size in range(min(total, RANK_COUNTS[-1]), 0, -1) if total % size == 0)
        return [size for size in sizes if gpus <= host or size == total or host % size == 0 or size % host == 0]

    # With -ep, -dp is a factor of one gang's ranks.
    keeps_replicas = given.replicas is not None or settings.enable_expert_parallel
    keeps_stages = given.stages is not None or bool(layout.spec.pooler)
    factors = [given.cache_ranks, given.replicas if settings.enable_expert_parallel else None]
    # Pooling decodes nothing, so the most replicas are best.
    for gang in [settings.gang_size] if keeps_replicas else sorted(divisors(gpus), reverse=not layout.spec.pooler):
        replicas = settings.data_parallel_size if keeps_replicas else gpus // gang
        for ranks in divisors(gang):
            stages = gang // ranks
            if (keeps_stages and stages != settings.pipeline_parallel_size) or (ranks > host and stages > 1):
                continue
            if any(factor and ranks % factor for factor in factors):
                continue
            sizes = {"tensor_parallel_size": ranks, "pipeline_parallel_size": stages, "data_parallel_size": replicas}
            with suppress(ConfigError):  # As for more stages than layers.
                plain = replan(layout, sizes)
                layouts = _with_split_cache(plain) if given.cache_ranks is None else [plain]
                yield from (each for each in layouts if each.fits)


def _with_split_cache(layout: Layout) -> list[Layout]:
    """The layout, and where it is short of KV cache, the same with the cache split as far as can be."""
    most, requests = most_cache_ranks(layout.settings, layout.spec), LOAD // layout.settings.data_parallel_size
    is_short = layout.blocks < requests * _request_blocks(layout) or layout.longest_context < layout.context
    if is_short and most > layout.cache_ranks:
        return [layout, replan(layout, {"decode_context_parallel_size": most})]
    return [layout]


def rank_layouts(layouts: Sequence[Layout]) -> list[tuple[Layout, Candidate]]:
    """The best first. Those that cut the context shorter than need be come last."""
    wanted = min(_AMPLE_CONTEXT, max((layout.longest_context for layout in layouts), default=0))
    pairs = [(layout, _describe(layout)) for layout in layouts]
    return sorted(pairs, key=lambda pair: (pair[1].longest_context < wanted, -pair[1].merit))


def commands(layout: Layout) -> list[str]:
    """What serves it: one command, or across hosts the coordinator's and each worker's."""
    settings, flags = layout.settings, _flags(layout)
    rest = settings_flags(settings, without=_SIZES)
    if settings.total_ranks <= layout.card.gpus_in_a_host:
        return [shlex.join(["shardline", "serve", settings.model, *flags, *rest])]
    flags = _flags(replan(layout, {"data_parallel_size": 1}))  # Workers form as many gangs as they can.
    reachable = ["--worker-host", "0.0.0.0"] * (settings.host != "0.0.0.0")
    coordinator = shlex.join(["shardline", "coordinator", settings.model, *flags, *rest, *reachable])
    return [coordinator, "shardline worker --coordinator HOST"]


def _flags(layout: Layout) -> list[str]:
    settings = replace(layout.settings, decode_context_parallel_size=layout.cache_ranks)
    sizes = ((flag, getattr(settings, name)) for name, flag in _SIZES.items())
    return [word for flag, size in sizes if size > 1 or flag == "-tp" for word in (flag, str(size))]


def _request_blocks(layout: Layout) -> int:
    return layout.groups.blocks_for(WORKLOADS["batch64"].context, layout.settings.block_size)


def _describe(layout: Layout) -> Candidate:
    facts = (_flags(layout), any(each.pools for each in layout.offloads), layout.kv_tokens, layout.longest_context)
    if layout.spec.pooler or not (layout.card.bytes_per_second and layout.card.flops):
        return Candidate(*facts)
    replicas, batch = layout.settings.data_parallel_size, WORKLOADS["batch64"]
    running = min(LOAD // replicas, layout.blocks // _request_blocks(layout), layout.settings.max_num_seqs)
    load = replace(batch, shapes=batch.shapes[:1] * max(1, running))
    workloads = (WORKLOADS["chat"], WORKLOADS["prefill"], load)
    chat, prefill, rate = (estimate(layout, workload, Detail.PREDICTED) for workload in workloads)
    return Candidate(*facts, chat, prefill, rate * min(replicas, LOAD))
