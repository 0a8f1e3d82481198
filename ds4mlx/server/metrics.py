"""The server's Prometheus metrics. The names are vLLM's where they fit, so that its dashboards work."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from ds4mlx.memo import current_caller
from ds4mlx.outputs import Stats
from ds4mlx.server.guard import OWNER
from ds4mlx.streams import EngineClient

_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)  # seconds

_COUNTERS = {  # each with the field of Stats that it adds up
    "vllm:prompt_tokens_total": ("prompt_tokens", "Tokens of prompts."),
    "vllm:generation_tokens_total": ("generated_tokens", "Tokens generated."),
    "vllm:prefix_cache_queries_total": ("prompt_tokens", "Tokens looked up in the prefix cache."),
    "vllm:prefix_cache_hits_total": ("cached_tokens", "Tokens found in the prefix cache."),
    "vllm:spec_decode_num_draft_tokens_total": ("drafted", "Drafts verified."),
    "vllm:spec_decode_num_accepted_tokens_total": ("accepted", "Drafts accepted."),
    "ds4mlx:expert_cache_hits_total": ("expert_hits", "Streamed experts that a request's steps found in memory."),
    "ds4mlx:expert_cache_misses_total": ("expert_misses", "Streamed experts that a request's steps waited for."),
}


class Metrics:
    """The gauges, counters and histograms of one server. A reply's tokens are counted when it ends.

    If `is_public`, anyone may read them, so they leave out the lengths and times of the owner's requests.
    """

    def __init__(self, engine: EngineClient, is_public: bool = False) -> None:
        self._engine = engine
        self._is_public = is_public
        self._registry = registry = CollectorRegistry()
        labels = ["model_name"]

        def gauge(name: str, description: str) -> Gauge:
            return Gauge(name, description, labels, registry=registry).labels(engine.name)

        def histogram(name: str, description: str) -> Histogram:
            return Histogram(name, description, labels, registry=registry, buckets=_BUCKETS).labels(engine.name)

        self._running = gauge("vllm:num_requests_running", "Requests that the scheduler has admitted.")
        self._waiting = gauge("vllm:num_requests_waiting", "Requests that wait for a place or for memory.")
        self._kv_usage = gauge("vllm:kv_cache_usage_perc", "The share of the KV caches' budget in use, from 0 to 1.")
        self._first_token = histogram(
            "vllm:time_to_first_token_seconds", "From a request's arrival to its first token."
        )
        self._per_token = histogram("vllm:request_time_per_output_token_seconds", "The mean time of a reply's tokens.")
        self._latency = histogram("vllm:e2e_request_latency_seconds", "From a request's arrival to its end.")
        self._finished = Counter(
            "vllm:request_success_total", "Requests that have ended.", [*labels, "finished_reason"], registry=registry
        )
        self._totals = [
            (field, Counter(name, description, labels, registry=registry).labels(engine.name))
            for name, (field, description) in _COUNTERS.items()
        ]

    @property
    def _is_private(self) -> bool:
        return self._is_public and current_caller.get() == OWNER

    def record_first_token(self, seconds: float) -> None:
        if not self._is_private:
            self._first_token.observe(seconds)

    def record_reply(self, stats: Stats, finish_reason: str, seconds: float) -> None:
        self._finished.labels(self._engine.name, finish_reason).inc()
        if self._is_private:
            return
        for field, counter in self._totals:
            counter.inc(getattr(stats, field))
        self._latency.observe(seconds)
        if stats.tokens_per_second:
            self._per_token.observe(1 / stats.tokens_per_second)

    def text(self) -> bytes:
        """All the metrics, in Prometheus's text format."""
        status = self._engine.status
        self._running.set(status.running)
        self._waiting.set(status.waiting)
        self._kv_usage.set(status.cache_usage)
        return generate_latest(self._registry)
