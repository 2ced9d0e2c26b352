"""The server's Prometheus metrics."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shardline.coordinator.interface import EngineStats

OUTCOMES = ("stop", "length", "abort", "error", "queue_full")
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)


class Metrics(Collector):
    def __init__(self, engine_stats: Callable[[], EngineStats | None]) -> None:
        # Plain integers, since a prometheus-client counter would take a lock for every chunk.
        self.generated_tokens = 0
        self._prompt_tokens = 0
        self._engine_stats = engine_stats
        self._registry = registry = CollectorRegistry()
        requests = Counter("shardline_requests", "Valid requests, by outcome.", ["outcome"], registry=registry)
        self._requests = {outcome: requests.labels(outcome) for outcome in OUTCOMES}
        self._first_token_seconds = Histogram(
            "shardline_time_to_first_token_seconds",
            "From joining the queue to the first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self._request_seconds = Histogram(
            "shardline_request_duration_seconds",
            "From joining the queue to the end of a reply.",
            buckets=_SECONDS,
            registry=registry,
        )
        registry.register(self)

    def record_queue_full(self) -> None:
        self._requests["queue_full"].inc()

    def record_first_token(self, prompt_tokens: int, seconds: float) -> None:
        self._prompt_tokens += prompt_tokens
        self._first_token_seconds.observe(seconds)

    def record_end(self, outcome: str, seconds: float) -> None:
        self._requests[outcome].inc()
        self._request_seconds.observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        counters: list[tuple[str, str, float]] = [
            ("prompt_tokens", "Prompt tokens of the requests that got a first token.", self._prompt_tokens),
            ("generation_tokens", "Tokens in replies.", self.generated_tokens),
        ]
        if stats := self._engine_stats():
            yield GaugeMetricFamily("shardline_requests_running", "Requests in the batch.", stats.running)
            yield GaugeMetricFamily("shardline_requests_waiting", "Requests in the queue.", stats.waiting)
            yield GaugeMetricFamily("shardline_kv_usage_ratio", "Share of KV blocks in use.", stats.kv_usage)
            counters += [
                ("preemptions", "Requests sent back to the queue to free KV blocks.", stats.preemptions),
                ("prefix_query_tokens", "Tokens looked up in the prefix cache.", stats.prefix_query_tokens),
                ("prefix_hit_tokens", "Tokens found in the prefix cache.", stats.prefix_hit_tokens),
                ("steps", "Steps that the workers have run.", stats.steps),
                ("busy_seconds", "Time that the workers have spent on steps.", stats.busy_seconds),
                ("expert_routings", "Passes through a layer of experts.", stats.expert_routings),
                ("experts_chosen", "Distinct routed experts chosen in each pass, summed.", stats.experts_chosen),
            ]
        for name, meaning, value in counters:
            yield CounterMetricFamily(f"shardline_{name}", meaning, value)
