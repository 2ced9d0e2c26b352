"""The server's Prometheus metrics, under our names and vLLM's. docs/monitoring.md lists them."""

import mmap
import os
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, product
from typing import Literal

import numpy as np
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from shardline.config.settings import Settings
from shardline.coordinator.engine.interface import ClusterStatus, EngineStats
from shardline.coordinator.engine.ledger import Usage
from shardline.coordinator.front.launch import COUNTS_BYTES
from shardline.system.logs import printable

_Kind = Literal["counter", "gauge", "histogram"]
_Sample = tuple[str, dict[str, str], float]  # The name's suffix, the labels and the value.
_Family = tuple[str, _Kind, str, list[_Sample]]  # The name, the kind, the meaning and the samples.

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)
_GAP_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10, 80)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))

_OUTCOMES = ("stop", "length", "abort", "error", "queue_full")
_SCALARS = (*_OUTCOMES, "auth_failures", "prompt_tokens", "generated_tokens", "cpu_seconds")
_CELL_OF = {name: cell for cell, name in enumerate(_SCALARS)}

CLIENT_CLOSED = 499  # nginx's status for a client that left before the end of its reply.
_STATUSES = (200, 400, 401, 403, 404, 405, 408, 413, 429, CLIENT_CLOSED, 500, 503, "other")
_COLUMN_OF = {status: column for column, status in enumerate(_STATUSES)}

_LABEL_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})

_VLLM_NAMES = {
    "requests_running": "num_requests_running",
    "requests_waiting": "num_requests_waiting",
    "request_duration_seconds": "e2e_request_latency_seconds",
    "kv_usage_ratio": "kv_cache_usage_perc",
    "prefix_query_tokens": "prefix_cache_queries",
    "prefix_hit_tokens": "prefix_cache_hits",
    "preemptions": "num_preemptions",
    "draft_tokens": "spec_decode_num_draft_tokens",
    "accepted_draft_tokens": "spec_decode_num_accepted_tokens",
    "prompt_tokens": "prompt_tokens",
    "generation_tokens": "generation_tokens",
    "request_prompt_tokens": "request_prompt_tokens",
    "request_generation_tokens": "request_generation_tokens",
    "time_to_first_token_seconds": "time_to_first_token_seconds",
    "inter_token_latency_seconds": "inter_token_latency_seconds",
    "request_queue_time_seconds": "request_queue_time_seconds",
    "request_prefill_time_seconds": "request_prefill_time_seconds",
    "request_decode_time_seconds": "request_decode_time_seconds",
    "request_time_per_output_token_seconds": "request_time_per_output_token_seconds",
}


class Histogram:
    """prometheus-client's own takes locks and walks its buckets, which is too slow for every chunk."""

    __slots__ = ("_bounds", "_cells")

    def __init__(self, bounds: Sequence[float], cells: "memoryview[float]") -> None:
        """`cells` has a count for each bucket, and then the sum."""
        self._bounds, self._cells = tuple(map(float, bounds)), cells

    def observe(self, total: float, count: int = 1) -> None:
        """Record `count` equal values that add up to `total`."""
        self._cells[bisect_left(self._bounds, total / count)] += count
        self._cells[-1] += total

    def samples(self) -> list[_Sample]:
        *counts, total = self._cells
        buckets = zip((*map(str, self._bounds), "+Inf"), accumulate(counts), strict=True)
        totals: list[_Sample] = [("_count", {}, sum(counts)), ("_sum", {}, total)]
        return [*(("_bucket", {"le": bound}, count) for bound, count in buckets), *totals]


class Counts:
    """What fronts count, as a view of float64 cells."""

    def __init__(self, cells: "memoryview[float]") -> None:
        self._cells, free = cells, cells[len(_SCALARS) :]

        def histogram(bounds: Sequence[float]) -> Histogram:
            nonlocal free
            own, free = free[: len(bounds) + 2], free[len(bounds) + 2 :]
            return Histogram(bounds, own)

        self.prompt_lengths, self.reply_lengths = histogram(_TOKENS), histogram(_TOKENS)
        self.first_token_seconds = histogram(_SECONDS)
        self.queue_seconds, self.prefill_seconds = histogram(_SECONDS), histogram(_SECONDS)
        self.request_seconds, self.decode_seconds = histogram(_SECONDS), histogram(_SECONDS)
        self.gap_seconds, self.mean_gap_seconds = histogram(_GAP_SECONDS), histogram(_GAP_SECONDS)
        self.responses = free  # [route, status], flattened.

    def __getitem__(self, name: str) -> float:
        return self._cells[_CELL_OF[name]]

    def add(self, name: str, amount: float = 1) -> None:
        self._cells[_CELL_OF[name]] += amount


class Metrics:
    """Each front counts in its own page of a shared file. So any front can sum them, and a restart loses nothing."""

    def __init__(self, model_name: str, settings: Settings, counts_fd: int, front: int) -> None:
        self._pages = np.frombuffer(mmap.mmap(counts_fd, 0)).reshape(-1, COUNTS_BYTES // 8)
        self.own = _counts(self._pages[front])
        self._settings = settings
        self._routes: list[str] = []
        # One engine for the whole cluster: autoscalers and gateways expect one value from each address.
        self._vllm_labels = _label_texts({"engine": "0", "model_name": model_name})
        self._coordinator = CollectorRegistry()
        ProcessCollector(pid=os.getppid, registry=self._coordinator)

    def name_routes(self, routes: Iterable[str]) -> None:
        """Every front names the same ones, so their cells line up."""
        self._routes = sorted(set(routes))

    def count_response(self, route: str, status: int) -> None:
        column = _COLUMN_OF.get(status, _COLUMN_OF["other"])
        self.own.responses[self._routes.index(route) * len(_STATUSES) + column] += 1

    def totals(self) -> Counts:
        return _counts(self._pages.sum(axis=0))

    def render(
        self, ready: bool, report: tuple[EngineStats, ClusterStatus] | None, usage: Mapping[str, Usage]
    ) -> bytes:
        tenants = (_text(*family, []) for family in _tenant_families(usage))
        return "".join((*self._texts(ready, report), *tenants)).encode() + generate_latest(self._coordinator)

    def _texts(self, ready: bool, report: tuple[EngineStats, ClusterStatus] | None) -> Iterator[str]:
        totals = self.totals()
        families = [_single("ready", "gauge", "1 while a gang serves.", ready), *_request_families(totals)]
        cells = zip(product(self._routes, _STATUSES), totals.responses, strict=False)
        responses = [("", {"route": route, "status": str(status)}, count) for (route, status), count in cells if count]
        families.append(("http_requests", "counter", "HTTP requests, by route and status.", responses))
        cpu = enumerate(_counts(page)["cpu_seconds"] for page in self._pages)
        families.append(_by("front", "front_cpu_seconds", "counter", "A front's CPU time.", cpu))
        ended = ((reason, totals[reason]) for reason in _OUTCOMES if reason != "queue_full")
        vllm_only = [_by("finished_reason", "request_success", "counter", "Requests that ended.", ended)]
        if report is not None:
            stats, cluster = report
            families += [*_engine_families(stats), *_cluster_families(cluster)]
            vllm_only += self._cache_config(cluster)
        for name, kind, meaning, samples in families:
            yield _text(f"shardline_{name}", kind, meaning, samples, [])
            if name in _VLLM_NAMES:
                yield _text(f"vllm:{_VLLM_NAMES[name]}", kind, meaning, samples, self._vllm_labels)
        for name, kind, meaning, samples in vllm_only:
            yield _text(f"vllm:{name}", kind, meaning, samples, self._vllm_labels)

    def _cache_config(self, cluster: ClusterStatus) -> Iterator[_Family]:
        settings = self._settings
        if kv_tokens := sum(gang.kv_tokens for gang in cluster.gangs if gang.state == "serving"):
            config = {
                "block_size": settings.block_size,
                "num_gpu_blocks": kv_tokens // settings.block_size,
                "cache_dtype": settings.kv_cache_dtype,
                "enable_prefix_caching": settings.enable_prefix_caching,
                "gpu_memory_utilization": settings.gpu_memory_utilization,
            }
            labels = {name: str(value) for name, value in config.items()}
            yield "cache_config_info", "gauge", "The KV cache of all serving gangs.", [("", labels, 1)]


def render_adapters(slots: int, running: list[str], waiting: list[str]) -> bytes:
    """As gateways read it from vLLM: all in the labels, with the time as the value."""
    labels = {"max_lora": str(slots), "running_lora_adapters": ",".join(running)}
    samples: list[_Sample] = [("", labels | {"waiting_lora_adapters": ",".join(waiting)}, time.time())]
    return _text("vllm:lora_requests_info", "gauge", "The adapters that have requests.", samples, []).encode()


def _counts(cells: np.ndarray) -> Counts:
    return Counts(cells.data.cast("B").cast("d"))


def _request_families(counts: Counts) -> Iterator[_Family]:
    yield _by("outcome", "requests", "counter", "Requests, by outcome.", ((name, counts[name]) for name in _OUTCOMES))
    yield _single("auth_failures", "counter", "Calls refused for a missing or wrong key.", counts["auth_failures"])
    yield _single("prompt_tokens", "counter", "Of the requests that got a first token.", counts["prompt_tokens"])
    yield _single("generation_tokens", "counter", "Tokens in replies.", counts["generated_tokens"])
    for name, meaning, histogram in (
        ("request_prompt_tokens", "The length of a prompt.", counts.prompt_lengths),
        ("request_generation_tokens", "The length of a reply.", counts.reply_lengths),
        ("time_to_first_token_seconds", "From joining the queue to the first token.", counts.first_token_seconds),
        ("inter_token_latency_seconds", "From one token to the next.", counts.gap_seconds),
        ("request_duration_seconds", "From joining the queue to the end of a reply.", counts.request_seconds),
        ("request_queue_time_seconds", "From joining the queue to first joining a batch.", counts.queue_seconds),
        ("request_prefill_time_seconds", "From first joining a batch to the first token.", counts.prefill_seconds),
        ("request_decode_time_seconds", "From a reply's first token to its last.", counts.decode_seconds),
        ("request_time_per_output_token_seconds", "A reply's mean time between tokens.", counts.mean_gap_seconds),
    ):
        yield name, "histogram", meaning, histogram.samples()


def _tenant_families(usage: Mapping[str, Usage]) -> Iterator[_Family]:
    meanings: tuple[tuple[str, _Kind, str], ...] = (
        ("requests", "counter", "A tenant's calls that were queued."),
        ("prompt_tokens", "counter", "Its prompt tokens, as in `usage`."),
        ("cached_tokens", "counter", "Those of them that the prefix cache supplied."),
        ("generation_tokens", "counter", "Tokens in its replies."),
        ("requests_in_flight", "gauge", "Its choices that wait or run."),
    )
    for name, kind, meaning in meanings:
        counts = ((tenant, used.get(name, 0)) for tenant, used in usage.items())
        yield _by("tenant", f"shardline_tenant_{name}", kind, meaning, counts)
    refusals: list[_Sample] = [
        ("", {"tenant": tenant, "limit": limit}, usage[tenant].get(f"refused_{limit}", 0))
        for tenant, limit in product(usage, ("in_flight", "tokens"))
    ]
    yield "shardline_tenant_rate_limited", "counter", "Its calls that a limit refused.", refusals


def _engine_families(stats: EngineStats) -> Iterator[_Family]:
    yield _single("requests_running", "gauge", "Requests in a batch.", stats.running)
    yield _single("requests_waiting", "gauge", "Requests in a queue.", stats.waiting)
    yield _single("kv_usage_ratio", "gauge", "Share of KV blocks in use.", stats.kv_usage)
    for name, meaning, value in (
        ("preemptions", "Requests sent back to the queue to free KV blocks.", stats.preemptions),
        ("prefix_query_tokens", "Tokens looked up in the prefix cache.", stats.prefix_query_tokens),
        ("prefix_hit_tokens", "Tokens found in the prefix cache.", stats.prefix_hit_tokens),
        ("draft_tokens", "Tokens proposed by speculation.", stats.draft_tokens),
        ("accepted_draft_tokens", "Proposed tokens that were kept.", stats.accepted_draft_tokens),
        ("steps", "Steps that the gangs have run.", stats.steps),
        ("busy_seconds", "Time that the gangs have spent on steps.", stats.busy_seconds),
        ("expert_routings", "Passes through a layer of experts.", stats.expert_routings),
        ("experts_chosen", "Distinct routed experts chosen in each pass, summed.", stats.experts_chosen),
        ("gang_restarts", "Gangs that were lost.", stats.gang_restarts),
        ("resumed_requests", "Requests that moved on from a lost or drained gang.", stats.resumed_requests),
    ):
        yield _single(name, "counter", meaning, value)
    hits = ("gpu", stats.prefix_hit_tokens - stats.host_hit_tokens), ("host", stats.host_hit_tokens)
    yield _by("tier", "tier_hit_tokens", "counter", "Tokens found in the prefix cache, by where.", hits)
    copied = ("gpu", stats.host_loaded_bytes), ("host", stats.host_stored_bytes)
    yield _by("tier", "tier_received_bytes", "counter", "KV copied to a tier from the other.", copied)


def _cluster_families(cluster: ClusterStatus) -> Iterator[_Family]:
    gangs = cluster.gangs
    states = ((state, sum(gang.state == state for gang in gangs)) for state in ("loading", "serving", "draining"))
    yield _by("state", "gangs", "gauge", "Gangs, by state.", states)
    yield _single("idle_ranks", "gauge", "Ranks that wait for enough others to make a gang.", cluster.idle_ranks)
    for name, meaning, values in (
        ("gang_requests_running", "Requests in a gang's batch.", [(gang.index, gang.running) for gang in gangs]),
        ("gang_requests_waiting", "Requests in a gang's queue.", [(gang.index, gang.waiting) for gang in gangs]),
        ("gang_kv_usage_ratio", "Share of a gang's KV in use.", [(gang.index, gang.kv_usage) for gang in gangs]),
        ("gang_kv_tokens", "The size of a gang's KV cache.", [(gang.index, gang.kv_tokens) for gang in gangs]),
        ("gang_host_kv_usage_ratio", "How full its host's is.", [(gang.index, gang.host_kv_usage) for gang in gangs]),
        (
            "gang_host_kv_tokens",
            "The size of its host's so far.",
            [(gang.index, gang.host_kv_tokens) for gang in gangs],
        ),
        ("gang_loaded_ratio", "Share of its weights loaded.", [(gang.index, gang.loaded_fraction) for gang in gangs]),
    ):
        yield _by("gang", name, "gauge", meaning, values)
    ranks = [({"gang": str(gang.index), "rank": str(n)}, rank) for gang in gangs for n, rank in enumerate(gang.ranks)]
    yield "rank_steps", "counter", "A rank's steps.", [("", seat, rank.steps) for seat, rank in ranks]
    yield "rank_busy_seconds", "counter", "Its time in steps.", [("", seat, rank.busy_seconds) for seat, rank in ranks]
    places = [seat | {"worker": rank.worker, "device": rank.device} for seat, rank in ranks]
    yield "rank_info", "gauge", "Where a rank runs.", [("", place, 1) for place in places]


def _single(name: str, kind: _Kind, meaning: str, value: float) -> _Family:
    return name, kind, meaning, [("", {}, value)]


def _by(label: str, name: str, kind: _Kind, meaning: str, values: Iterable[tuple[object, float]]) -> _Family:
    return name, kind, meaning, [("", {label: str(key)}, value) for key, value in values]


def _text(name: str, kind: _Kind, meaning: str, samples: list[_Sample], common_labels: list[str]) -> str:
    """prometheus-client would hold the loop several times as long, and some gateways scrape many times a second."""
    name += "_total" if kind == "counter" else ""
    lines = [f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n"]
    for suffix, labels, value in samples:
        joined = ",".join(common_labels + _label_texts(labels))
        lines.append(f"{name}{suffix}{{{joined}}} {float(value)}\n" if joined else f"{name}{suffix} {float(value)}\n")
    return "".join(lines)


def _label_texts(labels: dict[str, str]) -> list[str]:
    return [f'{name}="{printable(value).translate(_LABEL_ESCAPES)}"' for name, value in labels.items()]
